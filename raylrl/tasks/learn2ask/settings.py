"""Learn2Ask's own settings."""

from typing import Literal

from pydantic import PositiveInt

from raylrl import Settings
from raylrl.config.models import SamplingChanges
from raylrl.config.section import Section

TrainMode = Literal["Ra+Rs", "Ra", "Rs"]
FusionMode = Literal["default", "sum"]


class Extraction(Section):
    """How `prepare` asks the judge model for `info_truth`."""

    attempts: PositiveInt = 3
    sampling: SamplingChanges = SamplingChanges()


class Learn2AskSettings(Settings):
    train_mode: TrainMode = "Ra+Rs"
    fusion_mode: FusionMode = "default"
    extraction: Extraction = Extraction()
