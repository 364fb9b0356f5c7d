"""The task `arxiv`: two agents expand an abstract into an introduction.

The first agent writes the background, and the second writes the methods. The base class, `Writing`, has the rollout and
the reward. This file only reads the rows. The task follows the MAGRPO paper (arXiv 2508.04652).
"""

import re
from pathlib import Path

from raylrl import Context, Row
from raylrl.tasks.writing.settings import ArxivSettings
from raylrl.tasks.writing.task import Writing, check_is_nonempty_text, joined_nonempty_text

HERE = Path(__file__).parent
ABSTRACT_COLUMNS = ("abstract_text", "abstract", "source")
ID_COLUMNS = ("article_id", "paper_id", "id")
SENTENCE_TAG = re.compile("</?S>")  # The published data set wraps each sentence of an abstract in these tags.
PUBLISHED_MIN_WORDS = 128


class Arxiv(Writing):
    settings_type = ArxivSettings
    settings: ArxivSettings
    prompt_folder = HERE / "prompts" / "arxiv"  # Each NAME.txt in it becomes `self.prompts[NAME]`.
    profile_file = HERE / "arxiv.yaml"  # The task's default settings for each kind of hardware.
    # These are the columns that the task reads. "id" need not be listed, as raylrl reads it for every task.
    columns = (*ABSTRACT_COLUMNS, "article_id", "paper_id")

    def source(self, row: Row) -> str:
        """Returns the text that the agents write about."""
        return f"ABSTRACT: {_cleaned(row['abstract_text'])}"

    def notes(self) -> list[str]:
        """Returns what to tell the user at the start: the ways in which the settings are easier than the paper's."""
        settings = self.settings
        notes = []
        min_words, _ = settings.reward.words
        if min_words < PUBLISHED_MIN_WORDS:
            notes.append(
                f"The reward is eased for a small model: each text needs {min_words} words "
                f"(reward.words), where the published one asks for {PUBLISHED_MIN_WORDS}."
            )
        first_agent, second_agent = self.policies
        first_budget = settings.models[first_agent].sampling.max_tokens
        second_budget = settings.models[second_agent].sampling.max_tokens
        is_sampling = not settings.replies  # That setting names a file of replies for `raylrl score` to grade.
        # Part of the reward asks for the second text to be longer than the first, which unequal budgets bring about.
        if first_budget < second_budget and is_sampling:
            notes.append(
                f"The agents are cut off at {first_budget} and {second_budget} tokens, which gives them most of the "
                "reward for their length ratio. In the published set-up, both have the same budget."
            )
        return notes

    def validate(self, row: Row) -> Row:
        """Returns the row with its abstract in the column `abstract_text`."""
        filled_columns = [column for column in ABSTRACT_COLUMNS if row.get(column) is not None]
        abstract_column = filled_columns[0] if filled_columns else "abstract_text"
        abstract = row[abstract_column]  # raylrl reports a `KeyError` from `validate` as a missing column.
        check_is_nonempty_text(_cleaned(abstract), abstract_column)  # An abstract may have nothing but tags.
        other_columns = {column: value for column, value in row.items() if column != abstract_column}
        return other_columns | {"abstract_text": abstract}

    def row_id(self, row: Row) -> str | None:
        for column in ID_COLUMNS:
            if row.get(column) is not None:
                return str(row[column])
        return None

    def is_raw(self, row: Row) -> bool:
        """Returns whether the abstract is a list of sentences, as it is in the published data set."""
        return isinstance(row["abstract_text"], list)

    async def prepare(self, row: Row, ctx: Context) -> list[Row]:
        """Joins an abstract into one text. A raw abstract whose length is outside `abstract_words` is dropped."""
        abstract = _cleaned(row["abstract_text"])
        min_words, max_words = self.settings.abstract_words
        if self.is_raw(row) and not min_words <= len(abstract.split()) <= max_words:
            ctx.count(f"dropped as not {min_words} to {max_words} words long")
            return []
        return [row | {"abstract_text": abstract}]

    def preparation_inputs(self) -> object:
        """Returns all that the prepared rows depend on, which is part of the key under which they are cached."""
        return self.settings.abstract_words


def _cleaned(abstract: object) -> str:
    """Returns the abstract as one line of text, without any tags around its sentences."""
    text = joined_nonempty_text(abstract, "the abstract")
    words = SENTENCE_TAG.sub(" ", text).split()
    return " ".join(words)
