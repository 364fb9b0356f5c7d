"""The sections of settings that watch over a run: checkpoints, recovery, guards, budgets, deadlines and W&B.

A *replica* is one of several interchangeable copies of a process. An *engine* (or *sampler*) generates replies, a
*learner* trains a model, and a *rollout worker* runs the task's code on rows. A *guard* watches a metric for a sign
that training has gone wrong. Rewards are *flat* if all replies to a row get the same one.

The docstring under a field is that setting's entry in `--help`. A `Share` is a number from 0 to 1. A `Trait` on a field
says how the rest of raylrl treats the setting. In `checkpoint`, a resumed run may change only the settings that are
marked `RESUME_MAY_CHANGE`, and may not set one that is also marked `RESUME_CANNOT_TURN_OFF` to 0. In the other sections
here it may change any setting, so it may raise a budget.
"""

from typing import Annotated

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from raylrl.config.section import CommaList, Section, Share
from raylrl.config.traits import Trait


class CheckpointSettings(Section):
    every: Annotated[NonNegativeInt, Trait.RESUME_MAY_CHANGE, Trait.RESUME_CANNOT_TURN_OFF] = 20
    """How many steps pass between checkpoints, in every stage of training. 0 turns checkpoints off, so that the run can
    neither resume nor restart after a failure."""
    keep: Annotated[PositiveInt, Trait.RESUME_MAY_CHANGE] = 2
    """How many of the latest checkpoints to keep. The best checkpoint is kept as well."""
    best_by: str = "eval/reward"
    """The metric whose highest value marks the best checkpoint. Put a minus before it, as in -eval/loss, if lower is
    better."""


class RecoverySettings(Section):
    retries: NonNegativeInt = 3
    """The run gives up after this many restarts with no new checkpoint between them. It also gives up if this many
    replacements of one replica fail to start in a row."""
    node_retries: NonNegativeInt = 20
    """How many restarts or replacements in a row are allowed when the cause is a lost node. These do not count against
    recovery.retries."""
    max_set_aside: Share = 0.1
    """A row whose rollout keeps failing is set aside, and training goes on without it. The run stops if more than this
    share of rows is set aside."""


class GuardSettings(Section):
    warn_steps: PositiveInt = 5
    """The run warns when a sign of trouble, such as flat rewards or collapsed entropy, lasts this many steps."""
    stop_steps: NonNegativeInt = 25
    """The run stops when a sign of trouble, such as flat rewards or collapsed entropy, lasts this many steps. With 0,
    it never stops for that reason."""
    max_logprob_gap: PositiveFloat | None = 0.2
    """A mean difference above this between the sampler's and the learner's log-probs counts as a sign of trouble. null
    turns this guard off."""
    min_entropy_share: Share = 0.02
    """An entropy below this share of its value at the first step counts as a sign of trouble."""


class BudgetSettings(Section):
    hours: PositiveFloat | None = None
    """The run saves a checkpoint and ends after this many hours of running, added up over all resumes."""
    gpu_hours: PositiveFloat | None = None
    """The run saves a checkpoint and ends once it has used this many GPU hours."""
    judge_tokens: PositiveInt | None = None
    """The run saves a checkpoint and ends once its judges and other frozen LLMs have read and written this many
    tokens."""


class Timeouts(Section):
    start_s: PositiveFloat = 1800
    """A starting process fails if it waits this many seconds for a node, or makes no progress for this long while it
    downloads, loads and compiles."""
    episode_s: PositiveFloat = 3600
    """A rollout worker times out if it neither finishes a rollout nor calls a model for this many seconds. So does a
    model or sandbox replica that answers no call for this long."""
    prepare_s: PositiveFloat = 86_400
    """Some tasks first turn raw logs into training rows, as `raylrl prepare` does. That work times out after this many
    seconds with no finished row and no call to a model."""
    step_s: PositiveFloat = 3600
    """How many seconds a learner may take for one micro-batch or one optimiser update."""
    sync_s: PositiveFloat = 600
    """How many seconds it may take to send weights from a learner to its engines."""
    health_s: PositiveFloat = 300
    """A process that answers no health check for this many seconds is replaced."""
    stall_s: PositiveFloat = 600
    """When the run has waited this many seconds for something, it prints what it is waiting for."""
    storage_s: PositiveFloat = 1800
    """How many seconds the run waits for a full disk or a failing bucket to recover. If only checkpoints cannot be
    written, the run first keeps training for this long. Then it pauses, and waits up to this long again."""


class WandbSettings(Section):
    project: str | None = None
    """The Weights & Biases project. Setting this, wandb.entity, wandb.name or wandb.tags turns logging to W&B on. If
    unset, the project is $WANDB_PROJECT, or else raylrl."""
    entity: str | None = None
    """The Weights & Biases user or team. If unset, it is $WANDB_ENTITY, or else your account's default."""
    name: str | None = None
    """The run's name in Weights & Biases. If unset, it is $WANDB_NAME, or else the name of the run's folder."""
    # YAML parses a tag such as 2024 as a number, so the validator turns each tag back into text.
    tags: CommaList[Annotated[str, BeforeValidator(str)]] = []
    """The run's tags in Weights & Biases, separated by commas."""
    samples_every: NonNegativeInt = 0
    """How many steps pass between tables of prompts and replies in Weights & Biases. If it is above 0, each evaluation
    gets a table too. At 0, no prompt or reply is uploaded."""
    finish_s: PositiveFloat = 60
    """How many seconds a finished run waits for its last upload to Weights & Biases."""

    @property
    def is_on(self) -> bool:
        """Whether the run logs to Weights & Biases."""
        return bool(self.project or self.entity or self.name or self.tags)
