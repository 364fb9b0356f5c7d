"""Checkpoints as they are stored. One exists from the moment that its checkpoint.json is written."""

import json
from collections import defaultdict
from typing import Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from raylrl.console import say
from raylrl.errors import DamagedCheckpoint, UsageError
from raylrl.filesystem import Store, join_path

FORMAT = 1
CHECKPOINT_FILE = "checkpoint.json"
Stage = Literal["warmup", "reward_model", "step"]
Kind = Literal["weights", "exp_avg", "exp_avg_sq", "reference"]
# The stages in the order that they run, each with the key that numbers its steps in metrics.jsonl.
STEP_KEYS: dict[Stage, str] = {"warmup": "warmup_step", "reward_model": "reward_model_step", "step": "step"}
STAGES = list(STEP_KEYS)
RL: Final = "step"  # The RL stage is stored under this name.


class Stored(BaseModel):
    """A record that is kept as JSON. Its field names are part of the stored format."""

    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Shard(Stored):
    """One safetensors file of flat slices of a model's tensors."""

    file: str
    kind: Kind
    spans: dict[str, tuple[int, int]]
    """For each flattened tensor, the first element that this file holds, and how many."""
    size: int
    crc32: int = 0


class SavedModel(Stored):
    dtype: str
    """The dtype that the model computed in. Weights and moments are fp32."""
    shapes: dict[str, tuple[int, ...]]
    """The tensors of an export, which leaves out a value head."""
    updates: dict[str, int]
    """Adam's count, for each tensor that has moments."""
    parts: list[Shard]

    @staticmethod
    def joined(by_rank: list["SavedModel"]) -> "SavedModel":
        updates = {name: count for it in by_rank for name, count in it.updates.items()}
        return by_rank[0].replace(updates=updates, parts=[shard for it in by_rank for shard in it.parts])


class Spent(Stored):
    hours: float = 0.0
    gpu_hours: float = 0.0
    judge_tokens: int = 0


class RunState(Stored):
    """Every random number derives from the seed and a place in the run, so this is the random state too."""

    stage: Stage = "warmup"
    step: int = 0
    """The steps done in that stage."""
    rows_trained: int = 0
    """How many rows of the seeded order are trained on. Later ones that were in flight are sampled again."""
    layout: str = ""
    """A digest of which valid rows are in the training split. Format 1 fixes this name."""
    parent_layout: str = ""
    """Of a fork: the `layout` in which `rows_trained` was counted."""
    earlier_seeds: list[tuple[int, int]] = []
    """Of a fork: each seed that the order had before, and how many rows the stage had taken when it was replaced."""
    split: dict[str, Any] | None = None
    """How rows were held out, and which are trained on. An export records it."""
    is_evaluated: bool = False
    reward: float | None = None
    """This step's `checkpoint.best_by`, negated if lower is better."""
    kl_coefs: dict[str, float] = {}
    first_entropies: dict[str, float] = {}
    streaks: dict[str, int] = {}
    """For how many steps in a row each guard has fired. A healthy run has none."""
    retired: list[str] = []
    """The rows that the policy has solved, each as a digest of how it is scored and its identity."""
    system_prompts: dict[str, str] = {}
    """By policy, the one that its prompts share, for an export to record."""
    staged: list[str] = []
    """The policies whose weights after the warm-up were exported to stages/sft."""
    spent: Spent = Spent()

    @property
    def name(self) -> str:
        return name_of(self.stage, self.step)

    @property
    def has_recorded_split(self) -> bool:
        """False until a run or a fork starts to train."""
        return bool(self.layout)

    @property
    def is_from_earlier_release(self) -> bool:
        """Whether it was stored before runs recorded their rows. Such a release took other rows to be valid."""
        return self.has_recorded_split and "trained" not in (self.split or {})


class Checkpoint(Stored):
    """checkpoint.json: where the run stood, and the files that hold its models."""

    format: int = FORMAT
    state: RunState
    settings: dict[str, Any]
    inputs: dict[str, str]
    """By setting: the task's name, and a digest of the rows, and of each prompt, template and model on disk."""
    policies: list[str]
    models: dict[str, SavedModel]
    """Every policy, and a reward model while it trains."""

    @property
    def recorded_split(self) -> dict[str, Any] | None:
        """`RunState.split`, which the checkpoints of 0.1.0 lack."""
        return self.state.split if "split" in self.state.model_fields_set else split_by_seed(self.settings)

    def state_under(self, settings: dict[str, Any]) -> RunState:
        """The state to go on from. A changed `kl.coef` replaces the coefficients that `kl.target` has adapted."""
        if settings["kl"]["coef"] != self.settings["kl"]["coef"]:
            return self.state.replace(kl_coefs={})
        return self.state

    @staticmethod
    def parse(content: bytes, place: str) -> "Checkpoint":
        try:
            tree = json.loads(content)
            if tree["format"] > FORMAT:
                raise UsageError(f"{place} is in format {tree['format']}. Open it with a newer raylrl.")
            return Checkpoint.model_validate(tree)
        except (ValueError, KeyError, TypeError, ValidationError):
            raise DamagedCheckpoint(f"its {CHECKPOINT_FILE} cannot be read") from None


def split_by_seed(settings: dict[str, Any]) -> dict[str, Any] | None:
    """How a run of 0.1.0 with these settings held rows out. None if it held out none."""
    if settings["data"]["eval"] or not settings["eval"]["every"]:
        return None
    return {"fraction": settings["data"]["eval_fraction"], "seed": settings["seed"]}


def name_of(stage: Stage, step: int) -> str:
    return f"{stage}-{step:06}"


def position_of(name: str) -> tuple[int, int] | None:
    """A key that sorts checkpoints as the run went. None for a name that is not a checkpoint's."""
    stage, _, step = name.partition("-")
    return (STAGES.index(stage), int(step)) if stage in STAGES and step.isdecimal() else None


class CheckpointStore:
    """A run's checkpoints/ folder."""

    def __init__(self, run: str) -> None:
        self.place = join_path(run, "checkpoints")
        self._store = Store(self.place)
        self._states: dict[str, RunState | None] = {}

    def names(self) -> list[str]:
        """The checkpoints that were committed, oldest first."""
        return [name for name, files in self._files().items() if CHECKPOINT_FILE in files]

    def open(self, name: str) -> Checkpoint:
        """Raises `DamagedCheckpoint` unless each of its files is there, at its full size."""
        checkpoint, sizes = self._read(name), self._store.sizes(name)
        for model, shard in ((model, shard) for model, saved in checkpoint.models.items() for shard in saved.parts):
            if (size := sizes.get(f"{model}/{shard.file}")) != shard.size:
                fault = "is missing" if size is None else f"has {size} of its {shard.size} bytes"
                raise DamagedCheckpoint(f"{model}/{shard.file} {fault}")
        return checkpoint

    def latest(self, damaged: dict[str, str] | None = None) -> Checkpoint | None:
        """The last complete one. `damaged` has the faults that were found in loading others."""
        faults = []
        for name in reversed(self.names()):
            try:
                if damaged and name in damaged:
                    raise DamagedCheckpoint(damaged[name])
                checkpoint = self.open(name)
            except DamagedCheckpoint as error:
                faults.append(f"Checkpoint {name} is damaged: {error}.")
            else:
                for fault in faults:
                    say(f"{fault} It is passed over.")
                return checkpoint
        if faults:
            raise UsageError(f"{' '.join(faults)} {self.place} has no other. Restore it, or choose another output.")
        return None

    def best(self) -> tuple[str, float] | None:
        """The one with the highest `RunState.reward`, and that value. Of equals, the earliest."""
        rewards = ((name, it.reward) for name in self.names() if (it := self._state_of(name)))
        return max(((name, it) for name, it in rewards if it is not None), key=lambda it: it[1], default=None)

    def name_for(self, step: str) -> str:
        """`step` is a number, best, last, or a checkpoint's name."""
        if not (names := self.names()):
            raise UsageError(f"{self.place} holds no checkpoint.")
        if step == "last" and (last := self.latest()):
            return last.state.name
        if step == "best":
            if not (best := self.best()):
                raise UsageError(f"No checkpoint in {self.place} was evaluated, so none is the best.")
            return best[0]
        if (name := name_of(RL, int(step)) if step.isdecimal() else step) not in names:
            kept = [str(int(it.removeprefix("step-"))) if it.startswith("step-") else it for it in names]
            raise UsageError(f"There is no checkpoint for step={step}. Choose from: {', '.join(kept)}, best, last.")
        return name

    def last_healthy(self) -> str | None:
        """The last one at which no guard was firing."""
        return next((name for name in reversed(self.names()) if (it := self._state_of(name)) and not it.streaks), None)

    def folder_of(self, name: str, model: str) -> str:
        return join_path(self.place, name, model)

    def commit(self, checkpoint: Checkpoint) -> None:
        self._store.write(f"{checkpoint.state.name}/{CHECKPOINT_FILE}", checkpoint.model_dump_json().encode())
        self._states[checkpoint.state.name] = checkpoint.state

    def prune(self, keep: int) -> None:
        """Leaves the last `keep`, the best, and the last healthy one, which a run that collapses must go back to."""
        best = self.best()
        self._remove_all_but([*self.names()[-keep:], *filter(None, [best and best[0], self.last_healthy()])])

    def clear_after(self, name: str | None) -> None:
        """Removes the unfinished ones, and any that come after `name`."""
        names = self.names()
        self._remove_all_but(names[: names.index(name) + 1] if name else [])

    def clear_unfinished(self) -> None:
        self._remove_all_but(self.names())

    def _remove_all_but(self, kept: list[str]) -> None:
        for name, files in self._files().items():
            if name not in kept:  # checkpoint.json goes first, so that a half-removed one counts as unfinished.
                self._store.remove(*(f"{name}/{file}" for file in sorted(files, key=lambda it: it != CHECKPOINT_FILE)))
                self._states.pop(name, None)

    def _files(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name, _, file in (path.partition("/") for path in self._store.sizes()):
            if file and position_of(name):
                found[name].append(file)
        return {name: found[name] for name in sorted(found, key=lambda it: position_of(it) or ())}

    def _read(self, name: str) -> Checkpoint:
        checkpoint = Checkpoint.parse(self._store.read(f"{name}/{CHECKPOINT_FILE}"), join_path(self.place, name))
        if checkpoint.state.name != name:
            raise DamagedCheckpoint(f"it was written as {checkpoint.state.name}, and must have that name")
        return checkpoint

    def _state_of(self, name: str) -> RunState | None:
        if name not in self._states:
            try:
                self._states[name] = self.open(name).state
            except DamagedCheckpoint:
                self._states[name] = None
        return self._states[name]
