"""The two numbers that a split needs of each row: its identity, and the rank of its conversation."""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from raylrl.data.identity import identity_as_hex, identity_of, opening_of
from raylrl.data.items import StoredRow
from raylrl.data.split_rule import rank_of
from raylrl.records import Row
from raylrl.tasks.api import Task, without_ids
from raylrl.tasks.job import Job

MOST_ALIKE = 8  # What more rows than this have in common, such as a greeting or worked examples, is no question.
MOST_SHARE_OF_A_PROMPT = 0.25
MOST_SHARE_OF_A_START = 0.05  # Without a prompt, as in an environment, equal columns need not give an equal question.


def row_identity(job: Job, row: Row) -> int:
    return identity_of(job.task.asked_in(row), job.settings.system_prompt)


def told_apart(identities: "array[int]", rows: Sequence[StoredRow], *, has_prompts: bool) -> "array[int]":
    """Rows whose identity a large share of their source has, as where a game hides a word, go by their columns.

    To hold all of them out, or none, would be no sample of the source. Returns `identities` itself if there are none.
    """
    most_share = MOST_SHARE_OF_A_PROMPT if has_prompts else MOST_SHARE_OF_A_START
    distinct, counts = np.unique(identities, return_counts=True)
    common = distinct[counts > max(MOST_ALIKE, most_share * len(identities))]
    final = array("Q", identities) if len(common) else identities
    for identity in common:
        places = np.flatnonzero(np.asarray(identities) == identity).tolist()
        by_columns = [identity_of(without_ids(rows[place][3])) for place in places]
        is_each_its_own = not has_prompts or len(distinct) == 1 or rows[places[0]][3].get("session_id") is not None
        if len(set(by_columns)) == 1 and is_each_its_own:  # Then even a row's ids count.
            by_columns = [identity_of(rows[place][3]) for place in places]
        if len(set(by_columns)) > 1:
            for place, own in zip(places, by_columns, strict=True):
                final[place] = own
    return final


def possible_identities(job: Job, rows: Iterable[Row]) -> np.ndarray:
    """Each identity that these rows could have in another source, where they may or may not be `told_apart`."""
    found = array("Q")
    for row in rows:
        found.extend([row_identity(job, row), identity_of(without_ids(row)), identity_of(row)])
    return np.asarray(found)


def conversation_rank(task: Task, row: Row) -> tuple[int, bool]:
    """The row's `rank_of`, and whether the task or the row named its conversation.

    If neither did, rows that open with the same question have one rank, whatever their system messages and later turns.
    No setting has a part in it, so an edited instruction moves no row.
    """
    if row.get("session_id") is not None or type(task).conversation_id is not Task.conversation_id:
        return rank_of(task.conversation_id(row), seed=None), True
    asked = row.get("messages") if type(task).asked_in is Task.asked_in else task.asked_in(row)
    opening = opening_of(asked) or identity_as_hex(identity_of(without_ids(row)))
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
        final[place] = rank_of(identity_as_hex(identities[place]), seed=None)
    _rank_alike(np.asarray(final), is_unnamed, np.asarray(identities))
    return final


def _rank_alike(ranks: np.ndarray, is_unnamed: np.ndarray, identities: np.ndarray) -> None:
    """Gives one rank to the rows that ask the same, in place. The rows of a longer named conversation keep theirs.

    Otherwise a held-out row's many duplicates could be neither trained on nor evaluated.
    """
    _, group_of, sizes = np.unique(ranks, return_inverse=True, return_counts=True)
    places = np.flatnonzero(is_unnamed | (sizes[group_of] == 1))
    places = places[np.lexsort((ranks[places], identities[places]))]
    _, starts, counts = np.unique(identities[places], return_index=True, return_counts=True)
    differs = ranks[places[starts]] != ranks[places[starts + counts - 1]]
    for start, count in zip(starts[differs], counts[differs], strict=True):
        # The lowest rank stands for them all. It is hashed again, as the lowest of many would be held out too often.
        ranks[places[start : start + count]] = rank_of(str(ranks[places[start]]), seed=None)
