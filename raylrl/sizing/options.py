"""The ways to run one role, cheapest first. Each is a tree of changes to its model's settings."""

import math
from collections.abc import Iterator
from itertools import product

from raylrl.config.overrides import Tree, merge
from raylrl.sizing.estimate import estimate_of
from raylrl.sizing.hardware import GB
from raylrl.sizing.roles import Role
from raylrl.sizing.serving import context_cache_bytes

TOKEN_BUDGETS = (16384, 8192, 4096, 2048, 1024)
CACHED_CONTEXTS = 8  # With room for fewer sequences of full length, an engine spends its time waiting for cache.
USABLE = 0.85  # The rest of a GPU is for fragmentation, and for the estimate's error.


def need_gb(role: Role, changes: Tree) -> float:
    return estimate_of(role.changed(changes)).gb


def learner_options(workers: int) -> Iterator[Tree]:
    """Offload costs the most time, then checkpointing, then each ZeRO stage, then a smaller budget."""
    for offload, checkpointing, zero, tokens in product((False, True), (False, True), range(4), TOKEN_BUDGETS):
        # Only offload gives a lone worker a reason to shard, and offload needs a stage.
        if zero > 0 if offload else (zero == 0 or workers > 1):
            yield learner_changes(workers, zero, offload, checkpointing, tokens)


def learner_changes(workers: int, zero: int, offload: bool, checkpointing: bool, tokens: int) -> Tree:
    learner = {"gpus": 1, "workers": workers, "zero": zero, "offload": offload}
    return {"learner": learner | {"gradient_checkpointing": checkpointing, "micro_batch_tokens": tokens}}


def widths(role: Role, gpus: int, gpus_per_node: int) -> list[int]:
    """The tensor parallelism that a replica could have. Over several nodes, it must leave no GPU of one stranded."""
    if not role.changed({"gpus": 1}).is_vllm:
        return [1]
    heads, key_heads = role.shape.heads, role.shape.key_heads
    return [
        width
        for width in range(1, min(gpus, gpus_per_node) + 1)
        if heads % width == 0
        and (key_heads % width == 0 or width % key_heads == 0)
        and (gpus <= gpus_per_node or gpus_per_node % width == 0)
    ]


def replica_changes(role: Role, width: int, replicas: int) -> Tree:
    """On whole GPUs. A pool that is elastic stays so, up to `replicas`."""
    is_elastic = role.model.min_replicas < min(role.model.max_replicas, replicas)
    changes: Tree = {"gpus": 1, "replicas": [role.model.min_replicas, replicas] if is_elastic else replicas}
    if role.kind == "scorer":
        return changes
    changes["tensor_parallel"] = width
    if not role.changed(changes).is_vllm:
        return changes
    if role.model.engine_kwargs.get("kv_cache_memory_bytes"):
        changes["engine_kwargs"] = {"kv_cache_memory_bytes": None}
    return merge(changes, utilization_changes(role, USABLE))


def cache_gb(role: Role, changes: Tree, contexts: int) -> float:
    """What it takes to hold `contexts` sequences, beyond the one that the estimate counts."""
    changed = role.changed(changes)
    return (contexts - 1) * context_cache_bytes(changed) / GB if changed.is_vllm else 0.0


def utilization_changes(role: Role, share: float) -> Tree:
    changes = {"gpu_memory_utilization": math.ceil(round(share * 100, 6)) / 100}
    is_overridden = "gpu_memory_utilization" in role.model.engine_kwargs
    return {**changes, "engine_kwargs": changes} if is_overridden else changes
