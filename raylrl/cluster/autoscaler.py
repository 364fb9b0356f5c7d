"""The driver's loop that reads how busy the pools and the learners are, and resizes the pools as `ScalingPolicy` says.

A pool is the replicas of one model or of the sandbox. It is elastic if its settings give a range of replicas. This loop
only starts and ends replicas. Ray's own autoscaler then brings or removes the nodes.
"""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from raylrl.cluster.pool import Pool, PoolStats
from raylrl.cluster.resources import pool_label
from raylrl.cluster.scaling_policy import ScalingPolicy, Snapshot
from raylrl.config.settings import Settings
from raylrl.console import say
from raylrl.tasks.roles import SANDBOX

READINGS_PER_SPAN = 10  # How often the load is read within `cluster.grow_after_s`.


class Autoscaler:
    """A context manager, within which the loop runs.

    Enter it only once every role has started, so that a new replica cannot take the room of a role that has not.
    """

    def __init__(self, settings: Settings, pools: Mapping[str, Pool]) -> None:
        """`pools` is the running pools by name. It is read anew each time, as pools may come and go."""
        self._settings = settings.cluster
        self._pools = pools
        self._bounds = _bounds_of_elastic_pools(settings)
        self._serving_counts: dict[str, int] = {}  # For each elastic pool, as last read.
        self._past_learning_s = 0.0
        self._learning_since: float | None = None
        self._step_began_at: float | None = None
        self._last_step_s = 0.0
        self._left_s = math.inf  # The expected time until the run ends.

    def __enter__(self) -> Self:
        self._loop = asyncio.create_task(self._watch())
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._loop.done():
            self._loop.cancel()
        elif not self._loop.cancelled():
            self._loop.result()  # This raises if the loop failed.

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Marks a block as work of the learners. All other time counts as their waiting for episodes."""
        self._learning_since = time.monotonic()
        yield
        self._past_learning_s += _seconds_since(self._learning_since)
        self._learning_since = None

    def begin_step(self, steps_left: int) -> dict[str, float]:
        """Notes that a training step begins. Returns the size of each elastic pool, as metrics."""
        self._last_step_s = _seconds_since(self._step_began_at)
        self._step_began_at = time.monotonic()
        expected_s = steps_left * self._last_step_s
        self._left_s = expected_s if expected_s else math.inf  # Before a step has been timed, nothing is known.
        return {f"{pool_label(name)}/replicas": count for name, count in self._serving_counts.items()}

    async def _watch(self) -> None:
        if not self._bounds:
            return
        policy = ScalingPolicy(self._settings, self._bounds)
        while True:
            stats_by_pool = {name: pool.stats() for name, pool in self._pools.items() if pool.is_started}
            self._note_sizes(stats_by_pool)
            learning_s = self._past_learning_s + _seconds_since(self._learning_since)
            resizes = policy.decide(
                Snapshot(time.monotonic(), learning_s, stats_by_pool),
                last_step_s=self._last_step_s,
                this_step_s=_seconds_since(self._step_began_at),
                left_s=self._left_s,
            )
            for resize in resizes:
                say(f"Replicas of {resize.pool}: going to {resize.replicas}, as {resize.reason}.")
                self._pools[resize.pool].resize(resize.replicas)
            await asyncio.sleep(self._settings.grow_after_s / READINGS_PER_SPAN)

    def _note_sizes(self, stats_by_pool: Mapping[str, PoolStats]) -> None:
        """Records how many replicas of each elastic pool serve, and tells the user of any change."""
        for name, stats in stats_by_pool.items():
            if name not in self._bounds:
                continue
            if name in self._serving_counts and self._serving_counts[name] != stats.serving:
                say(f"Replicas of {name}: {stats.serving} serving.")
            self._serving_counts[name] = stats.serving


def _bounds_of_elastic_pools(settings: Settings) -> dict[str, tuple[int, int]]:
    """Returns the fewest and the most replicas of each pool for which the two differ."""
    hosted_models = {name: model for name, model in settings.models.items() if model.is_hosted}
    bounds = {}
    for name, pooled in (hosted_models | {SANDBOX: settings.sandbox}).items():
        if pooled.min_replicas < pooled.max_replicas:
            bounds[name] = (pooled.min_replicas, pooled.max_replicas)
    return bounds


def _seconds_since(moment: float | None) -> float:
    """Returns the seconds since `moment`, a value of `time.monotonic`, or 0 if there is no such moment."""
    return 0.0 if moment is None else time.monotonic() - moment
