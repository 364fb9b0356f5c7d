"""A row's column names, from however they were typed to how the task knows them, and how a table is to be read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from raylrl.conversation.reading import has_speakers, messages_in, role_of, system_text
from raylrl.data.arrow import ArrowRow
from raylrl.data.attachments import check_is_only_text
from raylrl.data.record import TableRow
from raylrl.errors import did_you_mean
from raylrl.records import Row
from raylrl.values import unpacked

IDS = ("id", "session_id")
COMMON = ("messages", *IDS)
SHAREGPT = "conversations"
OF_TEXT = ("prompt", "question", "system", "completion", "chosen", "rejected")
OF_ALPACA = ("instruction", "input", "output", "query", "context", "response")


def plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


class Columns:
    def __init__(
        self, declared: Iterable[str] = (), mapped: Mapping[str, str] | None = None, *, is_for_a_model: bool = True
    ) -> None:
        """`mapped` gives the file's name for each of the task's. A column that it names is not kept twice.

        Rows that are for a model are refused if they have a picture or the like, which the model would not be shown.
        """
        self._is_for_a_model = is_for_a_model
        own, self._mapped = {plain(it): it for it in declared}, dict(mapped or {})
        self._declared = set(own.values())
        self._known = {plain(it): it for it in COMMON} | {SHAREGPT: "messages"} | own
        self._keeps_originals = not own  # A task that declares none may read any of them as the file has it.
        self._renamed = lru_cache(256)(self._renamed_from)

    def count_in(self, names: Iterable[str]) -> int:
        return len(set(map(plain, names)) & {*self._known, *map(plain, self._mapped.values())})

    def applied(self, row: Row) -> Row:
        """Raises ValueError if a mapped column is missing, or two names mean the same."""
        if isinstance(row, ArrowRow):
            row = row.restored()
        if isinstance(row, TableRow):
            row = self._with_text_cells(self._with_our_names(row), row)
        else:
            row = self._with_our_names(row)
        for name in IDS:
            if isinstance(number := row.get(name), float) and number.is_integer():
                row = row | {name: int(number)}  # pandas saves 12 as 12.0 once its column has a gap.
        if self._is_for_a_model:
            check_is_only_text(row, self._declared)
        return _with_system_column(row) if row.get("system") else row

    def _with_our_names(self, row: Row) -> Row:
        renamed = self._renamed(tuple(row))
        return {ours: row[theirs] for ours, theirs in renamed} if renamed else row

    def _with_text_cells(self, row: Row, table_row: TableRow) -> Row:
        """What a model reads or is taught stays as it was typed, even if it looks like JSON. Messages do not."""
        names = self._declared & set(OF_TEXT)
        if "completion" in self._declared and row.keys().isdisjoint(("prompt", "messages")):
            names |= set(OF_ALPACA)
        row, texts = dict(row), self._with_our_names(table_row | table_row.texts)
        for name, text in texts.items():
            if plain(name) in names and not messages_in(row[name]):
                row[name] = text
        return row

    def _renamed_from(self, names: tuple[str, ...]) -> list[tuple[str, str]] | None:
        """Each of our names with the file's. None if they are the same."""
        mapped = {ours: self._find(ours, theirs, names) for ours, theirs in self._mapped.items()}
        found: dict[str, str] = {}
        for name in (it for it in names if it not in mapped.values()):
            ours = self._known.get(plain(name), name.strip())
            if ours != name and ours in names:  # The exact name wins.
                ours = name
            if ours in found and ours not in mapped:
                raise ValueError(f'"{found[ours]}" and "{name}" both mean {ours}. Choose one with data.columns.{ours}')
            found[ours] = name
            if self._keeps_originals:
                found.setdefault(name.strip(), name)
        renamed = list((found | mapped).items())
        return None if renamed == [(it, it) for it in names] else renamed

    @staticmethod
    def _find(ours: str, theirs: str, names: tuple[str, ...]) -> str:
        if theirs in names:
            return theirs
        if (name := next((it for it in names if plain(it) == plain(theirs)), None)) is None:
            raise ValueError(f'data.columns.{ours} is "{theirs}", which the row lacks. {did_you_mean(theirs, names)}')
        return name


def _with_system_column(row: Row) -> Row:
    """The row's `system` goes before its messages, unless those have a system message of their own."""
    system = system_text(row["system"])
    if isinstance(row["system"], list | dict):
        row = row | {"system": system}
    for name in ("messages", SHAREGPT):
        given = row.get(name)
        turns = unpacked(given)
        if not has_speakers(turns):
            turns = [{"role": "user", "content": given}] if isinstance(given, str) and given.strip() else []
        if turns and "system" not in map(role_of, turns):
            role, content = ("from", "value") if "from" in turns[0] else ("role", "content")
            row = row | {name: [{role: "system", content: system}, *turns]}
    return row


@dataclass(frozen=True)
class ReadOptions:
    columns: Columns = field(default_factory=Columns)
    """Their names help to find a table's header."""
    encoding: str = "utf-8"
    typed_cells: bool = False
    skip_totals: bool = True
    revisions: Mapping[str, str] = field(default_factory=dict)
