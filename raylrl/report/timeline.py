"""Shows who worked when: each pool's idle share, and events in Chrome's trace format, which Perfetto opens.

A pool is the replicas that serve one model. A span is a start and an end, in seconds since the epoch. `BusySpans` has,
by pool and then by replica number, the spans in which that replica had a call in flight.
"""

import json
from collections.abc import Iterator

from raylrl.records import BusySpans, Span

MICROSECONDS_PER_SECOND = 1e6
COMPLETE_EVENT = "X"  # In the trace format, the phase of an event that has both a start and a duration.


def idle_metrics(busy: BusySpans, began: float, ended: float) -> dict[str, float]:
    """Returns, for each pool, the share of its replicas' time from `began` to `ended` with no call in flight."""
    metrics = {}
    for pool, spans_by_replica in busy.items():
        if not spans_by_replica or ended <= began:
            continue
        busy_durations = []
        for spans in spans_by_replica.values():
            for start, end in _merge_overlapping(spans):
                busy_durations.append(max(end - max(start, began), 0))  # What lies before `began` does not count.
        available_s = len(spans_by_replica) * (ended - began)
        metrics[f"time/idle/{pool}"] = max(1 - sum(busy_durations) / available_s, 0.0)
    return metrics


def replica_events(busy: BusySpans) -> Iterator[str]:
    """Yields a trace event for each stretch of time in which a replica was busy."""
    for pool, spans_by_replica in busy.items():
        for number, spans in spans_by_replica.items():
            for start, end in _merge_overlapping(spans):
                yield event(role=f"pool {pool}", lane=f"{pool} {number}", name="Busy", start=start, end=end)


def event(role: str, lane: str, name: str, start: float, end: float, **facts: object) -> str:
    """Returns one line of the trace file. `start` and `end` are in seconds since the epoch.

    A viewer shows the `role` as a process, the `lane` as one of its threads, and the `facts` when the event is clicked.
    """
    start_us = round(start * MICROSECONDS_PER_SECOND)
    end_us = round(end * MICROSECONDS_PER_SECOND)
    fields = {
        "ph": COMPLETE_EVENT,
        "pid": role,
        "tid": lane,
        "name": name,
        "ts": start_us,
        "dur": end_us - start_us,
        "args": facts,
    }
    return json.dumps(fields) + ",\n"


def _merge_overlapping(spans: list[Span]) -> list[Span]:
    """Returns the spans in order, with overlapping ones joined. They overlap as each rollout worker reports its own."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged:
            previous_start, previous_end = merged[-1]
            if start <= previous_end:
                merged[-1] = (previous_start, max(previous_end, end))
                continue
        merged.append((start, end))
    return merged
