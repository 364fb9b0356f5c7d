"""Removes what a run logged after the checkpoint that it resumes from, so that no step is in the logs twice.

A run's stages are the SFT warm-up, the training of a reward model, and the main stage (RL, or offline SFT or DPO). Each
stage counts its own steps. `state` is always the checkpoint's record of the stage and step that the run had reached.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from raylrl.filesystem import Store
from raylrl.store.checkpoints import MAIN_STAGE, STAGES, STEP_KEY_BY_STAGE, RunState, StageName
from raylrl.store.folder import METRICS_FILE, PAIRS_FILE

SAMPLE_FILE = re.compile(r"(?:(?P<kind>eval|base)/)?(?:set-aside/)?step-(?P<step>\d+)\.jsonl")
"""The name of a file of sampled replies, relative to samples/.

eval/ has the evaluations of the main stage, and base/ has the evaluation before the warm-up. set-aside/ lists the rows
whose rollouts failed.
"""


class Moment(NamedTuple):
    """A point in a run. Moments compare in the order in which they happen."""

    stage_number: int
    """The stage's index in `STAGES`."""
    step: int
    is_evaluation: bool
    """Whether this is the evaluation that follows the step, and not the step itself."""


BEFORE_THE_RUN = Moment(stage_number=-1, step=0, is_evaluation=False)
"""The moment of a file or a line that is not of any step, and so is never removed."""


def remove_later_files(store: Store, state: RunState) -> None:
    """Removes the sample files, and the reward model's training pairs, that were written after `state`."""
    checkpoint_moment = _moment_of_state(state)
    later_files = []
    for name in store.file_sizes("samples"):
        if _moment_of_file(name) > checkpoint_moment:
            later_files.append(f"samples/{name}")
    if checkpoint_moment.stage_number < STAGES.index("reward_model"):
        later_files.append(PAIRS_FILE)
    store.remove(*later_files)


def cut_metrics(folder: Path, state: RunState) -> None:
    """Cuts metrics.jsonl at the first line that is unfinished, or that was written after `state`.

    The file is truncated in place, which works on a full disk too.
    """
    file = folder / METRICS_FILE
    if not file.exists():
        return
    checkpoint_moment = _moment_of_state(state)
    bytes_to_keep = 0
    with file.open("rb") as stream:
        for line in stream:
            if not line.endswith(b"\n") or _moment_of_line(line) > checkpoint_moment:
                break
            bytes_to_keep += len(line)
    os.truncate(file, bytes_to_keep)


def _moment_of_state(state: RunState) -> Moment:
    return Moment(STAGES.index(state.stage), state.step, is_evaluation=state.is_evaluated)


def _moment_of_file(name: str) -> Moment:
    match = SAMPLE_FILE.fullmatch(name)
    if not match:
        return BEFORE_THE_RUN
    stage: StageName = "warmup" if match["kind"] == "base" else MAIN_STAGE
    return Moment(STAGES.index(stage), int(match["step"]), is_evaluation=match["kind"] is not None)


def _moment_of_line(line: bytes) -> Moment:
    """Returns the moment of a line of metrics. Each stage logs its step under a key of its own."""
    try:
        metrics = json.loads(line)
        for stage, step_key in STEP_KEY_BY_STAGE.items():
            if step_key not in metrics:
                continue
            step = int(metrics[step_key])
            if stage == MAIN_STAGE:  # noqa: SIM108
                is_evaluation = "time/step_s" not in metrics  # Only a training step is timed.
            else:
                is_evaluation = step == 0  # An earlier stage is evaluated only at its step 0.
            return Moment(STAGES.index(stage), step, is_evaluation)
    except (ValueError, TypeError):  # raylrl did not write this line.
        pass
    return BEFORE_THE_RUN
