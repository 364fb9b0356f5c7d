"""The settings under `data`: where rows come from, and how they are read.

A *source* is one file, folder or data set of rows. `data.train` and `data.eval` are each either a single source, or
several *named sources*. A source's *key* is its dotted name in the settings: `data.train`, or `data.train.math`. A
*task* is the code that turns a row into prompts and scores the replies. A `Place` is a path, a URL or a hub id.

The docstring under a field is that setting's entry in `--help`. A `Trait` on a field says how the rest of raylrl treats
the setting:

- `RESUME_MAY_CHANGE`: a resumed run may have a new value. Without a trait, a resume refuses any change.
- `RESUME_CHECKS_CONTENT_ONLY`: a resumed run may have a new value only if the rows that are read stay the same.
- `SETTABLE_PER_SOURCE`: each named source may have its own value, as in `data.train.math.encoding=cp1252`.
"""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, PositiveFloat, PositiveInt, field_validator

from raylrl.config.kinds import CodeReference, Kind, Place, VerbatimText
from raylrl.config.section import Encoding, Section, ShareBelowOne
from raylrl.config.traits import Trait, fields_with_trait

DATA_TRAIN_KEY = "data.train"
DATA_EVAL_KEY = "data.eval"
SOURCE_NAME = re.compile(r"[\w-]+")
NOT_IN_A_SOURCE_NAME = re.compile(r"[^\w-]+")


class SourceSettings(Section):
    """The settings of one named source.

    A source may have further keys, which are checked once its task is known. It may set `system_prompt`, `prompts`,
    its task's own settings, and any setting of `data` that is marked `SETTABLE_PER_SOURCE`.
    """

    model_config = ConfigDict(extra="allow")

    path: Annotated[Place, Trait.RESUME_CHECKS_CONTENT_ONLY]
    """The file, folder, glob pattern, bucket URL or hub data set that holds the source's rows."""
    weight: PositiveFloat | None = None
    """The source's share of each training step, relative to the other sources' weights."""
    max_rows: PositiveInt | None = None
    """The most rows of this source to evaluate on. It overrides eval.max_rows."""
    task: CodeReference | None = None
    """The task that runs rollouts on the source's rows and scores them. If unset, the run's task is used."""


def expand_source_shorthand(value: Any) -> Any:
    """Expands the short ways to give several sources in `data.train` or `data.eval` to `{name: {"path": ...}}`.

    Both `["a.csv"]` and `{"a": "a.csv"}` become `{"a": {"path": "a.csv"}}`. Any other value is returned as it is.
    """
    if isinstance(value, list | tuple):
        value = _named_by_stems(value)
    if not isinstance(value, dict):
        return value
    sources = {}
    for name, source in value.items():
        sources[name] = {"path": source} if isinstance(source, str) else source
    return sources


def _named_by_stems(paths: list[Any] | tuple[Any, ...]) -> dict[str, Any]:
    """Names each path by its file's stem. Where several share a stem, each gets its position too: `rows_2`."""
    stems = []
    for path in paths:
        stem = PurePosixPath(str(path)).name.partition(".")[0]
        stems.append(NOT_IN_A_SOURCE_NAME.sub("_", stem) or "rows")

    paths_by_name = {}
    for position, (stem, path) in enumerate(zip(stems, paths, strict=True), start=1):
        name = f"{stem}_{position}" if stems.count(stem) > 1 else stem
        paths_by_name[name] = path
    return paths_by_name


def name_of_source(key: str) -> str:
    """Returns the name in a source's key: "math" for `data.train.math`, and "" for `data.train` itself."""
    return key.removeprefix(DATA_TRAIN_KEY).removeprefix(DATA_EVAL_KEY).removeprefix(".")


class DataSettings(Section):
    train: Annotated[str | dict[str, SourceSettings] | None, Kind.PLACE, Trait.RESUME_CHECKS_CONTENT_ONLY] = None
    """The rows to train on: a file, a folder, a glob pattern, a bucket URL or a Hugging Face data set. To mix several,
    give a list, or name each as in data.train.NAME=FILE."""
    eval: Annotated[str | dict[str, SourceSettings] | None, Kind.PLACE, Trait.RESUME_CHECKS_CONTENT_ONLY] = None
    """The rows to evaluate on, in any form that data.train takes. If unset, a part of data.train is held out."""
    columns: Annotated[dict[str, VerbatimText], Trait.SETTABLE_PER_SOURCE] = {}
    """Maps the task's column names to those in your file. For example, data.columns.messages=dialogue reads the column
    `dialogue` as `messages`."""
    roles: Annotated[dict[str, Literal["system", "user", "assistant", "tool"]], Trait.SETTABLE_PER_SOURCE] = {}
    """The chat role of each speaker in your file, as in data.roles.doctor=assistant. Each speaker gets one role."""
    turn_rows: Annotated[bool | None, Trait.SETTABLE_PER_SOURCE] = None
    """Whether each row of the file holds only one message, so that rows must be joined into conversations. If unset,
    this is guessed from the columns."""
    revisions: dict[str, VerbatimText] = {}
    """The branch, tag or commit to read from each hub data set, by the data set's id. A resumed run keeps the commits
    that it began with."""
    encoding: Annotated[Encoding, Trait.SETTABLE_PER_SOURCE, Trait.RESUME_CHECKS_CONTENT_ONLY] = "utf-8"
    """The encoding of text files, such as cp1252, gbk or shift_jis. A file's byte-order mark overrides it."""
    typed_cells: Annotated[bool, Trait.SETTABLE_PER_SOURCE, Trait.RESUME_CHECKS_CONTENT_ONLY] = False
    """Whether the cells of a table, such as a CSV file, are parsed as numbers and booleans where they hold those.
    Otherwise they are read as text."""
    skip_totals: Annotated[bool, Trait.SETTABLE_PER_SOURCE, Trait.RESUME_CHECKS_CONTENT_ONLY] = True
    """Whether to skip a spreadsheet's row of totals: a last row that holds only numbers and a word such as Total."""
    eval_fraction: ShareBelowOne = 0.1
    """The share of the conversations in data.train that is held out for evaluation, when data.eval is unset."""
    on_bad_row: Annotated[Literal["error", "skip"], Trait.RESUME_MAY_CHANGE] = "error"
    """Whether an invalid row stops the command, or is skipped and counted. If you set this, it also covers rows that
    are too long, unless you set data.on_long_row too."""
    on_long_row: Annotated[Literal["skip"] | None, Trait.RESUME_MAY_CHANGE] = None
    """Set this to `skip` to skip the rows that exceed data.max_prompt_tokens or the model's context, even if other
    invalid rows stop the command. If unset, data.on_bad_row decides."""
    max_prompt_tokens: Annotated[PositiveInt | None, Trait.SETTABLE_PER_SOURCE] = None
    """A row counts as too long if its prompt has more tokens than this. The model's max_model_len applies as well."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _checked_sources(cls, value: Any) -> Any:
        """Returns a single source as it is, and several as a `SourceSettings` for each name."""
        value = expand_source_shorthand(value)
        if value is None or isinstance(value, str):
            return value
        if not isinstance(value, dict):
            # The user sees this after the setting's key. The format shows only the first 60 characters of the value.
            raise ValueError(f"it is {value!r:.60}; expected a file, a list of files, or named sources")

        # A user removes a source that a default or an earlier run gave by setting it to null.
        sources = {name: source for name, source in value.items() if source is not None}
        for name, source in sources.items():
            # In data.train.path=FILE the user has left out the source's name, and has not named a source "path".
            is_a_field_name = name in SourceSettings.model_fields
            if not SOURCE_NAME.fullmatch(str(name)) or is_a_field_name:
                raise ValueError(
                    f'"{name}" cannot name a source. Write NAME.path=FILE, with letters and digits in NAME'
                )
            if not isinstance(source, dict) or not isinstance(source.get("path"), str):
                raise ValueError(f"{name} needs a path")
        if not sources:
            return None
        return {str(name): SourceSettings.model_validate(source) for name, source in sources.items()}

    @property
    def skips_long_rows(self) -> bool:
        """Whether a row that is too long is skipped, in place of stopping the command."""
        return self.on_long_row == "skip" or self.on_bad_row == "skip"

    def sources(self, *split_keys: str) -> dict[str, SourceSettings]:
        """Returns the sources under each of `split_keys` ("data.train", "data.eval" or both), by the source's key."""
        sources_by_key: dict[str, SourceSettings] = {}
        for split_key, value in ((DATA_TRAIN_KEY, self.train), (DATA_EVAL_KEY, self.eval)):
            if split_key not in split_keys or not value:
                continue
            if isinstance(value, dict):
                for name, source in value.items():
                    sources_by_key[f"{split_key}.{name}"] = source
            else:
                sources_by_key[split_key] = SourceSettings(path=value)
        return sources_by_key


# The settings of `data` for which each named source may have a value of its own.
PER_SOURCE_DATA_SETTINGS = fields_with_trait(Trait.SETTABLE_PER_SOURCE, DataSettings)
