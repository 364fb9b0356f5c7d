"""What one command was given in its own config file and words, apart from all defaults and all that it inherits."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raylrl.config.overrides import Tree, merge, nested
from raylrl.config.resolve import overlay

# A model that a file gives any of these is one that the file meant to be hosted.
OF_HOSTING = {"adapter", "engine", "engine_kwargs", "gpus", "quantization", "replicas", "tensor_parallel"}
ABSENT = object()


@dataclass(frozen=True)
class Given:
    from_file: Tree = field(default_factory=dict)
    from_words: Tree = field(default_factory=dict)
    stored: Tree = field(default_factory=dict)
    """The settings of the run that the command resumes, forks or scores again."""
    resumes: bool = False

    def combined(self) -> Tree:
        """The words over the file. A word unsets the defaults that do not go with it, but not the file's values."""
        tree = overlay(self.from_file, self.from_words)
        for path in self._kept_paths():
            value = value_at(self.from_file, path)
            is_in_words = value_at(self.from_words, path, default=ABSENT) is not ABSENT
            ran_without_it = self.resumes and value_at(self.stored, path) is None
            if value is not None and not is_in_words and not ran_without_it:
                tree = merge(tree, nested(path, value))
        return tree

    def _kept_paths(self) -> list[tuple[str, ...]]:
        """The settings that `overlay` may unset, and that the words give no reason to."""
        paths: list[tuple[str, ...]] = [("data", "eval")]
        if self.from_words.get("steps") is None and self.from_words.get("epochs") is None:
            paths += [("steps",), ("epochs",)]
        models = self.from_file.get("models")
        if isinstance(models, dict):
            for name, model in models.items():
                if isinstance(model, dict) and not model.keys() & OF_HOSTING:
                    paths.append(("models", name, "path"))
        return paths


def value_at(tree: Any, path: Sequence[str], default: Any = None) -> Any:
    for name in path:
        if not isinstance(tree, dict) or name not in tree:
            return default
        tree = tree[name]
    return tree
