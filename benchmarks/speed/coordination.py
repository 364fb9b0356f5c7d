"""What raylrl costs with no model at all, and how that scales with replies and with engines."""

from dataclasses import replace

from benchmarks.speed.bench import spread
from benchmarks.speed.work import Work

GROUP, DELAY_S, GROUPS_FOR_EACH = 8, 0.5, 4


def by_replies(bench):
    """CPU times are for each reply. Memory counts from that of a run with one group in a step."""
    base_gb = _scripted(bench, 1).peak_gb
    for prompts, staleness in ((128, 0), (1280, 0), (1280, 1)):
        run, replies = _scripted(bench, prompts, staleness=staleness), prompts * GROUP
        rate, kb = run.per_second("replies/total"), 1e6 * (run.peak_gb - base_gb) / replies
        costs = {f"{it}_cpu_ms": 1e3 * run.per_second(f"cpu/{it}_s") / rate for it in ("driver", "worker")}
        case = {"replies": replies, "staleness": staleness}
        yield {**case, **spread(run.seconds()), "replies_per_s": rate, **costs, "kb_per_reply": kb}


def by_replicas(bench):
    """The batch grows with the engines. Linear is what their fixed delay allows."""
    bench = replace(bench, repeats=4 * bench.repeats)
    for replicas in (1, 4, 16):
        words = [f"models.policy.replicas={replicas}", f"models.policy.engine_kwargs.scheduler_delay_s={DELAY_S}"]
        rate = _scripted(bench, GROUPS_FOR_EACH * replicas, *words, staleness=1).per_second("replies/total")
        yield {"replicas": replicas, "replies_per_s": rate, "of_linear": rate / (replicas * GROUP / DELAY_S)}


def _scripted(bench, prompts, *words, staleness=0):
    """Without the user's settings, which may ask for GPUs."""
    work, words = Work(prompts, GROUP, 64, 128), ("rollout.concurrency=512", "models.policy.cpus=0.01", *words)
    options = {"staleness": staleness, "module": "benchmarks.speed.scripted_run"}
    run = replace(bench, settings=[]).timed(work, bench.repeats, *words, **options)
    assert {line["policy/tokens_trained"] for line in run.steps} == {work.trained_tokens}
    return run
