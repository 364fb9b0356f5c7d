"""The learner's packing, attention, head and loss, on a random model that is built from its shape alone.

    python -m benchmarks.speed.learner [--shape Qwen3-0.6B] [--work PROMPTS GROUP PROMPT_TOKENS NEW_TOKENS] [--budget N]

It needs only torch and transformers, so plain AdamW stands where DeepSpeed would, with ZeRO 0's precision. It takes a
GPU if there is one. Prints a JSON line without prefix sharing, and one with it. `--plain` adds a line for a plain
transformers learner, with the same tokens in a micro-batch.
"""

import argparse
import gc
import json
import time
from functools import partial
from statistics import median

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.arithmetic import forward_flops, matmul_peak
from raylrl.algos.losses import clipped_policy_loss
from raylrl.learner.logprobs import LogProbModel
from raylrl.learner.precision import MasterWeights
from raylrl.models.gpu_allocator import prepare_allocator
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
DTYPE = torch.bfloat16 if DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32


def config_of(shape):
    kind, *sizes = SHAPES[shape]
    fields = dict(zip(KEYS.split(), sizes, strict=True)) | BEYOND_THE_SHAPE.get(shape, {})
    return AutoConfig.for_model(kind, **fields, tie_word_embeddings=True)


def measure(steps, shape="SmolLM2-135M", work=(4, 5, 400, 32), budget=768, plain=False):
    prepare_allocator(torch.device(DEVICE), max_gb=None)
    yield from _measure_ours(steps, shape, work, budget)
    if plain:
        gc.collect()  # Our learner's tensors must not count toward the plain one's memory.
        yield _measure_plain(steps, shape, work, budget)


def _measure_ours(steps, shape, work, budget):
    with torch.device(DEVICE):
        module = LogProbModel(AutoModelForCausalLM.from_config(config_of(shape)), stop_ids=[0]).train()
    optimizer = torch.optim.AdamW(module.parameters(), lr=1e-6, fused=True)
    masters = MasterWeights(optimizer, DTYPE)
    if DEVICE == "cuda":
        module.try_kernel(torch.device(DEVICE), DTYPE)
        module.try_compiled_head(torch.device(DEVICE), DTYPE)
        module.try_compiled_layers(module, whole=True)
    assert not module.notes, module.notes
    for is_shared in (False, True):
        module.shares_prefixes = is_shared
        step = partial(_our_step, module, optimizer, masters, budget)
        yield {"learner": "raylrl", **_timed(step, module.model, steps, shape, work, is_shared)}
    torch.compiler.reset()  # Its graphs would keep the model alive.


def _measure_plain(steps, shape, work, budget):
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config_of(shape)).train()
    step = partial(_plain_step, model, torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True), budget)
    return {"learner": "transformers", **_timed(step, model, steps, shape, work, is_shared=False)}


def _timed(step, model, steps, shape, work, is_shared):
    """The first step is left out."""
    prompts, group_size, prompt_tokens, new_tokens = work
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(steps + 1):
        examples = _examples(model.config, *work)
        started = time.perf_counter()
        step(examples)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)

    step_s = median(seconds[1:])
    row = {"shape": shape, "parameters": model.num_parameters(), "device": DEVICE, "shared": is_shared}
    row |= {"median_s": step_s, "fastest_s": min(seconds[1:]), "slowest_s": max(seconds[1:])}
    row["sequence_tokens_per_s"] = prompts * group_size * (prompt_tokens + new_tokens) / step_s
    if DEVICE == "cuda":
        row["peak_gb"] = torch.cuda.max_memory_allocated() / 2**30
    if shape not in BEYOND_THE_SHAPE:  # `forward_flops` counts a Llama's layers.
        groups = {"prompts": prompts, "group_size": group_size}
        if not is_shared:
            groups = {"prompts": prompts * group_size, "group_size": 1}
        flops = 3 * forward_flops(model.config, **groups, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
        row["mfu"] = flops / step_s / matmul_peak(DTYPE, DEVICE)
    return row


def _examples(config, prompts, group_size, prompt_tokens, new_tokens):
    rng = np.random.default_rng()
    heads = rng.integers(1, config.vocab_size, (prompts, prompt_tokens)).repeat(group_size, axis=0)
    sequences = np.concatenate([heads, rng.integers(1, config.vocab_size, (len(heads), new_tokens))], axis=1)
    return [Example(ids, prompt_tokens) for ids in sequences]


def _loss(logprobs, trained_tokens):
    ratios, advantages = (logprobs - logprobs.detach()).exp(), torch.randn_like(logprobs)
    losses, _ = clipped_policy_loss(ratios, advantages, clip=0.2, clip_high=0.2, dual_clip=3.0)
    return losses.sum() / trained_tokens


def _our_step(module, optimizer, masters, budget, examples):
    trained_tokens = sum(example.trained_tokens for example in examples)
    for places in module.plan(examples, ranks=1, budget=budget)[0]:
        tree = module.pack([examples[place] for place in places]).to(torch.device(DEVICE))
        _loss(module(tree)[0], trained_tokens).backward()
    masters.max_norm = 1.0
    optimizer.step()
    module.zero_grad()
    assert masters.grad_norm > 0


def _plain_step(model, optimizer, budget, examples):
    """Whole sequences under autocast, with logits only for the replies. All are equally long, so none is padded."""
    ids = torch.tensor(np.stack([example.ids for example in examples]), device=DEVICE)
    new_tokens = examples[0].trained_tokens
    for micro_batch in ids.split(max(budget // ids.shape[1], 1)):
        with torch.autocast(DEVICE, DTYPE, enabled=torch.bfloat16 == DTYPE):
            logits = model(input_ids=micro_batch[:, :-1], logits_to_keep=new_tokens, use_cache=False).logits
        logprobs = logits.float().log_softmax(-1).gather(-1, micro_batch[:, -new_tokens:, None])
        _loss(logprobs.flatten(), len(ids) * new_tokens).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default=argparse.SUPPRESS)
    parser.add_argument("--work", type=int, nargs=4, default=argparse.SUPPRESS)
    parser.add_argument("--budget", type=int, default=argparse.SUPPRESS, help="tokens in a micro-batch")
    parser.add_argument("--plain", action="store_true", help="also times a plain transformers learner")
    parser.add_argument("--steps", type=int, default=3)
    for row in measure(**vars(parser.parse_args())):
        print(json.dumps(row), flush=True)
