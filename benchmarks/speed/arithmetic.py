"""The arithmetic that a step cannot do without, and how fast this device can do arithmetic at best.

Together they give the shortest time that a step could take. That time, as a share of the measured one, is the step's
MFU (model FLOPs utilisation).
"""

import time

import torch

FLOPS_PER_MULTIPLY_ADD = 2
TIMED_PRODUCTS = 10


def forward_flops(config, *, prompts, group_size, prompt_tokens, new_tokens, observed_tokens=0):
    """Returns the floating-point operations of one forward pass of a Llama-like model with this transformers config.

    Each of the `prompts` is computed once, and has `group_size` replies. A reply has `new_tokens` sampled tokens, and
    `observed_tokens` that came from tools. The head is computed only where a token is sampled.
    """
    width = config.hidden_size
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or width // heads
    # The query and output projections have all heads, and the key and value projections have the key-value heads.
    attention_weights = 2 * width * head_dim * (heads + config.num_key_value_heads)
    feed_forward_weights = 3 * width * config.intermediate_size  # The gate, up and down projections.

    # The rest counts for one prompt and its replies.
    reply_tokens = new_tokens + observed_tokens
    computed_tokens = prompt_tokens + group_size * reply_tokens
    # A token attends to the tokens before it. In a reply, those are the prompt and, on average, half of the reply.
    attended_pairs = prompt_tokens**2 / 2 + group_size * reply_tokens * (prompt_tokens + reply_tokens / 2)
    # For each pair, every head multiplies the query by the key, and then the score by the value.
    attention_multiply_adds = 2 * heads * head_dim * attended_pairs
    layer_multiply_adds = (attention_weights + feed_forward_weights) * computed_tokens + attention_multiply_adds
    head_multiply_adds = width * config.vocab_size * group_size * new_tokens

    multiply_adds = config.num_hidden_layers * layer_multiply_adds + head_multiply_adds
    return prompts * FLOPS_PER_MULTIPLY_ADD * multiply_adds


def matmul_peak(dtype, device="cpu"):
    """Returns the device's FLOP/s in the fastest of several products of large matrices."""
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device).to(dtype)
    seconds = []
    for _ in range(TIMED_PRODUCTS):
        started_at = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()  # Reading a value waits until a GPU has finished.
        seconds.append(time.perf_counter() - started_at)
    return FLOPS_PER_MULTIPLY_ADD * size**3 / min(seconds)
