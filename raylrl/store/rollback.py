"""Takes a run's logs back to a checkpoint, so that each step that is done again stands in them once."""

import json
import os
import re
from pathlib import Path

from raylrl.filesystem import Store
from raylrl.store.checkpoints import RL, STAGES, STEP_KEYS, RunState
from raylrl.store.folder import METRICS, PAIRS

Moment = tuple[int, int, bool]  # The stage, the step, and whether it is the evaluation after that step.
SAMPLE_FILE = re.compile(r"(?:(?P<kind>eval|base)/)?(?:set-aside/)?step-(?P<step>\d+)\.jsonl")


def remove_later_files(store: Store, state: RunState) -> None:
    later = [f"samples/{name}" for name in store.sizes("samples") if _moment_of_file(name) > _moment_of(state)]
    store.remove(*later, *[PAIRS] * (STAGES.index(state.stage) < STAGES.index("reward_model")))


def cut_metrics(folder: Path, state: RunState) -> None:
    """The file is truncated in place, which works on a full disk too."""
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
    return STAGES.index("warmup" if match["kind"] == "base" else RL), int(match["step"]), bool(match["kind"])


def _moment_of_line(line: bytes) -> Moment:
    try:
        metrics = json.loads(line)
        stage = next(it for it, key in STEP_KEYS.items() if key in metrics)
        step = int(metrics[STEP_KEYS[stage]])
        return STAGES.index(stage), step, "time/step_s" not in metrics if stage == RL else step == 0
    except (ValueError, TypeError, StopIteration):  # It is not ours, so it stays.
        return -1, 0, False
