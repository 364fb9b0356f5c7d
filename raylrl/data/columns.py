"""A row's column names, from however they were typed to how the task knows them, and how a table is to be read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from raylrl.errors import did_you_mean
from raylrl.records import Row

IDS = ("id", "session_id")
COMMON = ("messages", *IDS)
SHAREGPT = "conversations"


def plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", name).casefold()


def _is_system(turn: object) -> bool:
    return isinstance(turn, dict) and turn.get("from", turn.get("role")) == "system"


class Columns:
    def __init__(self, declared: Iterable[str] = (), mapped: Mapping[str, str] | None = None) -> None:
        """`mapped` gives the file's name for each of the task's. A column that it names is not kept twice."""
        own, self._mapped = {plain(it): it for it in declared}, dict(mapped or {})
        self._known = {plain(it): it for it in COMMON} | {SHAREGPT: "messages"} | own
        self._keeps_originals = not own  # A task that declares none may read any of them as the file has it.
        self._renamed = lru_cache(256)(self._renamed_from)

    def count_in(self, names: Iterable[str]) -> int:
        return len(set(map(plain, names)) & {*self._known, *map(plain, self._mapped.values())})

    def applied(self, row: Row) -> Row:
        """Raises ValueError if a mapped column is missing, or two names mean the same."""
        if isinstance(turns := row.get(SHAREGPT), list) and row.get("system") and not any(map(_is_system, turns)):
            row = row | {SHAREGPT: [{"from": "system", "value": row["system"]}, *turns]}
        if renamed := self._renamed(tuple(row)):
            row = {ours: row[theirs] for ours, theirs in renamed}
        for name in IDS:
            if isinstance(it := row.get(name), float) and it.is_integer():
                row = row | {name: int(it)}  # pandas saves 12 as 12.0 once its column has a gap.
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


@dataclass(frozen=True)
class ReadOptions:
    columns: Columns = field(default_factory=Columns)
    """Their names help to find a table's header."""
    encoding: str = "utf-8"
    typed_cells: bool = False
    skip_totals: bool = True
    revisions: Mapping[str, str] = field(default_factory=dict)
