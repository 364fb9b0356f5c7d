"""The settings that a run stored, as another command takes them."""

import glob
import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from raylrl.config.kinds import Kind, Leaf, SourceTypes, rewritten, with_parts_changed
from raylrl.config.overrides import Tree
from raylrl.errors import UsageError
from raylrl.store.trust import is_trusted, record_trust


@dataclass(frozen=True)
class StoredCommand:
    """A run's two files of settings, each read once, so that what is checked for trust is what is used."""

    path: str
    run_json: bytes
    config_yaml: bytes

    @cached_property
    def settings(self) -> Tree:
        return dict(yaml.safe_load(self.config_yaml))

    @property
    def description(self) -> Tree:
        try:
            return dict(json.loads(self.run_json))
        except (ValueError, TypeError):
            raise UsageError(f"The run.json in {self.path} is damaged.") from None

    @property
    def is_trusted(self) -> bool:
        return is_trusted([self.run_json, self.config_yaml])

    def trust(self) -> None:
        record_trust([self.run_json, self.config_yaml])

    def asked(self) -> Tree:
        """What its user set. A run of 0.1.0 kept only the resolved settings."""
        description = self.description
        if "asked" not in description:
            return dict(yaml.safe_load(self.config_yaml))
        return dict(description["asked"], profile=self.settings["profile"])

    @cached_property
    def directory(self) -> Path:
        """The working directory that it was given in. A run of 0.1.0 did not record that."""
        return Path(self.description.get("directory") or Path.cwd())

    def seen_from_here(
        self, tree: Tree, schema: type[BaseModel], sources: SourceTypes | None = None, named: Collection[str] = ()
    ) -> Tree:
        """`tree` with its relative paths made absolute, where they lead to something in the run's `directory`.

        A path is a value whose type says so, or one of `named`: the functions and models that a task finds in its own
        settings. No other text is changed.
        """
        if self.directory == Path.cwd():
            return tree

        def located_if_named(part: str) -> str:
            if part in named:
                return self._located_code(part) if ":" in part else self._located(part)
            prefix, _, path = part.partition(":")  # As in model:./folder.
            return f"{prefix}:{self._located(path)}" if path in named else part

        def change(leaf: Leaf) -> Any:
            if not isinstance(leaf.value, str):
                return leaf.value
            if leaf.kind is Kind.PLACE:
                return self._located(leaf.value)
            if leaf.kind is Kind.CODE:
                return self._located_code(leaf.value)
            if leaf.kind is None and leaf.value in named:
                return located_if_named(leaf.value)
            return with_parts_changed(leaf.value, located_if_named) if leaf.kind is None else leaf.value

        return dict(rewritten(tree, schema, change, sources))

    def _located_code(self, reference: str) -> str:
        """An installed task or module keeps its name, though a folder may have that name too."""
        names_a_file = reference.partition(":")[0].endswith((".py", ".pickle"))
        return self._located(reference) if names_a_file else reference

    def _located(self, place: str) -> str:
        if not place or "://" in place or place.startswith(("/", "~")):
            return place
        for file in (place, place.rpartition(":")[0]):  # A function's name or a sheet's may follow.
            for pattern in (glob.escape(file), file):
                if next(glob.iglob(pattern, root_dir=self.directory, recursive=True), None):  # noqa: PTH207
                    return str(self.directory / place)
        return place
