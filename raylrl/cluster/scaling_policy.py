"""Decides how many replicas each elastic pool should have. It makes no calls: statistics go in, and sizes come out.

A pool is the replicas of one model or of the sandbox, and it is elastic if its settings give a range of replicas.
A pool grows if the learners are waiting and work queues in that pool. It shrinks if one replica fewer would be enough.
Both rules look at a span of time in which the pool's size has not changed. The span covers at least a whole training
step, since a step loads the pools in bursts. The two rules leave a gap between them, so that a pool does not swing
between two sizes, and a replica that was slow to start is kept for longer.

A pool's `PoolStats` counts its replicas that are `serving`, and those that are `pending`, which have not started to
serve yet. It also has running totals: `busy_s` is the time with any work, `queued_s` is the time in which work
queued, `queued_with_one_fewer_s` is the time in which it would have queued with one replica fewer, and
`needed_replica_s` is the integral over time of the replicas that the work would fill.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from raylrl.cluster.pool import PoolStats
from raylrl.config.infrastructure import ClusterSettings

# Each threshold is a share of the span that is looked at. A pool grows only if all three of these hold:
GROW_MIN_LEARNER_IDLE = 0.15  # the learners were idle for at least this share;
GROW_MIN_QUEUED = 0.25  # work queued in the pool for more than this share;
GROW_MIN_FRACTION_OF_WORST = 0.8  # and that share is more than this fraction of the worst pool's.
# A pool shrinks in any of three cases:
SHRINK_MAX_QUEUED = 0.1  # 1. With one replica fewer, work would have queued for less than this share.
SHRINK_MAX_LEARNER_IDLE = 0.05  # 2. The learners were idle for less than this share,
SHRINK_MAX_BUSY = 0.7  # and with one replica fewer the pool would have been busy for less than this share.
SHRINK_ANYWAY_MAX_BUSY = 0.2  # 3. With one replica fewer, the pool would have been busy for less than this share.

# A replica's "payback time" is this many times the time that it takes to start. A replica is added only if the run will
# last longer than that, and a pool shrinks only after it has kept its size for that long.
PAYBACK_FACTOR = 2
STEPS_BEFORE_SHRINKING = 2
MAX_GROWTH_FACTOR = 2
MAX_SNAPSHOTS = 100_000


@dataclass(frozen=True)
class LoadSnapshot:
    """The running totals of the learners and of each pool at one moment."""

    at_s: float
    learning_s: float
    """The total time so far in which the learners had work."""
    pools: Mapping[str, PoolStats]


@dataclass(frozen=True)
class Resize:
    """A decision to change a pool's size."""

    pool: str
    replicas: int
    reason: str
    """A clause for the log, which goes after "as"."""


@dataclass(frozen=True)
class _Span:
    """The time between two snapshots."""

    start: LoadSnapshot
    end: LoadSnapshot

    @property
    def learners_idle_share(self) -> float:
        return 1 - (self.end.learning_s - self.start.learning_s) / (self.end.at_s - self.start.at_s)

    def share(self, pool: str, total: str) -> float:
        """Returns how much a pool's `total`, a field of `PoolStats`, grew for each second of the span."""
        at_start = getattr(self.start.pools.get(pool, PoolStats()), total)
        at_end = getattr(self.end.pools[pool], total)
        return float((at_end - at_start) / (self.end.at_s - self.start.at_s))


class ScalingPolicy:
    """Keeps a history of snapshots, and decides from it when each elastic pool should grow or shrink."""

    def __init__(self, settings: ClusterSettings, bounds: Mapping[str, tuple[int, int]]) -> None:
        """`bounds` gives each elastic pool's fewest and most replicas."""
        self._settings = settings
        self._bounds = bounds
        self._history: deque[LoadSnapshot] = deque(maxlen=MAX_SNAPSHOTS)
        self._changed_at_s: dict[str, float] = {}

    def decide(self, now: LoadSnapshot, *, last_step_s: float, this_step_s: float, left_s: float) -> list[Resize]:
        """Records the snapshot, and returns the changes to make.

        `last_step_s` is how long the last training step took, `this_step_s` is how long the present one has taken so
        far, and `left_s` is how long the rest of the run is expected to take.
        """
        previous_pools = self._history[-1].pools if self._history else {}
        self._history.append(now)
        resizes = []
        for name, pool in now.pools.items():
            if name not in self._bounds:
                continue
            previous = previous_pools.get(name)
            if previous is None or previous.serving != pool.serving or previous.pending != pool.pending:
                self._changed_at_s[name] = now.at_s
            resize = self._decide_for(name, pool, last_step_s, this_step_s, left_s)
            if resize:
                resizes.append(resize)
                self._changed_at_s[name] = now.at_s
        return resizes

    def _decide_for(
        self, name: str, pool: PoolStats, last_step_s: float, this_step_s: float, left_s: float
    ) -> Resize | None:
        """Returns the decision to grow or to shrink one pool, or None to leave it as it is."""
        payback_s = PAYBACK_FACTOR * pool.start_s  # `start_s` is how long the pool's latest replica took to start.
        step_s = max(last_step_s, this_step_s)
        shrink_span_s = max(self._settings.shrink_after_s, payback_s, STEPS_BEFORE_SHRINKING * step_s)
        grow_span_s = max(self._settings.grow_after_s, last_step_s)
        if pool.has_start_failed:  # The last new replica did not start, so the next try waits longer.
            grow_span_s = shrink_span_s

        grow_span = self._unchanged_span(name, grow_span_s)
        if grow_span and left_s > payback_s:
            growth = self._growth(name, grow_span)
            if growth:
                return growth
        shrink_span = self._unchanged_span(name, shrink_span_s)
        return self._shrinkage(name, shrink_span) if shrink_span else None

    def _unchanged_span(self, name: str, length_s: float) -> _Span | None:
        """Returns the span of at least `length_s` that ends now, or None if the pool's size has changed within it."""
        now = self._history[-1]
        latest_start_s = now.at_s - length_s
        if latest_start_s < self._changed_at_s[name]:
            return None
        for snapshot in reversed(self._history):
            if snapshot.at_s <= latest_start_s:
                return _Span(snapshot, now)
        return None

    def _growth(self, name: str, span: _Span) -> Resize | None:
        """Returns the decision to grow the pool, if it is what the learners are waiting for."""
        pool = span.end.pools[name]
        _, most_replicas = self._bounds[name]
        if pool.pending or pool.serving >= most_replicas or span.learners_idle_share < GROW_MIN_LEARNER_IDLE:
            return None
        queued_share = span.share(name, "queued_s")
        worst_queued_share = max(span.share(any_pool, "queued_s") for any_pool in span.end.pools)
        is_bottleneck = queued_share > max(GROW_MIN_QUEUED, GROW_MIN_FRACTION_OF_WORST * worst_queued_share)
        if not is_bottleneck:
            return None

        needed_while_busy = math.ceil(span.share(name, "needed_replica_s") / span.share(name, "busy_s"))
        wanted = max(needed_while_busy, pool.serving + 1)
        replicas = min(wanted, MAX_GROWTH_FACTOR * pool.serving, most_replicas)
        return Resize(name, replicas, f"work queued for {queued_share:.0%} of the time")

    def _shrinkage(self, name: str, span: _Span) -> Resize | None:
        """Returns the decision to shrink the pool, or None if it needs all of its replicas.

        If replicas are still pending, the pool gives up all of those. Otherwise it gives up one replica.
        """
        pool = span.end.pools[name]
        fewest_replicas, _ = self._bounds[name]  # The settings allow no minimum below 1.
        if pool.pending:  # New replicas have been waiting for a node all through the span.
            if span.share(name, "queued_s") < SHRINK_MAX_QUEUED:
                return Resize(name, pool.serving, "work no longer queues")
            return None
        if pool.serving <= fewest_replicas:
            return None

        one_fewer = pool.serving - 1
        if span.share(name, "queued_with_one_fewer_s") < SHRINK_MAX_QUEUED:
            return Resize(name, one_fewer, "fewer would leave no queue")
        # This assumes that the time for the same work is inversely proportional to the number of replicas.
        busy_share_with_fewer = span.share(name, "busy_s") * pool.serving / one_fewer
        if span.learners_idle_share < SHRINK_MAX_LEARNER_IDLE and busy_share_with_fewer < SHRINK_MAX_BUSY:
            return Resize(name, one_fewer, "fewer would keep the learner busy")
        if busy_share_with_fewer < SHRINK_ANYWAY_MAX_BUSY:
            return Resize(name, one_fewer, "the bottleneck is elsewhere")
        return None
