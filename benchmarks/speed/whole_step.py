"""Times a whole step of raylrl, of TRL and of a plain transformers loop, on the same prompts and lengths.

The last two are the *peers*. They are run on CPUs only, so with GPUs raylrl is timed alone. The column `mfu` is the
time that a step's arithmetic would take at the devices' peak speed, as a share of the measured time.
"""

from dataclasses import asdict
from pathlib import Path
from statistics import median

import ray
import torch
from transformers import AutoConfig

from benchmarks.speed.arithmetic import forward_flops, matmul_peak
from benchmarks.speed.bench import RANDOM_REWARD_TASK, Run, time_columns
from benchmarks.speed.work import Work
from raylrl.cluster.connection import connect_if_cluster_runs
from raylrl.models.weights import compute_dtype

LONG_PROMPTS = Work(prompts=4, group_size=5, prompt_tokens=400, new_tokens=32)
LONG_REPLIES = Work(prompts=4, group_size=4, prompt_tokens=64, new_tokens=128)
WITH_A_TOOL = Work(prompts=4, group_size=4, prompt_tokens=400, new_tokens=32, turns=4, result_tokens=64)
FIXED_TURNS_TASK = Path(__file__).parent / "tasks/fixed_turns.py"
SCRIPT_BY_PEER = {"TRL": "trl_peer.py", "plain loop": "plain_loop.py"}
FORWARD_PASSES_PER_STEP = 4  # One to sample, one in the learner, and a backward pass that costs as much as two.


def measure(bench):
    """Yields a row for each kind of work and each system, with replies of one turn."""
    return _compare(bench, [LONG_PROMPTS, LONG_REPLIES], peers=["TRL", "plain loop"], task=RANDOM_REWARD_TASK)


def measure_with_a_tool(bench):
    """Yields a row for raylrl and one for TRL, with replies of several turns."""
    return _compare(bench, [WITH_A_TOOL], peers=["TRL"], task=FIXED_TURNS_TASK)


def _compare(bench, works, peers, task):
    """Yields, for each of the `works`, a row for raylrl and then one for each peer."""
    model = bench.job().settings.models["policy"]
    gpus = bench.gpus()
    dtype = torch.bfloat16 if gpus and model.dtype == "auto" else compute_dtype(model.dtype, "cpu")
    peak_flops_per_s = gpus * _peak_of_one_gpu(dtype) if gpus else matmul_peak(dtype)

    for work in works:
        arithmetic_s = _step_flops(AutoConfig.from_pretrained(model.path), work) / peak_flops_per_s
        run = bench.time_steps(work, bench.repeats, task=task)
        assert {metrics["policy/tokens_trained"] for metrics in run.steps} == {work.trained_tokens}
        yield {
            **_common_columns(work, "raylrl", run, arithmetic_s, gpus),
            "wait_s": median(run.seconds("wait")),
            "learn_s": median(run.seconds("learn")),
            "sync_s": median(run.seconds("sync")),
            "cache_hit_rate": median(metrics["policy/cache_hit_rate"] for metrics in run.steps),
            **run.idle_shares(),
            "matmul_gflops": peak_flops_per_s / 1e9,
        }
        if gpus:
            continue
        for peer in peers:
            peer_run = _time_peer(bench, peer, work, dtype)
            row = _common_columns(work, peer, peer_run, arithmetic_s, gpus)
            row["our_speedup"] = median(peer_run.seconds()) / median(run.seconds())
            yield row


def _time_peer(bench, peer, work, dtype):
    """Runs the peer for one step more than `bench.repeats`, and returns the run without its first step."""
    options = asdict(work)
    options["dtype"] = str(dtype).removeprefix("torch.")
    if work.turns > 1:
        options["result_ids"] = work.tool_result(bench.chat).ids
    rows = work.rows(bench.chat, steps=bench.repeats + 1)
    run = bench.run_peer(SCRIPT_BY_PEER[peer], rows, **options)
    return Run(run.steps[1:], run.peak_gb)


def _step_flops(config, work):
    """Returns the floating-point operations that a step cannot do without."""
    return FORWARD_PASSES_PER_STEP * forward_flops(
        config,
        prompts=work.prompts,
        group_size=work.group_size,
        prompt_tokens=work.prompt_tokens,
        new_tokens=work.turns * work.new_tokens,
        observed_tokens=work.observed_tokens,
    )


def _common_columns(work, system, run, arithmetic_s, gpus):
    """Returns the columns that every system has. `arithmetic_s` is the time of a step at the devices' peak speed."""
    step_s = median(run.seconds())
    tokens_per_s = work.trained_tokens / step_s
    devices = gpus or 1  # A machine without GPUs counts as one device.
    return {
        "work": str(work),
        "system": system,
        **time_columns(run.seconds()),
        "tokens_per_s": tokens_per_s,
        "per_device": tokens_per_s / devices,
        "mfu": arithmetic_s / step_s,
        "peak_gb": run.peak_gb,
    }


def _peak_of_one_gpu(dtype):
    """Returns a GPU's peak FLOP/s. If a Ray cluster is running, that is one of its GPUs, and else this machine's."""
    if not connect_if_cluster_runs():
        return matmul_peak(dtype, "cuda")
    remote_matmul_peak = ray.remote(num_gpus=1)(matmul_peak)
    return ray.get(remote_matmul_peak.remote(dtype, "cuda"))
