"""Text2Chart's own settings."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt

from raylrl import Settings


def _absolute_folder(name: str) -> str:
    """Rollout workers do not share the driver's working directory."""
    folder = Path(name).expanduser().resolve()
    if not folder.is_dir():
        raise ValueError(f"{folder} is no folder")
    return str(folder)


class RewardSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    execution: NonNegativeFloat = 0.1
    """Added if the program draws a figure with data on it, and else taken away."""
    recall_scale: float = 10.0
    """The describer earns this times its BERTScore recall, less the offset."""
    recall_offset: float = 0.65
    """That offset."""
    bertscore_layer: NonNegativeInt = 5
    """The encoder's layer that BERTScore reads."""


class Text2ChartSettings(Settings):
    reward: RewardSettings = RewardSettings()
    pairs_per_row: PositiveInt = 1
    """Sampled programs that the reward model learns to rank below each reference."""
    data_type: str | None = None
    """Keeps only the rows of this data-type."""
    table_folder: Annotated[str, AfterValidator(_absolute_folder)] | None = None
    """Where a row's table is looked for, if the row does not hold it."""
