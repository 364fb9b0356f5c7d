"""What all groups of settings have in common."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, field_validator

Schedule = Literal["constant", "linear", "cosine"]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Placed(Section):
    """Where each of a role's processes may run."""

    cpus: NonNegativeFloat | None = None
    accelerator: str | None = None
    labels: dict[str, str] = {}


class Pooled(Placed):
    """A role with replicas: a count, or the least and the most."""

    replicas: int | tuple[int, int] = 1

    @field_validator("replicas", mode="before")
    @classmethod
    def _rises(cls, value: Any) -> Any:
        ends = value if isinstance(value, list | tuple) else [value, value]
        if len(ends) != 2 or not all(type(it) is int for it in ends) or not 1 <= ends[0] <= ends[1]:
            raise ValueError(f"{value} is neither a count from 1 nor [min,max] with 1 <= min <= max")
        return value

    @property
    def min_replicas(self) -> int:
        return self.replicas if isinstance(self.replicas, int) else self.replicas[0]

    @property
    def max_replicas(self) -> int:
        return self.replicas if isinstance(self.replicas, int) else self.replicas[1]
