"""The settings under `data`: where rows come from, and how they are read."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, PositiveFloat, PositiveInt, field_validator

from raylrl.config.kinds import Code, Kind, Place, Text
from raylrl.config.section import Encoding, Section, ShareBelowOne

TRAIN, EVAL = "data.train", "data.eval"
# Of `data`, what each named source may have its own value for.
OF_A_SOURCE = ("columns", "roles", "turn_rows", "encoding", "typed_cells", "skip_totals", "max_prompt_tokens")


class SourceSettings(Section):
    """One of several named sources. Further keys are those of `OF_A_SOURCE`, `system_prompt`, or its task's own."""

    model_config = ConfigDict(extra="allow")

    path: Place
    weight: PositiveFloat | None = None
    max_rows: PositiveInt | None = None
    task: Code | None = None


def named_sources(value: Any) -> Any:
    """A list of files is named by their stems, and a name with only a file becomes a table with that `path`."""
    if isinstance(value, list | tuple):
        stems = [re.sub(r"[^\w-]+", "_", PurePosixPath(str(it)).name.partition(".")[0]) or "rows" for it in value]
        names = (f"{it}_{place}" if stems.count(it) > 1 else it for place, it in enumerate(stems, 1))
        value = dict(zip(names, value, strict=True))
    if isinstance(value, dict):
        return {name: {"path": it} if isinstance(it, str) else it for name, it in value.items()}
    return value


def name_of_source(key: str) -> str:
    """`math` for `data.train.math`, and nothing for `data.train` itself."""
    return key.removeprefix(TRAIN).removeprefix(EVAL).removeprefix(".")


class DataSettings(Section):
    train: Annotated[str | dict[str, SourceSettings] | None, Kind.PLACE] = None
    """A file, folder, glob, bucket URL or hub data set. A list or a table of them is a mixture."""
    eval: Annotated[str | dict[str, SourceSettings] | None, Kind.PLACE] = None
    """The same, to evaluate on. Unset: a part of data.train."""
    columns: dict[str, Text] = {}
    """The file's name for each of the task's columns, as in data.columns.messages=dialogue."""
    roles: dict[str, Literal["system", "user", "assistant", "tool"]] = {}
    """The role of each of the file's speakers, as in data.roles.doctor=assistant."""
    turn_rows: bool | None = None
    """Whether each row is one turn of a conversation. Unset: as its columns suggest."""
    revisions: dict[str, Text] = {}
    """The branch, tag or commit of each hub data set. A run keeps the commits that it began with."""
    encoding: Encoding = "utf-8"
    """Of text files with no byte-order mark, such as cp1252, gbk or shift_jis."""
    typed_cells: bool = False
    """Gives a table's numbers and booleans as such. Otherwise they are text."""
    skip_totals: bool = True
    """Skips a table's last row if it holds only a word such as Total, and numbers."""
    eval_fraction: ShareBelowOne = 0.1
    """The share of data.train's conversations that is held out, without data.eval."""
    on_bad_row: Literal["error", "skip"] = "error"
    """skip passes over bad rows, and counts them. Setting it unsets a task's on_long_row."""
    on_long_row: Literal["skip"] | None = None
    """skip passes over only the rows that are too long."""
    max_prompt_tokens: PositiveInt | None = None
    """A limit on a prompt, beside that of max_model_len."""

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _named(cls, value: Any) -> Any:
        if not isinstance(value := named_sources(value), dict):
            if not isinstance(value, str | None):
                raise ValueError(f"it is {value!r:.60}; expected a file, a list of files, or named sources")
            return value
        sources = {name: it for name, it in value.items() if it is not None}
        for name, source in sources.items():
            if not re.fullmatch(r"[\w-]+", str(name)) or name in SourceSettings.model_fields:
                raise ValueError(
                    f'"{name}" cannot name a source. Write NAME.path=FILE, with letters and digits in NAME'
                )
            if not (isinstance(source, dict) and isinstance(source.get("path"), str)):
                raise ValueError(f"{name} needs a path")
        return {str(name): SourceSettings.model_validate(it) for name, it in sources.items()} or None

    @property
    def skips_long_rows(self) -> bool:
        return "skip" in (self.on_long_row, self.on_bad_row)

    def sources(self, *kinds: str) -> dict[str, SourceSettings]:
        """Those of `TRAIN` and `EVAL`, by their keys, such as `data.train` or `data.train.math`."""
        found: dict[str, SourceSettings] = {}
        for key, value in (it for it in ((TRAIN, self.train), (EVAL, self.eval)) if it[0] in kinds and it[1]):
            if isinstance(value, dict):
                found |= {f"{key}.{name}": it for name, it in value.items()}
            else:
                found[key] = SourceSettings(path=str(value))
        return found
