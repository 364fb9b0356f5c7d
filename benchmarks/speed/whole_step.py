"""A whole step of raylrl, of TRL and of a plain transformers loop, on the same prompts and lengths.

The peers run on CPUs only, so with GPUs there are none.
"""

from dataclasses import asdict
from statistics import median

import ray
import torch
from transformers import AutoConfig

from benchmarks.speed.arithmetic import forward_flops, matmul_peak
from benchmarks.speed.bench import Run, spread
from benchmarks.speed.work import Work
from raylrl.cluster.connection import is_attached
from raylrl.models.weights import compute_dtype

WORKS = Work(4, 5, 400, 32), Work(4, 4, 64, 128)
PEERS = {"TRL": "trl_peer.py", "plain loop": "plain_loop.py"}
PASSES = 4  # One to sample, one forward, and a backward pass that costs two.


def measure(bench):
    model, gpus = bench.job().settings.models["policy"], bench.gpus()
    dtype = torch.bfloat16 if gpus and model.dtype == "auto" else compute_dtype(model.dtype, "cpu")
    peak = gpus * _gpu_peak(dtype) if gpus else matmul_peak(dtype)
    for work in WORKS:
        limit_s = PASSES * forward_flops(AutoConfig.from_pretrained(model.path), **asdict(work)) / peak
        ours = bench.timed(work, bench.repeats)
        assert {line["policy/tokens_trained"] for line in ours.steps} == {work.trained_tokens}
        parts = {f"{it}_s": median(ours.seconds(it)) for it in ("wait", "learn", "sync")}
        yield _row(work, "raylrl", ours, limit_s, gpus) | parts | ours.idle() | {"matmul_gflops": peak / 1e9}
        for system, script in () if gpus else PEERS.items():
            rows = work.rows(bench.chat, bench.repeats + 1)
            whole = bench.peer(script, rows, dtype=str(dtype).removeprefix("torch."), **asdict(work))
            row = _row(work, system, Run(whole.steps[1:], whole.peak_gb), limit_s, gpus)
            yield row | {"our_speedup": row["median_s"] / median(ours.seconds())}


def _row(work, system, run, limit_s, gpus):
    times = spread(run.seconds())
    rate = work.trained_tokens / times["median_s"]
    rates = {"tokens_per_s": rate, "per_device": rate / (gpus or 1), "mfu": limit_s / times["median_s"]}
    return {"work": str(work), "system": system, **times, **rates, "peak_gb": run.peak_gb}


def _gpu_peak(dtype):
    if not is_attached():
        return matmul_peak(dtype, "cuda")
    return ray.get(ray.remote(num_gpus=1)(matmul_peak).remote(dtype, "cuda"))
