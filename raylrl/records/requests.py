"""What is asked of a model, and what the model answers.

A *hosted* model runs in one of raylrl's engines, which take and return token ids: `Request` in, `Completion`s out. A
*remote* model is behind an OpenAI-style URL, and deals in text. `ChatQuery` and `ChatResult` serve for both kinds. A
*verdict* is the answer of a judge, which is a model that scores replies. A `TokenSequence` holds token ids, and named
`arrays` with a value for each token.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from raylrl.conversation.types import Message
from raylrl.records.tokens import SAMPLER_LOGPROBS, TokenSequence

if TYPE_CHECKING:
    from raylrl.config.models import Sampling


@dataclass(frozen=True)
class Request:
    """Asks one engine for `n` completions of a prompt."""

    prompt_ids: list[int]
    n: int
    sampling: Sampling
    seed: int
    pattern: str | None = None
    """A regular expression that each completion must match, for constrained decoding."""
    stop: Sequence[str] = ()
    """A completion ends with the token that completes one of these strings."""


@dataclass
class Completion:
    """One answer of a model. An engine fills in `tokens`, and a remote model fills in `text`."""

    finish_reason: str
    tokens: TokenSequence = field(default_factory=TokenSequence)
    text: str | None = None
    cached_tokens: int = 0
    """How many prompt tokens the engine had computed already, for an earlier request or for another of the `n`."""

    @property
    def token_ids(self) -> list[int]:
        return self.tokens.ids

    @property
    def logprobs(self) -> list[float]:
        """The log-prob of each token under the distribution that the engine drew it from."""
        return self.tokens.arrays.get(SAMPLER_LOGPROBS, [])


class VerdictFormat(Protocol):
    """The shape that a judge's answer must have, such as a rubric's JSON object or a vote in a box."""

    def pattern(self, max_tokens: int) -> str:
        """Returns a regular expression. Every text that matches it is a valid verdict, and fits in `max_tokens`."""

    def schema(self) -> dict[str, Any] | None:
        """Returns the verdict's JSON schema, or None if the verdict is not JSON."""

    def fault(self, answer: str) -> str | None:
        """Returns the reason why `answer` is not a valid verdict, or None if it is valid."""


@dataclass(frozen=True)
class ChatQuery:
    """Asks a model, hosted or remote, for `n` answers to some messages."""

    messages: list[Message]
    n: int
    sampling: Sampling
    pattern: str | None = None
    """A regular expression that each answer must match, for constrained decoding."""
    verdict_format: VerdictFormat | None = None
    verdict_cache_key: str | None = None
    """The key in the cache of verdicts, if this query is to a judge. A later query with that key reuses the verdict."""
    stop: Sequence[str] = ()
    """Strings that end an answer. They are passed only to a hosted model."""


@dataclass(frozen=True)
class ChatResult:
    """The answers to a `ChatQuery`, and what they cost."""

    completions: list[Completion]
    prompt_tokens: int = 0
    completion_tokens: int = 0
    latency_s: float = 0.0
    is_reused: bool = False
    """Whether the answers are those of another query with the same key, so that the model was not asked again."""
    notes: Sequence[str] = ()
    """Remarks that the user should be shown, each of them once."""
