"""The sizes of one role, within a given amount of a GPU's memory. None of them overrides a pinned setting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from raylrl.cluster.gpu_memory import GB, smallest
from raylrl.cluster.hardware import Hardware
from raylrl.errors import UsageError
from raylrl.sizing.memory import (
    estimate_of,
    fixed_cache_bytes,
    host_bytes,
    least_cache_bytes,
    runtime_bytes,
    sequence_cache_bytes,
)
from raylrl.sizing.roles import Role
from raylrl.sizing.speeds import GpuKind, gpu_kind
from raylrl.sizing.work import typical_tokens

# The share of a GPU that a plan fills, and those that it goes up to if nothing else fits. The rest is for
# fragmentation, and for the estimate's error.
FILLS = (0.85, 0.9, 0.95)
HOST_FILL = 0.9
SEQUENCE_PARALLEL = (2, 4, 8)  # Any more would exchange tokens between nodes in every layer.
TOKEN_BUDGETS = (16384, 8192, 4096, 2048, 1024)
CACHED_CONTEXTS = 8  # With room for fewer sequences of full length, an engine spends its time waiting for cache.
# max_num_seqs and max_num_batched_tokens. The first is what vLLM itself takes for offline work on an H100.
BATCHES = ((1024, 16384), (512, 16384), (256, 8192), (128, 8192), (64, 4096), (32, 2048), (16, 2048), (8, 2048))
ELASTIC_SEQUENCES = 128  # Until its cache is full, more slots would hide the queue that a pool grows on.
TRANSFORMERS_STREAMS = (64, 32, 16, 8, 4, 2, 1)


@dataclass(frozen=True)
class Capacity:
    """What a role can count on, on any of the nodes that suit it."""

    card_gb: float
    kind: GpuKind
    gpus_per_node: int
    host_gb: float
    """What it may offload to one node. Infinite if that is unknown."""
    whole_host_gb: float = math.inf
    """The same, for all roles together."""
    held_gb: float = 0
    """What sleeping roles keep on each GPU."""

    def room_gb(self, fill: float) -> float:
        return fill * self.card_gb - self.held_gb


def capacities_of(roles: Sequence[Role], hardware: Hardware) -> dict[str, Capacity]:
    """Policies share a node's host memory by their sizes, as Ray may put all of their learners on it."""
    trained = sum(role.shape.trained for role in roles if role.kind == "learner" and role.is_policy)
    capacities = {}
    for role in roles:
        nodes = hardware.nodes_for(role.resources)
        if not (card_gb := smallest([node.card_gb for node in nodes])):
            raise UsageError(
                f"Cannot learn how much memory the GPUs for the {role} have, from nvidia-smi or from Ray's "
                "accelerator type. Give it in GB, such as gpu_memory_gb=80."
            )
        placed = role.model.learner if role.kind == "learner" else role.model
        kind = gpu_kind(card_gb, placed.accelerator, [node for node in nodes if node.card_gb == card_gb])
        host_gb = min(node.host_gb or math.inf for node in nodes) * HOST_FILL
        share = role.shape.trained / trained if role.is_policy and trained else 1
        capacities[str(role)] = Capacity(card_gb, kind, max(node.gpus for node in nodes), host_gb * share, host_gb)
    return capacities


def taken_gb(role: Role, capacity: Capacity) -> float:
    """vLLM fills `gpu_memory_utilization` with cache. Given a cache's size, it takes only what it needs."""
    if role.is_vllm and not fixed_cache_bytes(role):
        return capacity.card_gb * utilization(role) + beyond_utilization_gb(role)
    return estimate_of(role).gb


def beyond_utilization_gb(role: Role) -> float:
    """What vLLM leaves out as it measures itself: its runtime, most of which it has by then, and a sync's buffers."""
    parts = estimate_of(role).parts
    return parts["runtime"] + parts.get("buffers", 0)


def utilization(role: Role) -> float:
    return float(role.model.engine_kwargs.get("gpu_memory_utilization") or role.model.gpu_memory_utilization)


def has_pinned_utilization(role: Role) -> bool:
    return "gpu_memory_utilization" in role.pinned | role.pinned.get("engine_kwargs", {})


def has_pinned_memory(role: Role) -> bool:
    """Whether its settings already say how much memory vLLM is to take."""
    return role.is_vllm and bool(fixed_cache_bytes(role) or has_pinned_utilization(role))


def offloaded_gb(role: Role, capacity: Capacity) -> float:
    """The host memory that a learner offloads to the node that has most of its workers."""
    return host_bytes(role) * min(role.processes, capacity.gpus_per_node) / GB if role.kind == "learner" else 0


def learner_options(role: Role, *, only_lean: bool = False) -> Iterator[Role]:
    """All of `learner_options_by_savings`, one after the other."""
    for options in learner_options_by_savings(role, only_lean=only_lean):
        yield from options


def learner_options_by_savings(role: Role, *, only_lean: bool = False) -> Iterator[Iterator[Role]]:
    """The options with each set of savings: first none, then those for long sequences, and last offload.

    With `only_lean`, just those that checkpoint, and have the least budget.
    """
    for offload, savings in product((False, True), activation_savings(role)):
        yield _learner_options_with(role, offload, savings, only_lean)


def _learner_options_with(role: Role, offload: bool, savings: dict[str, Any], only_lean: bool) -> Iterator[Role]:
    """The lowest ZeRO stage and the largest budget first."""
    is_int4 = role.model.quantization == "int4"
    needs_checkpointing = only_lean or is_int4 or savings["tiled_mlp"] or savings["offload_activations"]
    if offload:  # Only at stage 3 do the gradients leave the GPU.
        stages = [3]
    elif role.processes == 1:  # A lone worker has no other reason to shard.
        stages = [0]
    else:
        stages = [0, 1, 2, 3]
    for zero, checkpointing in product(stages, (False, True)):
        if (needs_checkpointing and not checkpointing) or (is_int4 and zero == 3):
            continue
        option = role.sized(zero=zero, offload=offload, gradient_checkpointing=checkpointing, **savings)
        learner = option.model.learner
        if (learner.offload and not learner.zero) or learner.workers % learner.sequence_parallel:
            continue
        for tokens in TOKEN_BUDGETS[-1:] if only_lean else TOKEN_BUDGETS:
            yield option.sized(micro_batch_tokens=tokens)


def activation_savings(role: Role) -> list[dict[str, Any]]:
    """What a learner can do about long sequences, cheapest first. Each adds to the one before."""
    found: list[dict[str, Any]] = [{"tiled_mlp": False, "sequence_parallel": 1, "offload_activations": False}]
    shape = role.shape
    if shape.is_packed and shape.architecture.feed_forwards:
        found.append(found[-1] | {"tiled_mlp": True})
    for parts in SEQUENCE_PARALLEL if shape.is_packed else ():
        if not role.processes % parts and not shape.architecture.splitting_obstacle(parts):
            found.append(found[-1] | {"sequence_parallel": parts})
    return [*found, found[-1] | {"offload_activations": True}]


def widths(role: Role, capacity: Capacity, hardware: Hardware) -> list[int]:
    """The tensor parallelism that a replica could have. Over several nodes, it must leave no GPU of one stranded."""
    if not role.is_vllm or "tensor_parallel" in role.pinned:
        return [role.width]
    heads, key_heads = role.shape.widest.heads, role.shape.widest.key_heads
    return [
        width
        for width in range(1, min(hardware.gpus, capacity.gpus_per_node) + 1)
        if heads % width == 0
        and (key_heads % width == 0 or width % key_heads == 0)
        and (hardware.gpus <= capacity.gpus_per_node or capacity.gpus_per_node % width == 0)
    ]


def needed_gb(role: Role, contexts: int = 1) -> float:
    """What an engine or a scorer needs with its smallest batch, and cache for `contexts` full sequences."""
    lean = _batch_options(role)[-1]
    if not role.is_vllm or fixed_cache_bytes(role):
        return estimate_of(lean).gb
    return _beside_cache_gb(lean) + contexts * least_cache_bytes(role) / GB


def least_gb(role: Role, capacity: Capacity, contexts: int = 1) -> float:
    """Like `needed_gb`, but vLLM takes all of a utilization that the user set. Infinite if that is too little."""
    needed = needed_gb(role, contexts)
    if not role.is_vllm or fixed_cache_bytes(role) or not has_pinned_utilization(role):
        return needed
    return taken_gb(role, capacity) if needed <= taken_gb(role, capacity) else math.inf


def serving_within(role: Role, capacity: Capacity, budget_gb: float, *, is_shared: bool) -> Role:
    """The largest batch that fits `budget_gb`, which is at least `least_gb`. vLLM's cache gets all that is left."""
    options = _batch_options(role)
    if not role.is_vllm:
        return next((it for it in options if estimate_of(it).gb <= budget_gb), options[-1])
    fixed = fixed_cache_bytes(role)
    if has_pinned_utilization(role) and not fixed:
        budget_gb = taken_gb(role, capacity)
    for option in options:
        left = (budget_gb - _beside_cache_gb(option)) * GB
        batch = option.model.sequences_at_once * sequence_cache_bytes(role, typical_tokens(role))
        if max(batch, least_cache_bytes(role)) <= (fixed or left) <= left:
            break
    if not is_shared:  # vLLM measures what it needs itself, CUDA graphs included, and gives the cache the rest.
        share = (budget_gb - beyond_utilization_gb(option)) / capacity.card_gb
        return option.sized(gpu_memory_utilization=math.floor(1000 * share) / 1000)
    # Beside other processes that measurement would count their memory too, so the cache gets a fixed size.
    option = option.sized(engine_kwargs={"kv_cache_memory_bytes": max(int(left), least_cache_bytes(role))})
    # Even so, vLLM refuses to start unless this share is free.
    taken = estimate_of(option).gb - runtime_bytes(role) / GB if fixed_cache_bytes(option) else budget_gb
    return option.sized(gpu_memory_utilization=math.ceil(100 * taken / capacity.card_gb) / 100)


def cache_gb(role: Role, capacity: Capacity) -> float:
    return taken_gb(role, capacity) - _beside_cache_gb(role)


def _beside_cache_gb(role: Role) -> float:
    found = estimate_of(role)
    return found.gb - found.parts["cache"]


def _batch_options(role: Role) -> list[Role]:
    """Largest first."""
    if role.kind == "scorer":
        return [role]
    if not role.is_vllm:
        return [role.sized(engine_kwargs={"max_num_seqs": it}) for it in TRANSFORMERS_STREAMS]
    own, is_elastic = role.pinned.get("engine_kwargs", {}), role.model.min_replicas < role.model.max_replicas
    # vLLM refuses a batch of more sequences than tokens.
    most = min(own.get("max_num_batched_tokens") or math.inf, ELASTIC_SEQUENCES if is_elastic else math.inf)
    least = own.get("max_num_seqs") or 0
    return [
        role.sized(engine_kwargs={"max_num_seqs": min(sequences, most), "max_num_batched_tokens": max(tokens, least)})
        for sequences, tokens in BATCHES
    ]
