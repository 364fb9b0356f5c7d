"""Why roles do not fit their GPUs: the role, the shortfall, and the settings that could close it."""

import math

from raylrl.cluster.gpu_memory import GB
from raylrl.sizing.memory import estimate_of, fixed_cache_bytes, least_cache_bytes, runtime_bytes
from raylrl.sizing.options import (
    FILLS,
    Capacity,
    beyond_utilization_gb,
    has_pinned_utilization,
    learner_options,
    needed_gb,
    offloaded_gb,
    taken_gb,
    utilization,
    widths,
)
from raylrl.sizing.proposal import Planner, budget_gb, claimed, worker_counts
from raylrl.sizing.roles import Role
from raylrl.sizing.sharing import card_gb, may_share, must_share, packed, shared_options

PLACEMENT_KEYS = ("gpus", "workers", "replicas", "tensor_parallel")


def cache_fault(role: Role) -> str | None:
    """A cache of a size that the user set, with which vLLM would not start on any GPU."""
    if not role.is_vllm or not (fixed := fixed_cache_bytes(role)) or fixed >= (least := least_cache_bytes(role)):
        return None
    return (
        f"The {role} would have {fixed / GB:.2f} GB of cache, and one sequence of {role.context} tokens needs "
        f"{least / GB:.2f}: unset {role.key}.engine_kwargs.kv_cache_memory_bytes, or raise it to {least}, "
        f"or lower {role.key}.max_model_len."
    )


def limit_fault(role: Role, capacity: Capacity) -> str | None:
    """A `max_gpu_memory_gb` that the user set, or kept from an earlier plan, and that the role would run into."""
    limit_gb = role.pinned.get("max_gpu_memory_gb")
    needed = taken_gb(role, capacity) - runtime_bytes(role) / GB
    if not limit_gb or needed <= limit_gb:
        return None
    sizes = "its other sizes" if role.kind == "learner" else f"{role.key}.gpu_memory_utilization or its cache"
    return (
        f"The {role} would reserve {needed:.1f} GB, and {role.key}.max_gpu_memory_gb is {limit_gb:g}. "
        f"Unset or raise that, or lower {sizes}."
    )


def host_fault(role: Role, capacity: Capacity) -> str | None:
    if (gb := offloaded_gb(role, capacity)) <= capacity.host_gb:
        return None
    setting = f"{role.key}.{'offload' if role.model.learner.offload else 'offload_activations'}"
    may_adapt = role.is_policy and not role.shape.is_adapted
    less = f"set models.{role.name}.lora.rank" if may_adapt else f"choose a smaller models.{role.name}.path"
    return (
        f"With {setting}, the {role} would need {gb:.1f} GB of a node's host memory, "
        f"{gb - capacity.host_gb:.1f} more than the {capacity.host_gb:.1f} that it may fill. Use nodes with more "
        f"memory, or GPUs enough for {setting}=false, or {less}."
    )


def refusal(planner: Planner) -> str:
    """The error message for a planner that has no proposal."""
    least, gpus = planner.least[-1], planner.hardware.gpus
    if unfit := [it for it in planner.roles if not least[str(it)]]:
        return " ".join(_too_large(it.sized(gpus=1), planner) for it in unfit)
    if planner.unplaced:
        return f"{planner.unplaced}. If further nodes are yet to join, set cluster.wait_for_nodes=true."
    roles = [it for it in least.values() if it]
    sharing = [it for it in planner.roles if may_share(it)]
    names, crowded = set(map(str, sharing)), _crowded(sharing, planner)
    alone = [it for it in roles if str(it) not in names]
    if crowded and claimed(alone) < gpus and all(map(must_share, sharing)):
        return crowded
    listed = ", ".join(f"{it} {it.processes * it.width * it.gpus:g}" for it in roles)
    fractions, sizes = [it for it in roles if must_share(it)], dict.fromkeys(least, 0.0)
    needed = claimed([it for it in roles if not must_share(it)]) + len(packed(fractions, sizes))
    if fractions and not crowded and (together := claimed(alone) + len(packed(sharing, sizes))) > gpus:
        needed = together  # Memory is no obstacle. The pinned fractions are.
    count = f"The roles need {needed} GPUs ({listed}), {needed - gpus} more than the {gpus} that there are."
    if crowded and claimed(alone) < gpus == 1:
        return f"{count} {crowded}"
    pins = [f"{it.key}.{key}" for it in roles for key in PLACEMENT_KEYS if key in it.pinned]
    largest = max(roles, key=lambda it: (it.processes * it.width, it.shape.parameters))
    gb = largest.processes * largest.width * _leanest_gb(largest)
    advice = f"lower or unset {' or '.join(pins)}, or " * bool(pins) + _advice(largest)
    return f"{count} The {largest} alone would need {gb:.1f} GB. Use more GPUs, or {advice}."


def _too_large(role: Role, planner: Planner) -> str:
    capacity = planner.capacities[str(role)]
    if role.kind == "learner":
        role, allowed = role.sized(workers=worker_counts(role, planner.hardware.gpus)[-1]), capacity.room_gb(FILLS[-1])
        fitting = [it for it in learner_options(role, only_lean=True) if estimate_of(it).gb <= allowed]
        if fitting:
            return str(host_fault(min(fitting, key=lambda it: offloaded_gb(it, capacity)), capacity))
    else:
        role = role.sized(tensor_parallel=widths(role, capacity, planner.hardware)[-1])
        allowed = budget_gb(role, capacity, FILLS[-1])
    gb, limit = _leanest_gb(role), "a plan may fill"
    if role.is_vllm and has_pinned_utilization(role) and not fixed_cache_bytes(role):
        allowed, limit = capacity.card_gb * utilization(role), f"{role.key}.gpu_memory_utilization allows"
        gb -= beyond_utilization_gb(role)
    spread = role.processes if role.kind == "learner" else role.width
    return (
        f"The {role} would need {gb:.1f} GB at the least{f' on each of {spread} GPUs' * (spread > 1)}, "
        f"{gb - allowed:.1f} more than the {allowed:.1f} that {limit} of a GPU's {capacity.card_gb:.3g}. "
        f"Use more or larger GPUs, or {_advice(role)}."
    )


def _leanest_gb(role: Role) -> float:
    if role.kind == "learner":
        return min(estimate_of(it).gb for it in learner_options(role, only_lean=True))
    return needed_gb(role)


def _crowded(sharing: list[Role], planner: Planner) -> str | None:
    """The most overfilled GPU, when all that may share one do so with their leanest sizes."""
    options = [it for it in shared_options(sharing, planner.capacities) if math.inf not in it[1].values()]
    if not sharing or not options:
        return None
    roles, needs = min(options, key=lambda it: sum(it[1].values()))
    card = max(packed(roles, needs), key=lambda each: sum(needs[str(it)] for it in each))
    total, size = sum(needs[str(it)] for it in card), card_gb(card, planner.capacities)
    if total <= FILLS[-1] * size:
        return None
    largest, parts = max(card, key=lambda it: needs[str(it)]), ", ".join(f"{it} {needs[str(it)]:.1f}" for it in card)
    return (
        f"Roles that share a GPU would need {total:.1f} GB ({parts}), {total - FILLS[-1] * size:.1f} more than the "
        f"{FILLS[-1] * size:.1f} that a plan may fill of its {size:.3g}. "
        f"Use more or larger GPUs, or {_advice(largest)}."
    )


def _advice(role: Role) -> str:
    """First the pinned sizes that cost memory, and then the changes to what is learned, which no plan makes."""
    key, model, learner = f"models.{role.name}", role.model, role.model.learner
    costly = {
        "zero": learner.zero < 3,
        "offload": not learner.offload and not role.shape.is_adapted,
        "gradient_checkpointing": not learner.gradient_checkpointing,
        "tiled_mlp": not learner.tiled_mlp,
        "offload_activations": not learner.offload_activations,
        "sequence_parallel": True,
        "micro_batch_tokens": learner.micro_batch_tokens > role.context,
        "workers": True,
        "tensor_parallel": True,
        "gpu_memory_utilization": not fixed_cache_bytes(role),
    }
    pins = [name for name, is_costly in costly.items() if is_costly and name in role.pinned]
    sizes = "kv_cache_memory_bytes", "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization"
    pins += [f"engine_kwargs.{it}" for it in sizes if role.pinned.get("engine_kwargs", {}).get(it)]
    changes = {
        f"leave {' and '.join(f'{role.key}.{it}' for it in pins)} to the plan": bool(pins),
        f"set {key}.lora.rank": role.kind == "learner" and role.is_policy and not role.shape.is_adapted,
        f"set {key}.quantization=int4": role.shape.is_adapted and not model.quantization,
        f"set {key}.dtype=bfloat16": model.dtype == "float32" or (role.kind, model.dtype) == ("scorer", "auto"),
        f"lower {key}.max_model_len": True,
        f"choose a smaller {key}.path": True,
        f"serve it elsewhere, at {key}.url": role.kind == "engines" and not role.is_policy,
    }
    return ", or ".join(text for text, is_open in changes.items() if is_open)
