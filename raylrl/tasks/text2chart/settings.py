"""Text2Chart's own settings."""

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt

from raylrl import Settings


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
    table_folder: str | None = None
