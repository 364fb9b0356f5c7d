"""The bytes of one engine or scorer. Under tensor parallelism, of one of an engine's GPUs."""

import math

from raylrl.actors.scorer import TEXTS_PER_PASS
from raylrl.actors.vllm_engine import CPU_KV_CACHE_BYTES
from raylrl.sizing.hardware import FP32, element_bytes, runtime_bytes
from raylrl.sizing.roles import Role

VLLM_BATCHED_TOKENS = 2048  # AsyncLLM's default.
VLLM_ADAPTERS = 2
VLLM_BLOCK_TOKENS = 16
SAMPLING_BYTES_PER_LOGIT = 4 * FP32  # The logits, their log-softmax, its exponential, and a sum or a sort.


def engine_bytes(role: Role) -> dict[str, float]:
    streams = role.model.sequences_at_once
    if role.is_vllm:
        tokens = role.model.engine_kwargs.get("max_num_batched_tokens") or VLLM_BATCHED_TOKENS
        cache = fixed_cache_bytes(role) or context_cache_bytes(role)
    else:  # It prefills one prompt at a time. To admit one, it copies the batch's cache.
        tokens, cache = role.context, 2 * streams * context_cache_bytes(role)
    return {
        "weights": _engine_weights(role),
        "cache": cache,
        "activations": _forward_bytes(role, tokens) + streams * role.shape.vocabulary * SAMPLING_BYTES_PER_LOGIT,
        "buffers": _sync_bucket(role),
        "runtime": runtime_bytes(role),
    }


def scorer_bytes(role: Role) -> dict[str, float]:
    """A call is taken to hold a group's texts and as many references."""
    shape, size = role.shape, element_bytes(role)
    tokens = min(2 * role.settings.batch.group_size, TEXTS_PER_PASS) * role.context
    kept = shape.layers * max(shape.hidden, 2 * shape.keys)  # BERTScore's hidden states, or a decoder's cache.
    return {
        "weights": size * shape.parameters,
        "activations": _forward_bytes(role, tokens) + size * tokens * kept,
        "runtime": runtime_bytes(role),
    }


def context_cache_bytes(role: Role) -> int:
    return token_cache_bytes(role) * role.context


def least_cache_bytes(role: Role) -> int:
    """With less, vLLM refuses to start: whole blocks for one sequence of full length, and one that it keeps back."""
    return token_cache_bytes(role) * VLLM_BLOCK_TOKENS * (math.ceil(role.context / VLLM_BLOCK_TOKENS) + 1)


def token_cache_bytes(role: Role) -> int:
    """One token's keys and values. GPUs that outnumber the key heads hold copies of them."""
    shape, options = role.shape, role.model.engine_kwargs if role.is_vllm else {}
    size = 1 if str(options.get("kv_cache_dtype")).startswith("fp8") else element_bytes(role)
    key_heads = max(shape.key_heads // role.model.tensor_parallel, 1)
    return 2 * shape.layers * key_heads * shape.head_dim * size


def fixed_cache_bytes(role: Role) -> int | None:
    """vLLM's cache, unless that is to be whatever `gpu_memory_utilization` leaves."""
    return role.model.engine_kwargs.get("kv_cache_memory_bytes") or (None if role.gpus else CPU_KV_CACHE_BYTES)


def _engine_weights(role: Role) -> float:
    shape, size = role.shape, element_bytes(role)
    adapter = shape.trained if shape.frozen else 0
    layers = shape.parameters - adapter - shape.embeddings
    whole = layers * (shape.quantized_bits / 8 if shape.quantized_bits else size) + shape.embeddings * size
    return whole / role.model.tensor_parallel + adapter * size * (VLLM_ADAPTERS if role.is_vllm else 1)


def _forward_bytes(role: Role, tokens: int) -> float:
    """Without gradients, only one layer's tensors are alive, and its feed-forward part has the most."""
    shape, parts = role.shape, role.model.tensor_parallel
    return tokens * element_bytes(role) * (4 * shape.hidden + 3 * shape.feed_forward / parts)


def _sync_bucket(role: Role) -> float:
    """New weights arrive a bucket at a time, and no tensor is split between buckets."""
    if not role.is_policy or role.shape.frozen:
        return 0
    shape, size = role.shape, element_bytes(role)
    return min(max(role.settings.sync.bucket_mb * 2**20, size * shape.vocabulary * shape.hidden), size * shape.trained)
