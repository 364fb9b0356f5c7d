"""Reflection's own settings."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, NonNegativeFloat, PositiveInt

from raylrl import Settings


def _absolute(source: str) -> str:
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


class ReflectionSettings(Settings):
    format_reward: NonNegativeFloat = 0.5

    # Simulated conversations.
    problems: Annotated[str, AfterValidator(_absolute)] | None = None
    sessions: PositiveInt = 20
    max_rounds: PositiveInt = 10
    max_field_characters: PositiveInt | None = None
    benchmark: bool = False
    """Whether a user's profile is evaluated on. Otherwise it is raw, and gives training rows."""
