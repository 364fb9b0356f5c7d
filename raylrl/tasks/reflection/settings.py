"""The settings that the task `reflection` adds to those of every task."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, NonNegativeFloat, PositiveInt

from raylrl import Place, Settings


def _absolute_if_local(source: str) -> str:
    """Returns a local file's absolute path. Any other source, such as a URL, is returned as it is."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


class ReflectionSettings(Settings):
    format_reward: NonNegativeFloat = 0.5
    """The reward for a reply that is a complete JSON object with both required fields. It is added to the score of the
    reply's notes."""

    # Simulated conversations.
    # A `Place` is a string that holds a path or a URL.
    problems: Annotated[Place, AfterValidator(_absolute_if_local)] | None = None
    """A file of rows with `problem` and `solution`. A simulated user works on these if that user's own row lists
    none."""
    sessions: PositiveInt = 20
    """The most conversations to simulate for each user, one for each problem."""
    max_rounds: PositiveInt = 10
    """The most rounds of user and agent turns in a simulated conversation."""
    max_field_characters: PositiveInt | None = None
    """If set, a model that raylrl hosts is forced to write well-formed JSON in simulations, with at most this many
    characters in each field."""
    benchmark: bool = False
    """What simulated conversations are for. If true, they score the model in an evaluation. If false, they become
    training rows."""
