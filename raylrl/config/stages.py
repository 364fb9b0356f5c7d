"""The sections of settings for what a run does beside RL: the warm-up, training a reward model, and evaluation.

The *warm-up* is supervised fine-tuning before RL, on *demonstrations*, which are rows with an example answer. A *task*
is the code that defines the prompts and the rewards. A *fork* is a new run that starts from another's checkpoint.
"""

from typing import Annotated, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raylrl.config.models import SamplingChanges
from raylrl.config.section import Schedule, Section, ShareBelowOne
from raylrl.config.traits import Trait


class WarmupSettings(Section):
    steps: NonNegativeInt = 0
    """How many steps of supervised fine-tuning on the task's demonstrations to take before RL. Set this or
    warmup.epochs."""
    epochs: NonNegativeFloat = 0
    """How many times the supervised warm-up goes through the task's demonstrations. Set this or warmup.steps."""
    rows: PositiveInt = 16
    """How many rows each step of the supervised warm-up takes."""
    max_tokens: PositiveInt | None = None
    """The supervised warm-up skips and counts each demonstration that has more tokens than this."""
    lr: PositiveFloat = 1e-5
    """The peak learning rate of the supervised warm-up."""
    lr_schedule: Schedule = "constant"
    """How the learning rate decays over the supervised warm-up."""
    max_grad_norm: NonNegativeFloat | None = None
    """The norm to which gradients are clipped in the supervised warm-up. If unset, the model's own max_grad_norm
    applies."""
    lora_dropout: ShareBelowOne = 0.0
    """The dropout rate of LoRA adapters during the supervised warm-up. RL uses no dropout."""
    separate: Annotated[bool, Trait.FORK_CANNOT_CHANGE] = False
    """If true, the supervised warm-up yields a model of its own, which is saved in the run's stages/sft folder. With
    LoRA, its adapter is merged into the base model, and RL trains a new one. If false, RL goes on training the same
    adapter."""

    @model_validator(mode="after")
    def _check_length_is_given_once(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class RewardModelSettings(Section):
    max_rows: PositiveInt | None = None
    """For a task that trains its own reward model: the most rows to build preference pairs from. If unset, all training
    rows are used."""
    pairs: PositiveInt = 16
    """How many preference pairs each step of the reward model's training takes. Set the learning rate with
    models.NAME.lr, where NAME is the task's name for its reward model."""
    epochs: PositiveFloat = 1
    """How many times the reward model's training goes through the preference pairs."""


class EvalSettings(Section):
    # A run with 0 here holds out no rows, so a resume cannot change to or from 0.
    every: Annotated[NonNegativeInt, Trait.RESUME_CANNOT_TURN_ON, Trait.RESUME_CANNOT_TURN_OFF] = 50
    """How many steps pass between evaluations on the held-out rows. Step 0 and the last step are evaluated too. 0 turns
    evaluation off."""
    samples: PositiveInt = 1
    """How many replies an evaluation samples for each held-out row. With 2 or more, it also reports pass@K."""
    pass_by: str = "reward"
    """The score that decides whether a reply passes, for pass@K: `reward`, or a part of it such as reward/correct."""
    pass_threshold: float = 1.0
    """A reply passes, for pass@K, if the score that eval.pass_by names is at least this high."""
    max_rows: PositiveInt | None = None
    """The most rows to evaluate on from each evaluation set. If unset, all held-out rows are used."""
    before_warmup: bool = False
    """Whether to also evaluate the untrained policies, before the supervised warm-up."""
    # Any value that is set here overrides the model's own sampling setting during an evaluation.
    sampling: SamplingChanges = SamplingChanges()
