"""The stages that a training run goes through.

    WARMUP  ->  REWARD_MODEL, if the task has one to train  ->  one of RL, SFT and DPO, by the setting `algo`

The warm-up always comes first, even if it has no steps. docs/contributing.md says how to add a stage.
"""

from enum import Enum

from raylrl.config.settings import Settings


class Stage(Enum):
    """One stage of a run. Its value is the title under which its progress is shown."""

    WARMUP = "Warm-up"
    """SFT on the example conversations from `Task.demonstrations`, before the main stage."""
    REWARD_MODEL = "Reward model"
    """Trains the task's reward model on pairs of a better and a worse text."""
    RL = "RL"
    """Samples replies, scores them, and updates the policies by their rewards."""
    SFT = "SFT"
    """Supervised fine-tuning on the answers in the rows."""
    DPO = "DPO"
    """Teaches the rows' chosen answers over their rejected ones."""


def main_stage_of(settings: Settings) -> Stage:
    """Returns the run's last stage. The settings `steps` and `epochs` give the length of this stage only."""
    if settings.algo == "sft":
        return Stage.SFT
    if settings.algo == "dpo":
        return Stage.DPO
    return Stage.RL
