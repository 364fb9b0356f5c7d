"""The driver's loop that reads the load of the pools and learners, and resizes the pools as `ScalingPolicy` says."""

import asyncio
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self

from raylrl.cluster.pool import Pool
from raylrl.cluster.resources import SANDBOX, pool_label
from raylrl.cluster.scaler import ScalingPolicy, Snapshot
from raylrl.config.settings import Settings
from raylrl.console import say

READINGS_PER_SPAN = 10


class Autoscaler:
    """A context manager. Pools change size only within it, so that newcomers take no room from a role yet to start."""

    def __init__(self, settings: Settings, pools: Mapping[str, Pool]) -> None:
        pooled = {name: it for name, it in settings.models.items() if it.is_hosted} | {SANDBOX: settings.sandbox}
        self._bounds = {
            n: (it.min_replicas, it.max_replicas) for n, it in pooled.items() if it.min_replicas < it.max_replicas
        }
        self._settings, self._pools = settings.cluster, pools
        self._learned_s, self._learning_since = 0.0, math.inf
        self._last_step_s, self._step_began, self._left_s = 0.0, math.inf, math.inf
        self._sizes: dict[str, int] = {}

    def __enter__(self) -> Self:
        self._loop = asyncio.create_task(self._watch())
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._loop.cancel() and not self._loop.cancelled():
            self._loop.result()

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Around all work of the learners. The rest of the time counts as theirs waiting for episodes."""
        self._learning_since = time.monotonic()
        yield
        self._learned_s, self._learning_since = self._learned_s + _since(self._learning_since), math.inf

    def begin_step(self, steps_left: int) -> dict[str, float]:
        """Returns the elastic pools' sizes, as metrics."""
        self._last_step_s, self._step_began = _since(self._step_began), time.monotonic()
        self._left_s = steps_left * self._last_step_s or math.inf
        return {f"{pool_label(name)}/replicas": size for name, size in self._sizes.items()}

    async def _watch(self) -> None:
        scaler = ScalingPolicy(self._settings, self._bounds)
        while self._bounds:
            pools = {name: pool.stats() for name, pool in self._pools.items() if pool.is_started}
            for name in pools.keys() & self._bounds.keys():
                if self._sizes.setdefault(name, pools[name].serving) != pools[name].serving:
                    say(f"Replicas of {name}: {pools[name].serving} serving.")
                    self._sizes[name] = pools[name].serving
            now = Snapshot(time.monotonic(), self._learned_s + _since(self._learning_since), pools)
            times = {"last_step_s": self._last_step_s, "this_step_s": _since(self._step_began), "left_s": self._left_s}
            for resize in scaler.decide(now, **times):
                say(f"Replicas of {resize.pool}: going to {resize.replicas}, as {resize.reason}.")
                self._pools[resize.pool].resize(resize.replicas)
            await asyncio.sleep(self._settings.grow_after_s / READINGS_PER_SPAN)


def _since(moment: float) -> float:
    """The seconds since `moment`, or zero if that lies in the future."""
    return max(time.monotonic() - moment, 0.0)
