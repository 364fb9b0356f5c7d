"""The memory that one worker of a learner takes for a micro-batch: the layers' activations, and the head's logits.

A *width* here is a number of elements for each token. Three settings of a learner reduce what is saved for the backward
pass. `gradient_checkpointing` keeps only each layer's input, and `offload_activations` moves those inputs to the host.
`tiled_mlp` recomputes the norms and the feed-forward blocks, the latter a *tile* of tokens at a time.

`role` is always a learner, which is the group of workers that trains one model. `role.shape` holds that model's
dimensions. The model is either a policy or a reward model. A *packed* micro-batch holds several sequences without
padding, and holds a prompt that they share only once. Where the model allows it, the head computes its logits a *chunk*
at a time, so that they are never all in memory.
"""

import math

from raylrl.learner.head import LOGITS_PER_CHUNK
from raylrl.learner.packing import MAX_KEYS_PER_TOKEN
from raylrl.learner.tiling import tile_tokens
from raylrl.sizing.precision import FP32_BYTES, bytes_per_element
from raylrl.sizing.roles import SizedRole

CHUNKED_BYTES_PER_LOGIT = 3 * FP32_BYTES  # The logits themselves, and two buffers.
UNCHUNKED_BYTES_PER_LOGIT = 6 * FP32_BYTES  # Autograd also keeps the entropy's two factors, and makes a gradient.
NORMS_PER_LAYER = 2  # One comes before the attention, and one before the feed-forward block.
GATING_TENSORS = 3  # A gated feed-forward block saves the gate, the gate's activation, and the up projection.
# A hybrid model, such as Qwen3-Next, has recurrent layers among its attention layers. In plain torch, a recurrent layer
# saves about 20 tensors of the hidden size for each token, and two copies of its state for each chunk of 64 tokens.
RECURRENT_HIDDEN_WIDTHS = 20
RECURRENT_STATES_PER_CHUNK = 2
RECURRENT_CHUNK_TOKENS = 64


def activation_bytes(role: SizedRole) -> int:
    """Returns the peak of the layers' activations in a backward pass, without any that are offloaded."""
    shape = role.shape
    learner = role.model_settings.learner
    one_layer_bytes = most_micro_batch_tokens(role) * layer_bytes_per_token(role)

    if not learner.uses_gradient_checkpointing:
        saved_bytes = shape.trained_layers * one_layer_bytes  # The frozen layers below those save nothing.
    elif offloads_activations(role):
        saved_bytes = one_layer_bytes  # This is the layer that is being computed again.
    else:
        saved_bytes = checkpointed_input_bytes(role) + one_layer_bytes

    # The gradients that flow through a layer or a tile take as much memory as its own activations.
    layer_gradient_bytes = one_layer_bytes
    tile_bytes = 0
    if learner.tiled_mlp:
        tile_width = _gating_width(role) + shape.intermediate_size  # The latter is the down projection's input.
        tile_bytes = tile_tokens(learner.micro_batch_tokens) * bytes_per_element(role) * tile_width
    tile_gradient_bytes = tile_bytes
    return saved_bytes + layer_gradient_bytes + tile_bytes + tile_gradient_bytes


def output_head_bytes(role: SizedRole) -> int:
    """Returns the size of a policy's logits, and of its head's gradient while that is being summed over the chunks."""
    if not role.is_policy:  # A reward model's head gives a single number.
        return 0
    shape = role.shape
    tokens = most_micro_batch_tokens(role)
    if not shape.chunks_logits:
        reply_tokens = min(tokens, role.model_settings.sampling.max_tokens)
        return reply_tokens * shape.vocab_size * UNCHUNKED_BYTES_PER_LOGIT

    device = "cuda" if role.is_on_gpu else "cpu"
    logits_in_chunk = min(tokens * shape.vocab_size, LOGITS_PER_CHUNK[device])
    gradient_bytes = 0
    if not shape.uses_lora:  # Under LoRA, the head's own weight is frozen.
        gradient_bytes = shape.vocab_size * shape.hidden_size * bytes_per_element(role)
    return logits_in_chunk * CHUNKED_BYTES_PER_LOGIT + gradient_bytes


def most_micro_batch_tokens(role: SizedRole) -> int:
    """Returns the most tokens that a worker holds at once. A long sequence may exceed `micro_batch_tokens`."""
    learner = role.model_settings.learner
    if not role.is_policy:  # A reward model learns from pairs of texts, and a pair is never split.
        pair_tokens = 2 * role.max_sequence_tokens
        batch_tokens = pair_tokens * role.job_settings.reward_model.pairs  # `pairs` is the batch size.
        return max(min(learner.micro_batch_tokens, batch_tokens), pair_tokens)
    if not role.shape.packs_sequences:  # Each micro-batch is a single sequence.
        return role.max_sequence_tokens
    sequence_tokens_on_worker = math.ceil(role.max_sequence_tokens / learner.sequence_parallel)
    return max(learner.micro_batch_tokens, sequence_tokens_on_worker)


def checkpointed_input_bytes(role: SizedRole) -> int:
    """Returns the size of what gradient checkpointing keeps of a micro-batch, which is every layer's input."""
    return most_micro_batch_tokens(role) * role.shape.layers * role.shape.hidden_size * bytes_per_element(role)


def offloads_activations(role: SizedRole) -> bool:
    """Returns whether the layers' inputs are moved to the host. On a CPU, they are in host memory already."""
    return role.model_settings.learner.offload_activations and role.is_on_gpu


def layer_bytes_per_token(role: SizedRole) -> int:
    """Returns what autograd saves in one layer for one token.

    For a hybrid model, this is the mean over its attention layers and its recurrent layers.
    """
    element_bytes = bytes_per_element(role)
    all_attention_bytes = element_bytes * _attention_width_of_all_layers(role)
    attention_or_recurrent_bytes = (all_attention_bytes + _recurrent_bytes_of_all_layers(role)) / role.shape.layers
    gating_width = 0 if role.model_settings.learner.tiled_mlp else _gating_width(role)
    linear_bytes = element_bytes * (gating_width + _linear_input_width(role))
    return int(_norm_bytes(role) + attention_or_recurrent_bytes + linear_bytes)


def _norm_bytes(role: SizedRole) -> int:
    """Returns what one layer's norms save for one token."""
    if role.model_settings.learner.tiled_mlp:  # A norm is recomputed, from its input.
        bytes_per_hidden_element = bytes_per_element(role)
    elif role.shape.uses_lora:  # A norm saves its input in fp32.
        bytes_per_hidden_element = FP32_BYTES
    else:  # A norm whose weight is trained also saves the normalised values.
        bytes_per_hidden_element = FP32_BYTES + bytes_per_element(role)
    return NORMS_PER_LAYER * role.shape.hidden_size * bytes_per_hidden_element


def _attention_width_of_all_layers(role: SizedRole) -> int:
    """Returns the elements of the queries, keys, values and outputs that all attention layers save for one token."""
    key_copies = 1
    if role.shape.packs_sequences:  # Each reply to a prompt copies that prompt's keys and values, up to a limit.
        key_copies = min(role.job_settings.batch.group_size, MAX_KEYS_PER_TOKEN)

    width = 0
    for layer in role.shape.architecture.attention_layers:
        # Under sequence parallelism, workers that outnumber the key heads hold copies of those heads.
        key_heads = max(layer.key_heads, role.model_settings.learner.sequence_parallel)
        query_and_output_width = 2 * layer.heads * layer.head_dim
        key_and_value_width = 2 * key_heads * layer.head_dim
        width += query_and_output_width + key_copies * key_and_value_width
    return width


def _recurrent_bytes_of_all_layers(role: SizedRole) -> float:
    """Returns what all of a hybrid model's recurrent layers save for one token."""
    architecture = role.shape.architecture
    token_elements = RECURRENT_HIDDEN_WIDTHS * role.shape.hidden_size * architecture.recurrent_layer_count
    state_elements = RECURRENT_STATES_PER_CHUNK * architecture.recurrent_state_elements / RECURRENT_CHUNK_TOKENS
    return FP32_BYTES * (token_elements + state_elements)


def _gating_width(role: SizedRole) -> int:
    """Returns the elements that a feed-forward block saves for one token, apart from its linear maps' inputs."""
    shape = role.shape
    width = GATING_TENSORS * shape.intermediate_size
    if shape.architecture.expert_modules:
        # Each expert that a token visits gets a copy of the token, and gives an output that is then weighted.
        width += 2 * shape.hidden_size * shape.architecture.experts_per_token
    return width


def _linear_input_width(role: SizedRole) -> int:
    """Returns the elements that one layer's trained linear maps save for one token, which are their inputs."""
    shape = role.shape
    # Two inputs are saved once for several maps: one for the query, key and value projections, and one for the gate and
    # up projections.
    shared_input_width = 2 * shape.hidden_size
    output_projection_width = shape.widest_attention_layer.heads * shape.widest_attention_layer.head_dim
    down_projection_width = 0 if role.model_settings.learner.tiled_mlp else shape.intermediate_size
    distinct_input_width = shared_input_width + output_projection_width + down_projection_width
    if shape.uses_lora:  # Only the maps that have an adapter count. The first width is the sum of their input sizes.
        return min(shape.trained_input_width_per_layer, distinct_input_width)
    return distinct_input_width
