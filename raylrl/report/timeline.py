"""Reports when each part of a run was working: as metrics of idle time, and as lines for the run's timeline.json.

That file is in Chrome's trace format, which the Perfetto viewer opens.

A "pool" is the replicas (Ray actors) that serve one model, or that run code in a sandbox. The rollout workers, which
run the task, call them. A `Span` is a tuple (start, end), in seconds since the epoch. `BusySpans` maps a pool's name,
and then a replica's number, to the spans in which that replica had a call in flight.
"""

import json
from collections.abc import Iterator

from raylrl.records import BusySpans, Span

MICROSECONDS_PER_SECOND = 1e6
COMPLETE_EVENT_TYPE = "X"  # The trace format's code for an event that has both a start and a duration.


def idle_metrics(busy: BusySpans, began: float, ended: float) -> dict[str, float]:
    """Returns the metric time/idle/POOL for each pool, for the time from `began` to `ended`.

    The metric is the share of its replicas' time in which they had no call in flight. For example, it is 0.25 if one
    replica was busy throughout, and a second replica for half of the time.
    """
    metrics = {}
    for pool, spans_by_replica in busy.items():
        if not spans_by_replica or ended <= began:  # With no replica or no time, the share would divide by zero.
            continue
        busy_durations = []
        for spans in spans_by_replica.values():
            for start, end in _merge_overlapping(spans):
                counted_start = max(start, began)  # What lies before `began` does not count.
                busy_durations.append(max(end - counted_start, 0))
        available_s = len(spans_by_replica) * (ended - began)
        busy_share = sum(busy_durations) / available_s
        # The spans are timed by the rollout workers' own clocks, and are not cut at `ended`, so they can exceed 100%.
        metrics[f"time/idle/{pool}"] = max(1 - busy_share, 0.0)
    return metrics


def replica_trace_lines(busy: BusySpans) -> Iterator[str]:
    """Yields a line of the trace file for each stretch of time in which a replica was busy."""
    for pool, spans_by_replica in busy.items():
        for number, spans in spans_by_replica.items():
            for start, end in _merge_overlapping(spans):
                yield trace_line(role=f"pool {pool}", lane=f"{pool} {number}", name="Busy", start=start, end=end)


def trace_line(role: str, lane: str, name: str, start: float, end: float, **details: object) -> str:
    """Returns the line of the trace file for one event. `start` and `end` are in seconds since the epoch.

    A viewer draws the event as a bar that is labelled `name`. `role` is the heading of a group of rows, such as
    "driver" or "pool policy", and `lane` is the label of the bar's row within that group. The viewer shows the
    `details` when the bar is clicked.
    """
    start_us = round(start * MICROSECONDS_PER_SECOND)
    end_us = round(end * MICROSECONDS_PER_SECOND)
    fields = {
        "ph": COMPLETE_EVENT_TYPE,  # The format calls an event's type its "phase".
        "pid": role,  # These two fields are meant for a process id and a thread id, but may hold names.
        "tid": lane,
        "name": name,
        "ts": start_us,  # The timestamp and the duration are in microseconds.
        "dur": end_us - start_us,
        "args": details,
    }
    # The file is a JSON list that is never closed, so that a run can append to it. The trace format allows that.
    return json.dumps(fields) + ",\n"


def _merge_overlapping(spans: list[Span]) -> list[Span]:
    """Returns the spans in order, with overlapping spans joined into one.

    A replica's spans can overlap because each rollout worker reports its own calls to that replica.
    """
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged:
            previous_start, previous_end = merged[-1]
            if start <= previous_end:
                merged[-1] = (previous_start, max(previous_end, end))
                continue
        merged.append((start, end))
    return merged
