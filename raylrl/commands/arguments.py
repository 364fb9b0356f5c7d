"""Turns a command's `key=value` words into a `Job`: a task, built with its complete and checked settings.

A few words, such as `--smoke`, are options of one command, and are not settings. `split_off_options` separates those.

A *profile* (cpu, gpu or paper) is the set of defaults for one size of hardware. The *earlier run* is the run, if any,
that the command resumes, starts from or scores again. `asked` holds only the settings that a user gave, as nested
dictionaries. A *hazard* is a setting that runs code or sends requests.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from pydantic import PositiveInt, ValidationError

from raylrl.commands.earlier_run import settings_kept_from_run
from raylrl.commands.foreign_run import check_trusted, hazards_not_in
from raylrl.commands.task_arguments import TaskArguments
from raylrl.config.given import value_at
from raylrl.config.infrastructure import ClusterSettings
from raylrl.config.models import ModelSettings, Sampling
from raylrl.config.overrides import SettingsTree, deep_merge
from raylrl.config.resolve import (
    describe_validation_error,
    explicit_model_settings,
    largest_profile_that_fits,
    requested_profile,
)
from raylrl.config.secrets import check_nothing_is_masked
from raylrl.config.section import Section
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.store.stored_command import StoredCommand
from raylrl.store.trust import find_hazards
from raylrl.tasks.job import Job
from raylrl.tasks.loading import BUILT_IN_TASKS

Options = TypeVar("Options", bound=Section)


def load_job(arguments: Sequence[str], count_gpus: Callable[[], float], command: str = "run") -> Job:
    """Returns the job that a command's words describe. `count_gpus` is called only if nothing names a profile."""
    task_arguments = TaskArguments.read(arguments, command)
    asked = task_arguments.asked
    earlier = task_arguments.earlier
    stored_settings = earlier.settings if earlier else {}
    # A run's stored config has a mask in place of each secret, and the user may have passed such a file.
    check_nothing_is_masked(asked, task_arguments.task_type.settings_type, task_arguments.source_types)

    profile = requested_profile(asked.get("profile") or stored_settings.get("profile"))
    if not profile:
        task_arguments.check_under_any_profile(command)  # Counting GPUs may be slow, so mistakes are shown first.
        declared_gpus = value_at(asked, ("cluster", "gpus"))
        profile = largest_profile_that_fits(declared_gpus if isinstance(declared_gpus, int) else count_gpus())
    settings = task_arguments.settings(profile, command)

    if earlier:
        # A built-in task's defaults for CPUs may change from release to release. A run that continues with the same
        # task, profile and algorithm keeps the defaults that it began with.
        is_same_recipe = all(stored_settings.get(key) == getattr(settings, key) for key in ("task", "profile", "algo"))
        keeps_defaults = is_same_recipe and profile == "cpu" and task_arguments.code.name in BUILT_IN_TASKS
        task_arguments = replace(task_arguments, keeps_defaults=keeps_defaults)
        settings = _with_what_the_run_keeps(settings, task_arguments, earlier, command)
    settings = _with_clips_in_order(settings, asked, stored_settings)

    spec = task_arguments.build_task_spec(settings, command)  # From a spec, any process can build the task.
    # These are the models' settings that the task or the user gave. The memory planner must not change them.
    pinned = explicit_model_settings(task_arguments.task_type.defaults(profile), asked, command)
    for name, model in spec.settings["models"].items():
        _unset_untouched_defaults(model, set_for_model=pinned.get(name, {}))
    return Job(spec.build(), spec, asked, arguments, pinned, settings_by_origin=task_arguments.given)


def _with_what_the_run_keeps(
    settings: Settings, task_arguments: TaskArguments, earlier: StoredCommand, command: str
) -> Settings:
    """Returns the settings resolved again, with the values that a run never changes, such as its hub commits.

    Raises if the user does not trust the earlier run, and one of its values would run code or send requests.
    """
    schema = task_arguments.task_type.settings_type
    asked = task_arguments.asked
    hazards_before = find_hazards(settings.model_dump(), schema)
    kept_values = settings_kept_from_run(earlier.settings, settings, asked)
    arguments_with_kept_values = replace(task_arguments, asked=deep_merge(kept_values, asked))
    settings = arguments_with_kept_values.settings(settings.profile, command)
    new_hazards = hazards_not_in(find_hazards(settings.model_dump(), schema), hazards_before)
    check_trusted(earlier, new_hazards, asked)
    return settings


def _with_clips_in_order(settings: Settings, asked: SettingsTree, stored_settings: SettingsTree) -> Settings:
    """Returns the settings with a default `loss.clip_high` unset, if the user gave a wider `loss.clip`.

    The user's clip then applies on both sides. But an earlier run that was trained with this very pair keeps it.
    """
    loss = settings.loss
    asked_loss = asked.get("loss") or {}
    gave_only_clip = "clip" in asked_loss and "clip_high" not in asked_loss
    is_wider_than_clip_high = loss.clip_high is not None and loss.clip > loss.clip_high
    stored_loss = stored_settings.get("loss", {})
    is_stored_pair = stored_loss.get("clip") == loss.clip and stored_loss.get("clip_high") == loss.clip_high
    if not gave_only_clip or not is_wider_than_clip_high or is_stored_pair:
        return settings
    symmetric_loss = loss.model_copy(update={"clip_high": None})
    return settings.model_copy(update={"loss": symmetric_loss})


def _unset_untouched_defaults(model: SettingsTree, set_for_model: SettingsTree) -> None:
    """Deletes from a model's settings each sampling value and `attempts` that neither the task nor the user set.

    pydantic counts every value in the dictionary as set, even a default, and that matters for these. Only the sampling
    values that are set are sent to a model's server, and some calls to a judge are retried only if `attempts` is set.
    """
    set_for_sampling = set_for_model.get("sampling") or {}
    for name, default in Sampling().model_dump().items():
        if name not in set_for_sampling and model["sampling"][name] == default:
            del model["sampling"][name]
    if "attempts" not in set_for_model and model["attempts"] == ModelSettings.model_fields["attempts"].default:
        del model["attempts"]


class CheckOptions(Section):
    """The words that only `raylrl check` takes."""

    smoke: bool = False
    """Whether to also start the learners and try out training on this hardware."""
    plan: str | None = None
    """The config file to which to write the sizes that the check chooses, such as each model's number of GPUs."""

    def is_for_another_cluster(self, cluster: ClusterSettings) -> bool:
        """Returns whether the check is for GPUs that the settings only describe, and that need not be here."""
        return cluster.gives_gpu_count_and_memory and not self.smoke


class TryOptions(Section):
    """The words that only `raylrl try` takes."""

    rows: PositiveInt = 2
    """How many rows to try from each source."""
    watch: bool = False
    """Whether to keep running, and score the replies again each time that the user saves their code."""


def split_off_options(words: Sequence[str], options_type: type[Options]) -> tuple[Options, list[str]]:
    """Returns the options among `words`, and the other words. A flag such as `--smoke` is short for `smoke=true`."""
    fields = options_type.model_fields
    flags = {f"--{name}" for name, field in fields.items() if field.annotation is bool}
    option_texts = {}
    other_words = []
    for word in words:
        key, _, text = word.removeprefix("--").partition("=")
        if word in flags:
            option_texts[key] = "true"
        elif key in fields:
            option_texts[key] = text
        else:
            other_words.append(word)
    try:
        options = options_type.model_validate(option_texts)
    except ValidationError as error:
        raise UsageError(describe_validation_error(error.errors()[0])) from None
    return options, other_words
