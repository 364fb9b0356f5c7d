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
    """The range that both texts' word counts must be in."""
    length_ratio: Band = (1.1, 1.6, 3.2, 5.0)
    """The band for the second text's characters over the first's."""
    vocabulary_ratio: Band = (1.3, 2.0, None, None)
    """The band for the same in distinct words."""
    jaccard_cap: PositiveFloat = 0.03
    """The overlap of words that earns all of its reward."""
    transitions_in: Literal["second", "both"] = "second"
    """Which texts are searched for transition words."""
    whole_words: bool = False
    """Transitions match as whole words, and not as substrings."""
    scale: float = 1.0
    """Multiplies the reward."""
    shift: float = 0.0
    """Is then added to it."""


class WritingSettings(Settings):
    reward: RewardSettings = RewardSettings()
    joint_mode: Literal["aligned", "cross"] = "aligned"
    """Pairs the agents' replies of equal index, or each with each."""
    turns: PositiveInt = 1
    """In a further turn, each agent sees both drafts and writes its part again."""
    discount: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The weight of the next turn's return."""
    early_termination_threshold: float | None = None
    """A node whose mean reward exceeds it gets no further turn."""
    baselines: list[Baseline] = []
    """The untrained set-ups that an evaluation also scores."""


class ArxivSettings(WritingSettings):
    abstract_words: WordRange = (100, 300)
    """Raw abstracts whose word count is outside this range are dropped."""
