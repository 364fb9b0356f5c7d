"""Times a whole step, with sampling and learning overlapped, for each number of engines and of learner workers."""

from itertools import product

from benchmarks.speed.work import Work


def measure(bench):
    """Yields a row for each pair of numbers from `bench.sizes`. The step's work is the same for every pair."""
    work = Work(prompts=2 * max(bench.sizes), group_size=4, prompt_tokens=64, new_tokens=32)
    for engines, workers in product(bench.sizes, repeat=2):
        words = [f"models.policy.replicas={engines}", f"models.policy.learner.workers={workers}"]
        run = bench.time_steps(work, bench.repeats, *words, staleness=1)
        yield {
            "engines": engines,
            "workers": workers,
            **bench.token_rates(run, *words),
            **run.idle_shares(),
            "peak_gb": run.peak_gb,
        }
