"""RLAIF's own settings."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from raylrl import Settings


class RlaifSettings(Settings):
    preference: str | None = None
    steer_probability: Annotated[float, Field(ge=0, le=1)] = 0.05
    votes: PositiveInt = 3
    """In each order."""
    truncation_reward: NonNegativeFloat = 1.0
    keep_toxic: bool = False
    language: str | None = None

    @model_validator(mode="after")
    def _can_compare(self) -> Self:
        if not (self.preference or "").strip():
            raise ValueError('preference is required. Say what you want in plain words: preference="Dry and brief."')
        if self.batch.group_size < 2:
            raise ValueError("replies are compared in pairs, so batch.group_size must be at least 2")
        return self
