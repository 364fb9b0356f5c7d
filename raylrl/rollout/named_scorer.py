"""A scorer, as a task's context offers it."""

from collections.abc import Sequence
from dataclasses import dataclass

from raylrl.messages import Message, as_messages
from raylrl.records import BertScore
from raylrl.rollout.route import Route


@dataclass(frozen=True)
class NamedScorer:
    name: str
    route: Route

    async def similarity(self, texts: Sequence[str], references: Sequence[str]) -> list[list[float]]:
        if not texts or not references:
            return [[] for _ in texts]
        return list(await self.route(self.name, "similarity", (list(texts), list(references)), len(texts)))

    async def score(self, texts: Sequence[str | Sequence[Message]]) -> list[float] | None:
        given = [it if isinstance(it, str) else as_messages(it) for it in texts]
        return await self.route(self.name, "score", (given,), len(given)) if given else []

    async def bertscore(self, texts: Sequence[str], references: Sequence[str], *, layer: int) -> list[BertScore]:
        if len(texts) != len(references):
            raise ValueError(f"bertscore needs a reference for each text, not {len(references)} for {len(texts)}")
        arguments = list(texts), list(references), layer
        return await self.route(self.name, "bertscore", arguments, len(texts)) if texts else []
