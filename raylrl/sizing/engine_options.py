"""Chooses the sizes of engines and scorers within a given amount of GPU memory: their batch, and vLLM's KV cache.

A *role* here is all the replicas of one model's engine, or of its scorer, which runs an encoder or a reward model. A
*rank* is one GPU's part of a replica. A setting is *pinned* if the user or the task gave it. `role.with_sizes(...)`
returns a copy of the role, in which only the settings that are not pinned have changed. An *option* is such a copy.

`cached_sequences` is the number of full-length sequences that a KV cache must hold. vLLM's *utilization* is its setting
`gpu_memory_utilization`. vLLM *allocates* that whole share of a GPU even if it *needs* less, unless its KV cache has a
fixed size. Its runtime overhead, such as the CUDA context, and its buffers for new weights come on top of that share. A
`Capacity` is the GPU memory and host memory that the hardware offers one role.

`min_vllm_cache_bytes` is the cache for one full-length sequence, without which vLLM does not start. `fixed_cache_bytes`
is the cache's fixed size, or None if it has none. `sequences_at_once` is an engine's `max_num_seqs`.
"""

import math

from raylrl.cluster.gpu_memory import GB
from raylrl.cluster.hardware import Hardware
from raylrl.sizing.capacity import (
    Capacity,
    allocated_gb_per_rank,
    gb_outside_utilization,
    gb_without_kv_cache,
    is_sized_by_pinned_utilization,
    is_sized_by_utilization,
)
from raylrl.sizing.engine_memory import fixed_cache_bytes, min_vllm_cache_bytes, sequence_cache_bytes
from raylrl.sizing.memory import peak_memory_per_rank
from raylrl.sizing.roles import SizedRole
from raylrl.sizing.runtime import runtime_overhead_gb
from raylrl.sizing.work import typical_sequence_tokens

AMPLE_CACHED_SEQUENCES = 8  # With room for fewer sequences of full length, an engine spends its time waiting for cache.
# Each pair is max_num_seqs and max_num_batched_tokens. The first is what vLLM itself takes for offline work on an H100.
VLLM_BATCHES = ((1024, 16384), (512, 16384), (256, 8192), (128, 8192), (64, 4096), (32, 2048), (16, 2048), (8, 2048))
TRANSFORMERS_BATCH_SIZES = (64, 32, 16, 8, 4, 2, 1)
# A role with a range of replica counts is *elastic*, and adds replicas when requests queue. With a max_num_seqs above
# this, no queue would form until the cache is full.
MOST_ELASTIC_SEQUENCES = 128


def possible_tensor_parallel_sizes(role: SizedRole, capacity: Capacity, hardware: Hardware) -> list[int]:
    """Returns the numbers of GPUs that one replica could be split over, fewest first. A replica stays on one node."""
    if not role.is_vllm or "tensor_parallel" in role.pinned_settings:
        return [role.tensor_parallel]
    attention = role.shape.widest_attention_layer
    has_several_nodes = hardware.gpus > capacity.gpus_per_node
    sizes = []
    for size in range(1, min(hardware.gpus, capacity.gpus_per_node) + 1):
        divides_heads = attention.heads % size == 0
        # vLLM either divides the key heads among the GPUs, or copies each to the same number of GPUs.
        suits_key_heads = attention.key_heads % size == 0 or size % attention.key_heads == 0
        leaves_node_gpus_unused = has_several_nodes and capacity.gpus_per_node % size != 0
        if divides_heads and suits_key_heads and not leaves_node_gpus_unused:
            sizes.append(size)
    return sizes


def min_needed_gb_per_rank(role: SizedRole, cached_sequences: int = 1) -> float:
    """Returns what an engine or a scorer needs with its smallest batch. vLLM is given a cache of `cached_sequences`."""
    smallest_option = _batch_options(role)[-1]
    if not is_sized_by_utilization(role):  # The role is not vLLM, or its cache has a fixed size.
        return peak_memory_per_rank(smallest_option).total_gb
    return gb_without_kv_cache(smallest_option) + cached_sequences * min_vllm_cache_bytes(role) / GB


def min_allocated_gb_per_rank(role: SizedRole, capacity: Capacity, cached_sequences: int = 1) -> float:
    """Returns the least memory that an engine or a scorer can be made to take, with a cache of `cached_sequences`.

    This is usually the memory that the role needs. But vLLM takes all of a pinned utilization, even if it needs less.
    If the pinned utilization is less than vLLM needs, no amount of memory will do, and the result is infinite.
    """
    need_gb = min_needed_gb_per_rank(role, cached_sequences)
    if not is_sized_by_pinned_utilization(role):
        return need_gb
    pinned_gb = allocated_gb_per_rank(role, capacity)
    return pinned_gb if need_gb <= pinned_gb else math.inf


def with_batch_and_cache_within(
    role: SizedRole, capacity: Capacity, budget_gb: float, *, shares_gpu: bool
) -> SizedRole:
    """Returns the role with the largest batch that fits in `budget_gb`. vLLM's cache gets all that is left.

    The budget must be at least the role's `min_allocated_gb_per_rank`.
    """
    if not role.is_vllm:
        options = _batch_options(role)
        for option in options:
            if peak_memory_per_rank(option).total_gb <= budget_gb:
                return option
        return options[-1]

    if is_sized_by_pinned_utilization(role):
        budget_gb = allocated_gb_per_rank(role, capacity)
    option = _largest_vllm_batch(role, budget_gb)
    if shares_gpu:
        cache_bytes = max(int(_room_for_cache_bytes(option, budget_gb)), min_vllm_cache_bytes(role))
        return _with_fixed_cache(option, capacity, cache_bytes, budget_gb)
    # With a GPU to itself, vLLM measures what it needs, CUDA graphs included, and gives the cache the rest.
    gpu_share = (budget_gb - gb_outside_utilization(option)) / capacity.gpu_gb
    share_rounded_down = math.floor(1000 * gpu_share) / 1000
    return option.with_sizes(gpu_memory_utilization=share_rounded_down)


def _largest_vllm_batch(role: SizedRole, budget_gb: float) -> SizedRole:
    """Returns the largest option whose cache holds a batch of typical sequences, or else the smallest option."""
    options = _batch_options(role)
    typical_sequence_bytes = sequence_cache_bytes(role, typical_sequence_tokens(role))
    for option in options:
        room_bytes = _room_for_cache_bytes(option, budget_gb)
        cache_bytes = fixed_cache_bytes(role) or room_bytes
        batch_cache_bytes = option.model_settings.sequences_at_once * typical_sequence_bytes
        needed_cache_bytes = max(batch_cache_bytes, min_vllm_cache_bytes(role))
        if needed_cache_bytes <= cache_bytes <= room_bytes:
            return option
    return options[-1]


def _room_for_cache_bytes(option: SizedRole, budget_gb: float) -> float:
    return (budget_gb - gb_without_kv_cache(option)) * GB


def _with_fixed_cache(option: SizedRole, capacity: Capacity, cache_bytes: int, budget_gb: float) -> SizedRole:
    """Returns `option` with a KV cache of `cache_bytes`, for a GPU that other processes use too.

    If vLLM sized its own cache there, its measurement would count the other processes' memory as its own.
    """
    option = option.with_sizes(engine_kwargs={"kv_cache_memory_bytes": cache_bytes})
    # Even with a fixed cache, vLLM refuses to start unless the share of the GPU that its utilization names is free. So
    # the utilization is set to the share that vLLM will really take.
    utilized_gb = peak_memory_per_rank(option).total_gb - runtime_overhead_gb(option)
    if not fixed_cache_bytes(option):  # The user has pinned the cache's size to null.
        utilized_gb = budget_gb
    share_rounded_up = math.ceil(100 * utilized_gb / capacity.gpu_gb) / 100
    return option.with_sizes(gpu_memory_utilization=share_rounded_up)


def _batch_options(role: SizedRole) -> list[SizedRole]:
    """Returns the role at each batch size that it could have, largest first."""
    if role.kind == "scorer":
        return [role]
    if not role.is_vllm:
        return [role.with_sizes(engine_kwargs={"max_num_seqs": size}) for size in TRANSFORMERS_BATCH_SIZES]

    # vLLM refuses a batch of more sequences than tokens, so a pinned value for either one limits the other.
    pinned_kwargs = role.pinned_settings.get("engine_kwargs", {})
    most_sequences = pinned_kwargs.get("max_num_batched_tokens") or math.inf
    fewest_tokens = pinned_kwargs.get("max_num_seqs") or 0
    is_elastic = role.model_settings.min_replicas < role.model_settings.max_replicas
    if is_elastic:
        most_sequences = min(most_sequences, MOST_ELASTIC_SEQUENCES)

    options = []
    for sequences, tokens in VLLM_BATCHES:
        batch = {"max_num_seqs": min(sequences, most_sequences), "max_num_batched_tokens": max(tokens, fewest_tokens)}
        options.append(role.with_sizes(engine_kwargs=batch))
    return options
