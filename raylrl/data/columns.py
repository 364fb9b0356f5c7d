"""Gives a row's columns the names by which its task knows them, and defines the options for reading a file.

For example, a task that declares the column `session_id` finds it as `Session ID`, and `data.columns.prompt=Frage`
makes the file's column `Frage` the task's `prompt`. A *plain name* is what `normalize_name` makes of a name.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from raylrl.conversation.reading import looks_like_messages, messages_in, standard_role_of, system_prompt_in
from raylrl.data.arrow import ArrowRow
from raylrl.data.attachments import check_is_only_text
from raylrl.data.record import TableRow
from raylrl.errors import did_you_mean
from raylrl.records import Row
from raylrl.values import parse_if_serialized

ID_COLUMNS = ("id", "session_id")
COMMON_COLUMNS = ("messages", *ID_COLUMNS)
"""The columns that every task knows, whether or not it declares them."""
SHAREGPT_COLUMN = "conversations"
"""The name that the ShareGPT format has for `messages`."""
TEXT_COLUMNS = ("prompt", "question", "system", "completion", "chosen", "rejected")
"""The columns that a model reads or is taught."""
ALPACA_COLUMNS = ("instruction", "input", "output", "query", "context", "response")
"""The columns that take the place of a prompt and its completion in Alpaca's format and in those like it."""
SEPARATORS = re.compile(r"[\s_\-\ufeff\u200b]+")
"""White space, underscores, hyphens, and two invisible characters: the byte order mark and the zero-width space."""


def normalize_name(name: str) -> str:
    """Returns a column's name without its separators and letter case, so `Session ID` gives `sessionid`."""
    return SEPARATORS.sub("", name).casefold()


class Columns:
    """The columns that a task knows, and how to find them in a file's rows."""

    def __init__(
        self, declared: Iterable[str] = (), mapped: Mapping[str, str] | None = None, *, refuses_attachments: bool = True
    ) -> None:
        """`declared` are the task's own columns. `mapped` is `data.columns`: the file's name for each of the task's.

        A mapped column appears only under the task's name for it. With `refuses_attachments`, a row that has a picture,
        sound or video is refused, because the model would be given only the row's text.
        """
        self._refuses_attachments = refuses_attachments
        self._mapped = dict(mapped or {})
        declared_by_plain_name = {normalize_name(name): name for name in declared}
        self._declared = set(declared_by_plain_name.values())
        self._known_by_plain_name = {normalize_name(name): name for name in COMMON_COLUMNS}
        self._known_by_plain_name[SHAREGPT_COLUMN] = "messages"
        self._known_by_plain_name.update(declared_by_plain_name)
        # A task that declares no columns may read any of them under the name that the file has.
        self._keeps_file_names = not self._declared
        # Most rows of a file have the same columns, so their names are worked out only once.
        self._cached_renaming = lru_cache(maxsize=256)(self._renaming)

    def count_known(self, names: Iterable[str]) -> int:
        """Returns how many of the task's columns are among `names`, which may be a table's header."""
        known_names = set(self._known_by_plain_name)
        known_names.update(normalize_name(file_name) for file_name in self._mapped.values())
        return len({normalize_name(name) for name in names} & known_names)

    def to_task_row(self, row: Row) -> Row:
        """Returns the row as the task is given it.

        Raises ValueError if a mapped column is missing, if two columns mean the same, or if the row has an attachment.
        """
        if isinstance(row, ArrowRow):  # Arrow, which Parquet files use, changes nested values as it stores them.
            row = row.restored()
        # A `TableRow` is from a CSV file or a workbook, and has cells that were parsed from text.
        row = self._with_unparsed_text(row) if isinstance(row, TableRow) else self._with_task_names(row)
        for name in ID_COLUMNS:
            value = row.get(name)
            if isinstance(value, float) and value.is_integer():
                row = row | {name: int(value)}  # pandas saves 12 as 12.0 once its column has a gap.
        if self._refuses_attachments:
            # The task reads a declared column in its own way, so such a column is refused only if the row's text has a
            # placeholder for it.
            check_is_only_text(row, self._declared)
        if row.get("system"):
            return _with_system_message(row)
        return row

    def _with_task_names(self, row: Row) -> Row:
        renaming = self._cached_renaming(tuple(row))
        if not renaming:
            return row
        return {task_name: row[file_name] for task_name, file_name in renaming}

    def _with_unparsed_text(self, table_row: TableRow) -> Row:
        """Returns a table's row under the task's names, with the cells that a model reads or is taught left unparsed.

        An answer that looks like JSON must be taught as it was typed. A cell that holds messages does stay parsed.
        """
        row = dict(self._with_task_names(table_row))
        text_columns = self._declared & set(TEXT_COLUMNS)
        has_prompt_column = "prompt" in row or "messages" in row
        if "completion" in self._declared and not has_prompt_column:
            text_columns |= set(ALPACA_COLUMNS)
        # `unparsed_cells` has the original text of each cell that was parsed.
        unparsed_row = self._with_task_names(table_row | table_row.unparsed_cells)
        for name, text in unparsed_row.items():
            if normalize_name(name) in text_columns and not messages_in(row[name]):
                row[name] = text
        return row

    def _renaming(self, file_names: tuple[str, ...]) -> list[tuple[str, str]] | None:
        """Returns a pair of (task's name, file's name) for each column, or None if no name changes."""
        mapped_names = {}
        for task_name, asked_name in self._mapped.items():
            mapped_names[task_name] = _find_mapped_column(task_name, asked_name, file_names)
        other_names: dict[str, str] = {}
        for file_name in file_names:
            if file_name in mapped_names.values():
                continue
            task_name = self._known_by_plain_name.get(normalize_name(file_name), file_name.strip())
            if task_name in file_names:  # A column that has exactly that name keeps it.
                task_name = file_name
            if task_name in other_names and task_name not in mapped_names:
                raise ValueError(
                    f'"{other_names[task_name]}" and "{file_name}" both mean {task_name}. '
                    f"Choose one with data.columns.{task_name}"
                )
            other_names[task_name] = file_name
            if self._keeps_file_names:
                other_names.setdefault(file_name.strip(), file_name)
        renaming = list((other_names | mapped_names).items())
        if renaming == [(name, name) for name in file_names]:
            return None
        return renaming


def _find_mapped_column(task_name: str, asked_name: str, file_names: tuple[str, ...]) -> str:
    """Returns the file's column that `data.columns.TASK_NAME=ASKED_NAME` means. Raises ValueError if there is none."""
    if asked_name in file_names:
        return asked_name
    for file_name in file_names:
        if normalize_name(file_name) == normalize_name(asked_name):
            return file_name
    suggestion = did_you_mean(asked_name, file_names)
    raise ValueError(f'data.columns.{task_name} is "{asked_name}", which the row lacks. {suggestion}')


def _with_system_message(row: Row) -> Row:
    """Returns the row with its `system` column as its first message, unless its messages have a system message."""
    system = system_prompt_in(row["system"])  # This gives plain text, even if the column holds messages.
    if isinstance(row["system"], list | dict):
        row = row | {"system": system}
    for name in ("messages", SHAREGPT_COLUMN):
        turns = _turns_in(row.get(name))
        if not turns or any(standard_role_of(turn) == "system" for turn in turns):
            continue
        is_sharegpt = "from" in turns[0]
        system_turn = {"from": "system", "value": system} if is_sharegpt else {"role": "system", "content": system}
        row = row | {name: [system_turn, *turns]}
    return row


def _turns_in(cell: object) -> list[Row]:
    """Returns the turns of a cell that holds a conversation. Plain text is one user turn. Other cells have none."""
    turns: list[Row] = parse_if_serialized(cell)
    if looks_like_messages(turns):
        return turns
    if isinstance(cell, str) and cell.strip():
        return [{"role": "user", "content": cell}]
    return []


@dataclass(frozen=True)
class ReadOptions:
    """How a file is read. Each field but `columns` is the `data.*` setting of the same name."""

    columns: Columns = field(default_factory=Columns)
    """The task's columns, whose names help to find a table's header and delimiter."""
    encoding: str = "utf-8"
    typed_cells: bool = False
    """Whether a table's numbers and booleans are parsed, or left as text."""
    skip_totals: bool = True
    """Whether a table's last row is left out if it only gives totals."""
    revisions: Mapping[str, str] = field(default_factory=dict)
    """The commit or branch to read, by hub data set."""
