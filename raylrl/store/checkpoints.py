"""The content of checkpoint.json: where a run stood, and the files that hold its models.

A run goes through its stages in order: the warm-up (SFT), the training of a reward model, and the main stage, which is
RL or offline SFT or DPO. A checkpoint is named for its stage and step, as in `step-000012`. A fork is a run that starts
from a copy of another run's checkpoint. A learner is the group of processes (ranks) that trains one model.

The names of the fields here are part of the stored format.
"""

import json
from typing import Any, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from raylrl.errors import DamagedCheckpoint, UsageError
from raylrl.store.upgrade import upgraded_checkpoint

FORMAT = 1
CHECKPOINT_FILE = "checkpoint.json"

StageName = Literal["warmup", "reward_model", "step"]
MAIN_STAGE: Final = "step"
"""The name under which the main stage is stored."""
STEP_KEY_BY_STAGE: dict[StageName, str] = {"warmup": "warmup_step", "reward_model": "reward_model_step", "step": "step"}
"""The stages in the order that they run, each with the key that numbers its steps in metrics.jsonl."""
STAGES = list(STEP_KEY_BY_STAGE)

ShardKind = Literal["weights", "exp_avg", "exp_avg_sq", "reference"]
"""What a shard holds: the trained weights, one of Adam's two moments, or the weights of the KL reference."""


class FrozenRecord(BaseModel):
    """An immutable record that is kept as JSON."""

    model_config = ConfigDict(frozen=True)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy of the record with these fields changed."""
        return self.model_copy(update=changes)


class Shard(FrozenRecord):
    """One safetensors file, which holds slices of a model's flattened tensors."""

    file: str
    kind: ShardKind
    spans: dict[str, tuple[int, int]]
    """For each tensor's name, the first element that this file holds, and how many elements it holds."""
    size: int
    """The file's size in bytes."""
    crc32: int = 0


class SavedModel(FrozenRecord):
    """One model's part of a checkpoint."""

    dtype: str
    """The dtype that the model computed in. The stored weights and moments are fp32."""
    shapes: dict[str, tuple[int, ...]]
    """The shape of each tensor that belongs in an exported Hugging Face model, which has no value head."""
    updates: dict[str, int]
    """For each tensor that has moments, how many updates Adam has made to it."""
    parts: list[Shard]
    """The files that hold the model's tensors."""

    @staticmethod
    def merge_ranks(by_rank: list["SavedModel"]) -> "SavedModel":
        """Returns the whole model's record, given the record of what each learner rank has written."""
        updates = {}
        shards = []
        for saved_by_rank in by_rank:
            updates.update(saved_by_rank.updates)
            shards.extend(saved_by_rank.parts)
        return by_rank[0].replace(updates=updates, parts=shards)


class Spent(FrozenRecord):
    """The totals that the `budget.*` settings limit, counted since the run began, across resumes."""

    hours: float = 0.0
    gpu_hours: float = 0.0
    judge_tokens: int = 0


class RunState(FrozenRecord):
    """How far a run has come, and all that it needs, beside its models, to go on from there.

    No state of a random generator is stored, because every random number derives from the seed and from the point
    that the run has reached. An *export* is a trained model that is saved in Hugging Face's format.
    """

    stage: StageName = "warmup"
    step: int = 0
    """How many steps of that stage are done."""
    rows_trained: int = 0
    """How many rows training has taken from the shuffled order of rows. A resume skips that many.

    Later rows whose rollouts were still in flight are sampled again.
    """
    layout: str = ""
    """A digest of which valid rows are in the training split. It is empty until the run starts to train."""
    parent_layout: str = ""
    """In a fork, the `layout` of the parent, in which `rows_trained` was counted.

    If the fork's own `layout` turns out to differ, `rows_trained` starts again from 0.
    """
    earlier_seeds: list[tuple[int, int]] = []
    """In a fork, the seeds that shuffled the rows earlier, each as (seed, rows taken when that seed was replaced)."""
    split: dict[str, Any] | None = None
    """The rule by which rows were held out, and under "trained" which rows are trained on. An export records it."""
    is_evaluated: bool = False
    """Whether the evaluation after this step is done."""
    reward: float | None = None
    """This step's value of the metric that `checkpoint.best_by` names, negated if lower is better."""
    kl_coefs: dict[str, float] = {}
    """Each policy's KL coefficient, which `kl.target` adapts."""
    first_entropies: dict[str, float] = {}
    """Each policy's entropy at the start of RL. Later entropies are compared with it to detect a collapse."""
    streaks: dict[str, int] = {}
    """For each guard (a check for signs of a collapse) that is firing, how many steps in a row it has fired for."""
    retired: list[str] = []
    """The rows that the policy has solved, and that are therefore no longer sampled.

    Each entry is a digest of how the row is scored, followed by the row's identity (a digest of what the row asks).
    """
    system_prompts: dict[str, str] = {}
    """For each policy whose prompts all share a system prompt, that prompt. An export records it."""
    staged: list[str] = []
    """The policies whose weights after the warm-up were exported to stages/sft."""
    spent: Spent = Spent()

    @property
    def name(self) -> str:
        """Returns the name that a checkpoint of this state has."""
        return checkpoint_name(self.stage, self.step)

    @property
    def has_recorded_split(self) -> bool:
        """Returns whether the rows' split is fixed, which it is once a run or a fork has started to train."""
        return bool(self.layout)

    @property
    def is_from_earlier_release(self) -> bool:
        """Returns whether the run has trained without recording on which rows, as release 0.1.0 did.

        That release may also have accepted other rows of the same files as valid. `raylrl.rows.upgrade` works out
        which rows such a run trained on.
        """
        if not self.has_recorded_split:
            return False
        return self.split is None or "trained" not in self.split


class Checkpoint(FrozenRecord):
    """The whole of checkpoint.json."""

    format: int = FORMAT
    state: RunState
    settings: dict[str, Any]
    inputs: dict[str, str]
    """What the run depends on, by setting: the task's name, and digests of the rows, prompts, templates and models."""
    policies: list[str]
    """The names of the models that the task trains."""
    models: dict[str, SavedModel]
    """By name, the saved files of every policy, and of a reward model if that was training at this checkpoint."""

    def state_to_resume_with(self, settings: dict[str, Any]) -> RunState:
        """Returns the state from which a run with these settings goes on.

        A changed `kl.coef` replaces the coefficients that `kl.target` has adapted.
        """
        if settings["kl"]["coef"] != self.settings["kl"]["coef"]:
            return self.state.replace(kl_coefs={})
        return self.state

    @staticmethod
    def parse(content: bytes, place: str) -> "Checkpoint":
        """Returns the checkpoint that a checkpoint.json holds, in the present format. Errors name it `place`."""
        try:
            stored = json.loads(content)
            if stored["format"] > FORMAT:
                raise UsageError(f"{place} is in format {stored['format']}. Open it with a newer raylrl.")
            return Checkpoint.model_validate(upgraded_checkpoint(stored))
        except (ValueError, KeyError, TypeError, ValidationError):
            raise DamagedCheckpoint(f"its {CHECKPOINT_FILE} cannot be read") from None


def checkpoint_name(stage: StageName, step: int) -> str:
    """Returns the name of a checkpoint's folder, such as `step-000012`."""
    return f"{stage}-{step:06}"


def checkpoint_sort_key(name: str) -> tuple[int, int] | None:
    """Returns a key that sorts checkpoints in the order of the run, or None for a name that is not a checkpoint's."""
    stage, _, step = name.partition("-")
    if stage not in STAGES or not step.isdecimal():
        return None
    return STAGES.index(stage), int(step)
