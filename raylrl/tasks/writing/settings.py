"""The writing tasks' own settings."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from raylrl import Settings

Baseline = Literal["single", "parallel", "sequential", "discussion"]


def _ascending(bounds: tuple[float | None, ...]) -> tuple[float | None, ...]:
    values = [float("inf") if it is None else it for it in bounds]
    if values != sorted(values):
        raise ValueError(f"{list(bounds)} must be in ascending order")
    return bounds


# Where it starts to rise, reaches 1, starts to fall and reaches 0. None is infinity.
Band = Annotated[tuple[float, float, float | None, float | None], AfterValidator(_ascending)]
WordRange = Annotated[tuple[NonNegativeInt, NonNegativeInt], AfterValidator(_ascending)]


class RewardSettings(BaseModel):
    """The defaults are those of `tldr`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    words: WordRange = (8, 256)
    length_ratio: Band = (1.1, 1.6, 3.2, 5.0)
    vocabulary_ratio: Band = (1.3, 2.0, None, None)
    jaccard_cap: PositiveFloat = 0.03
    transitions_in: Literal["second", "both"] = "second"
    whole_words: bool = False
    scale: float = 1.0
    shift: float = 0.0


class WritingSettings(Settings):
    reward: RewardSettings = RewardSettings()
    joint_mode: Literal["aligned", "cross"] = "aligned"
    turns: PositiveInt = 1
    discount: Annotated[float, Field(ge=0, le=1)] = 1.0
    early_termination_threshold: float | None = None
    baselines: list[Baseline] = []


class ArxivSettings(WritingSettings):
    abstract_words: WordRange = (100, 300)
