"""Layers of defaults and the user's own choices, resolved into checked settings."""

import difflib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from raylrl.config.overrides import Tree, merge, read_yaml
from raylrl.config.settings import Settings
from raylrl.errors import UsageError, did_you_mean

S = TypeVar("S", bound=Settings)

GPUS_NEEDED = {"paper": 8, "gpu": 1, "cpu": 0}
SOURCES = ("path", "url", "alias")


def choose_profile(asked: object, count_gpus: Callable[[], float]) -> str:
    profile = asked or os.environ.get("RAYLRL_PROFILE")
    if not profile:
        gpus = count_gpus()
        return next(name for name, needed in GPUS_NEEDED.items() if gpus >= needed)
    if str(profile) not in GPUS_NEEDED:
        raise UsageError(f'Unknown profile "{profile}". {did_you_mean(str(profile), GPUS_NEEDED)}')
    return str(profile)


def resolve(
    schema: type[S], profile: str, task_layer: Tree, user: Tree, *, policies: Sequence[str], others: Sequence[str]
) -> S:
    """`policies` and `others` are the trained and the frozen models that the task names."""
    base = read_yaml(Path(__file__).with_name("profiles.yaml"))[profile]
    each_model, each_policy = base.pop("each_model"), base.pop("each_policy")
    asked = _models_in(user)
    declared = [*policies, *others, *_models_in(task_layer)]
    _check_model_names(asked, declared)
    base["models"] = {name: merge(each_model, each_policy if name in policies else {}) for name in [*declared, *asked]}

    tree = base
    for layer in (task_layer, user):
        tree = merge(_without_superseded(tree, layer), layer)
    try:
        settings = schema.model_validate(tree | {"profile": profile})
    except ValidationError as error:
        raise UsageError("\n".join(map(_describe, error.errors()))) from None
    _check_models(settings, policies)
    return settings


def _models_in(layer: Tree) -> Tree:
    models = layer.get("models", {})
    if not isinstance(models, dict) or not all(isinstance(model, dict) for model in models.values()):
        raise UsageError("A model is set by its fields, such as models.policy.path=NAME.")
    return models


def _without_superseded(below: Tree, layer: Tree) -> Tree:
    """Drops the defaults that make no sense beside what `layer` sets."""
    if "steps" in layer or "epochs" in layer:
        below = below | {"steps": None, "epochs": None}
    if isinstance(layer.get("data"), dict) and "train" in layer["data"]:
        below = merge(below, {"data": {"eval": None}})
    for name, model in _models_in(layer).items():
        if model.get("url"):  # What a profile would host is not what that server serves.
            below = merge(below, {"models": {name: {"path": None}}})
    return below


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


def _describe(fault: Any) -> str:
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
