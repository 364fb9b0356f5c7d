"""Settings that have no effect as things stand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Unread:
    """Settings that have no effect as things stand. A key stands for all that lies under it."""

    keys: Sequence[str]
    refusal: str | None = None
    """Why, and what to set. None if nobody would expect an effect, as of a reward under SFT. Those are only listed."""
    causes: Sequence[str] = ()
    """The settings that make it so. A word that sets one switches off a file's `keys`, which are then only listed."""
    unless_column: str | None = None
    """The rule holds only if no row has a value in this column."""

    def under(self, prefix: str) -> "Unread":
        """With its keys and causes as those of one section, such as `models.judge`, but for `profile`."""
        keys = [f"{prefix}.{key}" for key in self.keys]
        causes = [cause if cause == "profile" else f"{prefix}.{cause}" for cause in self.causes]
        return replace(self, keys=keys, causes=causes)


def keys_of(section: str, names: str) -> list[str]:
    """`keys_of("kl", "coef target")` is `["kl.coef", "kl.target"]`."""
    return [f"{section}.{name}" for name in names.split()]
