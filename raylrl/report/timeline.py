"""Who worked when: each role's idle share, and events in Chrome's trace format, which Perfetto opens."""

import json
from collections.abc import Iterator

from raylrl.records import BusySpans, Span


def idle_metrics(busy: BusySpans, began: float, ended: float) -> dict[str, float]:
    """For each pool, the share of its replicas' time in which they had no call in flight."""
    metrics = {}
    for pool, replicas in busy.items():
        busy_s = sum(max(end - max(start, began), 0) for spans in replicas.values() for start, end in _union(spans))
        if replicas and ended > began:
            metrics[f"time/idle/{pool}"] = max(1 - busy_s / (len(replicas) * (ended - began)), 0.0)
    return metrics


def replica_events(busy: BusySpans) -> Iterator[str]:
    for pool, replicas in busy.items():
        for number, spans in replicas.items():
            yield from (event(f"pool {pool}", f"{pool} {number}", "Busy", *span) for span in _union(spans))


def event(role: str, lane: str, name: str, start: float, end: float, **facts: object) -> str:
    """Times are in seconds since the epoch."""
    start_us, end_us = round(start * 1e6), round(end * 1e6)
    fields = {"ph": "X", "pid": role, "tid": lane, "name": name, "ts": start_us, "dur": end_us - start_us}
    return json.dumps(fields | {"args": facts}) + ",\n"


def _union(spans: list[Span]) -> list[Span]:
    """Each rollout worker reports its own spans, and those of several overlap."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged
