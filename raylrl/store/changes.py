"""Which settings may differ when a run resumes: where it runs, for how long, and how hard it is pushed."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from raylrl.config.secrets import MASK, without_secrets
from raylrl.errors import UsageError
from raylrl.store.checkpoints import Checkpoint

RUN_SETTINGS = (
    "steps epochs staleness colocate deterministic on_judge_failure judge_outage_* batch.group_size batch.passes "
    "batch.minibatches batch.refills batch.drop_flat batch.max_empty_steps retire.* distill.* advantage.* overlong.* "
    "loss.* kl.* ppo.* sandbox.* eval.* data.eval.*.max_rows sync.* checkpoint.every checkpoint.keep recovery.* "
    "guards.* budget.* rollout.* cluster.* timeouts.* timeline wandb.* *_timeout_s"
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
OF_THE_WEIGHTS = ("path", "adapter", "special_tokens.*", "quantization", "train_routers", "lora.*")
FOLDER_OF_A_FUNCTION = re.compile(r"[^'\",]*/(?=[^/]+\.(py|pickle):)")
# A resume may change these, but not the first ones to 0, nor the second ones from 0. At 0, a run has no held-out rows,
# no checkpoints, or no KL reference.
CANNOT_TURN_OFF, CANNOT_TURN_ON = ("eval.every", "checkpoint.every"), ("eval.every", "kl.coef")


def allowed_changes(checkpoint: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> list[str]:
    """A phrase for each setting that has changed. Raises if one of them may not."""
    allowed, refused = list[str](), list[str]()
    for key, before, now in differences(without_secrets(checkpoint.settings), settings):
        has_only_moved = _without_folders(before) == _without_folders(now)
        if not (has_only_moved or _matches(key, PATHS) or (key in checkpoint.inputs and key in inputs)):
            is_switched = (key in CANNOT_TURN_OFF and not now) or (key in CANNOT_TURN_ON and not before)
            is_allowed = _matches(key, MAY_CHANGE) and not is_switched
            (allowed if is_allowed else refused).append(f"{key} was {_shown(before)}, and is now {_shown(now)}")
    for key in (it for it in checkpoint.inputs | inputs if checkpoint.inputs.get(it) != inputs.get(it)):
        what = f"was {checkpoint.inputs[key]}" if key == "task" else "does not give what it gave before"
        refused.append(f"{key} {what}")
    if refused:
        raise UsageError(
            f"This output holds a run that cannot resume with these settings: {'; '.join(refused)}. "
            "Give it the settings in its config.yaml, or choose another output, where start_from can fork it."
        )
    return allowed


def check_same_models(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> None:
    """A fork may change any setting but those of the weights that it starts from."""
    keys = ["warmup.separate", *(f"models.{name}.{it}" for name in parent.policies for it in OF_THE_WEIGHTS)]
    refused = [
        f"{key} was {_shown(before)}, and is now {_shown(now)}"
        for key, before, now in differences(without_secrets(parent.settings), settings)
        if _matches(key, keys) and not (key in parent.inputs and key in inputs)
    ]
    refused += [f"{key} holds other weights" for key in keys if inputs.get(key, "") != parent.inputs.get(key, "") != ""]
    refused += [f"it has no {name}" for name in parent.policies if name not in settings["models"]]
    if settings["algo"] == "ppo" != parent.settings["algo"]:
        refused.append("it has no value head for algo=ppo")
    if refused:
        raise UsageError(
            f"start_from cannot take this checkpoint: {'; '.join(refused)}. To start from its weights alone, give what "
            "`raylrl export` makes of it as the model's path."
        )


def differences(before: dict[str, Any], now: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """A setting that only one release has is no difference. An entry of a table that the user fills is one."""
    is_table = prefix == "models." or prefix.endswith(
        ("_kwargs.", "extra_body.", "labels.", "columns.", "roles.", "deepspeed.", "special_tokens.")
    )
    is_table |= bool(re.fullmatch(r"data\.(train|eval)\.[^.]+\.", prefix))
    for name in before | now if is_table else (it for it in before if it in now):
        old, new = before.get(name), now.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new, f"{prefix}{name}.")
        elif old not in (new, MASK):  # What was masked when it was stored cannot be compared.
            yield f"{prefix}{name}", old, new


def _without_folders(value: Any) -> str:
    """A function's file may move, as its code is not compared either."""
    return FOLDER_OF_A_FUNCTION.sub("", repr(value))


def _matches(key: str, patterns: tuple[str, ...] | list[str]) -> bool:
    return any(fnmatchcase(key, it) for it in patterns)


def _shown(value: Any) -> str:
    return "unset" if value is None else "set" if isinstance(value, dict) else str(value)
