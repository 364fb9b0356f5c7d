"""Publishes metrics for Prometheus, which scrapes them from Ray's metrics port with the prefix "ray_"."""

from collections.abc import Mapping

import ray
from ray.util.metrics import Counter, Gauge

POOL_GAUGES = {
    "serving": "Replicas that take calls.",
    "coming": "Replicas that are starting, or that wait for weights.",
    "demand": "Sequences, programs or calls that are in progress or queued.",
}
MIN_INCREMENT = 1e-9  # Ray's counters refuse an increment of zero.


class PrometheusPoolMetrics:
    """The size and load of each pool. A pool is the replicas that serve one model, or the sandbox."""

    def __init__(self) -> None:
        tag_keys = ("ray_job", "pool")  # The id of the Ray job tells apart the runs that share a cluster.
        self._gauges = {}
        for name, description in POOL_GAUGES.items():
            self._gauges[name] = Gauge(f"raylrl_pool_{name}", description, tag_keys)
        self._calls = Counter("raylrl_pool_calls", "Calls that have ended.", tag_keys)
        self._call_seconds = Counter(
            "raylrl_pool_call_seconds", "The time of the calls that have ended, queueing included.", tag_keys
        )
        self._ray_job_id = ray.get_runtime_context().get_job_id()

    def set_gauges(self, pool: str, **values: int) -> None:
        """Sets the pool's gauges. Each keyword is a key of `POOL_GAUGES`."""
        for name, value in values.items():
            self._gauges[name].set(value, self._tags(pool))

    def add_calls(self, pool: str, calls: int, seconds: float) -> None:
        """Counts one or more calls to the pool that have ended, and the seconds that they took together."""
        self._calls.inc(calls, self._tags(pool))
        self._call_seconds.inc(max(seconds, MIN_INCREMENT), self._tags(pool))

    def _tags(self, pool: str) -> dict[str, str]:
        return {"ray_job": self._ray_job_id, "pool": pool}


class PrometheusRunMetrics:
    """The latest value of each of a run's metrics. They share one gauge, whose tag `figure` is the metric's name."""

    def __init__(self) -> None:
        self._gauge = Gauge("raylrl_figure", "The latest value of a figure in metrics.jsonl.", ("ray_job", "figure"))
        self._ray_job_id = ray.get_runtime_context().get_job_id()

    def set_gauges(self, metrics: Mapping[str, float | None]) -> None:
        """Publishes each metric that has a value."""
        for name, value in metrics.items():
            if value is not None:
                self._gauge.set(value, {"ray_job": self._ray_job_id, "figure": name})
