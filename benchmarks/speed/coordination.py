"""What raylrl costs with no model at all, and how that cost grows with the replies in a step and with the engines.

The engines and the learner are scripted: they are real Ray actors that do no arithmetic.
"""

from dataclasses import replace

from benchmarks.speed.bench import time_columns
from benchmarks.speed.work import Work

GROUP_SIZE = 8
SECONDS_PER_GROUP = 0.5  # How long an engine takes for each group, in `measure_by_replicas`.
GROUPS_PER_REPLICA = 4
KB_PER_GB = 1e6
MS_PER_S = 1e3


def measure_by_replies(bench):
    """Yields a row for each size of step, with engines that answer at once. CPU times and memory are per reply."""
    smallest_run_gb = run_scripted(bench, prompts=1).peak_gb
    for prompts, staleness in ((128, 0), (1280, 0), (1280, 1)):
        run = run_scripted(bench, prompts, staleness=staleness)
        replies = prompts * GROUP_SIZE
        replies_per_s = run.per_second("replies/total")
        yield {
            "replies": replies,
            "staleness": staleness,
            **time_columns(run.seconds()),
            "replies_per_s": replies_per_s,
            "driver_cpu_ms": MS_PER_S * run.per_second("cpu/driver_s") / replies_per_s,
            "worker_cpu_ms": MS_PER_S * run.per_second("cpu/worker_s") / replies_per_s,
            "kb_per_reply": KB_PER_GB * (run.peak_gb - smallest_run_gb) / replies,
        }


def measure_by_replicas(bench):
    """Yields a row for each number of engines, with a batch that grows with them.

    The column `of_linear` is the rate of replies, as a share of what the engines would give if they never waited.
    """
    bench = replace(bench, repeats=4 * bench.repeats)
    for replicas in (1, 4, 16):
        words = [
            f"models.policy.replicas={replicas}",
            f"models.policy.engine_kwargs.scheduler_delay_s={SECONDS_PER_GROUP}",
        ]
        run = run_scripted(bench, GROUPS_PER_REPLICA * replicas, *words, staleness=1)
        replies_per_s = run.per_second("replies/total")
        best_replies_per_s = replicas * GROUP_SIZE / SECONDS_PER_GROUP
        yield {"replicas": replicas, "replies_per_s": replies_per_s, "of_linear": replies_per_s / best_replies_per_s}


def run_scripted(bench, prompts, *words, staleness=0):
    """Times a scripted run with `prompts` groups in a step. It omits the user's settings, which may ask for GPUs."""
    work = Work(prompts, GROUP_SIZE, prompt_tokens=64, new_tokens=128)
    run = replace(bench, settings=[]).time_steps(
        work,
        bench.repeats,
        "rollout.concurrency=512",
        "models.policy.cpus=0.01",
        *words,
        staleness=staleness,
        module="benchmarks.speed.scripted_run",
    )
    assert {metrics["policy/tokens_trained"] for metrics in run.steps} == {work.trained_tokens}
    return run
