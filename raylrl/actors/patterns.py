"""Holds the transformers engine's samples to a regular expression."""

import functools
from typing import Any

import torch
from torch import Tensor

from raylrl.errors import UsageError


class Patterns:
    """One model's."""

    def __init__(self, tokenizer: Any, vocabulary: int, stop_ids: list[int]) -> None:
        self._arguments = tokenizer, max(vocabulary, len(tokenizer)), stop_ids

    @functools.cached_property
    def _tokens(self) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(*self._arguments)

    def matcher(self, pattern: str) -> "Matcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokens, LLMatcher.grammar_from_regex(pattern), log_level=0)
        if matcher.is_error():
            raise UsageError(f"The pattern {pattern!r:.80} cannot be used: {matcher.get_error()}")
        return Matcher(matcher)


class Matcher:
    """A logits processor for one sample, which must be called once for each token."""

    def __init__(self, matcher: Any) -> None:
        self._matcher, self._has_begun = matcher, False

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        """ids: [1, tokens so far]; logits: [1, vocabulary]."""
        if self._has_begun:
            self._matcher.consume_token(int(ids[0, -1]))
        self._has_begun = True
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        return logits.masked_fill(allowed[: logits.shape[1]].to(logits.device) == 0, -torch.inf)
