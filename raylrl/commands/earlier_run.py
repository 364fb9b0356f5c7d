"""What a command takes from a run that exists: the earlier run that it resumes, forks or scores again.

Settings are passed around here as trees, which are nested dictionaries. A tree called `asked` or `user` has only what a
user set, and one called `stored` has every setting of the earlier run.

To *fork* a run is to start a new run from its checkpoint. A `StoredCommand` is what a run's folder records of its
command: all its `settings`, and those that its user gave, `user_settings()`. An older run did not record the latter,
and its `user_settings()` returns every setting. `user_settings_include_defaults` is then true. A model is *hosted* if
raylrl loads its weights. A *profile* is the set of defaults for one size of hardware.
"""

from pathlib import Path
from typing import Any

from raylrl.config.kinds import setting_leaves
from raylrl.config.models import START_SUFFIX
from raylrl.config.overrides import SettingsTree
from raylrl.config.resolve import MODEL_ORIGIN_SETTINGS, merge_unsetting_conflicts
from raylrl.config.secrets import SECRET_MASK, holds_a_mask
from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.store.folder import SETTINGS_FILE, stored_settings
from raylrl.store.saved_run import SavedRun, parse_run_and_step
from raylrl.store.stored_command import StoredCommand
from raylrl.store.upgrade import was_hosted

SETTINGS_THAT_NAME_A_RUN = {"run": ("output", "start_from"), "check": ("output", "start_from"), "score": ("replies",)}
"""For each command, the settings that may name an earlier run, in the order in which they are tried.

`output` names a run to resume, `start_from` a run to fork, and `replies` a run whose replies are scored again.
"""
NOT_INHERITED = ("output", "start_from", "replies")
SECTIONS_OF_AN_ALGORITHM = ("advantage", "loss", "kl", "overlong")
"""The sections whose defaults depend on `algo`. The defaults of `batch` do too, except for the `BATCH_SIZES`."""
BATCH_SIZES = ("prompts", "group_size")
KEPT_READ_OPTIONS = ("typed_cells", "skip_totals", "revisions")
"""The settings under `data` that say how files are read, and that a resumed or forked run keeps."""


def find_earlier_run(given: SettingsTree, command: str) -> StoredCommand | None:
    """Returns the run that the command resumes, forks or scores again, if any.

    `given` has the top-level settings that the user gave this command.
    """
    for key in SETTINGS_THAT_NAME_A_RUN.get(command, ()):
        value = given.get(key)
        if not isinstance(value, str) or not value:
            continue
        if key == "output":
            folder = value
        else:
            folder, _step = parse_run_and_step(value)
        # `start_from` must name a run, while `output` may be a new folder and `replies` a plain file.
        if key == "start_from" or stored_settings(folder):
            return SavedRun.open(folder).stored_command()
    return None


def inherited_settings(run: StoredCommand, given: SettingsTree, command: str) -> SettingsTree:
    """Returns the settings that the earlier run's user gave, and that this command inherits.

    `given` has this command's top-level settings. A resume that names a task inherits nothing, as it repeats a whole
    command.
    """
    is_fork = bool(given.get("start_from"))
    if command != "score" and given.get("task") and not is_fork:
        return {}
    inherited = {key: value for key, value in run.user_settings().items() if key not in NOT_INHERITED}
    if is_fork:  # A fork is a new run, which needs a name of its own in Weights & Biases.
        inherited.get("wandb", {}).pop("name", None)
    if run.user_settings_include_defaults and given.get("algo", inherited["algo"]) != inherited["algo"]:
        return _without_defaults_of_algorithm(inherited)
    return inherited


def _without_defaults_of_algorithm(settings: SettingsTree) -> SettingsTree:
    """Returns the settings without the old algorithm's defaults, which would override those of the new algorithm."""
    remaining = {key: value for key, value in settings.items() if key not in SECTIONS_OF_AN_ALGORITHM}
    remaining["batch"] = {key: settings["batch"][key] for key in BATCH_SIZES}
    return remaining


def merge_over_inherited(inherited: SettingsTree, asked: SettingsTree) -> SettingsTree:
    """Returns this command's settings, `asked`, laid over the `inherited` ones.

    An inherited setting that conflicts with an asked one is unset, as `epochs` is by `steps`. A new `data.train` would
    unset `data.eval` too, but the inherited `data.eval` is put back, so that the two runs can be compared.
    """
    combined = merge_unsetting_conflicts(inherited, asked)
    inherited_eval = inherited.get("data", {}).get("eval")
    if inherited_eval and "eval" not in asked.get("data", {}):
        combined["data"]["eval"] = inherited_eval
    return combined


def is_same_task(task: str, other_task: str) -> bool:
    """Returns whether two values of `task` name the same task. Folders are ignored, as a task's file may have moved."""
    return Path(task).name == Path(other_task).name


def run_owning_config_file(file: str) -> StoredCommand | None:
    """Returns the run to which `file` belongs if it is a run's config.yaml, and otherwise None."""
    path = Path(file).expanduser()
    if path.name == SETTINGS_FILE and stored_settings(str(path.parent)):
        return SavedRun.open(path.parent).stored_command()
    return None


def check_no_text_was_masked(run: StoredCommand, asked: SettingsTree, typed: SettingsTree) -> None:
    """Raises if `asked` has a text from `run` that was stored with a mask in it, and so is no longer the original.

    An older release masked whatever looked like a secret, even a URL within a prompt. `typed` has the settings that the
    user gave to this very command. Those did not come from `run`, and are not checked.
    """
    if run.masks_only_secrets:
        return
    typed_leaves = setting_leaves(typed, Settings)
    for leaf in setting_leaves(asked, Settings):
        if holds_a_mask(leaf.value) and leaf not in typed_leaves:
            raise UsageError(f"{leaf.key} was stored with {SECRET_MASK} in place of some of its text. Give it again.")


def defaults_as_in_run(defaults: SettingsTree, run: StoredCommand) -> SettingsTree:
    """Returns a built-in task's `defaults` with the values that they had in `run`.

    A task's defaults may change from release to release, and a run must go on as it began. Under the key `when` are
    further defaults, each for a case such as "algo=sft". They get the run's values in the same way.
    """
    asked = {} if run.user_settings_include_defaults else run.user_settings()
    layers_by_case = {}
    for case, layer in defaults.get("when", {}).items():
        layers_by_case[case] = _with_stored_values(layer, run.settings, asked)
    run_defaults = _with_stored_values(defaults, run.settings, asked)
    for key in ("steps", "epochs"):  # These keep this release's defaults, as a resume may extend a run.
        if key in defaults:
            run_defaults[key] = defaults[key]
    run_defaults["when"] = layers_by_case
    return run_defaults


def _with_stored_values(defaults: SettingsTree, stored: SettingsTree, asked: Any) -> SettingsTree:
    """Returns `defaults` with each value replaced by the run's `stored` one. Keys that the run lacked are dropped.

    `asked` is what the run's user gave in the same section.
    """
    if not isinstance(asked, dict):
        asked = {}
    values = {}
    for key, default in defaults.items():
        if key not in stored:
            continue
        is_file = isinstance(default, str) and Path(default).is_absolute()
        if isinstance(default, dict) and isinstance(stored[key], dict):
            values[key] = _with_stored_values(default, stored[key], asked.get(key))
        elif is_file or key in asked:  # The task's files may have moved, and a value that the user set was no default.
            values[key] = default
        else:
            values[key] = stored[key]
    return values


def settings_kept_from_run(stored: SettingsTree, settings: Settings, user: SettingsTree) -> SettingsTree:
    """Returns the settings that a resumed or forked run keeps from `stored`, whatever today's defaults are.

    The run keeps how its rows were read, whether it trains the routers of a mixture of experts, and its hub commits
    (`revisions`). Under a GPU profile it also keeps its models and their context lengths, because a new release may
    have other defaults for those.
    `settings` are this command's settings, resolved without the values that are kept.
    """
    models = {}
    for name, stored_model in stored.get("models", {}).items():
        is_still_hosted = name in settings.models and settings.models[name].is_hosted
        if not (was_hosted(stored_model) and is_still_hosted):
            continue
        kept_options = {"revisions": stored_model.get("revisions", {}), "train_routers": stored_model["train_routers"]}
        # NAME@start is a copy of the policy NAME from before RL, and takes its path and length from that policy.
        follows_its_policy = name.endswith(START_SUFFIX)
        if settings.profile != "cpu" and not follows_its_policy:
            kept_options["max_model_len"] = stored_model.get("max_model_len")
            if not _names_model(user, name):
                kept_options["path"] = stored_model["path"]
        models[name] = kept_options
    read_options = {key: stored["data"][key] for key in KEPT_READ_OPTIONS}
    return {"data": read_options, "models": models}


def _names_model(user: SettingsTree, name: str) -> bool:
    """Returns whether the user says where the model `name` comes from, as with its `path` or its `url`."""
    user_model = user.get("models", {}).get(name, {})
    return any(user_model.get(key) for key in MODEL_ORIGIN_SETTINGS)
