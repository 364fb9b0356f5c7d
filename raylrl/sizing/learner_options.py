"""Lists the sizes that a learner could have, such as its ZeRO stage and its micro-batch, with the preferred first.

`role` is always a learner, which is the group of workers that trains one model. A setting is *pinned* if the user or
the task gave it. `role.with_sizes(...)` returns a copy of the role, in which only the settings that are not pinned have
changed. An *option* is such a copy, so it may differ from the sizes that were asked of it. For a learner,
`role.workers_or_replicas` is its number of workers. `role.shape` describes its model.

*Savings* are the settings that cut the memory of long sequences at some cost in time. `tiled_mlp` recomputes the
feed-forward blocks a few tokens at a time, `sequence_parallel` splits a sequence over a group of workers, and
`offload_activations` keeps the checkpointed activations in host memory. The setting `offload` is not among them: it
keeps the optimiser's state in host memory.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from raylrl.sizing.roles import SizedRole

SEQUENCE_PARALLEL_SIZES = (2, 4, 8)  # Any larger size would exchange tokens between nodes in every layer.
MICRO_BATCH_TOKENS = (16384, 8192, 4096, 2048, 1024)  # A larger micro-batch is faster, and takes more memory.


def possible_worker_counts(role: SizedRole, gpus: int) -> Sequence[int]:
    """Returns the numbers of workers that a learner could have on `gpus`, fewest first. The result is never empty."""
    if "workers" in role.pinned_settings:
        return [role.workers_or_replicas]
    group_size = role.model_settings.learner.sequence_parallel  # The workers must form whole sequence-parallel groups.
    most_workers = max(gpus, group_size)
    return range(group_size, most_workers + 1, group_size)


def lean_learner_options(role: SizedRole) -> Iterator[SizedRole]:
    """Yields the options that take least memory: those with gradient checkpointing and the smallest micro-batch."""
    for options in learner_options_by_savings(role, only_lean=True):
        yield from options


def learner_options_by_savings(role: SizedRole, *, only_lean: bool = False) -> Iterator[Iterator[SizedRole]]:
    """Yields the options for each set of savings in turn, and then the same again with the optimiser offloaded."""
    all_savings = savings_from_none_to_all(role)
    for offload in (False, True):
        for savings in all_savings:
            yield _options_with(role, savings, offload=offload, only_lean=only_lean)


def savings_from_none_to_all(role: SizedRole) -> list[dict[str, Any]]:
    """Returns the sets of savings that the learner can use, from none to all. Each set adds to the one before."""
    shape = role.shape
    savings: dict[str, Any] = {"tiled_mlp": False, "sequence_parallel": 1, "offload_activations": False}
    all_savings = [savings]
    if shape.packs_sequences:  # `tiled_mlp` and sequence parallelism work only on packed micro-batches.
        if shape.architecture.feed_forward_modules:
            savings = savings | {"tiled_mlp": True}
            all_savings.append(savings)
        for group_size in SEQUENCE_PARALLEL_SIZES:
            divides_workers = role.workers_or_replicas % group_size == 0
            if divides_workers and not shape.architecture.sequence_parallel_obstacle(group_size):
                savings = savings | {"sequence_parallel": group_size}
                all_savings.append(savings)
    all_savings.append(savings | {"offload_activations": True})
    return all_savings


def _options_with(role: SizedRole, savings: dict[str, Any], *, offload: bool, only_lean: bool) -> Iterator[SizedRole]:
    """Yields the options with `savings` and `offload`, with the lowest ZeRO stage and largest micro-batch first."""
    is_int4 = role.model_settings.quantization == "int4"
    needs_checkpointing = only_lean or is_int4 or savings["tiled_mlp"] or savings["offload_activations"]
    checkpointing_choices = [True] if needs_checkpointing else [False, True]
    token_choices = [min(MICRO_BATCH_TOKENS)] if only_lean else MICRO_BATCH_TOKENS

    for zero_stage in _zero_stages(role, offload=offload):
        if is_int4 and zero_stage == 3:  # Stage 3 cannot shard 4-bit weights.
            continue
        for checkpointing in checkpointing_choices:
            option = role.with_sizes(zero=zero_stage, offload=offload, gradient_checkpointing=checkpointing, **savings)
            if not _is_valid(option):
                continue
            for tokens in token_choices:
                yield option.with_sizes(micro_batch_tokens=tokens)


def _zero_stages(role: SizedRole, *, offload: bool) -> list[int]:
    """Returns the ZeRO stages that are worth trying."""
    if offload:  # Only at stage 3 do the gradients leave the GPU.
        return [3]
    if role.workers_or_replicas == 1:  # A lone worker has nobody to divide its state with.
        return [0]
    return [0, 1, 2, 3]


def _is_valid(option: SizedRole) -> bool:
    """Returns whether the chosen sizes go together with the pinned ones."""
    learner = option.model_settings.learner
    if learner.offload and learner.zero == 0:  # ZeRO stage 0 cannot offload.
        return False
    return learner.workers % learner.sequence_parallel == 0
