"""Puts several roles on one GPU, by fractions, as the `gpu` profile does."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from raylrl.config.overrides import Tree, merge
from raylrl.sizing.options import CACHED_CONTEXTS, learner_changes, need_gb, utilization_changes
from raylrl.sizing.roles import Role
from raylrl.sizing.serving import context_cache_bytes

LORA_RANK = 16
# From ample to least: whether learners checkpoint, their token budget, and the sequences in an engine's cache.
LEVELS = (
    (False, 8192, CACHED_CONTEXTS),
    (True, 8192, CACHED_CONTEXTS),
    (True, 4096, 4),
    (True, 2048, 2),
    (True, 1024, 1),
)


def shared_options(
    roles: Sequence[Role], gpu_memory_gb: float, *, may_adapt: bool
) -> Iterator[tuple[Tree, dict[str, float]]]:
    """Changes by model, cheapest first, each with the GB of the roles that are there at the same time."""
    adaptable = {it.name for it in roles if it.is_policy and not it.model.lora.rank}
    # LoRA changes what is trained, so it comes last.
    for adapted, level in product([set(), adaptable] if may_adapt and adaptable else [set()], LEVELS):
        models: Tree = {name: {"lora": {"rank": LORA_RANK}} for name in sorted(adapted)}
        models = merge(models, *({role.name: _changes(role, *level)} for role in roles))
        needs = {str(role): need_gb(role, models[role.name]) for role in roles}
        places = {str(role): _place(role, roles, needs) for role in roles}
        at_once = {place: needs[place] for place in places.values()}
        for role in roles:
            share = max(math.floor(1000 * needs[places[str(role)]] / sum(at_once.values())), 1) / 1000
            models = merge(models, {role.name: _claim(role, share, needs[str(role)] / gpu_memory_gb)})
        yield models, at_once


def _changes(role: Role, checkpointing: bool, tokens: int, contexts: int) -> Tree:
    if role.kind == "learner":
        return learner_changes(workers=1, zero=0, offload=False, checkpointing=checkpointing, tokens=tokens)
    changes: Tree = {"gpus": 1, "replicas": 1, "tensor_parallel": 1}
    alone = role.changed(changes)
    if alone.is_vllm:  # Left to itself, vLLM would count its neighbours' memory as its own.
        # One sequence's worth exactly is too little, as vLLM keeps a block back.
        changes["engine_kwargs"] = {"kv_cache_memory_bytes": math.ceil((contexts + 0.25) * context_cache_bytes(alone))}
    return changes


def _place(role: Role, roles: Sequence[Role], needs: dict[str, float]) -> str:
    """The role whose need sets this one's fraction. A reward model's learner and scorer take turns in one place."""
    if role.is_policy:
        return str(role)
    return max((str(it) for it in roles if it.name == role.name), key=needs.__getitem__)


def _claim(role: Role, share: float, memory_share: float) -> Tree:
    if role.kind == "learner":
        return {"learner": {"gpus": share}}
    is_vllm = role.changed({"gpus": share}).is_vllm
    # At its start, vLLM wants this much to be free, even with a cache of a fixed size.
    return {"gpus": share} | (utilization_changes(role, min(memory_share, 1)) if is_vllm else {})
