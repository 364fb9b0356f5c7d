"""Layers of defaults and the user's own choices, resolved into checked settings."""

import difflib
import os
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from raylrl.config.models import START
from raylrl.config.overrides import Tree, merge, read_yaml
from raylrl.config.settings import Settings
from raylrl.errors import UsageError, did_you_mean

S = TypeVar("S", bound=Settings)

GPUS_NEEDED = {"paper": 8, "gpu": 1, "cpu": 0}
SOURCES = ("path", "url", "alias")
SHAPES_REPLIES = (
    "sampling",
    "chat_template",
    "chat_template_kwargs",
    "response_template",
    "special_tokens",
    "revisions",
    "dtype",
    "quantization",
    "engine",
    "max_model_len",
)


def named_profile(asked: object) -> str | None:
    profile = str(asked or os.environ.get("RAYLRL_PROFILE") or "")
    if profile and profile not in GPUS_NEEDED:
        raise UsageError(f'Unknown profile "{profile}". {did_you_mean(profile, GPUS_NEEDED)}')
    return profile or None


def largest_profile(gpus: float) -> str:
    return next(name for name, needed in GPUS_NEEDED.items() if gpus >= needed)


def read_profile(file: Path, profile: str) -> Tree:
    sections = read_yaml(file)
    below = read_profile(file.parent / sections["extends"], profile) if "extends" in sections else {}
    layer = reduce(overlay, (sections.get(name) or {} for name in ("all", profile)), below)
    return dict(_beside(file, layer))


def _beside(file: Path, value: Any) -> Any:
    """A value that begins with "./" names a file beside this one."""
    if isinstance(value, dict):
        return {key: _beside(file, it) for key, it in value.items()}
    return str((file.parent / value).resolve()) if isinstance(value, str) and value.startswith("./") else value


def layered(
    profile: str, task_layer: Tree, user: Tree, command: str, *, policies: Sequence[str], others: Sequence[str]
) -> Tree:
    """`policies` and `others` are the trained and the frozen models that the task names."""
    base = read_yaml(Path(__file__).with_name("profiles.yaml"))[profile]
    each_model = base.pop("each_model")
    each_policy = merge(each_model, base.pop("each_policy"), {"cpu_share": 1 / len(policies)})
    asked = _models_in(user)
    declared = [*policies, *others, *_models_in(task_layer)]
    _check_model_names(asked, declared)
    base["models"] = {name: each_policy if name in policies else each_model for name in [*declared, *asked]}

    layers = _over_the_profile(task_layer, user, command)
    tree = reduce(overlay, layers, base)
    for name in (it for it in policies if it + START in declared):
        tree = merge(tree, {"models": {name + START: _start_of(name, tree, reduce(overlay, layers))}})
    for model in tree["models"].values():
        learner = model.get("learner")
        if isinstance(learner, dict) and learner.get("gpus") and learner.get("offload") is True:
            learner.setdefault("zero", 3)  # Offload needs a stage, and this is the one that a plan would choose.
        if isinstance(learner, dict) and learner.get("sequence_parallel"):
            learner.setdefault("workers", learner["sequence_parallel"])
    return tree | {"profile": profile}


def pinned_models(task_layer: Tree, user: Tree, command: str) -> Tree:
    """What the task and the user set for each model. A plan chooses only sizes that are not among these."""
    return _models_in(reduce(overlay, _over_the_profile(task_layer, user, command)))


def _over_the_profile(task_layer: Tree, user: Tree, command: str) -> list[Tree]:
    own_algo = task_layer.get("algo") or "grpo"
    algo = str(user.get("algo") or own_algo)
    algo_layer = read_yaml(Path(__file__).with_name("algorithms.yaml")).get(algo, {})
    task_layer, cases = _without(task_layer, "when"), task_layer.get("when", {})
    case_layers = [cases.get(case, {}) for case in (f"algo={algo}", f"command={command}")]
    # A task's defaults adjust its own algorithm. They must not undo another that the user asks for.
    defaults = [algo_layer, task_layer] if algo == own_algo else [task_layer, algo_layer]
    return [*defaults, *case_layers, user]


def resolve(schema: type[S], tree: Tree, policies: Sequence[str]) -> S:
    _check_models(settings := validated(schema, tree), policies)
    return settings


def validated(schema: type[S], tree: Tree) -> S:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UsageError("\n".join(map(describe_fault, error.errors()))) from None


def _start_of(name: str, tree: Tree, asked: Tree) -> Tree:
    """A frozen copy of a policy, but for what is `asked` of it. Its hardware is that of any frozen model."""
    own, policy = _models_in(asked).get(name + START, {}), tree["models"][name]
    inherited = SHAPES_REPLIES if any(map(own.get, SOURCES)) else (*SHAPES_REPLIES, "path", "adapter")
    return merge({key: policy[key] for key in inherited if key in policy}, own)


def _without(tree: Tree, key: str) -> Tree:
    return {name: value for name, value in tree.items() if name != key}


def _models_in(layer: Tree) -> Tree:
    models = layer.get("models", {})
    if not isinstance(models, dict) or not all(isinstance(model, dict) for model in models.values()):
        raise UsageError("A model is set by its fields, such as models.policy.path=NAME.")
    return models


def overlay(below: Tree, layer: Tree) -> Tree:
    """`layer` over `below`, less what makes no sense beside it."""
    if "steps" in layer or "epochs" in layer:
        below = below | {"steps": None, "epochs": None}
    if isinstance(layer.get("warmup"), dict) and layer["warmup"].keys() & {"steps", "epochs"}:
        below = merge(below, {"warmup": {"steps": 0, "epochs": 0}})
    if isinstance(layer.get("data"), dict) and "train" in layer["data"]:
        earlier = below["data"] if isinstance(below.get("data"), dict) else {}
        changes_a_mixture = all(isinstance(it.get("train"), dict) for it in (layer["data"], earlier))
        if earlier.get("eval") and not changes_a_mixture:
            below = merge(below, {"data": {"eval": None}})
    if isinstance(layer.get("data"), dict) and "on_bad_row" in layer["data"]:
        below = merge(below, {"data": {"on_long_row": None}})
    for name, model in _models_in(layer).items():
        if model.get("url") and not _models_in(below).get(name, {}).get("url"):
            # What a profile would host is not what that server serves.
            below = merge(below, {"models": {name: {"path": None}}})
        if model.get("url") or model.get("path"):
            below = merge(below, {"models": {name: {"alias": None}}})
    return merge(below, layer)


def _check_model_names(asked: Tree, declared: list[str]) -> None:
    for name, model in asked.items():
        if name in declared:
            continue
        # A user may bring a model of their own, such as "critic" or "judge_2". "polcy" is a slip.
        near = difflib.get_close_matches(name.lower(), declared, n=1, cutoff=0.75)
        is_slip = bool(near) and not name.startswith((f"{near[0]}_", *(f"{near[0]}{digit}" for digit in range(10))))
        if is_slip or not any(model.get(source) for source in SOURCES):
            known = {f"models.{known}" for known in declared}
            raise UsageError(f"Unknown model models.{name}. {did_you_mean(f'models.{name}', known)}")


def describe_fault(fault: Any) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "value_error":
        return f"{key or 'Settings'}: {fault['ctx']['error']}."
    if fault["type"] == "missing":
        return f"{key} is required."
    return f"{key} is {fault['input']!r}; {fault['msg'].replace('Input', 'it', 1)}."


def _check_models(settings: Settings, policies: Sequence[str]) -> None:
    for name, model in settings.models.items():
        key = f"models.{name}"
        if model.alias and (not settings.has_model(model.alias) or settings.models[model.alias].alias):
            targets = [other for other, it in settings.models.items() if it.is_set and not it.alias]
            raise UsageError(f'{key}.alias is "{model.alias}". {did_you_mean(model.alias, targets)}')
        if not model.is_hosted:
            continue
        if model.tensor_parallel > 1 and (model.engine_name != "vllm" or 0 < model.gpus < 1):
            raise UsageError(f"{key}.tensor_parallel needs {key}.engine=vllm, on whole GPUs ({key}.gpus=1).")
        if name in policies and model.learner.workers > 1 and 0 < model.learner.gpus < 1:
            raise UsageError(f"Several learner workers cannot share GPUs. Set {key}.learner.gpus=1.")
        if name in policies:
            try:
                model.sampling.changed(settings.eval.sampling.given())
            except ValidationError as error:
                raise UsageError(f"eval.sampling does not fit {key}.sampling: {error.errors()[0]['msg']}.") from None
