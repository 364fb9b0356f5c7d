"""Two agents summarise a post: one briefly, the other more fully."""

from pathlib import Path

from raylrl import Row
from raylrl.tasks.writing.task import Writing, required_text

HERE = Path(__file__).parent
SECTIONS = {"subreddit": "SUBREDDIT: r/", "title": "TITLE: ", "post": "POST: "}


class Tldr(Writing):
    prompt_folder = HERE / "prompts" / "tldr"
    profile_file = HERE / "tldr.yaml"
    columns = ("prompt", "source", "info", *SECTIONS)

    def source(self, row: Row) -> str:
        return _without_cue(row["prompt"])

    def validate(self, row: Row) -> Row:
        fields = row["info"] if isinstance(row.get("info"), dict) else row
        if row.get("prompt") is None and fields.get("post") is not None:
            required_text(fields["post"], "post")
            sections = (f"{label}{fields[name]}" for name, label in SECTIONS.items() if fields.get(name))
            return {"id": fields.get("id")} | row | {"prompt": "\n\n".join(sections)}
        field = "source" if row.get("prompt") is None and "source" in row else "prompt"
        prompt = required_text(row[field], field)
        required_text(_without_cue(prompt), field)
        return row | {"prompt": prompt}


def _without_cue(prompt: str) -> str:
    """The hub's posts end in a cue for a base model. The agents are asked in their own words."""
    return prompt.strip().removesuffix("TL;DR:").rstrip()
