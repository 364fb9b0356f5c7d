"""The object that `ctx.scorer(name)` returns: a task's access to an encoder or a reward model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raylrl.conversation.types import Message
from raylrl.messages import as_messages
from raylrl.records import BertScore
from raylrl.rollout.episode import EpisodeState

if TYPE_CHECKING:  # A rollout worker must not import torch.
    from raylrl.actors.scorer import ScorerService


@dataclass(frozen=True)
class ScorerClient:
    """Implements `raylrl.tasks.api.Scorer`. Each method sends one request to a replica of the model `name`."""

    name: str
    episode: EpisodeState

    async def similarity(self, texts: Sequence[str], references: Sequence[str]) -> list[list[float]]:
        """Returns the cosine similarity of each text's embedding with each reference's, as [texts][references]."""
        if not texts or not references:
            return [[] for _ in texts]
        return await self._service_for(texts).similarity(list(texts), list(references))

    async def score(self, texts: Sequence[str | Sequence[Message]]) -> list[float] | None:
        """Returns a reward model's raw output for each text, or for each conversation under its own chat template.

        Returns None if this model is the task's `reward_model`, and has not been trained yet.
        """
        inputs = [text if isinstance(text, str) else as_messages(text) for text in texts]
        if not inputs:
            return []
        return await self._service_for(inputs).score(inputs)

    async def bertscore(self, texts: Sequence[str], references: Sequence[str], *, layer: int) -> list[BertScore]:
        """Returns the BERTScore of each text against the reference at the same index, from the encoder's `layer`."""
        if len(texts) != len(references):
            raise ValueError(f"bertscore needs a reference for each text, not {len(references)} for {len(texts)}")
        if not texts:
            return []
        return await self._service_for(texts).bertscore(list(texts), list(references), layer)

    def _service_for(self, texts: Sequence[object]) -> "ScorerService":
        """Returns a stub whose methods run on the least loaded replica. A request's load is its number of texts."""
        return self.episode.pool_stub(self.name, load=len(texts))
