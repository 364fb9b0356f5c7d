"""The settings that the tasks `tldr` and `arxiv` add to those of every task."""

import math
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveFloat, PositiveInt

from raylrl import Settings

Baseline = Literal["single", "parallel", "sequential", "discussion"]


def _check_ascending(bounds: tuple[float | None, ...]) -> tuple[float | None, ...]:
    """Returns the bounds unchanged, or raises if they are not in ascending order. None stands for infinity."""
    values = []
    for bound in bounds:
        values.append(math.inf if bound is None else bound)
    if values != sorted(values):
        raise ValueError(f"{list(bounds)} must be in ascending order")
    return bounds


# The four values at which a score starts to rise, reaches 1, starts to fall and is back at 0. None is infinity.
Band = Annotated[tuple[float, float, float | None, float | None], AfterValidator(_check_ascending)]
WordRange = Annotated[tuple[NonNegativeInt, NonNegativeInt], AfterValidator(_check_ascending)]


class RewardSettings(BaseModel):
    """The defaults are those of `tldr`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    words: WordRange = (8, 256)
    """Each of the two agents writes one text. Both texts must have a number of words in this [min,max] range to earn
    any reward."""
    length_ratio: Band = (1.1, 1.6, 3.2, 5.0)
    """Rewards the length of the second agent's text divided by the first agent's, in characters. With [a,b,c,d], the
    reward rises from 0 at a, is full from b to c, and falls to 0 at d. null stands for infinity."""
    vocabulary_ratio: Band = (1.3, 2.0, None, None)
    """Rewards the number of distinct words in the second agent's text divided by that in the first agent's. With
    [a,b,c,d], the reward rises from 0 at a, is full from b to c, and falls to 0 at d. null stands for infinity."""
    jaccard_cap: PositiveFloat = 0.03
    """The reward for shared words rises with the Jaccard overlap of the two agents' texts, and is full from this value
    on. Stop words are ignored."""
    transitions_in: Literal["second", "both"] = "second"
    """Whether transition words are looked for only in the second agent's text, or in both agents' texts."""
    whole_words: bool = False
    """If true, a transition word counts only as a whole word. If false, it also counts inside a longer word."""
    scale: float = 1.0
    """The factor by which the total reward is multiplied."""
    shift: float = 0.0
    """The amount added to the total reward, after it is multiplied by reward.scale."""


class WritingSettings(Settings):
    reward: RewardSettings = RewardSettings()
    joint_mode: Literal["aligned", "cross"] = "aligned"
    """How the two agents' replies are paired for scoring. With `aligned`, the first is paired with the first, the
    second with the second, and so on. With `cross`, each reply is paired with every reply of the other agent."""
    turns: PositiveInt = 1
    """How many turns the agents take. In each turn after the first, an agent sees both drafts and rewrites its own
    part."""
    discount: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The factor by which the next turn's return is discounted before it is added to a turn's reward."""
    early_termination_threshold: float | None = None
    """If the mean reward of a turn's pairs of replies exceeds this, those pairs get no further turn. If unset, all
    turns are played."""
    baselines: list[Baseline] = []
    """A list of untrained set-ups that each evaluation also scores, for comparison with the agents. Each entry names
    one set-up."""


class ArxivSettings(WritingSettings):
    abstract_words: WordRange = (100, 300)
    """The [min,max] number of words in a raw abstract. Abstracts outside this range are dropped."""
