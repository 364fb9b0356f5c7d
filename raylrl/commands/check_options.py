"""The words that only `raylrl check` takes. They describe the hardware, and are no settings of a run."""

from collections.abc import Sequence

from pydantic import PositiveFloat, PositiveInt, ValidationError

from raylrl.config.resolve import describe_fault
from raylrl.config.section import Section
from raylrl.errors import UsageError


class CheckOptions(Section):
    smoke: bool = False
    gpus: PositiveInt | None = None
    gpus_per_node: PositiveInt = 8
    gpu_memory_gb: PositiveFloat | None = None
    plan: str | None = None


def take_options(words: Sequence[str]) -> tuple[CheckOptions, list[str]]:
    """The options, and the other words."""
    pairs = [("smoke=true" if word == "--smoke" else word).removeprefix("--").partition("=") for word in words]
    try:
        options = CheckOptions.model_validate({key: it for key, _, it in pairs if key in CheckOptions.model_fields})
    except ValidationError as error:
        raise UsageError(describe_fault(error.errors()[0])) from None
    if options.gpus and not options.gpu_memory_gb:
        raise UsageError("A plan needs the size of a GPU too, such as gpu_memory_gb=80.")
    return options, [
        word for word, (key, _, _) in zip(words, pairs, strict=True) if key not in CheckOptions.model_fields
    ]
