"""The words that only `raylrl check` takes. They are no settings of a run."""

from collections.abc import Sequence

from pydantic import ValidationError

from raylrl.config.resolve import describe_fault
from raylrl.config.section import Section
from raylrl.config.settings import ClusterSettings
from raylrl.errors import UsageError


class CheckOptions(Section):
    smoke: bool = False
    plan: str | None = None

    def is_for_elsewhere(self, cluster: ClusterSettings) -> bool:
        """Whether the GPUs are only described, and need not be here."""
        return cluster.describes_gpus and not self.smoke


def take_options(words: Sequence[str]) -> tuple[CheckOptions, list[str]]:
    """The options, and the other words."""
    pairs = [("smoke=true" if word == "--smoke" else word).removeprefix("--").partition("=") for word in words]
    try:
        options = CheckOptions.model_validate({key: it for key, _, it in pairs if key in CheckOptions.model_fields})
    except ValidationError as error:
        raise UsageError(describe_fault(error.errors()[0])) from None
    return options, [
        word for word, (key, _, _) in zip(words, pairs, strict=True) if key not in CheckOptions.model_fields
    ]
