"""Times the learner's packing, attention, head and loss, on a random model that is built from its shape alone.

    python -m benchmarks.speed.learner [--shape Qwen3-0.6B] [--work PROMPTS GROUP PROMPT_TOKENS NEW_TOKENS] [--budget N]

It needs only torch and transformers, so plain AdamW stands where DeepSpeed would, with the precision of ZeRO stage 0.
It takes a GPU if there is one. It prints one JSON line in which every reply computes its own prompt, and one in which
a group's replies share their prompt. `--plain` adds a line for a plain transformers learner, with the same number of
tokens in a micro-batch.
"""

import argparse
import gc
import json
import time
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.arithmetic import forward_flops, matmul_peak
from benchmarks.speed.work import Work
from raylrl.algos.losses import clipped_policy_loss
from raylrl.learner.logprobs import LogProbModel
from raylrl.learner.precision import MasterWeights
from raylrl.models.gpu_allocator import prepare_allocator
from raylrl.records import Example


class Shape(NamedTuple):
    """The fields of a transformers config that every model here has."""

    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int


SHAPES = {
    "tiny": Shape("llama", 64, 96, 2, 4, 2, 16, 384),
    "SmolLM2-135M": Shape("llama", 576, 1536, 30, 9, 3, 64, 49152),
    "Qwen3-0.6B": Shape("qwen3", 1024, 3072, 28, 16, 8, 128, 151936),
    "windowed": Shape("gemma3_text", 640, 2048, 16, 4, 1, 128, 32768),
    "mixture": Shape("qwen3_moe", 512, 1024, 12, 8, 2, 64, 32768),
    "hybrid": Shape("qwen3_5_text", 640, 2048, 12, 4, 2, 128, 32768),
}
# Further config fields, for the shapes whose layers are not like Llama's.
SPECIAL_FIELDS = {
    "windowed": {"sliding_window": 128},
    "mixture": {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    "hybrid": {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
}
DEFAULT_SHAPE = "SmolLM2-135M"
DEFAULT_WORK = Work(prompts=4, group_size=5, prompt_tokens=400, new_tokens=32)
DEFAULT_MICRO_BATCH_TOKENS = 768
LEARNING_RATE = 1e-6
MAX_GRAD_NORM = 1.0
FORWARD_PASSES_PER_STEP = 3  # A backward pass costs as much as two forward passes.

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32


def config_of(shape):
    """Returns the transformers config of the shape with this name."""
    fields = SHAPES[shape]._asdict() | SPECIAL_FIELDS.get(shape, {})
    return AutoConfig.for_model(**fields, tie_word_embeddings=True)


def measure(steps, shape=DEFAULT_SHAPE, work=DEFAULT_WORK, micro_batch_tokens=DEFAULT_MICRO_BATCH_TOKENS, plain=False):
    """Yields two rows for raylrl's learner, and with `plain` one for a plain transformers learner."""
    prepare_allocator(torch.device(DEVICE), max_gb=None)
    yield from _measure_raylrl(steps, shape, work, micro_batch_tokens)
    if plain:
        gc.collect()  # The tensors of raylrl's learner must not count toward the plain learner's memory.
        yield _measure_plain(steps, shape, work, micro_batch_tokens)


def _measure_raylrl(steps, shape, work, micro_batch_tokens):
    """Yields a row without shared prompts, and a row with them."""
    with torch.device(DEVICE):
        module = LogProbModel(AutoModelForCausalLM.from_config(config_of(shape)), stop_ids=[0]).train()
    optimizer = torch.optim.AdamW(module.parameters(), lr=LEARNING_RATE, fused=True)
    masters = MasterWeights(optimizer, DTYPE)  # The model computes in DTYPE, and the optimiser updates fp32 copies.
    masters.max_norm = MAX_GRAD_NORM
    if DEVICE == "cuda":
        module.try_fast_kernels(torch.device(DEVICE), DTYPE)
        module.try_compiled_head(torch.device(DEVICE), DTYPE)
        module.try_compiled_layers(module, whole_layers=True)
    assert not module.notes, module.notes  # A note would say that one of the fast paths is off.

    take_step = partial(_raylrl_step, module, optimizer, masters, micro_batch_tokens)
    for shares_prompts in (False, True):
        module.shares_prefixes = shares_prompts
        yield {"learner": "raylrl", **_time_steps(take_step, module.model, steps, shape, work, shares_prompts)}
    torch.compiler.reset()  # The compiled graphs would keep the model alive.


def _measure_plain(steps, shape, work, micro_batch_tokens):
    """Returns the row of a plain transformers learner."""
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config_of(shape)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    take_step = partial(_plain_step, model, optimizer, micro_batch_tokens)
    return {"learner": "transformers", **_time_steps(take_step, model, steps, shape, work, shares_prompts=False)}


def _time_steps(take_step, model, steps, shape, work, shares_prompts):
    """Calls `take_step` once to warm up, and then `steps` times. Returns the columns that describe the later calls."""
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    all_seconds = []
    for _ in range(steps + 1):
        examples = _random_examples(work, model.config.vocab_size)
        started_at = time.perf_counter()
        take_step(examples)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        all_seconds.append(time.perf_counter() - started_at)

    seconds = all_seconds[1:]
    step_s = median(seconds)
    row = {
        "shape": shape,
        "parameters": model.num_parameters(),
        "device": DEVICE,
        "shared": shares_prompts,
        "median_s": step_s,
        "fastest_s": min(seconds),
        "slowest_s": max(seconds),
        "sequence_tokens_per_s": work.replies * work.sequence_tokens / step_s,
    }
    if DEVICE == "cuda":
        row["peak_gb"] = torch.cuda.max_memory_allocated() / 2**30
    if shape not in SPECIAL_FIELDS:  # `forward_flops` can count only layers like Llama's.
        row["mfu"] = _step_flops(model.config, work, shares_prompts) / step_s / matmul_peak(DTYPE, DEVICE)
    return row


def _step_flops(config, work, shares_prompts):
    """Returns the operations of one step. Without shared prompts, each reply counts as a group of its own."""
    flops_of_one_pass = forward_flops(
        config,
        prompts=work.prompts if shares_prompts else work.replies,
        group_size=work.group_size if shares_prompts else 1,
        prompt_tokens=work.prompt_tokens,
        new_tokens=work.new_tokens,
    )
    return FORWARD_PASSES_PER_STEP * flops_of_one_pass


def _random_examples(work, vocabulary_size):
    """Returns one step's sequences of random tokens. The replies of a group have the same prompt."""
    rng = np.random.default_rng()
    prompts = rng.integers(1, vocabulary_size, (work.prompts, work.prompt_tokens))
    replies = rng.integers(1, vocabulary_size, (work.replies, work.new_tokens))
    sequences = np.concatenate([prompts.repeat(work.group_size, axis=0), replies], axis=1)
    return [Example(ids, prompt_length=work.prompt_tokens) for ids in sequences]


def _loss(logprobs, tokens_in_step):
    """Returns a micro-batch's part of the clipped policy loss, with random advantages. logprobs: [trained tokens]."""
    ratios = (logprobs - logprobs.detach()).exp()
    advantages = torch.randn_like(logprobs)
    token_losses, _ = clipped_policy_loss(ratios, advantages, clip=0.2, clip_high=0.2, dual_clip=3.0)
    return token_losses.sum() / tokens_in_step


def _raylrl_step(module, optimizer, masters, micro_batch_tokens, examples):
    """Takes one step, with the examples packed as raylrl's learner packs them."""
    tokens_in_step = sum(example.trained_tokens for example in examples)
    (micro_batches,) = module.plan_micro_batches(examples, ranks=1, max_tokens=micro_batch_tokens)
    for example_indices in micro_batches:
        pack = module.pack_examples([examples[index] for index in example_indices]).to(torch.device(DEVICE))
        logprobs, _entropies, _values = module(pack)
        _loss(logprobs, tokens_in_step).backward()
    optimizer.step()
    module.zero_grad()
    assert masters.grad_norm > 0


def _plain_step(model, optimizer, micro_batch_tokens, examples):
    """Takes one step on whole sequences under autocast, with logits only for the replies.

    All sequences are equally long, so none is padded.
    """
    ids = torch.tensor(np.stack([example.ids for example in examples]), device=DEVICE)  # [sequences, tokens]
    sequence_count, sequence_tokens = ids.shape
    new_tokens = examples[0].trained_tokens
    sequences_per_micro_batch = max(micro_batch_tokens // sequence_tokens, 1)
    for micro_batch in ids.split(sequences_per_micro_batch):
        with torch.autocast(DEVICE, DTYPE, enabled=torch.bfloat16 == DTYPE):
            logits = model(input_ids=micro_batch[:, :-1], logits_to_keep=new_tokens, use_cache=False).logits
        reply_ids = micro_batch[:, -new_tokens:, None]  # [sequences, new tokens, 1]
        logprobs = logits.float().log_softmax(-1).gather(-1, reply_ids)
        _loss(logprobs.flatten(), sequence_count * new_tokens).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
    optimizer.step()
    optimizer.zero_grad()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default=DEFAULT_SHAPE)
    parser.add_argument("--work", type=int, nargs=4, metavar=("PROMPTS", "GROUP", "PROMPT_TOKENS", "NEW_TOKENS"))
    parser.add_argument("--budget", type=int, default=DEFAULT_MICRO_BATCH_TOKENS, help="tokens in a micro-batch")
    parser.add_argument("--plain", action="store_true", help="also times a plain transformers learner")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()

    work = Work(*arguments.work) if arguments.work else DEFAULT_WORK
    for row in measure(arguments.steps, arguments.shape, work, arguments.budget, arguments.plain):
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
