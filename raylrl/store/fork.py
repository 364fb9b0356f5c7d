"""Starts a run from another's checkpoint. It gets a copy, and so outlasts its parent and that one's pruning."""

import os
import tempfile
from pathlib import Path
from typing import Any

from raylrl.config.data import TRAIN
from raylrl.config.settings import OFFLINE_ALGOS
from raylrl.errors import DamagedCheckpoint, UsageError
from raylrl.filesystem import Store, is_url
from raylrl.store.changes import allowed_changes, check_same_models
from raylrl.store.checkpoints import CHECKPOINT_FILE, Checkpoint, CheckpointStore, Spent
from raylrl.store.folder import METRICS
from raylrl.store.saved_run import run_and_step


def parent_checkpoint(start_from: str, settings: dict[str, Any], inputs: dict[str, str]) -> Checkpoint:
    """Raises unless it is whole, and fits a run with these settings."""
    run, step = run_and_step(start_from)
    checkpoints = CheckpointStore(run)
    try:
        parent = checkpoints.open(checkpoints.name_for(step or "last"))
    except DamagedCheckpoint as error:
        raise UsageError(f"The checkpoint of start_from={start_from} is damaged: {error}.") from None
    check_same_models(parent, settings, inputs)
    return parent


def fork(start_from: str, destination: str, settings: dict[str, Any], inputs: dict[str, str]) -> None:
    """Afterwards, `destination` resumes as if it had made that checkpoint itself, under `settings`."""
    parent, source = parent_checkpoint(start_from, settings, inputs), Store(run_and_step(start_from)[0])
    target, state = Store(destination), parent.state_under(settings)
    # Any other setting might change their preparation.
    prepared = ["rows"] if _could_resume(parent, settings, inputs) else []
    for folder in (f"checkpoints/{state.name}", "stages", *prepared):
        for name in (it for it in source.sizes(folder) if it != CHECKPOINT_FILE):
            _copy(source, target, f"{folder}/{name}")
    if source.has(METRICS):  # So that its curves begin at the beginning. Later lines go as in any resume.
        target.write(METRICS, source.read(METRICS))
    state = state.replace(is_evaluated=False, reward=None, streaks={}, spent=Spent())
    state = state.replace(layout="", split=_inherited_split(parent), **_place_in_the_order(parent, settings, inputs))
    if not _is_scored_alike(parent, settings, inputs):
        state = state.replace(retired=[])
    CheckpointStore(destination).commit(parent.replace(state=state, settings=settings, inputs=inputs))


def _inherited_split(parent: Checkpoint) -> dict[str, Any]:
    """The fork splits its rows anew, but by its parent's rule, so that it is evaluated on the same rows."""
    split = parent.recorded_split or {"fraction": 0.0, "seed": None}
    return split if "trained" in split else {"sample_seed": parent.settings["seed"]} | split


def _place_in_the_order(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> dict[str, Any]:
    """The fields of `RunState` that say which rows the fork takes next."""
    state = parent.state
    of_rows = [key for key in parent.inputs | inputs if key.startswith((TRAIN, "task"))]
    has_same_rows = all(parent.inputs.get(key) == inputs.get(key) for key in of_rows)
    algos = {parent.settings["algo"], settings["algo"]}
    is_new_stage = len(algos) > 1 and not algos.isdisjoint(OFFLINE_ALGOS)  # As from SFT to RL, with epochs of its own.
    if is_new_stage or not has_same_rows or _weights(parent.settings) != _weights(settings):
        return {"rows_trained": 0, "earlier_seeds": [], "parent_layout": ""}
    earlier_seeds = list(state.earlier_seeds)
    if settings["seed"] != parent.settings["seed"]:
        taken = state.step * parent.settings["warmup"]["rows"] if state.stage == "warmup" else state.rows_trained
        earlier_seeds.append((parent.settings["seed"], taken))
    return {"earlier_seeds": earlier_seeds, "parent_layout": state.layout or state.parent_layout}


def _weights(settings: dict[str, Any]) -> list[tuple[str, float | None]]:
    sources = settings["data"]["train"]
    return [(name, source.get("weight")) for name, source in sources.items()] if isinstance(sources, dict) else []


def _is_scored_alike(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> bool:
    """Whether a row that the parent has solved counts as solved in the fork."""
    if parent.settings.get("retire", {}).get("reward") != settings["retire"]["reward"]:
        return False
    unrelated = {key: parent.settings[key] for key in ("seed", "algo", "batch", "checkpoint")}
    return _could_resume(parent, settings | unrelated, inputs)


def _could_resume(parent: Checkpoint, settings: dict[str, Any], inputs: dict[str, str]) -> bool:
    try:
        allowed_changes(parent, settings, inputs)
    except UsageError:
        return False
    return True


def _copy(source: Store, target: Store, name: str) -> None:
    if is_url(target.place):
        with tempfile.TemporaryDirectory() as folder:
            source.download(name, file := Path(folder, "copy"))
            target.upload(name, file)
        return
    (file := Path(target.place, name)).parent.mkdir(parents=True, exist_ok=True)
    try:  # No such file is ever changed in place, so on one disk a hard link serves, and takes no room.
        os.link(Path(source.place, name), file)
    except OSError:
        source.download(name, file)
