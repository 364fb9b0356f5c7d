"""The settings that the task `learn2ask` adds to those of every task."""

from typing import Literal

from pydantic import PositiveInt

from raylrl import SamplingChanges, Section, Settings

TrainMode = Literal["Ra+Rs", "Ra", "Rs"]
FusionMode = Literal["default", "sum"]


class Extraction(Section):
    """How `prepare` asks the judge model for `info_truth`."""

    attempts: PositiveInt = 3
    """When it turns raw dialogues into training rows, the task asks the judge to list what the patient disclosed. This
    is how many times it asks until the list can be parsed."""
    sampling: SamplingChanges = SamplingChanges()


class Learn2AskSettings(Settings):
    train_mode: TrainMode = "Ra+Rs"
    """What is rewarded: Ra rewards what the policy asks, Rs rewards stopping at the right time, and Ra+Rs rewards
    both."""
    fusion_mode: FusionMode = "default"
    """How train_mode=Ra+Rs combines its two scores. With `default`, what the policy asks (Ra) counts only if its
    decision to ask or stop (Rs) was right. With `sum`, the two scores are added."""
    extraction: Extraction = Extraction()
