"""Decides each elastic pool's size. It makes no calls: statistics go in, and sizes come out.

A pool grows if the learners wait, and it is where the work queues. It shrinks if one replica fewer would do. Each is
judged over a span since the pool last changed, which covers a step, as steps load the pools in bursts. The two rules
leave a gap between them, and a replica that was slow to start is kept for longer.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from raylrl.cluster.pool import PoolStats
from raylrl.config.settings import ClusterSettings

# Each threshold is a share of the time span that is looked at.
GROW_IDLE = 0.15  # A pool grows only if the learners were idle for more than this,
GROW_QUEUED = 0.25  # and work queued in it for more than this,
NEARLY_THE_WORST = 0.8  # and for at least this share of the longest queueing in any pool.
SHRINK_TIGHT = 0.1  # It shrinks if one replica fewer would have queued for less than this;
SHRINK_IDLE = 0.05  # or if the learners were idle for less than this,
SHRINK_BUSY = 0.7  # while fewer replicas would be less busy than this;
MOSTLY_IDLE = 0.2  # or if fewer would be less busy than this.
PAYBACK = 2  # A replica is worth starting, and is kept, for this many times its start-up.


@dataclass(frozen=True)
class Snapshot:
    at_s: float
    learning_s: float
    """The running total of the time in which the learners had work."""
    pools: Mapping[str, PoolStats]


@dataclass(frozen=True)
class Resize:
    pool: str
    replicas: int
    reason: str


class ScalingPolicy:
    def __init__(self, settings: ClusterSettings, bounds: Mapping[str, tuple[int, int]]) -> None:
        self._settings, self._bounds = settings, bounds
        self._history: deque[Snapshot] = deque(maxlen=100_000)
        self._changed_at: dict[str, float] = {}

    def decide(self, now: Snapshot, *, last_step_s: float, this_step_s: float, left_s: float) -> list[Resize]:
        before = self._history[-1].pools if self._history else {}
        self._history.append(now)
        resizes = []
        for name, pool in ((name, it) for name, it in now.pools.items() if name in self._bounds):
            if name not in before or (before[name].serving, before[name].coming) != (pool.serving, pool.coming):
                self._changed_at[name] = now.at_s
            grow_span_s = max(self._settings.grow_after_s, last_step_s)
            shrink_span_s = max(
                self._settings.shrink_after_s, PAYBACK * pool.start_s, 2 * max(last_step_s, this_step_s)
            )
            then = self._snapshot(name, shrink_span_s if pool.has_failed else grow_span_s)
            resize = self._growth(name, then, now) if then and left_s > PAYBACK * pool.start_s else None
            if not resize and (then := self._snapshot(name, shrink_span_s)):
                resize = self._shrinkage(name, then, now)
            if resize:
                resizes.append(resize)
                self._changed_at[name] = now.at_s
        return resizes

    def _snapshot(self, name: str, age_s: float) -> Snapshot | None:
        """The latest snapshot that is at least `age_s` old, unless the pool's size has changed since."""
        latest_s = self._history[-1].at_s - age_s
        if latest_s < self._changed_at[name]:
            return None
        return next((it for it in reversed(self._history) if it.at_s <= latest_s), None)

    def _growth(self, name: str, then: Snapshot, now: Snapshot) -> Resize | None:
        pool, most, idle = now.pools[name], self._bounds[name][1], _idle(then, now)
        queued = {it: _share("queued_s", it, then, now) for it in now.pools}
        is_bottleneck = queued[name] > max(GROW_QUEUED, NEARLY_THE_WORST * max(queued.values()))
        if pool.coming or pool.serving >= most or idle < GROW_IDLE or not is_bottleneck:
            return None
        needed = math.ceil(_share("needed_replica_s", name, then, now) / _share("busy_s", name, then, now))
        replicas = min(max(needed, pool.serving + 1), 2 * pool.serving, most)
        return Resize(name, replicas, f"work queued for {queued[name]:.0%} of the time")

    def _shrinkage(self, name: str, then: Snapshot, now: Snapshot) -> Resize | None:
        pool = now.pools[name]
        if pool.coming:  # Its node has not come, and is no longer needed.
            is_spare = _share("queued_s", name, then, now) < SHRINK_TIGHT
            return Resize(name, pool.serving, "work no longer queues") if is_spare else None
        if pool.serving <= self._bounds[name][0]:
            return None
        if _share("tight_s", name, then, now) < SHRINK_TIGHT:
            return Resize(name, pool.serving - 1, "fewer would leave no queue")
        busy_with_fewer = _share("busy_s", name, then, now) * pool.serving / (pool.serving - 1)
        if _idle(then, now) < SHRINK_IDLE and busy_with_fewer < SHRINK_BUSY:
            return Resize(name, pool.serving - 1, "fewer would keep the learner busy")
        if busy_with_fewer < MOSTLY_IDLE:
            return Resize(name, pool.serving - 1, "the bottleneck is elsewhere")
        return None


def _share(total: str, name: str, then: Snapshot, now: Snapshot) -> float:
    gained = getattr(now.pools[name], total) - getattr(then.pools.get(name, PoolStats()), total)
    return float(gained / (now.at_s - then.at_s))


def _idle(then: Snapshot, now: Snapshot) -> float:
    return 1 - (now.learning_s - then.learning_s) / (now.at_s - then.at_s)
