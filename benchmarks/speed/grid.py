"""A whole step with overlap, for each number of engines and of learner workers."""

from itertools import product

from benchmarks.speed.work import Work


def measure(bench):
    work = Work(2 * max(bench.sizes), 4, 64, 32)
    for engines, workers in product(bench.sizes, repeat=2):
        words = f"models.policy.replicas={engines}", f"models.policy.learner.workers={workers}"
        run = bench.timed(work, bench.repeats, *words, staleness=1)
        yield {"engines": engines, "workers": workers, **bench.rates(run, *words), **run.idle(), "peak_gb": run.peak_gb}
