"""checkpoint.json: where the run stood, and the files that hold its models. Writing it is the commit."""

import json
from typing import Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from raylrl.errors import DamagedCheckpoint, UsageError

FORMAT = 1
FILE = "checkpoint.json"
Stage = Literal["warmup", "reward_model", "step"]
Kind = Literal["weights", "exp_avg", "exp_avg_sq", "reference"]
STAGES: tuple[Stage, ...] = get_args(Stage)


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Part(Stored):
    file: str
    kind: Kind
    spans: dict[str, tuple[int, int]]
    """For each flattened tensor, the first element that this file holds, and how many."""
    size: int
    crc32: int = 0


class SavedModel(Stored):
    dtype: str
    """Of the arithmetic. Weights and moments are fp32."""
    shapes: dict[str, tuple[int, ...]]
    """The tensors of an export, which leaves out a value head."""
    updates: dict[str, int]
    """Adam's count, for each tensor that has moments."""
    parts: list[Part]

    @staticmethod
    def joined(by_rank: list["SavedModel"]) -> "SavedModel":
        updates = {name: count for it in by_rank for name, count in it.updates.items()}
        return by_rank[0].but(updates=updates, parts=[part for it in by_rank for part in it.parts])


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
    """The first so many of the seeded order. Rows that were only issued are issued again."""
    layout: str = ""
    """A digest of which rows that order runs over."""
    split: dict[str, Any] | None = None
    """How rows were held out, for an export to record."""
    is_evaluated: bool = False
    reward: float | None = None
    """This step's `eval/reward`."""
    kl_coefs: dict[str, float] = {}
    first_entropies: dict[str, float] = {}
    streaks: dict[str, int] = {}
    """For how many steps each of the guards' signs has shown. A healthy run has none."""
    staged: list[str] = []
    """The policies whose warm-up is in stages/sft."""
    spent: Spent = Spent()

    @property
    def name(self) -> str:
        return name_of(self.stage, self.step)


class Manifest(Stored):
    format: int = FORMAT
    state: RunState
    settings: dict[str, Any]
    inputs: dict[str, str]
    """By setting: the task's name, and a digest of the rows, and of each prompt, template and model on disk."""
    policies: list[str]
    models: dict[str, SavedModel]
    """Every policy, and a reward model while it trains."""

    @staticmethod
    def parse(content: bytes, place: str) -> "Manifest":
        try:
            tree = json.loads(content)
            if tree["format"] > FORMAT:
                raise UsageError(f"{place} is in format {tree['format']}. Open it with a newer raylrl.")
            return Manifest.model_validate(tree)
        except (ValueError, KeyError, TypeError, ValidationError):
            raise DamagedCheckpoint(f"its {FILE} cannot be read") from None


def name_of(stage: Stage, step: int) -> str:
    return f"{stage}-{step:06}"


def position_of(name: str) -> tuple[int, int] | None:
    """It sorts as the run went. None for a name that is not a checkpoint's."""
    stage, _, step = name.partition("-")
    return (STAGES.index(stage), int(step)) if stage in STAGES and step.isdecimal() else None
