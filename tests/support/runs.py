"""Settings for whole runs on tiny models, and readers of what those runs write."""

import json

from tests.support.local import read_lines


def tiny(folder, name="policy"):
    words = f"path={folder}", "dtype=float32", "sampling.max_tokens=8"
    return [f"models.{name}.{word}" for word in words]


def lines_of(run):
    lines = read_lines(run / "metrics.jsonl")
    return [[line for line in lines if key in line] for key in ("warmup_step", "time/step_s", "eval/reward")]


def events_in(timeline):
    return json.loads(timeline.read_text().rstrip(",\n") + "]")


def samples_of(folder):
    return [line for file in sorted(folder.glob("*.jsonl")) for line in read_lines(file)]
