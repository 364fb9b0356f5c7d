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
    recall_scale: float = 10.0
    recall_offset: float = 0.65
    bertscore_layer: NonNegativeInt = 5


class Text2ChartSettings(Settings):
    reward: RewardSettings = RewardSettings()
    pairs_per_row: PositiveInt = 1
    data_type: str | None = None
    table_folder: Annotated[str, AfterValidator(_absolute_folder)] | None = None
