"""The learner's packing, attention, head and loss, on a random model that is built from its shape alone.

    python -m benchmarks.speed.learner [--shape Qwen3-0.6B] [--work PROMPTS GROUP PROMPT_TOKENS NEW_TOKENS] [--budget N]

It needs only torch and transformers, so plain AdamW stands where DeepSpeed would, with ZeRO 0's precision. It takes a
GPU if there is one. Prints a JSON line without prefix sharing, and one with it.
"""

import argparse
import json
import time
from statistics import median

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.arithmetic import forward_flops, matmul_peak
from raylrl.algos.losses import clipped_policy_loss
from raylrl.learner.logprobs import LogProbModel
from raylrl.learner.precision import MasterWeights
from raylrl.records import Example

KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
SHAPES = {
    "tiny": ("llama", 64, 96, 2, 4, 2, 16, 384),
    "SmolLM2-135M": ("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "windowed": ("gemma3_text", 640, 2048, 16, 4, 1, 128, 32768),
    "mixture": ("qwen3_moe", 512, 1024, 12, 8, 2, 64, 32768),
    "hybrid": ("qwen3_5_text", 640, 2048, 12, 4, 2, 128, 32768),
}
BEYOND_THE_SHAPE = {
    "windowed": {"sliding_window": 128},
    "mixture": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "hybrid": {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def measure(steps, shape="SmolLM2-135M", work=(4, 5, 400, 32), budget=768):
    kind, *sizes = SHAPES[shape]
    fields = dict(zip(KEYS.split(), sizes, strict=True)) | BEYOND_THE_SHAPE.get(shape, {})
    config = AutoConfig.for_model(kind, **fields, tie_word_embeddings=True)
    dtype = torch.bfloat16 if DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32
    with torch.device(DEVICE):
        module = LogProbModel(AutoModelForCausalLM.from_config(config), stop_ids=[0]).train()
    optimizer, peak = torch.optim.AdamW(module.parameters(), lr=1e-6, fused=True), matmul_peak(dtype, DEVICE)
    masters = MasterWeights(optimizer, dtype)
    if DEVICE == "cuda":
        module.try_kernel(torch.device(DEVICE), dtype)
        module.try_compiled_head(torch.device(DEVICE), dtype)
        module.try_compiled_layers(module, whole=True)
    assert not module.notes, module.notes
    prompts, group_size, prompt_tokens, new_tokens = work
    for is_shared in (False, True):
        module.shares_prefixes, groups = is_shared, group_size if is_shared else 1
        seconds = [_step(module, optimizer, masters, _examples(config, *work), budget) for _ in range(steps + 1)][1:]
        lengths = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
        flops = 3 * forward_flops(config, prompts=prompts * group_size // groups, group_size=groups, **lengths)
        tokens, step_s = prompts * group_size * (prompt_tokens + new_tokens), median(seconds)
        times = {"median_s": step_s, "fastest_s": min(seconds), "slowest_s": max(seconds)}
        rates = {"sequence_tokens_per_s": tokens / step_s}
        if shape not in BEYOND_THE_SHAPE:  # `forward_flops` counts a Llama's layers.
            rates["mfu"] = flops / step_s / peak
        yield {
            "shape": shape,
            "parameters": module.model.num_parameters(),
            "device": DEVICE,
            "shared": is_shared,
            **times,
            **rates,
        }


def _examples(config, prompts, group_size, prompt_tokens, new_tokens):
    rng = np.random.default_rng()
    heads = rng.integers(1, config.vocab_size, (prompts, prompt_tokens)).repeat(group_size, axis=0)
    sequences = np.concatenate([heads, rng.integers(1, config.vocab_size, (len(heads), new_tokens))], axis=1)
    return [Example(ids, prompt_tokens) for ids in sequences]


def _step(module, optimizer, masters, examples, budget):
    started, trained = time.perf_counter(), sum(it.trained_tokens for it in examples)
    for places in module.plan(examples, ranks=1, budget=budget)[0]:
        tree = module.pack([examples[it] for it in places]).to(torch.device(DEVICE))
        logprobs = module(tree)[0]
        ratios, advantages = (logprobs - logprobs.detach()).exp(), torch.randn_like(logprobs)
        losses, _ = clipped_policy_loss(ratios, advantages, clip=0.2, clip_high=0.2, dual_clip=3.0)
        (losses.sum() / trained).backward()
    masters.max_norm = 1.0
    optimizer.step()
    module.zero_grad()
    assert masters.grad_norm > 0
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default=argparse.SUPPRESS)
    parser.add_argument("--work", type=int, nargs=4, default=argparse.SUPPRESS)
    parser.add_argument("--budget", type=int, default=argparse.SUPPRESS, help="tokens in a micro-batch")
    parser.add_argument("--steps", type=int, default=3)
    for row in measure(**vars(parser.parse_args())):
        print(json.dumps(row), flush=True)
