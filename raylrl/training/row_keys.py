"""The two numbers that a split needs of each row: its identity, and the rank of its conversation."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from raylrl.data.identity import as_text, identity_of, opening_of
from raylrl.data.items import rank_of
from raylrl.records import Row
from raylrl.tasks.api import Task, without_ids
from raylrl.tasks.job import Job

MOST_ALIKE = 8  # What more rows than this have in common, such as a greeting or worked examples, is no question.


def row_identity(job: Job, row: Row) -> int:
    return identity_of(job.task.asked_in(row), job.settings.system_prompt)


def told_apart(identities: "array[int]", rows: Iterable[Row]) -> "array[int]":
    """If all of a source's many rows ask the same, as where a game hides a word, their columns are what differs."""
    if len(identities) > MOST_ALIKE and identities.count(identities[0]) == len(identities):
        return array("Q", map(identity_of, rows))
    return identities


def conversation_rank(task: Task, row: Row) -> tuple[int, bool]:
    """The row's `rank_of`, and whether the task or the row named its conversation.

    If neither did, rows that open with the same question have one rank, whatever their system messages and later turns.
    No setting has a part in it, so an edited instruction moves no row.
    """
    if row.get("session_id") is not None or type(task).conversation_id is not Task.conversation_id:
        return rank_of(task.conversation_id(row), seed=None), True
    asked = row.get("messages") if type(task).asked_in is Task.asked_in else task.asked_in(row)
    opening = opening_of(asked) or as_text(identity_of(without_ids(row)))
    return rank_of(opening, seed=None), False


def hold_out_ranks(ranks: "array[int]", is_named: Sequence[int], identities: "array[int]") -> "array[int]":
    """From each row's `conversation_rank`. Rows with an opening that too many share are each ranked by identity."""
    is_unnamed = ~np.array(is_named, bool)
    places = np.flatnonzero(is_unnamed)
    openings, asked = np.asarray(ranks)[places], np.asarray(identities)[places]
    _, first_places = np.unique(asked, return_index=True)
    distinct_openings, sharers = np.unique(openings[first_places], return_counts=True)
    is_common = (sharers > MOST_ALIKE) | ((sharers > 1) & (sharers == len(first_places)))
    final = array("Q", ranks)
    for place in places[np.isin(openings, distinct_openings[is_common])]:
        final[place] = rank_of(as_text(identities[place]), seed=None)
    return final
