"""The memory that an engine or a scorer takes on each of its GPUs, or in host memory if it has no GPU.

An engine samples from a language model, with vLLM or with raylrl's own transformers engine. A scorer runs an encoder or
a reward model. `role` stands for all of one model's engines or scorers, and `role.shape` holds the model's dimensions.
`stored_weight_bytes` counts any quantised weights at their smaller size.

"Cache" means the KV cache. A *context* is one sequence of the greatest length that the role may be given.
"""

import math

from raylrl.actors.cpu import CPU_KV_CACHE_BYTES
from raylrl.actors.scorer import MAX_TEXTS_PER_FORWARD_PASS
from raylrl.config.settings import TEACHER_MODEL
from raylrl.sizing.precision import FP8_BYTES, FP32_BYTES, bytes_per_element, stored_weight_bytes
from raylrl.sizing.roles import SizedRole
from raylrl.sizing.runtime import runtime_overhead_bytes

BYTES_PER_MB = 2**20
VLLM_BATCHED_TOKENS = 2048  # This is the default of max_num_batched_tokens in vLLM's AsyncLLM.
VLLM_ADAPTERS = 2  # vLLM holds the new LoRA adapter, and also the previous one until its running replies have ended.
VLLM_BLOCK_TOKENS = 16  # vLLM allocates its cache in blocks of this many tokens.
# For a model with recurrent layers, vLLM makes each block as large as a recurrent state. This is the margin for that.
SPARE_RECURRENT_STATES = 3
SAMPLING_BYTES_PER_LOGIT = 4 * FP32_BYTES  # The logits, their log-softmax, its exponential, and a sum or a sort.
TEACHER_BYTES_PER_LOGIT = 2 * FP32_BYTES  # The logits, and their log-softmax.
# In a feed-forward block, this many tensors of the hidden size, and of the block's inner size, are alive at once.
LIVE_HIDDEN_WIDTHS = 4
LIVE_FEED_FORWARD_WIDTHS = 3


def engine_bytes_by_part(role: SizedRole) -> dict[str, float]:
    """Returns the parts of an engine's peak memory. If vLLM sizes its own cache, one context's worth is counted."""
    sequences_at_once = role.model_settings.sequences_at_once
    if role.is_vllm:
        tokens_per_pass = _vllm_batched_tokens(role)
        cache_bytes = fixed_cache_bytes(role) or longest_sequence_cache_bytes(role)
    else:
        tokens_per_pass = role.max_sequence_tokens  # The transformers engine prefills one prompt at a time.
        # Beside the running batch's cache, its prefix cache holds at most as much again.
        cache_bytes = 2 * sequences_at_once * longest_sequence_cache_bytes(role)

    logit_bytes = sequences_at_once * role.shape.vocab_size * SAMPLING_BYTES_PER_LOGIT
    is_distillation_teacher = role.model_name == TEACHER_MODEL and role.job_settings.distill.coef
    if is_distillation_teacher:  # A teacher computes logits for every token that it reads.
        read_tokens = min(tokens_per_pass, role.max_sequence_tokens)
        logit_bytes = max(logit_bytes, read_tokens * role.shape.vocab_size * TEACHER_BYTES_PER_LOGIT)

    return {
        "weights": _engine_weight_bytes(role),
        "cache": cache_bytes,
        "activations": _forward_bytes(role, tokens_per_pass) + logit_bytes,
        "buffers": _sync_buffer_bytes(role),
        "runtime": runtime_overhead_bytes(role),
    }


def scorer_bytes_by_part(role: SizedRole) -> dict[str, float]:
    """Returns the parts of a scorer's peak memory."""
    shape = role.shape
    element_bytes = bytes_per_element(role)
    # One call is assumed to score all the replies to a prompt, each with a reference text to compare it with.
    texts_per_call = 2 * role.job_settings.batch.group_size
    tokens_per_pass = min(texts_per_call, MAX_TEXTS_PER_FORWARD_PASS) * role.max_sequence_tokens

    # Something of every layer stays in memory: its hidden states for BERTScore, or its keys and values in a decoder.
    key_and_value_width = 2 * shape.widest_attention_layer.key_heads * shape.widest_attention_layer.head_dim
    retained_elements_per_token = shape.layers * max(shape.hidden_size, key_and_value_width)
    retained_bytes = element_bytes * tokens_per_pass * retained_elements_per_token
    return {
        "weights": element_bytes * shape.parameters,
        "activations": _forward_bytes(role, tokens_per_pass) + retained_bytes,
        "runtime": runtime_overhead_bytes(role),
    }


def fixed_cache_bytes(role: SizedRole) -> int | None:
    """Returns the size of vLLM's cache, or None if the cache is to take whatever `gpu_memory_utilization` leaves."""
    cache_bytes = role.model_settings.engine_kwargs.get("kv_cache_memory_bytes")
    if cache_bytes:
        return cache_bytes
    return None if role.is_on_gpu else CPU_KV_CACHE_BYTES


def longest_sequence_cache_bytes(role: SizedRole) -> int:
    """Returns the cache that one sequence of full length takes."""
    return sequence_cache_bytes(role, role.max_sequence_tokens)


def min_vllm_cache_bytes(role: SizedRole) -> int:
    """Returns the smallest cache with which vLLM starts: whole blocks for one context, and a block that it reserves."""
    blocks = math.ceil(role.max_sequence_tokens / VLLM_BLOCK_TOKENS) + 1
    # While vLLM prefills, a layer with a sliding window also holds the tokens of a whole batch.
    tokens_beyond_window = _vllm_batched_tokens(role) + VLLM_BLOCK_TOKENS
    sequence_bytes = sequence_cache_bytes(role, blocks * VLLM_BLOCK_TOKENS, tokens_beyond_window)
    recurrent_state_bytes = sequence_cache_bytes(role, tokens=0)  # With no tokens, only that state is counted.
    return sequence_bytes + SPARE_RECURRENT_STATES * recurrent_state_bytes


def sequence_cache_bytes(role: SizedRole, tokens: float, tokens_beyond_window: int = 0) -> int:
    """Returns the size of one sequence's keys, values and recurrent state, on each of an engine's GPUs.

    Only vLLM forgets the tokens that have left a sliding window, and keeps latent attention's keys compressed.
    """
    architecture = role.shape.architecture
    engine_gpus = role.tensor_parallel
    cached_elements = 0.0
    for layer in architecture.attention_layers:
        cached_tokens = tokens
        if role.is_vllm and layer.window:
            cached_tokens = min(tokens, layer.window + tokens_beyond_window)
        if role.is_vllm and layer.latent_cache_elements:
            elements_per_token = layer.latent_cache_elements
        else:
            key_heads_on_gpu = max(layer.key_heads // engine_gpus, 1)  # GPUs that outnumber the heads hold copies.
            elements_per_token = 2 * key_heads_on_gpu * layer.head_dim  # A key and a value.
        cached_elements += cached_tokens * elements_per_token

    recurrent_state_bytes = FP32_BYTES * architecture.recurrent_state_elements / engine_gpus
    return int(_bytes_per_cached_element(role) * cached_elements + recurrent_state_bytes)


def _bytes_per_cached_element(role: SizedRole) -> int:
    if role.is_vllm and str(role.model_settings.engine_kwargs.get("kv_cache_dtype")).startswith("fp8"):
        return FP8_BYTES
    return bytes_per_element(role)


def _vllm_batched_tokens(role: SizedRole) -> int:
    """Returns the most tokens that vLLM puts through one forward pass."""
    return role.model_settings.engine_kwargs.get("max_num_batched_tokens") or VLLM_BATCHED_TOKENS


def _engine_weight_bytes(role: SizedRole) -> float:
    """Returns the size of the weights on each GPU. Tensor parallelism divides the base model, but not an adapter."""
    adapter_parameters = role.shape.trained_parameters if role.shape.uses_lora else 0
    base_bytes = stored_weight_bytes(role, role.shape.parameters - adapter_parameters) / role.tensor_parallel
    adapter_copies = VLLM_ADAPTERS if role.is_vllm else 1
    return base_bytes + adapter_parameters * bytes_per_element(role) * adapter_copies


def _forward_bytes(role: SizedRole, tokens: int) -> float:
    """Returns the peak of the activations in a forward pass over `tokens` tokens.

    Without gradients, only one layer's tensors are alive at a time, and its feed-forward block has the most.
    """
    hidden_elements = LIVE_HIDDEN_WIDTHS * role.shape.hidden_size
    inner_elements = LIVE_FEED_FORWARD_WIDTHS * role.shape.intermediate_size / role.tensor_parallel
    return tokens * bytes_per_element(role) * (hidden_elements + inner_elements)


def _sync_buffer_bytes(role: SizedRole) -> float:
    """Returns what a policy's engine holds while it receives new weights from the learner, a bucket at a time."""
    shape = role.shape
    if not role.is_policy or shape.uses_lora:  # The copies of an adapter are counted with the weights.
        return 0
    element_bytes = bytes_per_element(role)
    # No tensor is split between buckets, so the largest tensor may overfill one.
    bucket_bytes = max(role.job_settings.sync.bucket_mb * BYTES_PER_MB, element_bytes * shape.largest_trained_numel)
    bucket_bytes = min(bucket_bytes, element_bytes * shape.trained_parameters)
    if not (role.is_vllm and role.is_on_gpu):
        return bucket_bytes

    # vLLM holds a layer's tensors until the next bucket shows that the layer is complete. Each GPU then builds a new
    # copy of its own shard of the layer.
    embedding_parameters = shape.vocab_size * shape.hidden_size
    layer_bytes = element_bytes * (shape.parameters - embedding_parameters) / shape.layers
    waiting_bytes = max(layer_bytes, bucket_bytes)
    rebuilt_bytes = layer_bytes / role.tensor_parallel
    return waiting_bytes + bucket_bytes + rebuilt_bytes
