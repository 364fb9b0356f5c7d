"""Holds the settings that the user gave one command, without defaults or anything inherited from an earlier run.

A user gives settings in two ways: in a config file, and as `key=value` *words* on the command line. Each is held as a
*tree*, a nested dictionary such as `{"loss": {"clip": 0.3}}`, in which a *path* such as `("loss", "clip")` leads to one
value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raylrl.config.models import ModelSettings
from raylrl.config.overrides import SettingsTree, deep_merge, nest_at_path
from raylrl.config.resolve import merge_unsetting_conflicts
from raylrl.config.traits import Trait, fields_with_trait

ABSENT = object()  # Pass this as `value_at`'s default to tell a missing setting from a setting that is None.


@dataclass(frozen=True)
class GivenSettings:
    from_file: SettingsTree = field(default_factory=dict)
    from_command_line: SettingsTree = field(default_factory=dict)
    earlier_run_settings: SettingsTree = field(default_factory=dict)
    """The settings of the earlier run that the command resumes, starts from or scores again."""
    is_resume: bool = False
    """Whether the command resumes that earlier run."""

    def merge_file_and_words(self) -> SettingsTree:
        """Returns the file's settings with the words laid over them.

        Merging unsets what conflicts with a new value. For example, a new `data.train` unsets `data.eval`. That is
        right if `data.eval` was a default. Here it came from the user's own file, so this method puts it back.
        """
        tree = merge_unsetting_conflicts(self.from_file, self.from_command_line)
        for path in self._paths_to_restore():
            file_value = value_at(self.from_file, path)
            is_in_words = value_at(self.from_command_line, path, default=ABSENT) is not ABSENT
            # A resume must keep the settings that the run began with, so it restores nothing that the run lacks.
            run_began_without_it = self.is_resume and value_at(self.earlier_run_settings, path) is None
            if file_value is not None and not is_in_words and not run_began_without_it:
                tree = deep_merge(tree, nest_at_path(path, file_value))
        return tree

    def _paths_to_restore(self) -> list[tuple[str, ...]]:
        """Returns the paths of the settings that merging may unset, and that should keep the file's value."""
        paths: list[tuple[str, ...]] = [("data", "eval")]
        words_set_the_length = (
            self.from_command_line.get("steps") is not None or self.from_command_line.get("epochs") is not None
        )
        if not words_set_the_length:
            paths += [("steps",), ("epochs",)]

        # If a word gives a model a `url`, the file's `path` is kept as the model's name at that server. But if the file
        # also has a setting such as `engine` or `gpus`, then its `path` named weights to load, and is not kept.
        hosting_settings = fields_with_trait(Trait.IMPLIES_HOSTING, ModelSettings)
        models = self.from_file.get("models")
        if isinstance(models, dict):
            for name, model in models.items():
                if isinstance(model, dict) and model.keys().isdisjoint(hosting_settings):
                    paths.append(("models", name, "path"))
        return paths


def value_at(tree: Any, path: Sequence[str], default: Any = None) -> Any:
    """Returns the value that `path` leads to in nested dictionaries, or `default` if there is none."""
    value = tree
    for name in path:
        if not isinstance(value, dict) or name not in value:
            return default
        value = value[name]
    return value
