"""Starts a run (the fork) from the checkpoint of another run (its parent), as `start_from=RUN@STEP` asks.

The fork gets a copy of the checkpoint, so it outlasts its parent and the pruning of the parent's checkpoints.
Throughout this file, `settings` are the fork's settings as they are stored, and `inputs` are the digests of the fork's
task, rows, prompts and models, by setting. A *layout* is a digest of which rows a run trains on, and a *split* is the
rule by which it holds rows out. `rows_trained` is how many rows a run has taken from its shuffled order of rows.
"""

import os
import tempfile
from pathlib import Path
from typing import Any

from raylrl.config.data import DATA_TRAIN_KEY
from raylrl.config.settings import OFFLINE_ALGOS
from raylrl.errors import DamagedCheckpoint, UsageError
from raylrl.filesystem import Store, is_url
from raylrl.store.changes import check_resume_changes, check_same_models
from raylrl.store.checkpoint_store import CheckpointStore
from raylrl.store.checkpoints import CHECKPOINT_FILE, Checkpoint, RunState, Spent
from raylrl.store.folder import METRICS_FILE
from raylrl.store.saved_run import parse_run_and_step
from raylrl.store.upgrade import split_for_fork

UNRELATED_TO_SCORING = ("seed", "algo", "batch", "checkpoint")
"""Settings that have no effect on a row's reward, but in which a resume refuses some or all changes."""


def open_parent_checkpoint(start_from: str, settings: dict[str, Any], inputs: dict[str, str]) -> Checkpoint:
    """Returns the checkpoint that `start_from` names. Raises if it is damaged, or has other models than the fork."""
    parent_folder, step = parse_run_and_step(start_from)
    checkpoints = CheckpointStore(parent_folder)
    try:
        parent = checkpoints.open(checkpoints.resolve_name(step or "last"))
    except DamagedCheckpoint as error:
        raise UsageError(f"The checkpoint of start_from={start_from} is damaged: {error}.") from None
    check_same_models(parent, settings, inputs)
    return parent


def copy_parent_checkpoint(start_from: str, destination: str, settings: dict[str, Any], inputs: dict[str, str]) -> None:
    """Copies the parent's checkpoint to `destination`, which then resumes as if it had made that checkpoint itself."""
    parent = open_parent_checkpoint(start_from, settings, inputs)
    parent_folder, _step = parse_run_and_step(start_from)
    parent_store = Store(parent_folder)
    fork_store = Store(destination)

    # stages/ has what the stages before RL produced, such as the weights after the supervised warm-up.
    folders = [f"checkpoints/{parent.state.name}", "stages"]
    # rows/ has the training rows that the task prepared from raw logs. They are copied only if the parent could resume
    # under the fork's settings, because any further change of settings might give other rows.
    if _could_resume(parent, settings, inputs):
        folders.append("rows")
    for folder in folders:
        for name in parent_store.file_sizes(folder):
            if name != CHECKPOINT_FILE:  # The fork's own checkpoint.json is written last, below.
                _copy(parent_store, fork_store, f"{folder}/{name}")
    # The fork's curves begin with its parent's. Lines from after the checkpoint are cut later, as in any resume.
    if parent_store.has(METRICS_FILE):
        fork_store.write(METRICS_FILE, parent_store.read(METRICS_FILE))

    state = _starting_state(parent, settings, inputs)
    CheckpointStore(destination).commit(parent.replace(state=state, settings=settings, inputs=inputs))


def _starting_state(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> RunState:
    """Returns the state in which the fork starts.

    That is the parent's state without its last evaluation, its spending, and its `streaks`, which count for how
    many steps in a row each sign of collapsing training has shown.
    """
    state = parent.state_to_resume_with(settings)  # A changed `kl.coef` replaces the adapted KL coefficients.
    state = state.replace(is_evaluated=False, reward=None, streaks={}, spent=Spent())
    # The fork splits its rows anew, but by its parent's rule, so that both are evaluated on the same rows.
    state = state.replace(layout="", split=split_for_fork(parent.state.split, parent.settings))
    if _continues_order_of_rows(parent, settings, inputs):
        # If the fork's own layout turns out to differ from `parent_layout`, its epochs start anew after all.
        # A parent that is itself a fork has no layout until it has trained.
        parent_layout = parent.state.layout or parent.state.parent_layout
        state = state.replace(earlier_seeds=_earlier_seeds(parent, settings["seed"]), parent_layout=parent_layout)
    else:
        state = state.replace(rows_trained=0, earlier_seeds=[], parent_layout="")
    if not _is_scored_alike(parent, settings, inputs):
        state = state.replace(retired=[])
    return state


def _continues_order_of_rows(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> bool:
    """Returns whether the fork goes on with the rows that its parent would take next. If not, its epochs start anew."""
    parent_algo = parent.settings["algo"]
    algo = settings["algo"]
    # A change such as from SFT to RL begins a new stage of training, which has epochs of its own.
    if algo != parent_algo and (algo in OFFLINE_ALGOS or parent_algo in OFFLINE_ALGOS):
        return False
    for key in parent.inputs | inputs:
        decides_rows = key.startswith((DATA_TRAIN_KEY, "task"))
        if decides_rows and parent.inputs.get(key) != inputs.get(key):
            return False
    return _source_weights(parent.settings) == _source_weights(settings)


def _earlier_seeds(parent: Checkpoint, seed: int) -> list[tuple[int, int]]:
    """Returns the seeds that shuffled the rows before the fork's `seed`, each as (seed, rows taken when replaced)."""
    state = parent.state
    parent_seed = parent.settings["seed"]
    if seed == parent_seed:
        return list(state.earlier_seeds)
    rows_taken = state.rows_trained
    if state.stage == "warmup":  # The warm-up counts only its steps, each of which takes `warmup.rows` rows.
        rows_taken = state.step * parent.settings["warmup"]["rows"]
    return [*state.earlier_seeds, (parent_seed, rows_taken)]


def _source_weights(settings: dict[str, Any]) -> list[tuple[str, float | None]]:
    """Returns the name and the weight of each source in `data.train`, or nothing if that names a single source."""
    sources = settings["data"]["train"]
    if not isinstance(sources, dict):
        return []
    return [(name, source.get("weight")) for name, source in sources.items()]


def _is_scored_alike(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> bool:
    """Returns whether a row that the parent has solved counts as solved in the fork too.

    A solved row is *retired*, which means that it is no longer sampled. `retire.reward` is the reward that solves it.
    """
    if parent.settings.get("retire", {}).get("reward") != settings["retire"]["reward"]:
        return False
    as_in_parent = {key: parent.settings[key] for key in UNRELATED_TO_SCORING}
    return _could_resume(parent, settings | as_in_parent, inputs)


def _could_resume(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> bool:
    """Returns whether the parent itself could resume under these settings and inputs."""
    try:
        check_resume_changes(parent, settings, inputs)
    except UsageError:
        return False
    return True


def _copy(source: Store, target: Store, name: str) -> None:
    """Copies the named file between two stores, each of which is a folder or a bucket."""
    if is_url(target.place):
        with tempfile.TemporaryDirectory() as temporary_folder:
            local_copy = Path(temporary_folder, "copy")
            source.download(name, local_copy)
            target.upload(name, local_copy)
        return
    target_file = Path(target.place, name)
    target_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        # None of these files is ever changed in place, so on one disk a hard link serves, and takes no room.
        os.link(Path(source.place, name), target_file)
    except OSError:  # The source is in a bucket or on another disk, for example.
        source.download(name, target_file)
