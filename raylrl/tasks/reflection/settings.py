"""Reflection's own settings."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, NonNegativeFloat, PositiveInt

from raylrl import Place, Settings


def _absolute(source: str) -> str:
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


class ReflectionSettings(Settings):
    format_reward: NonNegativeFloat = 0.5
    """For a whole JSON object with both fields."""

    # Simulated conversations.
    problems: Annotated[Place, AfterValidator(_absolute)] | None = None
    """The rows of problems and solutions that simulated users work on."""
    sessions: PositiveInt = 20
    """Conversations for each simulated user."""
    max_rounds: PositiveInt = 10
    """The most rounds in each."""
    max_field_characters: PositiveInt | None = None
    """Holds a hosted model's JSON to its form, with this much in a field."""
    benchmark: bool = False
    """Whether a user's profile is evaluated on. Otherwise it is raw, and gives training rows."""
