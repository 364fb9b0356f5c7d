"""Lays the user's settings over the layers of defaults, and checks the result.

A *layer* is a nested dictionary of unchecked settings. From the bottom up, the layers are:

1. the *profile* (cpu, gpu or paper) in profiles.yaml, which holds the defaults for one size of hardware;
2. the algorithm's defaults in algorithms.yaml;
3. the task's defaults (if the user chooses another algorithm than the task's, 2 and 3 change places);
4. the task's defaults for special cases, which it lists under `when`, as "algo=sft" or "command=eval";
5. what the user gave.

A *task* is the code that defines a run's prompts and rewards. A *policy* is a model that RL trains, and its *learner*
is the group of processes that trains it. The other models, such as judges, are *frozen*. A model is *hosted* if raylrl
loads its weights, and is an *alias* if another of the run's models answers for it.
"""

import difflib
import os
import string
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from raylrl.config.models import START_SUFFIX, ModelSettings
from raylrl.config.overrides import SettingsTree, deep_merge, read_settings_yaml
from raylrl.config.settings import Settings
from raylrl.config.traits import Trait, fields_with_trait
from raylrl.errors import UsageError, did_you_mean

SettingsType = TypeVar("SettingsType", bound=Settings)

PROFILES_FILE = Path(__file__).with_name("profiles.yaml")
ALGORITHMS_FILE = Path(__file__).with_name("algorithms.yaml")
GPUS_NEEDED_BY_PROFILE = {"paper": 8, "gpu": 1, "cpu": 0}  # By profile, from the largest to the smallest.
MODEL_ORIGIN_SETTINGS = ("path", "url", "alias")  # A model needs one of these.
MISSPELLING_SIMILARITY = 0.75  # A model's name that is this similar to a declared one is taken for a misspelling.
ZERO_STAGE_FOR_OFFLOAD = 3


def requested_profile(asked: object) -> str | None:
    """Returns the profile that the user `asked` for, or else the one in $RAYLRL_PROFILE, or else None."""
    profile = str(asked or os.environ.get("RAYLRL_PROFILE") or "")
    if not profile:
        return None
    if profile not in GPUS_NEEDED_BY_PROFILE:
        raise UsageError(f'Unknown profile "{profile}". {did_you_mean(profile, GPUS_NEEDED_BY_PROFILE)}')
    return profile


def largest_profile_that_fits(gpus: float) -> str:
    """Returns the largest profile for which this many GPUs are enough."""
    return next(profile for profile, needed in GPUS_NEEDED_BY_PROFILE.items() if gpus >= needed)


def read_profile_defaults(file: Path, profile: str) -> SettingsTree:
    """Returns the defaults that a task's file of profiles gives for `profile`.

    The file's section for that profile overrides its section `all`. Both override any file that `extends` names.
    """
    sections = read_settings_yaml(file)
    defaults: SettingsTree = {}
    if "extends" in sections:
        defaults = read_profile_defaults(file.parent / sections["extends"], profile)
    for section_name in ("all", profile):
        defaults = merge_unsetting_conflicts(defaults, sections.get(section_name) or {})
    return dict(_with_paths_resolved(defaults, file.parent))


def _with_paths_resolved(value: Any, folder: Path) -> Any:
    """Returns `value` with each text in it that begins with "./" replaced by that file's absolute path in `folder`."""
    if isinstance(value, dict):
        return {key: _with_paths_resolved(inner, folder) for key, inner in value.items()}
    if isinstance(value, str) and value.startswith("./"):
        return str((folder / value).resolve())
    return value


def merge_over_defaults(
    profile: str,
    task_layer: SettingsTree,
    user: SettingsTree,
    command: str,
    *,
    policies: Sequence[str],
    frozen_models: Sequence[str],
) -> SettingsTree:
    """Returns all the layers merged into one tree, whose values are yet to be checked.

    `policies` and `frozen_models` are the names of the trained and of the frozen models that the task declares.
    """
    user_models = _models_in(user)
    declared_models = [*policies, *frozen_models, *_models_in(task_layer)]
    _check_model_names(user_models, declared_models)

    profile_layer = _profile_layer(profile, model_names=[*declared_models, *user_models], policies=policies)
    upper_layers = _layers_over_the_profile(task_layer, user, command)
    tree = reduce(merge_unsetting_conflicts, upper_layers, profile_layer)

    for policy in policies:
        start_name = policy + START_SUFFIX  # Such as "policy@start", a frozen copy of the policy from before RL.
        if start_name in declared_models:
            settings_over_profile = reduce(merge_unsetting_conflicts, upper_layers)
            set_for_start = _models_in(settings_over_profile).get(start_name, {})
            start_model = _start_model(tree["models"][policy], set_for_start)
            tree = deep_merge(tree, {"models": {start_name: start_model}})

    for model in tree["models"].values():
        learner = model.get("learner")
        if isinstance(learner, dict):
            _add_implied_defaults(learner)
    return tree | {"profile": profile}


def _profile_layer(profile: str, model_names: Sequence[str], policies: Sequence[str]) -> SettingsTree:
    """Returns the profile's defaults, with an entry under `models` for each of `model_names`.

    In profiles.yaml, `each_model` holds the defaults of every model, and `each_policy` those that a policy gets too.
    """
    layer: SettingsTree = read_settings_yaml(PROFILES_FILE)[profile]
    model_defaults = layer.pop("each_model")
    equal_share_of_cores = {"cpu_share": 1 / len(policies)}
    policy_defaults = deep_merge(model_defaults, layer.pop("each_policy"), equal_share_of_cores)
    layer["models"] = {}
    for name in model_names:
        layer["models"][name] = policy_defaults if name in policies else model_defaults
    return layer


def _layers_over_the_profile(task_layer: SettingsTree, user: SettingsTree, command: str) -> list[SettingsTree]:
    """Returns the layers of the algorithm, the task and the user, from the bottom up."""
    task_algo = task_layer.get("algo") or "grpo"
    algo = str(user.get("algo") or task_algo)
    algo_layer = read_settings_yaml(ALGORITHMS_FILE).get(algo, {})

    general_layer = dict(task_layer)
    cases = general_layer.pop("when", {})
    case_layers = [cases.get(f"algo={algo}", {}), cases.get(f"command={command}", {})]

    # A task's defaults are tuned for the task's own algorithm. If the user chooses another algorithm, its defaults win.
    if algo == task_algo:
        return [algo_layer, general_layer, *case_layers, user]
    return [general_layer, algo_layer, *case_layers, user]


def _start_model(policy: SettingsTree, set_for_start: SettingsTree) -> SettingsTree:
    """Returns the settings of `NAME@start`, the frozen copy of a policy from before RL.

    The copy inherits the policy's weights and each setting that affects its replies, but no hardware settings.
    `set_for_start` is what the task and the user set for the copy itself, and overrides what it inherits.
    """
    inherited_names = fields_with_trait(Trait.AFFECTS_REPLIES, ModelSettings)
    if not _has_an_origin(set_for_start):
        inherited_names += ["path", "adapter"]
    inherited = {name: policy[name] for name in inherited_names if name in policy}
    return deep_merge(inherited, set_for_start)


def _add_implied_defaults(learner: SettingsTree) -> None:
    """Adds to a model's `learner` settings, in place, the defaults that follow from its other settings."""
    if learner.get("gpus") and learner.get("offload") is True:
        # Offload needs a ZeRO stage. raylrl's memory planner would choose this same stage.
        learner.setdefault("zero", ZERO_STAGE_FOR_OFFLOAD)
    if learner.get("sequence_parallel"):
        learner.setdefault("workers", learner["sequence_parallel"])


def explicit_model_settings(task_layer: SettingsTree, user: SettingsTree, command: str) -> SettingsTree:
    """Returns what the task and the user set for each model, without the profile's defaults.

    The memory planner, which chooses sizes such as the number of GPUs, never changes these settings.
    """
    upper_layers = _layers_over_the_profile(task_layer, user, command)
    return _models_in(reduce(merge_unsetting_conflicts, upper_layers))


def merge_unsetting_conflicts(below: SettingsTree, layer: SettingsTree) -> SettingsTree:
    """Returns `layer` merged over `below`, after unsetting whatever in `below` makes no sense beside `layer`."""
    # `steps` and `epochs` exclude each other, so a layer that gives either one clears both in the layer below.
    if "steps" in layer or "epochs" in layer:
        below = below | {"steps": None, "epochs": None}
    warmup = layer.get("warmup")
    if isinstance(warmup, dict) and ("steps" in warmup or "epochs" in warmup):
        below = deep_merge(below, {"warmup": {"steps": 0, "epochs": 0}})

    data = layer.get("data")
    if isinstance(data, dict) and "train" in data:
        # A new data.train clears the data.eval below it, which belonged to the old training rows. But data.eval stays
        # if both layers have named sources, as in data.train.math, since the layer then only adjusts that mixture.
        data_below = below["data"] if isinstance(below.get("data"), dict) else {}
        changes_a_mixture = isinstance(data["train"], dict) and isinstance(data_below.get("train"), dict)
        if data_below.get("eval") and not changes_a_mixture:
            below = deep_merge(below, {"data": {"eval": None}})
    if isinstance(data, dict) and "on_bad_row" in data:  # This choice is meant for rows that are too long as well.
        below = deep_merge(below, {"data": {"on_long_row": None}})

    for name, model in _models_in(layer).items():
        if model.get("url") and not _models_in(below).get(name, {}).get("url"):
            # Beside a `url`, `path` is the model's name at the server. The `path` below named weights to load instead.
            below = deep_merge(below, {"models": {name: {"path": None}}})
        if model.get("url") or model.get("path"):
            below = deep_merge(below, {"models": {name: {"alias": None}}})
    return deep_merge(below, layer)


def _models_in(layer: SettingsTree) -> SettingsTree:
    """Returns each model's settings in `layer`, by its name. Raises if a model is given as anything but its fields."""
    models = layer.get("models", {})
    if not isinstance(models, dict) or not all(isinstance(model, dict) for model in models.values()):
        raise UsageError("A model is set by its fields, such as models.policy.path=NAME.")
    return models


def _has_an_origin(model: SettingsTree) -> bool:
    return any(model.get(setting) for setting in MODEL_ORIGIN_SETTINGS)


def _check_model_names(user_models: SettingsTree, declared_names: list[str]) -> None:
    """Raises for a model that the task does not declare, unless the user gives it a path, a URL or an alias.

    Even then it raises if the name looks like a misspelling of a declared one.
    """
    for name, model in user_models.items():
        if name in declared_names:
            continue
        if _is_misspelt(name, declared_names) or not _has_an_origin(model):
            known_keys = {f"models.{declared_name}" for declared_name in declared_names}
            raise UsageError(f"Unknown model models.{name}. {did_you_mean(f'models.{name}', known_keys)}")


def _is_misspelt(name: str, declared_names: list[str]) -> bool:
    """Returns whether `name` looks like a typing error for a declared name: "polcy" does, but "judge_2" does not."""
    similar_names = difflib.get_close_matches(name.lower(), declared_names, n=1, cutoff=MISSPELLING_SIMILARITY)
    if not similar_names:
        return False
    nearest = similar_names[0]
    is_a_variant = any(name.startswith(nearest + character) for character in "_" + string.digits)
    return not is_a_variant


def validate_settings_and_models(
    schema: type[SettingsType], tree: SettingsTree, policies: Sequence[str]
) -> SettingsType:
    """Returns the settings that `tree` gives, with each value checked, and the models checked against each other."""
    settings = validate_settings(schema, tree)
    for name, model in settings.models.items():
        _check_alias(name, model, settings)
        if not model.is_hosted:
            continue
        _check_tensor_parallel(name, model)
        if name in policies:
            _check_policy(name, model, settings)
    return settings


def validate_settings(schema: type[SettingsType], tree: SettingsTree) -> SettingsType:
    """Returns `tree` as an instance of `schema`. Raises a `UsageError` that has a line for each invalid value."""
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        lines = [describe_validation_error(fault) for fault in error.errors()]
        raise UsageError("\n".join(lines)) from None


def describe_validation_error(fault: Any) -> str:
    """Returns one of the `errors()` of a pydantic `ValidationError` as a sentence that names the setting."""
    key = ".".join(str(name) for name in fault["loc"])
    if fault["type"] == "value_error":  # One of our own validators raised it.
        return f"{key or 'Settings'}: {fault['ctx']['error']}."
    if fault["type"] == "missing":
        return f"{key} is required."
    expectation = fault["msg"].replace("Input", "it", 1)  # pydantic writes "Input should be ...".
    return f"{key} is {fault['input']!r}; {expectation}."


def _check_alias(name: str, model: ModelSettings, settings: Settings) -> None:
    """Raises if the model is an alias of one that is not set, or of another alias."""
    if not model.alias:
        return
    valid_targets = [other_name for other_name, other in settings.models.items() if other.is_set and not other.alias]
    if model.alias not in valid_targets:
        raise UsageError(f'models.{name}.alias is "{model.alias}". {did_you_mean(model.alias, valid_targets)}')


def _check_tensor_parallel(name: str, model: ModelSettings) -> None:
    key = f"models.{name}"
    has_part_of_a_gpu = 0 < model.gpus < 1
    if model.tensor_parallel > 1 and (model.engine_name != "vllm" or has_part_of_a_gpu):
        raise UsageError(f"{key}.tensor_parallel needs {key}.engine=vllm, on whole GPUs ({key}.gpus=1).")


def _check_policy(name: str, model: ModelSettings, settings: Settings) -> None:
    key = f"models.{name}"
    if model.learner.workers > 1 and 0 < model.learner.gpus < 1:
        raise UsageError(f"Several learner workers cannot share GPUs. Set {key}.learner.gpus=1.")
    overrides_for_evaluation = settings.eval.sampling.non_null_fields()
    try:
        model.sampling.with_changes(overrides_for_evaluation)  # The result is not needed: making it validates it.
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise UsageError(f"eval.sampling does not fit {key}.sampling: {reason}.") from None
