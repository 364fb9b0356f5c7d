"""A run's checkpoints/ folder, on a disk or in a bucket: finds, opens, commits and prunes the checkpoints in it.

Each checkpoint is a folder, such as `step-000012`, with a subfolder for each model. The model's tensors lie there in
files that are called shards, which are written first. To *commit* a checkpoint is to write its checkpoint.json, and
only from that moment does the checkpoint exist.

A checkpoint's name is its stage and its step. The main stage (RL, SFT or DPO) is named "step", and an earlier stage has
names such as `warmup-000020`. `RunState` is the run's progress, as checkpoint.json stores it.
"""

from collections import defaultdict
from typing import NamedTuple

from raylrl.console import say
from raylrl.errors import DamagedCheckpoint, UsageError
from raylrl.filesystem import Store, join_path
from raylrl.store.checkpoints import (
    CHECKPOINT_FILE,
    MAIN_STAGE,
    Checkpoint,
    RunState,
    checkpoint_name,
    checkpoint_sort_key,
)


class BestCheckpoint(NamedTuple):
    """The checkpoint with the highest `RunState.reward`: its evaluation's value of the metric `checkpoint.best_by`."""

    name: str
    reward: float


class CheckpointStore:
    """The checkpoints of one run."""

    def __init__(self, run_folder: str) -> None:
        """`run_folder` is a path or a URL."""
        self.place = join_path(run_folder, "checkpoints")
        """The path or URL of the folder that holds the checkpoints."""
        self._store = Store(self.place)
        self._known_states: dict[str, RunState | None] = {}
        """By name, the state of each checkpoint that has been read or committed. None marks a damaged checkpoint."""

    def names(self) -> list[str]:
        """Returns the names of the committed checkpoints, oldest first."""
        return [name for name, files in self._files_by_checkpoint().items() if CHECKPOINT_FILE in files]

    def open(self, name: str) -> Checkpoint:
        """Returns the named checkpoint. Raises `DamagedCheckpoint` unless each of its files has its full size."""
        checkpoint = self._read(name)
        file_sizes = self._store.file_sizes(name)
        for model_name, saved_model in checkpoint.models.items():
            for shard in saved_model.parts:  # `parts` lists the model's shards.
                file = f"{model_name}/{shard.file}"
                if file not in file_sizes:
                    raise DamagedCheckpoint(f"{file} is missing")
                if file_sizes[file] != shard.size:
                    raise DamagedCheckpoint(f"{file} has {file_sizes[file]} of its {shard.size} bytes")
        return checkpoint

    def latest(self, damaged: dict[str, str] | None = None) -> Checkpoint | None:
        """Returns the last undamaged checkpoint, or None if the run has no checkpoint. Raises if all are damaged.

        `damaged` has further checkpoints to pass over: those whose files look whole, but which a learner has failed to
        load. It maps each checkpoint's name to its error message.
        """
        faults = []
        for name in reversed(self.names()):
            try:
                if damaged and name in damaged:
                    raise DamagedCheckpoint(damaged[name])
                checkpoint = self.open(name)
            except DamagedCheckpoint as error:
                faults.append(f"Checkpoint {name} is damaged: {error}.")
                continue
            for fault in faults:
                say(f"{fault} It is passed over.")
            return checkpoint
        if faults:
            raise UsageError(f"{' '.join(faults)} {self.place} has no other. Restore it, or choose another output.")
        return None

    def best(self) -> BestCheckpoint | None:
        """Returns the checkpoint with the highest reward, or None if none was evaluated. The earliest wins a tie."""
        best = None
        for name in self.names():
            state = self._state_of(name)
            if state is None or state.reward is None:
                continue
            if best is None or state.reward > best.reward:
                best = BestCheckpoint(name, state.reward)
        return best

    def resolve_name(self, step: str) -> str:
        """Returns the name of the checkpoint that `step` means: a step's number, "best", "last" or a whole name."""
        names = self.names()
        if not names:
            raise UsageError(f"{self.place} holds no checkpoint.")
        if step == "last":
            last = self.latest()
            if last:
                return last.state.name
        if step == "best":
            best = self.best()
            if not best:
                raise UsageError(f"No checkpoint in {self.place} was evaluated, so none is the best.")
            return best.name
        name = checkpoint_name(MAIN_STAGE, int(step)) if step.isdecimal() else step
        if name not in names:
            choices = ", ".join(_as_typed_by_user(existing_name) for existing_name in names)
            raise UsageError(f"There is no checkpoint for step={step}. Choose from: {choices}, best, last.")
        return name

    def last_healthy(self) -> str | None:
        """Returns the name of the last checkpoint at which no guard was firing, or None if there is no such checkpoint.

        A guard watches a metric, such as the entropy, for signs that training has collapsed.
        """
        for name in reversed(self.names()):
            state = self._state_of(name)
            if state is not None and not state.streaks:  # `streaks` has an entry for each guard that is firing.
                return name
        return None

    def model_folder(self, name: str, model: str) -> str:
        """Returns the path or URL of the folder that has one model's shards in the named checkpoint."""
        return join_path(self.place, name, model)

    def commit(self, checkpoint: Checkpoint) -> None:
        """Writes checkpoint.json. The checkpoint's shards must have been written."""
        name = checkpoint.state.name
        self._store.write(f"{name}/{CHECKPOINT_FILE}", checkpoint.model_dump_json().encode())
        self._known_states[name] = checkpoint.state

    def prune(self, keep: int) -> None:
        """Removes every checkpoint but the last `keep`, the best, and the last healthy checkpoint.

        The last healthy checkpoint is kept so that a run that has collapsed can go back to it.
        """
        best = self.best()
        names_to_keep = self.names()[-keep:]
        if best:
            names_to_keep.append(best.name)
        last_healthy = self.last_healthy()
        if last_healthy:
            names_to_keep.append(last_healthy)
        self._remove_all_but(names_to_keep)

    def clear_after(self, name: str | None) -> None:
        """Removes the uncommitted checkpoints, and every checkpoint after `name`. If `name` is None, removes all."""
        names = self.names()
        count_to_keep = names.index(name) + 1 if name else 0
        self._remove_all_but(names[:count_to_keep])

    def clear_unfinished(self) -> None:
        """Removes the shards of every checkpoint that was never committed."""
        self._remove_all_but(self.names())

    def _remove_all_but(self, names_to_keep: list[str]) -> None:
        for name, files in self._files_by_checkpoint().items():
            if name in names_to_keep:
                continue
            # checkpoint.json goes first, so that a half-removed checkpoint counts as uncommitted.
            in_order = sorted(files, key=lambda file: file != CHECKPOINT_FILE)
            self._store.remove(*[f"{name}/{file}" for file in in_order])
            self._known_states.pop(name, None)

    def _files_by_checkpoint(self) -> dict[str, list[str]]:
        """Returns the files in each checkpoint's folder, committed or not, with the oldest checkpoint first."""
        files = defaultdict(list)
        positions = {}
        for path in self._store.file_sizes():  # The paths are relative, and of any depth.
            name, _, file = path.partition("/")
            position = checkpoint_sort_key(name)  # This is None if the name is not a checkpoint's.
            if file and position is not None:
                files[name].append(file)
                positions[name] = position
        oldest_first = sorted(files, key=lambda name: positions[name])
        return {name: files[name] for name in oldest_first}

    def _read(self, name: str) -> Checkpoint:
        content = self._store.read(f"{name}/{CHECKPOINT_FILE}")
        checkpoint = Checkpoint.parse(content, place=join_path(self.place, name))
        if checkpoint.state.name != name:
            raise DamagedCheckpoint(f"it was written as {checkpoint.state.name}, and must have that name")
        return checkpoint

    def _state_of(self, name: str) -> RunState | None:
        """Returns the named checkpoint's state, or None if the checkpoint is damaged. Each is read only once."""
        if name not in self._known_states:
            try:
                self._known_states[name] = self.open(name).state
            except DamagedCheckpoint:
                self._known_states[name] = None
        return self._known_states[name]


def _as_typed_by_user(name: str) -> str:
    """Returns the bare step for a checkpoint of the main stage (`12` for `step-000012`), and any other name whole."""
    stage, _, step = name.partition("-")
    if stage == MAIN_STAGE:
        return str(int(step))
    return name
