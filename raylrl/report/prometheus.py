"""Metrics for Prometheus, which scrapes them from Ray's metrics port with the prefix "ray_"."""

from collections.abc import Mapping

import ray
from ray.util.metrics import Counter, Gauge

POOL_GAUGES = {
    "serving": "Replicas that take calls.",
    "coming": "Replicas that are starting, or that wait for weights.",
    "demand": "Sequences, programs or calls that are in progress or queued.",
}


class PoolMetrics:
    def __init__(self) -> None:
        tags = ("ray_job", "pool")
        self._gauges = {name: Gauge(f"raylrl_pool_{name}", text, tags) for name, text in POOL_GAUGES.items()}
        self._calls = Counter("raylrl_pool_calls", "Calls that have ended.", tags)
        self._seconds = Counter("raylrl_pool_call_seconds", "Their time, queueing included.", tags)
        self._job = ray.get_runtime_context().get_job_id()

    def show(self, pool: str, **values: int) -> None:
        for name, value in values.items():
            self._gauges[name].set(value, {"ray_job": self._job, "pool": pool})

    def add_calls(self, pool: str, calls: int, seconds: float) -> None:
        self._calls.inc(calls, {"ray_job": self._job, "pool": pool})
        self._seconds.inc(max(seconds, 1e-9), {"ray_job": self._job, "pool": pool})


class RunMetrics:
    def __init__(self) -> None:
        self._gauge = Gauge("raylrl_figure", "The latest value of a figure in metrics.jsonl.", ("ray_job", "figure"))
        self._job = ray.get_runtime_context().get_job_id()

    def show(self, metrics: Mapping[str, float | None]) -> None:
        for name, value in metrics.items():
            if value is not None:
                self._gauge.set(value, {"ray_job": self._job, "figure": name})
