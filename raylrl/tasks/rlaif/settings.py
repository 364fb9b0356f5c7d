"""RLAIF's own settings."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from raylrl import Settings


class RlaifSettings(Settings):
    preference: str | None = None
    """Required: the style that you want, in plain words."""
    steer_probability: Annotated[float, Field(ge=0, le=1)] = 0.05
    """How often the first reply is sampled under an order to follow the preference."""
    votes: PositiveInt = 3
    """Judgements of each pair, in each order."""
    truncation_reward: NonNegativeFloat = 1.0
    """What a whole reply wins over one that is cut off, with no judge."""
    keep_toxic: bool = False
    """Keeps the rows that are marked as toxic."""
    language: str | None = None
    """Skips the rows that are marked as in another language."""

    @model_validator(mode="after")
    def _can_compare(self) -> Self:
        if not (self.preference or "").strip():
            raise ValueError('preference is required. Say what you want in plain words: preference="Dry and brief."')
        if self.batch.group_size < 2:
            raise ValueError("replies are compared in pairs, so batch.group_size must be at least 2")
        return self
