"""What all groups of settings have in common."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, field_validator

from raylrl.config.kinds import Text

T = TypeVar("T")
Schedule = Literal["constant", "linear", "cosine"]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]


def listed(value: Any) -> Any:
    """One value, or several with commas between, needs no brackets."""
    if isinstance(value, str):
        return [it.strip() for it in value.split(",")]
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f'"{name}" is no text encoding that Python knows') from None
    return name


Encoding = Annotated[str, AfterValidator(_text_encoding)]
CommaList = Annotated[list[T], BeforeValidator(listed)]


class Section(BaseModel):
    """A group of settings. It refuses unknown names, and cannot be changed."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Placed(Section):
    """Where each of a role's processes may run."""

    cpus: PositiveFloat | None = None
    """CPUs reserved for each process. Unset: one for each GPU, or 0.1."""
    accelerator: str | None = None
    """Ray's name for the type of GPU to run on, such as H100."""
    labels: dict[str, Text] = {}
    """Node labels to run on, in Ray's selector syntax."""


class Pooled(Placed):
    """A role with replicas: a count, or the least and the most."""

    replicas: int | tuple[int, int] = 1
    """A count, or [min,max] for a pool that grows and shrinks with its queue."""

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
