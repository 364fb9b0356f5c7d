"""The bytes that a learner's micro-batch holds until its backward pass is over."""

from raylrl.learner.head import LOGITS_PER_CHUNK
from raylrl.learner.packing import MAX_KEYS_PER_TOKEN
from raylrl.sizing.hardware import FP32, element_bytes
from raylrl.sizing.roles import Role

CHUNK_BYTES_PER_LOGIT = 3 * FP32  # The products, and two buffers.
UNCHUNKED_BYTES_PER_LOGIT = 6 * FP32  # Autograd also keeps the entropy's two factors, and makes a gradient.


def micro_batch_tokens(role: Role) -> int:
    """The most that one can hold. A sequence is never split, however far it exceeds the budget."""
    budget = role.model.learner.micro_batch_tokens
    if not role.is_policy:
        return max(min(budget, 2 * role.context * role.settings.reward_model.pairs), 2 * role.context)
    return max(budget, role.context) if role.shape.is_packed else role.context


def layer_bytes_per_token(role: Role) -> int:
    """What autograd saves in one Llama-like layer. Other families are taken to save as much."""
    shape, size = role.shape, element_bytes(role)
    norms = 2 * shape.hidden * (FP32 + (0 if shape.frozen else size))
    keys_per_token = min(role.settings.batch.group_size, MAX_KEYS_PER_TOKEN) if shape.is_packed else 1
    attention = 2 * shape.queries + 2 * shape.keys * keys_per_token
    gating = 3 * shape.feed_forward
    # A trained linear map keeps its input. Maps with the same input share it.
    distinct_inputs = 2 * shape.hidden + shape.queries + shape.feed_forward
    inputs = min(shape.trained_inputs, distinct_inputs)
    return norms + size * (attention + gating + inputs)


def activation_bytes(role: Role) -> int:
    shape, layer = role.shape, layer_bytes_per_token(role)
    if role.model.learner.gradient_checkpointing:  # Every layer's input, and one layer computed again.
        saved = shape.layers * shape.hidden * element_bytes(role) + layer
    else:
        saved = shape.trained_layers * layer
    return micro_batch_tokens(role) * (saved + layer)  # The last is for the gradients that flow through a layer.


def head_bytes(role: Role) -> int:
    """A policy's logits, and the gradient of its head while that is being summed."""
    if not role.is_policy:
        return 0
    shape, tokens = role.shape, micro_batch_tokens(role)
    if not shape.is_packed:
        return min(tokens, role.model.sampling.max_tokens) * shape.vocabulary * UNCHUNKED_BYTES_PER_LOGIT
    logits = min(tokens * shape.vocabulary, LOGITS_PER_CHUNK["cuda" if role.gpus else "cpu"])
    gradient = 0 if shape.frozen else shape.vocabulary * shape.hidden * element_bytes(role)
    return logits * CHUNK_BYTES_PER_LOGIT + gradient
