"""Which settings may differ when a run resumes: where it runs, for how long, and how hard it is pushed."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from raylrl.config.data import EVAL, TRAIN
from raylrl.config.secrets import MASK, MASKS, holds_a_mask, without_password
from raylrl.errors import UsageError
from raylrl.models.digests import SAMPLED_WEIGHTS, TEMPLATE
from raylrl.store.checkpoints import Checkpoint
from raylrl.store.inputs import OF, TEXT, changed_in_model, content_and_count, has_only_moved, parts_of

RUN_SETTINGS = (
    "steps epochs staleness colocate deterministic on_judge_failure judge_outage_* batch.group_size batch.passes "
    "batch.minibatches batch.refills batch.drop_flat batch.max_empty_steps retire.* distill.* advantage.* overlong.* "
    "loss.* kl.* ppo.* sandbox.* eval.* data.eval.*.max_rows sync.* checkpoint.every checkpoint.keep recovery.* "
    "guards.* budget.* rollout.* cluster.* timeouts.* timeline wandb.* *_timeout_s "
    "data.on_bad_row data.on_long_row"
)
MODEL_SETTINGS = (
    "sampling.* attempts replicas cpus accelerator labels* engine engine_kwargs* gpus cpu_share tensor_parallel dtype "
    "max_model_len gpu_memory_utilization max_gpu_memory_gb merge_folder url api_key_env concurrency *_per_minute "
    "structured_output timeout_s retries lr lr_* betas weight_decay max_grad_norm learner.*"
)
MAY_CHANGE = [*RUN_SETTINGS.split(), *(f"models.*.{it}" for it in MODEL_SETTINGS.split())]
# Files move from job to job. What they hold is compared, as the checkpoint's `inputs`. So is a model that is on disk.
PATHS = (
    "output",
    "verdicts",
    "task",
    "data.train",
    "data.eval",
    "data.*.*.path",
    "start_from",
    "data.encoding",
    "data.typed_cells",
    "data.skip_totals",
    "prompts.*",
)
# What decides which tensors a checkpoint holds, and what they are added to.
OF_THE_WEIGHTS = ("path", "adapter", "revisions.*", "special_tokens.*", "quantization", "train_routers", "lora.*")
# A resume may change these, but not the first ones to 0, nor the second ones from 0. At 0, a run has no held-out rows,
# no checkpoints, or no KL reference.
CANNOT_TURN_OFF, CANNOT_TURN_ON = ("eval.every", "checkpoint.every"), ("eval.every", "kl.coef")


def allowed_changes(checkpoint: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> list[str]:
    """A phrase for each setting that has changed. Raises if one of them may not."""
    allowed, refused = list[str](), list[str]()
    for key, before, now in differences(checkpoint.settings, settings):
        is_compared_by_content = _matches(key, PATHS) or _both_have(key, checkpoint.inputs, inputs)
        if is_compared_by_content or has_only_moved(key, before, inputs):
            continue
        is_switched = (key in CANNOT_TURN_OFF and not now) or (key in CANNOT_TURN_ON and not before)
        is_allowed = _matches(key, MAY_CHANGE) and not is_switched
        (allowed if is_allowed else refused).append(f"{key} was {_shown(before)}, and is now {_shown(now)}")
    refused += _changed_inputs(checkpoint, inputs)
    for name in settings["models"]:
        refused += _phrases(name, changed_in_model(name, checkpoint.inputs, inputs))
    if refused:
        raise UsageError(
            f"This output holds a run that cannot resume with these settings: {'; '.join(refused)}. "
            "Give it the settings in its config.yaml, or choose another output, where start_from can fork it."
        )
    return allowed


def check_same_models(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> None:
    """A fork may change any setting but those of the weights that it starts from.

    It may name another chat template. But the one that it inherits must be as it was.
    """
    keys = ["warmup.separate"]
    for name in parent.policies:
        keys += [f"models.{name}.{setting}" for setting in OF_THE_WEIGHTS]
    refused = []
    for key, before, now in differences(parent.settings, settings):
        if _matches(key, keys) and not _both_have(key, parent.inputs, inputs):
            refused.append(f"{key} was {_shown(before)}, and is now {_shown(now)}")
    for name in parent.policies:
        if name not in settings["models"]:
            refused.append(f"it has no {name}")
            continue
        changed = changed_in_model(name, parent.inputs, inputs)
        if parent.settings["models"][name].get("chat_template") != settings["models"][name]["chat_template"]:
            changed = [part for part in changed if part != TEMPLATE]
        refused += _phrases(name, changed)
    if settings["algo"] == "ppo" != parent.settings["algo"]:
        refused.append("it has no value head for algo=ppo")
    if refused:
        raise UsageError(
            f"start_from cannot take this checkpoint: {'; '.join(refused)}. Give the model that it was trained with. "
            "To start from its weights alone, give what `raylrl export` makes of it as the model's path."
        )


def differences(before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """A setting that only one release has is no difference. An entry of a table that the user fills is one."""
    is_table = prefix == "models." or prefix.endswith(
        ("_kwargs.", "extra_body.", "labels.", "columns.", "roles.", "deepspeed.", "special_tokens.")
    )
    is_table |= bool(re.fullmatch(r"data\.(train|eval)\.[^.]+\.", prefix))
    for name in before | now:
        if not is_table and not (name in before and name in now):
            continue
        old, new = before.get(name), now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new, f"{prefix}{name}.")
        elif not _is_same(old, new):
            yield f"{prefix}{name}", old, new


def _is_same(old: Any, new: Any) -> bool:
    """What was masked cannot be compared, and each release has masked by rules of its own."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_is_same(old[key], new[key]) for key in old)
    if old in MASKS or (new == MASK and old is not None):
        return True
    if holds_a_mask(old) or holds_a_mask(new):
        return without_password(str(old)) == without_password(str(new))
    return bool(old == new)


def _both_have(key: str, before: dict[str, str], now: dict[str, str]) -> bool:
    """Whether what the setting `key` names can be compared by its content, wherever it lies."""
    if key in before and key in now:
        return True
    model, _, setting = key.rpartition(".")
    if setting == "path":
        return SAMPLED_WEIGHTS in parts_of(model, before).keys() & parts_of(model, now).keys()
    return TEXT in parts_of(key, before).keys() & parts_of(key, now).keys()


def _changed_inputs(checkpoint: Checkpoint, now: dict[str, str]) -> Iterator[str]:
    """A phrase for each of the task, the rows and the prompts that is not as it was."""
    before = checkpoint.inputs
    for key in before | now:
        old, new = before.get(key, ""), now.get(key, "")
        if checkpoint.state.is_from_earlier_release and key.startswith((TRAIN, EVAL)):
            old, new = content_and_count(old)[0], content_and_count(new)[0]
        if old == new:
            continue
        part, _, setting = key.rpartition(OF)
        if key == "task":
            yield f"task was {before[key]}"
        elif not key.startswith("models.") and (not part or (part == TEXT and key in before)):
            yield f"{setting} does not give what it gave before"


def _phrases(name: str, changed_parts: list[str]) -> list[str]:
    if not changed_parts:
        return []
    return [f"models.{name}.path does not give the {' and the '.join(changed_parts)} that the run had"]


def _matches(key: str, patterns: tuple[str, ...] | list[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _shown(value: Any) -> str:
    return "unset" if value is None else "set" if isinstance(value, dict) else str(value)
