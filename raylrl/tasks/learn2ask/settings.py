"""Learn2Ask's own settings."""

from typing import Literal

from pydantic import PositiveInt

from raylrl import SamplingChanges, Section, Settings

TrainMode = Literal["Ra+Rs", "Ra", "Rs"]
FusionMode = Literal["default", "sum"]


class Extraction(Section):
    """How `prepare` asks the judge model for `info_truth`."""

    attempts: PositiveInt = 3
    """How often the judge is asked for a readable list of what the patient disclosed."""
    sampling: SamplingChanges = SamplingChanges()


class Learn2AskSettings(Settings):
    train_mode: TrainMode = "Ra+Rs"
    """Rewards both what is asked and when to stop, or only the first (Ra) or the second (Rs)."""
    fusion_mode: FusionMode = "default"
    """Whether a right decision multiplies the content score, or is added to it."""
    extraction: Extraction = Extraction()
