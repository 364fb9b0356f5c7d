"""The arithmetic that a step cannot do without, and how fast this device can do any."""

import time

import torch


def forward_flops(config, *, prompts, group_size, prompt_tokens, new_tokens, observed_tokens=0):
    """Of one pass, with each prompt computed once, and the head only where a token is sampled."""
    width, heads = config.hidden_size, config.num_attention_heads
    dim = getattr(config, "head_dim", None) or width // heads
    weights = width * (2 * dim * (heads + config.num_key_value_heads) + 3 * config.intermediate_size)
    sampled, own = group_size * new_tokens, new_tokens + observed_tokens
    attended = prompt_tokens**2 / 2 + group_size * own * (prompt_tokens + own / 2)
    layer = 2 * weights * (prompt_tokens + group_size * own) + 4 * heads * dim * attended
    return prompts * (config.num_hidden_layers * layer + 2 * width * config.vocab_size * sampled)


def matmul_peak(dtype, device="cpu"):
    """In FLOP/s: the best of several large products."""
    size, best_s = 8192 if device == "cuda" else 2048, float("inf")
    matrix = torch.randn(size, size, device=device).to(dtype)
    for _ in range(10):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        best_s = min(best_s, time.perf_counter() - started)
    return 2 * size**3 / best_s
