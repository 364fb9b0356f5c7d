"""Measures the peak resident size of real learners and engines on this CPU, beside the estimate for each.

Every case runs in a fresh process, on one thread. Prints a table, and exits 1 unless all are within 25%.
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from raylrl.commands.arguments import load_job
from raylrl.records import Batch, Example, Request

HERE = Path(__file__).parent
TOLERANCE = 0.25
GROUP_SIZE = 4
SMALL, LARGE = (f"path=HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
LORA, BF16, CHECKPOINTING = "lora.rank=16", "dtype=bfloat16", "learner.gradient_checkpointing=true"

# The role, the tokens of its context and of its micro-batches, and the policy's other settings. fp32 unless named.
CASES = {
    "360M": ("learner", 384, LARGE),
    "360M-lora": ("learner", 384, LARGE, LORA),
    "135M": ("learner", 512, SMALL),
    "135M-lora": ("learner", 512, SMALL, LORA),
    "360M-engine": ("engines", 256, LARGE),
    "360M-lora-engine": ("engines", 256, LARGE, LORA),
    "135M-engine": ("engines", 256, SMALL),
    "135M-lora-engine": ("engines", 256, SMALL, LORA),
    "135M-bf16": ("learner", 64, SMALL, BF16),
    "135M-bf16-zero1": ("learner", 64, SMALL, BF16, "learner.zero=1"),
    "135M-bf16-zero2": ("learner", 64, SMALL, BF16, "learner.zero=2"),
    "135M-bf16-zero3": ("learner", 64, SMALL, BF16, "learner.zero=3"),
    "135M-zero2": ("learner", 256, SMALL, "learner.zero=2"),
    "135M-checkpointing": ("learner", 768, SMALL, CHECKPOINTING),
    "360M-lora-8-layers": ("learner", 768, LARGE, LORA, "lora.layers=8"),
}


def job_of(case):
    _, tokens, *changes = CASES[case]
    lengths = [f"max_model_len={tokens}", f"learner.micro_batch_tokens={tokens}", "sampling.max_tokens=8"]
    policy = ["dtype=float32", "engine_kwargs.max_num_seqs=32", *lengths, *changes]
    words = [
        f"task={HERE.parent / 'fixtures/random_reward.py'}",
        "profile=cpu",
        f"batch.group_size={GROUP_SIZE}",
        "kl.coef=0",
    ]
    return load_job([*words, *(f"models.policy.{it}" for it in policy)], lambda: 0)


def full_micro_batch(rng, tokens):
    """One group, whose prompt takes half of the budget, and whose replies take the other half."""
    prompt = rng.integers(100, 10_000, tokens // 2)
    replies = rng.integers(100, 10_000, (GROUP_SIZE, tokens // 2 // GROUP_SIZE + 1))
    return [Example(np.concatenate([prompt, reply]), len(prompt), float(rng.normal())) for reply in replies]


def learn(job, tokens):
    """The peak comes in the second step's second micro-batch, beside both Adam's moments and the first's gradients."""
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")
    import torch
    import torch.distributed as dist

    from raylrl.actors.cpu import release_freed_memory
    from raylrl.learner.worker import Learner

    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    learner = Learner("policy", job.settings, job.chat("policy").stop_ids, torch.device("cpu"))
    learner.reset_optimizer_and_reference()
    rng = np.random.default_rng(0)
    for count in (1, 2):
        examples = [example for _ in range(count) for example in full_micro_batch(rng, tokens)]
        assert learner.trainer.step(Batch("rl", examples, 1e-6))["tokens_computed"] == count * tokens
        release_freed_memory()
    dist.destroy_process_group()


async def sample(job, tokens):
    """Two groups fill the batch. One ends early, and a third takes its place, for which the cache is copied."""
    import ray  # noqa: F401 (an actor's process has it loaded)

    from raylrl.actors.transformers.engine import TransformersEngine

    model = job.settings.models["policy"]
    engine = TransformersEngine("policy", job.settings, is_trained=True)
    engine.threads = 1
    await engine.start()
    engine._serving.set()  # No learner is there to verify its weights against.
    longest, streams = model.sampling.max_tokens, model.engine_kwargs["max_num_seqs"]
    prompts = np.random.default_rng(0).integers(100, 10_000, (3, tokens - longest)).tolist()
    samplings = [model.sampling.changed({"min_tokens": it, "max_tokens": it}) for it in (2, longest, longest)]
    requests = [Request(prompt, streams // 2, it, seed=0) for prompt, it in zip(prompts, samplings, strict=True)]
    await asyncio.gather(*map(engine.generate, requests))


def run_here(case):
    kind, tokens, *_ = CASES[case]
    if kind == "learner":
        learn(job_of(case), tokens)
    else:
        asyncio.run(sample(job_of(case), tokens))
    print(re.search(r"VmHWM:.*", Path("/proc/self/status").read_text())[0])


def measured_gb(case):
    output = subprocess.check_output([sys.executable, __file__, "--here", case], text=True)
    return int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]) / 2**20


def estimated_gb(case):
    from raylrl.sizing.memory import estimate

    return next(it.gb for it in estimate(job_of(case)) if it.role == f"policy {CASES[case][0]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--at-once", type=int, default=2, help="how many cases run side by side")
    parser.add_argument("--here", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    if options.here:
        return run_here(options.here)
    cases, errors = options.cases or list(CASES), []
    print("| Case | Tokens | Measured, GB | Estimate, GB | Error |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(options.at_once) as pool:
        for case, measured in zip(cases, pool.map(measured_gb, cases), strict=True):
            estimated = estimated_gb(case)
            errors.append(estimated / measured - 1)
            print(f"| `{case}` | {CASES[case][1]} | {measured:.2f} | {estimated:.2f} | {errors[-1]:+.0%} |", flush=True)
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
