"""The settings that the task `learn2ask` adds to those of every task."""

from typing import Literal

from pydantic import PositiveInt

from raylrl import SamplingChanges, Section, Settings

TrainMode = Literal["Ra+Rs", "Ra", "Rs"]
FusionMode = Literal["default", "sum"]


class Extraction(Section):
    """How `prepare` asks the judge model for `info_truth`."""

    attempts: PositiveInt = 3
    """How many times `prepare` asks the judge for a readable list of what the patient disclosed."""
    sampling: SamplingChanges = SamplingChanges()


class Learn2AskSettings(Settings):
    train_mode: TrainMode = "Ra+Rs"
    """What is rewarded: Ra rewards what the policy asks, Rs rewards stopping at the right time, and Ra+Rs rewards
    both."""
    fusion_mode: FusionMode = "default"
    """How train_mode=Ra+Rs combines its two scores. With default, the score for deciding rightly whether to stop
    multiplies the content score. With sum, the two are added."""
    extraction: Extraction = Extraction()
