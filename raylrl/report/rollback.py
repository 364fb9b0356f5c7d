"""Takes a run's logs back to a checkpoint, so that each step that is done again stands in them once."""

import json
import os
import re
from pathlib import Path

from raylrl.checkpoints.manifest import STAGES, RunState, Stage
from raylrl.report.folder import METRICS, PAIRS
from raylrl.storage import Store

Moment = tuple[int, int, bool]  # The stage, the step, and whether it is the evaluation after that step.
SAMPLE_FILE = re.compile(r"(?:(?P<kind>eval|base)/)?(?:set-aside/)?step-(?P<step>\d+)\.jsonl")
STEP_KEYS: dict[str, Stage] = {"warmup_step": "warmup", "reward_model_step": "reward_model", "step": "step"}


def remove_later_files(store: Store, state: RunState) -> None:
    later = [f"samples/{name}" for name in store.sizes("samples") if _moment_of_file(name) > _moment_of(state)]
    store.remove(*later, *[PAIRS] * (state.stage == "warmup"))


def cut_metrics(folder: Path, state: RunState) -> None:
    """In place, which needs no room on the disk."""
    if not (file := folder / METRICS).exists():
        return
    kept = 0
    with file.open("rb") as stream:
        for line in stream:
            if not line.endswith(b"\n") or _moment_of_line(line) > _moment_of(state):
                break
            kept += len(line)
    os.truncate(file, kept)


def _moment_of(state: RunState) -> Moment:
    return STAGES.index(state.stage), state.step, state.is_evaluated


def _moment_of_file(name: str) -> Moment:
    if not (match := SAMPLE_FILE.fullmatch(name)):
        return -1, 0, False
    return STAGES.index("warmup" if match["kind"] == "base" else "step"), int(match["step"]), bool(match["kind"])


def _moment_of_line(line: bytes) -> Moment:
    try:
        figures = json.loads(line)
        key = next(it for it in STEP_KEYS if it in figures)
        is_evaluation = "time/step_s" not in figures if key == "step" else figures[key] == 0
        return STAGES.index(STEP_KEYS[key]), int(figures[key]), is_evaluation
    except (ValueError, TypeError, StopIteration):  # It is not ours, so it stays.
        return -1, 0, False
