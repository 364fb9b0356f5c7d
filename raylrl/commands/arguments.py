"""A command's words, resolved into a job."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from pydantic import PositiveInt, ValidationError

from raylrl.commands.earlier_run import (
    check_no_text_was_masked,
    earlier_run,
    inherited_settings,
    is_same_task,
    kept_defaults,
    kept_settings,
    over_inherited,
    run_of_config,
)
from raylrl.commands.foreign_run import beyond, check_tasks_are_trusted, check_trusted, texts_in
from raylrl.config.data import OF_A_SOURCE, SourceSettings, named_sources
from raylrl.config.given import Given
from raylrl.config.infrastructure import ClusterSettings
from raylrl.config.kinds import SourceTypes
from raylrl.config.models import ModelSettings, Sampling
from raylrl.config.overrides import Tree, check_keys, merge, parse_words, read_yaml, split_words
from raylrl.config.resolve import (
    GPUS_NEEDED,
    describe_fault,
    largest_profile,
    layered,
    named_profile,
    pinned_models,
    resolve,
    validated,
)
from raylrl.config.secrets import check_nothing_is_masked
from raylrl.config.section import Section
from raylrl.config.settings import Settings
from raylrl.errors import UsageError, did_you_mean
from raylrl.filesystem import absolute, is_url
from raylrl.store.stored_command import StoredCommand
from raylrl.store.trust import RUNS_A_FUNCTION, Hazard, hazards
from raylrl.tasks.api import Task
from raylrl.tasks.job import Job
from raylrl.tasks.loading import BUILT_IN, TaskCode, TaskSpec, read_prompts, task_names
from raylrl.tasks.user_code import UserFunction

Options = TypeVar("Options", bound=Section)
HARDWARE_WORDS = ("gpus", "gpus_per_node", "gpu_memory_gb", "host_memory_gb")  # Short for cluster.gpus, and so on.


@dataclass(frozen=True)
class TaskArguments:
    """A task, and the user's own settings for it, whose keys are checked."""

    code: TaskCode
    task_type: type[Task]
    asked: Tree
    earlier: StoredCommand | None = None
    """The run that the command resumes, forks or scores again."""
    keeps_defaults: bool = False
    """Whether that run's defaults apply, in place of today's."""
    own: Given = field(default_factory=Given)
    """What this command's own file and words gave."""

    @staticmethod
    def read(arguments: Sequence[str], command: str = "run") -> "TaskArguments":
        words = split_words(arguments)
        config = words.pop("config", None)
        from_file = read_yaml(config) if config is not None else {}
        top_level = from_file | {key: text for key, text in words.items() if text != "null"}
        earlier = earlier_run(top_level, command)
        inherited = inherited_settings(earlier, top_level, command) if earlier else {}
        name = words.get("task") or from_file.get("task")
        if earlier and inherited:
            inherited = earlier.seen_from_here(inherited, Settings)
            if not name and inherited.get("task") not in task_names():
                check_tasks_are_trusted(earlier, inherited, top_level)
            name = name or inherited.get("task")
        if not name:
            _parsed(words, Settings)
            raise UsageError(f"Name a task: task=NAME ({', '.join(task_names())}) or task=./mine.py.")
        code = _task_named(name, "task")
        task_type = code.load()
        check_keys(from_file, task_type.settings_type)
        typed = _parsed(words, task_type.settings_type)
        output = top_level.get("output")
        resumes = bool(earlier and isinstance(output, str) and earlier.path == absolute(output))
        own = Given(from_file, typed, earlier.settings if earlier else {}, resumes)
        given = TaskArguments(code, task_type, own.combined(), earlier, own=own)
        if config and (run_of_file := run_of_config(config)):
            check_no_text_was_masked(run_of_file, given.asked, typed)
        if not (earlier and inherited):
            return replace(given, asked=_with_absolute_paths(given.asked))
        if not is_same_task(str(name), str(inherited.get("task"))):
            inherited = {key: inherited[key] for key in ("profile", "models") if key in inherited}
        return given._over(earlier, inherited, command)

    def _over(self, earlier: StoredCommand, inherited: Tree, command: str) -> "TaskArguments":
        """These arguments over what `earlier` was given. Raises if it is not trusted with something that they take."""
        own, schema = self.asked, self.task_type.settings_type

        def over(layer: Tree) -> TaskArguments:
            return replace(self, asked=_with_absolute_paths(over_inherited(layer, own)))

        # Each step tells more of the settings' types: the sources' tasks, and then the functions that those name.
        whole = over(inherited)
        check_tasks_are_trusted(earlier, whole.asked, own)
        check_no_text_was_masked(earlier, whole.asked, own)
        sources = whole.source_types
        whole = over(earlier.seen_from_here(inherited, schema, sources))
        named = set(whole._functions(command))
        for arguments in (whole, *whole.of_sources.values()):
            named.update(arguments.task_type.settings_type.implied_models(arguments.asked).values())
        whole = over(earlier.seen_from_here(inherited, schema, sources, named))

        taken = hazards(whole.asked, schema, sources)
        known = {text for _, text in texts_in(own) | whole._texts_of_defaults()}
        for reference, key in whole._functions(command).items():
            if reference not in known:
                taken.append(Hazard(key, reference, RUNS_A_FUNCTION))
        check_trusted(earlier, beyond(taken, hazards(own, schema, sources)), own)
        return whole

    def _functions(self, command: str) -> dict[str, str]:
        """Each function that the run or one of its sources names, with its key. None of them is read or loaded."""
        settings = self.settings(self._inherited_profile, command)
        found = dict(settings.named_functions())
        for source_key in self.of_sources:
            resolved, _ = self._source_settings(source_key, settings, command)
            for reference, key in resolved.named_functions().items():
                found.setdefault(reference, f"{source_key}.{key}")
        return found

    def _texts_of_defaults(self) -> set[tuple[str, str]]:
        found = set()
        for arguments in (self, *self.of_sources.values()):
            task = arguments.task_type
            found |= texts_in(task.defaults(self._inherited_profile))
            found |= texts_in(task.settings_type.model_construct().model_dump(warnings=False))
        return found

    @property
    def _inherited_profile(self) -> str:
        return named_profile(self.asked.get("profile")) or "cpu"

    @property
    def source_types(self) -> SourceTypes:
        return {key: source.task_type.settings_type for key, source in self.of_sources.items()}

    @cached_property
    def of_sources(self) -> dict[str, "TaskArguments"]:
        """By each named source's key: its task, and what is asked of it beyond the run's settings."""
        data, found = self.asked.get("data"), {}
        tables = {key: named_sources(data.get(key)) for key in ("train", "eval")} if isinstance(data, dict) else {}
        named = {key: it for key, it in tables.items() if isinstance(it, dict)}
        for kind, name in ((kind, name) for kind, table in named.items() for name in table):
            # An evaluation set is read and scored like the training source of its name.
            layers = (it for it in (named.get("train", {}).get(name), named[kind][name]) if isinstance(it, dict))
            if named[kind][name] is not None:
                found[f"data.{kind}.{name}"] = self._of_source(f"data.{kind}.{name}", merge(*layers))
        return found

    def _of_source(self, key: str, source: Tree) -> "TaskArguments":
        code = _task_named(source["task"], f"{key}.task") if source.get("task") else self.code
        task_type, asked = (
            code.load(),
            {name: it for name, it in source.items() if name not in SourceSettings.model_fields},
        )
        own = task_type.settings_type.model_fields.keys() - Settings.model_fields.keys()
        known = [*SourceSettings.model_fields, *OF_A_SOURCE, "system_prompt", "prompts", *own]
        if unknown := next((it for it in asked if it not in known), None):
            raise UsageError(f"Unknown setting {key}.{unknown}. {did_you_mean(unknown, known)}")
        if task_type.policies != self.task_type.policies or (code != self.code and task_type.reward_model):
            raise UsageError(f"{key}.task must train the same policies as task, and no reward model of its own.")
        reading = {name: asked.pop(name) for name in OF_A_SOURCE if name in asked}
        return TaskArguments(code, task_type, asked | {"data": reading})

    def layered(self, profile: str, command: str) -> Tree:
        """Over the profile's and the task's defaults. The values are yet to be checked."""
        task, everyone = self.task_type, [*self.of_sources.values(), self]
        others = [name for it in everyone for name in (*it.task_type.judges, *it.task_type.scorers)]
        frozen = merge(*(it._frozen_defaults(profile) for it in everyone))
        own = task.defaults(profile)
        if self.earlier and self.keeps_defaults:
            own = kept_defaults(own, self.earlier)
        defaults = merge({"models": frozen}, own)
        return layered(profile, defaults, self.asked, command, policies=task.policies, others=others)

    def _frozen_defaults(self, profile: str) -> Tree:
        task = self.task_type
        implied = {name: {"path": it} for name, it in task.settings_type.implied_models(self.asked).items()}
        own = {name: it for name, it in task.defaults(profile).get("models", {}).items() if name not in task.policies}
        return own | _with_absolute_paths({"models": implied})["models"]

    def spec(self, settings: Settings, command: str) -> TaskSpec:
        whole = _spec(self, settings, settings.model_dump())
        for key, source in self.of_sources.items():
            resolved, own = self._source_settings(key, settings, command)
            with _in_source(key):
                whole.sources[key] = _spec(source, resolved, own)
        return whole

    def _source_settings(self, key: str, settings: Settings, command: str) -> tuple[Settings, Tree]:
        """All the settings that the rows of one source see, and those of them that differ from the run's."""
        source = self.of_sources[key]
        own = source.asked | {"task": source.code.name}
        if source.code != self.code:
            defaults = replace(source, asked={}).layered(settings.profile, command)
            own = merge({name: value for name, value in defaults.items() if name not in Settings.model_fields}, own)
        run = TaskSpec(self.code, settings.model_dump(), {}, {}, {key: TaskSpec(source.code, own, {}, {})})
        with _in_source(key):
            resolved = validated(source.task_type.settings_type, run.of(key).settings)
        if source.code != self.code:  # The run's prompts.* name those of its own task.
            resolved = resolved.model_copy(update={"prompts": own.get("prompts", {})})
        return resolved, own

    def settings(self, profile: str, command: str) -> Settings:
        return resolve(self.task_type.settings_type, self.layered(profile, command), self.task_type.policies)

    def check_under_any_profile(self, command: str) -> None:
        faults = []
        for profile in reversed(GPUS_NEEDED):
            try:
                self.settings(profile, command)
                return
            except UsageError as error:
                faults.append(error)
        if len(set(map(str, faults))) == 1:
            raise faults[0]


def load_job(arguments: Sequence[str], count_gpus: Callable[[], float], command: str = "run") -> Job:
    """`count_gpus` is called only if nothing else chooses the profile. It may be slow, so mistakes are shown first."""
    given = TaskArguments.read(arguments, command)
    user, earlier, schema = given.asked, given.earlier, given.task_type.settings_type
    check_nothing_is_masked(user, schema, given.source_types)
    resumed = earlier.settings if earlier else {}
    if not (profile := named_profile(user.get("profile") or resumed.get("profile"))):
        given.check_under_any_profile(command)
        cluster = user.get("cluster")
        declared = cluster.get("gpus") if isinstance(cluster, dict) else None
        profile = largest_profile(declared if isinstance(declared, int) else count_gpus())
    settings = given.settings(profile, command)
    if earlier:
        is_same = all(resumed.get(key) == getattr(settings, key) for key in ("task", "profile", "algo"))
        given = replace(given, keeps_defaults=is_same and profile == "cpu" and given.code.name in BUILT_IN)
        known = hazards(settings.model_dump(), schema)
        kept = kept_settings(resumed, settings, user)
        settings = replace(given, asked=merge(kept, user)).settings(profile, command)
        check_trusted(earlier, beyond(hazards(settings.model_dump(), schema), known), user)
    settings = _with_clips_in_order(settings, user, resumed)
    spec = given.spec(settings, command)
    pinned = pinned_models(given.task_type.defaults(profile), user, command)
    for name, model in spec.settings["models"].items():
        _unset_defaults(model, pinned.get(name, {}))
    return Job(spec.build(), spec, user, arguments, pinned, given=given.own)


def _with_clips_in_order(settings: Settings, user: Tree, stored: Tree) -> Settings:
    """A default `clip_high` gives way to a wider `loss.clip` of the user's, unless the stored run has that pair."""
    loss, asked, before = settings.loss, user.get("loss") or {}, stored.get("loss", {})
    is_overtaken = "clip" in asked and "clip_high" not in asked and loss.clip > (loss.clip_high or loss.clip)
    is_stored = (before.get("clip"), before.get("clip_high")) == (loss.clip, loss.clip_high)
    if not is_overtaken or is_stored:
        return settings
    return settings.model_copy(update={"loss": loss.model_copy(update={"clip_high": None})})


def _unset_defaults(model: Tree, pinned: Tree) -> None:
    """Leaves out the defaults that nobody gave, as a judge is asked differently once they are set."""
    given = pinned.get("sampling") or {}
    for name, default in Sampling().model_dump().items():
        if name not in given and model["sampling"][name] == default:
            del model["sampling"][name]
    if "attempts" not in pinned and model["attempts"] == ModelSettings.model_fields["attempts"].default:
        del model["attempts"]


def _task_named(name: object, key: str) -> TaskCode:
    if not isinstance(name, str):
        raise UsageError(f"{key} is {name!r}; expected a task's name, or ./file.py.")
    return TaskCode.find(name)


@contextmanager
def _in_source(key: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"In {key}: {error}") from None


def _spec(given: TaskArguments, settings: Settings, tree: Tree) -> TaskSpec:
    functions = {it: UserFunction.find(it, key) for it, key in settings.named_functions().items()}
    return TaskSpec(given.code, tree, read_prompts(given.task_type, settings.prompts), functions)


def _parsed(words: dict[str, str], schema: type[Settings]) -> Tree:
    short = set(HARDWARE_WORDS) - schema.model_fields.keys()  # A task's own setting keeps its name.
    return parse_words({f"cluster.{key}" if key in short else key: it for key, it in words.items()}, schema)


def _with_absolute_paths(user: Tree) -> Tree:
    """Actors do not share the driver's working directory."""
    if isinstance(user.get("verdicts"), str):
        if is_url(user["verdicts"]):
            raise UsageError("verdicts must be a folder on the driver's node, and no URL.")
        user["verdicts"] = str(Path(user["verdicts"]).expanduser().resolve())
    if not isinstance(user.get("models"), dict):
        return user
    for model in user["models"].values():
        if not isinstance(model, dict) or model.get("url"):
            continue
        for key in ("path", "adapter", "chat_template"):
            if isinstance(model.get(key), str) and os.path.exists(model[key]):  # noqa: PTH110 (any text may be here)
                model[key] = str(Path(model[key]).resolve())
    return user


class CheckOptions(Section):
    """The words that only `raylrl check` takes. They are no settings of a run."""

    smoke: bool = False
    plan: str | None = None

    def is_for_elsewhere(self, cluster: ClusterSettings) -> bool:
        """Whether the GPUs are only described, and need not be here."""
        return cluster.describes_gpus and not self.smoke


class TryOptions(Section):
    """The words that only `raylrl try` takes."""

    rows: PositiveInt = 2
    """From each source."""
    watch: bool = False


def take_options(words: Sequence[str], kind: type[Options]) -> tuple[Options, list[str]]:
    """The options, and the other words. `--smoke` is short for `smoke=true`."""
    bare = {f"--{name}": f"{name}=true" for name, it in kind.model_fields.items() if it.annotation is bool}
    pairs = [bare.get(word, word).removeprefix("--").partition("=") for word in words]
    try:
        options = kind.model_validate({key: it for key, _, it in pairs if key in kind.model_fields})
    except ValidationError as error:
        raise UsageError(describe_fault(error.errors()[0])) from None
    return options, [word for word, (key, _, _) in zip(words, pairs, strict=True) if key not in kind.model_fields]
