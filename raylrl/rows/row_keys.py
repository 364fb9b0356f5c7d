"""Computes the two numbers that the split into training and evaluation needs of each row.

A row's identity is a digest of what the row asks. No identity may be both trained on and held out. A row's rank is a
hash of the conversation that it belongs to, and the rows with the lowest ranks are held out. A source is one file,
folder or data set of rows, and a job is a task with its settings. `identity_of` and `rank_of` are the two hashes.
Only runs from release 0.1.0 give `rank_of` a seed.

A run that resumes must find the same split again, so no release may change these numbers.
"""

from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from raylrl.data.identity import first_user_text, identity_as_hex, identity_of
from raylrl.data.items import StoredRow
from raylrl.data.sequences import UINT64
from raylrl.data.split_rule import rank_of
from raylrl.records import Row
from raylrl.tasks.api import Task, without_id_columns
from raylrl.tasks.job import Job

MAX_ROWS_ALIKE = 8
"""Text that more rows than this share is taken for boilerplate, such as a greeting, and not for their question."""
# The largest share of a source that one identity may have before its rows are told apart by their columns. It is lower
# for rows without a prompt, as in an environment, where equal columns need not lead to an equal question.
MAX_SHARE_WITH_PROMPTS = 0.25
MAX_SHARE_WITHOUT_PROMPTS = 0.05


def row_identity(job: Job, row: Row) -> int:
    """Returns the identity of what the job's task says that the row asks."""
    question = job.task.asked_in(row)
    return identity_of(question, job.settings.system_prompt)


def identities_from_columns(
    identities: "array[int]", rows: Sequence[StoredRow], *, has_prompts: bool
) -> "array[int] | None":
    """Returns new identities if a large share of a source's rows have the same one, and otherwise None.

    In a game that hides a word, for example, every row has the same prompt. To hold all of them out, or none, would be
    no sample of the source. So such rows get identities that are made from their columns, and other rows keep theirs.
    """
    max_share = MAX_SHARE_WITH_PROMPTS if has_prompts else MAX_SHARE_WITHOUT_PROMPTS
    max_rows_per_identity = max(MAX_ROWS_ALIKE, max_share * len(identities))
    distinct_identities, row_counts = np.unique(identities, return_counts=True)
    common_identities = distinct_identities[row_counts > max_rows_per_identity]
    if len(common_identities) == 0:
        return None
    new_identities = array(UINT64, identities)
    for common_identity in common_identities:
        indices = np.flatnonzero(np.asarray(identities) == common_identity).tolist()
        by_columns = [identity_of(without_id_columns(_row_in(rows[index]))) for index in indices]
        # Rows that differ only in their ids are normally copies. But they are meant as separate rows if they have no
        # prompt, if they make up the whole source, or if they name their sessions.
        has_session_id = _row_in(rows[indices[0]]).get("session_id") is not None
        ids_distinguish_rows = not has_prompts or len(distinct_identities) == 1 or has_session_id
        if len(set(by_columns)) == 1 and ids_distinguish_rows:
            by_columns = [identity_of(_row_in(rows[index])) for index in indices]
        if len(set(by_columns)) > 1:
            for index, identity in zip(indices, by_columns, strict=True):
                new_identities[index] = identity
    return new_identities


def _row_in(stored_row: StoredRow) -> Row:
    _file, _place_kind, _number, row, _row_id = stored_row
    return row


def possible_identities(job: Job, rows: Iterable[Row]) -> np.ndarray:
    """Returns every identity that each row could have in another source. Shape: [3 * rows].

    `identities_from_columns` decides for each source, so a row may have any of three. They are made from what the row
    asks, from its columns without its ids, and from all of its columns.
    """
    identities = array(UINT64)
    for row in rows:
        identities.extend([row_identity(job, row), identity_of(without_id_columns(row)), identity_of(row)])
    return np.asarray(identities)


def conversation_rank(task: Task, row: Row) -> tuple[int, bool]:
    """Returns the rank of the row's conversation, and whether the task or the row has named that conversation.

    A conversation is *named* by a row's `session_id`, or by a task that overrides `conversation_id`. Unnamed rows whose
    first user message (their *opening*) is the same have the same rank, whatever their system messages and later
    turns. No setting affects the rank, so an edited instruction moves no row to the other side.
    """
    task_names_conversations = type(task).conversation_id is not Task.conversation_id
    is_named = row.get("session_id") is not None or task_names_conversations
    if is_named:
        return rank_of(task.conversation_id(row), seed=None), is_named
    # The default `asked_in` gives the row's prompt, which settings may shape. So the row's own messages are read.
    has_default_asked_in = type(task).asked_in is Task.asked_in
    asked = row.get("messages") if has_default_asked_in else task.asked_in(row)
    conversation_key = first_user_text(asked)
    if not conversation_key:
        conversation_key = identity_as_hex(identity_of(without_id_columns(row)))
    return rank_of(conversation_key, seed=None), is_named


def hold_out_ranks(ranks: "array[int]", is_named: Sequence[int], identities: "array[int]") -> "array[int]":
    """Returns the rank by which each of a source's rows is held out or not.

    `ranks` and `is_named` have the two results of `conversation_rank` for each row. Those ranks are corrected in two
    ways that depend on the whole source. Rows whose opening is very common, such as "Hello", are ranked by their
    identities instead, as they are not one conversation. And rows with the same identity get the same rank.
    """
    is_unnamed = ~np.array(is_named, bool)
    final_ranks = array(UINT64, ranks)
    for index in _rows_with_common_opening(np.asarray(ranks), is_unnamed, np.asarray(identities)):
        final_ranks[index] = rank_of(identity_as_hex(identities[index]), seed=None)
    # `np.asarray` shares the memory of `final_ranks`, so this call changes `final_ranks`.
    _give_duplicates_one_rank(np.asarray(final_ranks), is_unnamed, np.asarray(identities))
    return final_ranks


def _rows_with_common_opening(ranks: np.ndarray, is_unnamed: np.ndarray, identities: np.ndarray) -> np.ndarray:
    """Returns the indices of the unnamed rows whose opening many different questions share, as they would a greeting.

    The rank of an unnamed row is a hash of its opening, so equal ranks mean equal openings. All shapes: [rows].
    """
    unnamed_indices = np.flatnonzero(is_unnamed)
    openings = ranks[unnamed_indices]
    _, first_row_of_question = np.unique(identities[unnamed_indices], return_index=True)
    distinct_openings, question_counts = np.unique(openings[first_row_of_question], return_counts=True)
    is_shared_by_many = question_counts > MAX_ROWS_ALIKE
    is_shared_by_all = (question_counts > 1) & (question_counts == len(first_row_of_question))
    common_openings = distinct_openings[is_shared_by_many | is_shared_by_all]
    return unnamed_indices[np.isin(openings, common_openings)]


def _give_duplicates_one_rank(ranks: np.ndarray, is_unnamed: np.ndarray, identities: np.ndarray) -> None:
    """Changes `ranks` in place, so that rows with the same identity have the same rank. All shapes: [rows].

    Otherwise the many duplicates of a held-out row could be neither trained on nor evaluated. The rows of a named
    conversation that has several rows keep their rank, as they must stay together.
    """
    _, conversation_of_row, rows_in_conversation = np.unique(ranks, return_inverse=True, return_counts=True)
    is_alone = rows_in_conversation[conversation_of_row] == 1
    movable_rows = np.flatnonzero(is_unnamed | is_alone)
    # Sorted by identity and then by rank, each group of duplicates lies together, from its lowest rank to its highest.
    movable_rows = movable_rows[np.lexsort((ranks[movable_rows], identities[movable_rows]))]
    _, group_starts, group_sizes = np.unique(identities[movable_rows], return_index=True, return_counts=True)
    lowest_ranks = ranks[movable_rows[group_starts]]
    highest_ranks = ranks[movable_rows[group_starts + group_sizes - 1]]
    has_several_ranks = lowest_ranks != highest_ranks
    for start, size in zip(group_starts[has_several_ranks], group_sizes[has_several_ranks], strict=True):
        duplicates = movable_rows[start : start + size]
        lowest_rank = ranks[duplicates[0]]
        # The group's rank is a new hash of its lowest rank. The lowest of many ranks tends to be low, so using it
        # directly would hold large groups out too often.
        ranks[duplicates] = rank_of(str(lowest_rank), seed=None)
