"""Describes settings that a command would not read, so that a user who sets one is told, and is not misled.

A task returns these rules from `Task.unread_settings`. They are checked before the command starts its work.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Unread:
    """A rule that says that some settings have no effect, given the others.

    For example: `Unread(["discount"], "the agents have one turn. Set turns to 2 or more.", ["turns"])`.
    """

    keys: Sequence[str]
    """The settings that have no effect. A section's key, such as "kl", stands for every setting in that section."""
    refusal: str | None = None
    """Why they have no effect, and what to set instead. It follows "KEY would have no effect: " in the error.

    With None, the command only lists the settings in a note, and goes on. That suits a setting from which nobody would
    expect an effect, such as a reward under SFT.
    """
    causes: Sequence[str] = ()
    """The settings whose values make `keys` unread.

    If a settings file sets one of `keys`, and the command line sets a cause, the user is switching the key off on
    purpose. The key is then only listed, and not refused. The same holds if the user sets a cause to 0.
    """
    unless_column: str | None = None
    """If this is set, the rule holds only if no row has a value in this column."""

    def in_section(self, prefix: str) -> "Unread":
        """Returns this rule with its keys and causes moved into a section, such as "models.judge".

        The cause "profile" stays as it is. That setting, which picks the defaults for a kind of hardware, exists only
        at the top level.
        """
        keys = [f"{prefix}.{key}" for key in self.keys]
        causes = []
        for cause in self.causes:
            causes.append(cause if cause == "profile" else f"{prefix}.{cause}")
        return replace(self, keys=keys, causes=causes)


def keys_in_section(section: str, names: str) -> list[str]:
    """Returns the full keys of settings in a section. `names` is separated by spaces.

    For example, the section "kl" and the names "coef target" give `["kl.coef", "kl.target"]`.
    """
    return [f"{section}.{name}" for name in names.split()]
