"""Measures the peak resident size of real learners and engines on this CPU, beside raylrl's estimate for each.

    python -m benchmarks.memory [--at-once 2] [CASE ...]

Every case runs in a fresh process, on one thread. The program prints a table, and exits with status 1 unless every
estimate is within 25% of its measurement.
"""

import argparse
import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks import ROOT
from benchmarks.memory.resident import peak_resident_kb
from raylrl.commands.arguments import load_job
from raylrl.records import Batch, Example, Request


class Case(NamedTuple):
    role: str
    """Either "learner" or "engines"."""
    tokens: int
    """The length of the model's context, and of a micro-batch."""
    policy_settings: list[str]
    """Further settings under `models.policy`. The dtype is fp32 unless they name another."""


TOLERANCE = 0.25
GROUP_SIZE = 4
KB_PER_GB = 2**20
SMALL = "path=HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "path=HuggingFaceTB/SmolLM2-360M-Instruct"
LORA = "lora.rank=16"
BF16 = "dtype=bfloat16"
CASES = {
    "360M": Case("learner", 384, [LARGE]),
    "360M-lora": Case("learner", 384, [LARGE, LORA]),
    "135M": Case("learner", 512, [SMALL]),
    "135M-lora": Case("learner", 512, [SMALL, LORA]),
    "360M-engine": Case("engines", 256, [LARGE]),
    "360M-lora-engine": Case("engines", 256, [LARGE, LORA]),
    "135M-engine": Case("engines", 256, [SMALL]),
    "135M-lora-engine": Case("engines", 256, [SMALL, LORA]),
    "135M-bf16": Case("learner", 64, [SMALL, BF16]),
    "135M-bf16-zero1": Case("learner", 64, [SMALL, BF16, "learner.zero=1"]),
    "135M-bf16-zero2": Case("learner", 64, [SMALL, BF16, "learner.zero=2"]),
    "135M-bf16-zero3": Case("learner", 64, [SMALL, BF16, "learner.zero=3"]),
    "135M-zero2": Case("learner", 256, [SMALL, "learner.zero=2"]),
    "135M-checkpointing": Case("learner", 768, [SMALL, "learner.gradient_checkpointing=true"]),
    "360M-lora-8-layers": Case("learner", 768, [LARGE, LORA, "lora.layers=8"]),
}


def job_of(case):
    """Returns the task and the settings of a run that would have the case's learner or engine."""
    policy_settings = [
        "dtype=float32",
        "engine_kwargs.max_num_seqs=32",
        f"max_model_len={case.tokens}",
        f"learner.micro_batch_tokens={case.tokens}",
        "sampling.max_tokens=8",
        *case.policy_settings,
    ]
    task = ROOT / "benchmarks/fixtures/random_reward.py"
    settings = [f"task={task}", "profile=cpu", f"batch.group_size={GROUP_SIZE}", "kl.coef=0"]
    settings += [f"models.policy.{setting}" for setting in policy_settings]
    return load_job(settings, count_gpus=lambda: 0)


def random_ids(rng, shape):
    """Returns an array of ordinary token ids. SmolLM2's special tokens have lower ids than these."""
    return rng.integers(100, 10_000, shape)


def full_micro_batch(rng, tokens):
    """Returns one group, whose prompt takes half of the micro-batch's `tokens`, and whose replies take the rest."""
    prompt = random_ids(rng, tokens // 2)
    reply_tokens = tokens // 2 // GROUP_SIZE + 1  # A reply's last token is only predicted, and so takes no room.
    examples = []
    for reply in random_ids(rng, (GROUP_SIZE, reply_tokens)):
        ids = np.concatenate([prompt, reply])
        examples.append(Example(ids, prompt_length=len(prompt), advantage=float(rng.normal())))
    return examples


def use_learner(job, tokens):
    """Takes a step of one micro-batch, and a step of two.

    The peak comes in the very last micro-batch, beside both of Adam's moments and the gradients of the one before.
    """
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0")  # DeepSpeed needs these before it is imported.
    import torch
    import torch.distributed as dist

    from raylrl.actors.cpu import release_freed_memory
    from raylrl.learner.worker import Learner

    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    learner = Learner("policy", job.settings, job.chat("policy").stop_ids, torch.device("cpu"))
    learner.reset_optimizer_and_reference()
    rng = np.random.default_rng(0)
    for micro_batches in (1, 2):
        examples = []
        for _ in range(micro_batches):
            examples += full_micro_batch(rng, tokens)
        metrics = learner.trainer.step(Batch("rl", examples, lr=1e-6))
        assert metrics["tokens_computed"] == micro_batches * tokens
        release_freed_memory()
    dist.destroy_process_group()


async def use_engine(job, tokens):
    """Samples three groups, each of which fills half of the engine's batch.

    The first group ends early, and the third takes its place, for which the engine copies its cache.
    """
    import ray  # noqa: F401 (an actor's process has it loaded)

    from raylrl.actors.transformers.engine import TransformersEngine

    engine = TransformersEngine("policy", job.settings, is_trained=True)
    engine.cpu_threads = 1
    await engine.start()
    engine._serving.set()  # An engine serves only once it has verified its weights, and here it has no learner.

    model = job.settings.models["policy"]
    max_tokens = model.sampling.max_tokens
    group_size = model.engine_kwargs["max_num_seqs"] // 2
    rng = np.random.default_rng(0)
    requests = []
    for reply_tokens in (2, max_tokens, max_tokens):
        prompt_ids = random_ids(rng, tokens - max_tokens).tolist()
        sampling = model.sampling.with_changes({"min_tokens": reply_tokens, "max_tokens": reply_tokens})
        requests.append(Request(prompt_ids, n=group_size, sampling=sampling, seed=0))
    await asyncio.gather(*(engine.generate(request) for request in requests))


def run_here(case):
    """Runs the case in this process, and prints the process's peak memory in kB."""
    if case.role == "learner":
        use_learner(job_of(case), case.tokens)
    else:
        asyncio.run(use_engine(job_of(case), case.tokens))
    print(f"peak_kb={peak_resident_kb()}")


def measure_gb(case_name):
    """Runs the case in a fresh process, and returns the peak memory of that process."""
    command = [sys.executable, "-m", "benchmarks.memory", "--here", case_name]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    peak_kb = output.split("peak_kb=")[1].split()[0]  # The libraries may have printed lines of their own.
    return int(peak_kb) / KB_PER_GB


def estimate_gb(case):
    # Only the parent process imports this, so it adds to no measurement.
    from raylrl.sizing.memory import peak_memory_of_each_role

    gb_by_role = {need.role_name: need.total_gb for need in peak_memory_of_each_role(job_of(case))}
    return gb_by_role[f"policy {case.role}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all: {', '.join(CASES)}")
    parser.add_argument("--at-once", type=int, default=2, help="how many cases run side by side")
    parser.add_argument("--here", choices=CASES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    unknown_names = set(arguments.cases) - set(CASES)
    if unknown_names:
        parser.error(f"unknown cases: {', '.join(sorted(unknown_names))}")
    if arguments.here:
        run_here(CASES[arguments.here])
        return 0

    case_names = arguments.cases or list(CASES)
    errors = []
    print("| Case | Tokens | Measured, GB | Estimate, GB | Error |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(arguments.at_once) as threads:
        for name, measured_gb in zip(case_names, threads.map(measure_gb, case_names), strict=True):
            case = CASES[name]
            estimated_gb = estimate_gb(case)
            error = estimated_gb / measured_gb - 1
            errors.append(error)
            print(f"| `{name}` | {case.tokens} | {measured_gb:.2f} | {estimated_gb:.2f} | {error:+.0%} |", flush=True)
    return 0 if all(abs(error) <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
