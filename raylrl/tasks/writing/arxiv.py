"""Two agents expand an abstract into an introduction: one the background, the other the methods."""

import re
from pathlib import Path

from raylrl import Context, Row
from raylrl.tasks.writing.settings import ArxivSettings
from raylrl.tasks.writing.task import Writing, required_text

HERE = Path(__file__).parent
FIELDS = ("abstract_text", "abstract", "source")
PUBLISHED_MIN_WORDS = 128


class Arxiv(Writing):
    settings_type = ArxivSettings
    settings: ArxivSettings
    prompt_folder = HERE / "prompts" / "arxiv"
    profile_file = HERE / "arxiv.yaml"
    columns = (*FIELDS, "article_id", "paper_id")

    def source(self, row: Row) -> str:
        return f"ABSTRACT: {_cleaned(row['abstract_text'])}"

    def notes(self) -> list[str]:
        settings, notes = self.settings, []
        if settings.reward.words[0] < PUBLISHED_MIN_WORDS:
            notes.append(
                f"The reward is eased for a small model: each text needs {settings.reward.words[0]} words "
                f"(reward.words), where the published one asks for {PUBLISHED_MIN_WORDS}."
            )
        first, second = (settings.models[agent].sampling.max_tokens for agent in self.policies)
        if first < second and not settings.replies:
            notes.append(
                f"The agents are cut off at {first} and {second} tokens, which gives them most of the reward for "
                "their length ratio. In the published set-up, both have the same budget."
            )
        return notes

    def validate(self, row: Row) -> Row:
        field = next((name for name in FIELDS if row.get(name) is not None), FIELDS[0])
        required_text(_cleaned(row[field]), field)
        return {name: value for name, value in row.items() if name != field} | {"abstract_text": row[field]}

    def row_id(self, row: Row) -> str | None:
        return next((str(row[name]) for name in ("article_id", "paper_id", "id") if row.get(name) is not None), None)

    def is_raw(self, row: Row) -> bool:
        return isinstance(row["abstract_text"], list)

    async def prepare(self, row: Row, ctx: Context) -> list[Row]:
        text, (least, most) = _cleaned(row["abstract_text"]), self.settings.abstract_words
        if self.is_raw(row) and not least <= len(text.split()) <= most:
            ctx.count(f"dropped as not {least} to {most} words long")
            return []
        return [row | {"abstract_text": text}]

    def preparation_inputs(self) -> object:
        return self.settings.abstract_words


def _cleaned(abstract: object) -> str:
    return " ".join(re.sub("</?S>", " ", required_text(abstract, "the abstract")).split())
