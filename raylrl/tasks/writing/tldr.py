"""The task `tldr`: two agents summarise a Reddit post, the first briefly and the second more fully.

The base class, `Writing`, has the rollout and the reward. This file only reads the rows.
"""

from pathlib import Path

from raylrl import Row
from raylrl.tasks.writing.task import Writing, check_is_nonempty_text, joined_nonempty_text

HERE = Path(__file__).parent
LABEL_BY_SECTION = {"subreddit": "SUBREDDIT: r/", "title": "TITLE: ", "post": "POST: "}


class Tldr(Writing):
    prompt_folder = HERE / "prompts" / "tldr"  # Each NAME.txt in it becomes `self.prompts[NAME]`.
    profile_file = HERE / "tldr.yaml"  # The task's default settings for each kind of hardware.
    columns = ("prompt", "source", "info", *LABEL_BY_SECTION)  # The task reads these, and a row needs only some.

    def source(self, row: Row) -> str:
        """Returns the text that the agents write about."""
        return _without_cue(row["prompt"])

    def asked_in(self, row: Row) -> object:
        """Returns what identifies the row. That is its source, but with a post that is a list still written as one."""
        return self.source(row | {"prompt": row.get("unjoined_prompt") or row["prompt"]})

    def validate(self, row: Row) -> Row:
        """Returns the row with the whole post in `prompt`.

        The post may already be in `prompt` or `source`. Or its sections may be columns, or fields of the column `info`.
        """
        sections = row["info"] if isinstance(row.get("info"), dict) else row
        if row.get("prompt") is None and sections.get("post") is not None:
            post = joined_nonempty_text(sections["post"], "post")
            row = {"id": sections.get("id"), **row, "prompt": _labelled_sections(sections | {"post": post})}
            if isinstance(sections["post"], list):
                # Release 0.1.0 wrote such a post as Python prints a list. Its runs know the row by that text.
                row["unjoined_prompt"] = _labelled_sections(sections)
            return row

        column = "source" if row.get("prompt") is None and "source" in row else "prompt"
        prompt = joined_nonempty_text(row[column], column)
        check_is_nonempty_text(_without_cue(prompt), column)  # A prompt may be nothing but "TL;DR:".
        return row | {"prompt": prompt}


def _labelled_sections(sections: Row) -> str:
    """Returns the subreddit, the title and the post as paragraphs, each after its label."""
    return "\n\n".join(f"{label}{sections[name]}" for name, label in LABEL_BY_SECTION.items() if sections.get(name))


def _without_cue(prompt: str) -> str:
    """Removes the "TL;DR:" with which the published posts end. The agents get their own instructions instead."""
    return prompt.strip().removesuffix("TL;DR:").rstrip()
