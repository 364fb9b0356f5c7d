"""A whole step of raylrl, of TRL and of a plain transformers loop, on the same prompts and lengths.

The peers run on CPUs only, so with GPUs there are none.
"""

from dataclasses import asdict
from pathlib import Path
from statistics import median

import ray
import torch
from transformers import AutoConfig

from benchmarks.speed.arithmetic import forward_flops, matmul_peak
from benchmarks.speed.bench import RANDOM_REWARD, Run, spread
from benchmarks.speed.work import Work
from raylrl.cluster.connection import is_attached
from raylrl.models.weights import compute_dtype

WORKS = Work(4, 5, 400, 32), Work(4, 4, 64, 128)
PEERS = {"TRL": "trl_peer.py", "plain loop": "plain_loop.py"}
WITH_A_TOOL = Work(4, 4, 400, 32, turns=4, result_tokens=64)
PASSES = 4  # One to sample, one forward, and a backward pass that costs two.


def with_a_tool(bench):
    return measure(bench, [WITH_A_TOOL], {"TRL": PEERS["TRL"]}, Path(__file__).parent / "tasks/fixed_turns.py")


def measure(bench, works=WORKS, peers=PEERS, task=RANDOM_REWARD):
    model, gpus = bench.job().settings.models["policy"], bench.gpus()
    dtype = torch.bfloat16 if gpus and model.dtype == "auto" else compute_dtype(model.dtype, "cpu")
    peak = gpus * _gpu_peak(dtype) if gpus else matmul_peak(dtype)
    for work in works:
        limit_s = PASSES * _forward_flops(AutoConfig.from_pretrained(model.path), work) / peak
        ours = bench.timed(work, bench.repeats, task=task)
        assert {line["policy/tokens_trained"] for line in ours.steps} == {work.trained_tokens}
        parts = {f"{it}_s": median(ours.seconds(it)) for it in ("wait", "learn", "sync")}
        parts["cache_hit_rate"] = median(line["policy/cache_hit_rate"] for line in ours.steps)
        yield _row(work, "raylrl", ours, limit_s, gpus) | parts | ours.idle() | {"matmul_gflops": peak / 1e9}
        for system, script in () if gpus else peers.items():
            rows = work.rows(bench.chat, bench.repeats + 1)
            asked = asdict(work) | ({"result_ids": work.result(bench.chat)[1]} if work.turns > 1 else {})
            whole = bench.peer(script, rows, dtype=str(dtype).removeprefix("torch."), **asked)
            row = _row(work, system, Run(whole.steps[1:], whole.peak_gb), limit_s, gpus)
            yield row | {"our_speedup": row["median_s"] / median(ours.seconds())}


def _forward_flops(config, work):
    lengths = {"new_tokens": work.turns * work.new_tokens, "observed_tokens": work.observed_tokens}
    return forward_flops(
        config, prompts=work.prompts, group_size=work.group_size, prompt_tokens=work.prompt_tokens, **lengths
    )


def _row(work, system, run, limit_s, gpus):
    times = spread(run.seconds())
    rate = work.trained_tokens / times["median_s"]
    rates = {"tokens_per_s": rate, "per_device": rate / (gpus or 1), "mfu": limit_s / times["median_s"]}
    return {"work": str(work), "system": system, **times, **rates, "peak_gb": run.peak_gb}


def _gpu_peak(dtype):
    if not is_attached():
        return matmul_peak(dtype, "cuda")
    return ray.get(ray.remote(num_gpus=1)(matmul_peak).remote(dtype, "cuda"))
