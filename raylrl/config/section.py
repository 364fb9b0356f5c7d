"""The base classes and the value types that all groups of settings share.

A *section* is a group of settings under one name, such as `loss`. A *role* is one kind of process in a run, such as a
model's inference *engines*, the *learner* that trains it, or the *sandbox* that runs model-written programs.

A `Trait` on a field says how the rest of raylrl treats the setting. A config file that gives a setting marked
`IMPLIES_HOSTING` is taken to mean that raylrl loads the model. A setting that `ONLY_TUNES_ENGINES` gets a warning, and
no error, if it is given to a model that has no engines. `VerbatimText` is a string that is stored exactly as given.
"""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, field_validator

from raylrl.config.kinds import VerbatimText
from raylrl.config.traits import Trait

T = TypeVar("T")
Schedule = Literal["constant", "linear", "cosine"]
Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]


def listed(value: Any) -> Any:
    """Returns `value` as a list, so that a user can write `tags=a` or `tags=a,b` without brackets."""
    if value is None:
        return []
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    if isinstance(value, list | tuple):
        return value
    return [value]


def _checked_encoding(name: str) -> str:
    try:
        "".encode(name)  # This only looks the encoding up.
    except LookupError:
        raise ValueError(f'"{name}" is no text encoding that Python knows') from None
    return name


Encoding = Annotated[str, AfterValidator(_checked_encoding)]
CommaList = Annotated[list[T], BeforeValidator(listed)]  # A list that may also be written as "a,b".


class Section(BaseModel):
    """A group of settings. A section refuses unknown names, and cannot be changed once it is made."""

    # Building a validator is deferred until its first use, which keeps `import raylrl` quick.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Placed(Section):
    """The settings that say where in the cluster a role's processes may run."""

    cpus: Annotated[PositiveFloat | None, Trait.RESUME_MAY_CHANGE] = None
    """How many CPUs Ray reserves for each process. If unset, it reserves one for each GPU, and at least 0.1."""
    accelerator: Annotated[str | None, Trait.RESUME_MAY_CHANGE] = None
    """The type of GPU to run on, by Ray's name for it, such as H100."""
    labels: Annotated[dict[str, VerbatimText], Trait.RESUME_MAY_CHANGE] = {}
    """The labels that a node must have to run these processes, in Ray's label selector syntax."""


class Pooled(Placed):
    """The settings of a role that runs as a pool of interchangeable replicas."""

    replicas: Annotated[
        int | tuple[int, int], Trait.RESUME_MAY_CHANGE, Trait.IMPLIES_HOSTING, Trait.ONLY_TUNES_ENGINES
    ] = 1
    """How many copies of the model's engine, or of the sandbox, serve requests. With [min,max], their number grows and
    shrinks with the queue of waiting work."""

    @field_validator("replicas", mode="before")
    @classmethod
    def _check_replicas(cls, value: Any) -> Any:
        bounds = value if isinstance(value, list | tuple) else [value, value]
        # `isinstance` would take True and False for integers.
        are_two_integers = len(bounds) == 2 and all(type(bound) is int for bound in bounds)
        if are_two_integers:
            minimum, maximum = bounds
            if 1 <= minimum <= maximum:
                return value
        raise ValueError(f"{value} is neither a count from 1 nor [min,max] with 1 <= min <= max")

    @property
    def min_replicas(self) -> int:
        if isinstance(self.replicas, int):
            return self.replicas
        return min(self.replicas)

    @property
    def max_replicas(self) -> int:
        if isinstance(self.replicas, int):
            return self.replicas
        return max(self.replicas)
