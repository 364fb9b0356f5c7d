"""Constrained decoding for the transformers engine: masks the tokens that could not match a regular expression.

The library llguidance works out which tokens are allowed. It is imported only once a request has a pattern.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from raylrl.errors import UsageError


class Matcher:
    """The logits processor of one sample. It keeps state, so it must be called exactly once for each token."""

    def __init__(self, guidance_matcher: Any) -> None:
        self._guidance_matcher = guidance_matcher
        self._has_begun = False

    def __call__(self, ids: Tensor, logits: Tensor) -> Tensor:
        """Returns `logits` with -inf for each token that the pattern forbids next.

        ids: [1, tokens so far], the prompt included; logits: [1, vocabulary].
        """
        if self._has_begun:  # The last id is then the token that was sampled after the previous call.
            self._guidance_matcher.consume_token(int(ids[0, -1]))
        self._has_begun = True
        bias_bytes = bytearray(self._guidance_matcher.compute_logit_bias())  # A byte for each token, 0 if forbidden.
        vocabulary_size = logits.shape[1]
        bias = torch.frombuffer(bias_bytes, dtype=torch.uint8)[:vocabulary_size].to(logits.device)
        return logits.masked_fill(bias == 0, -torch.inf)


class MatcherFactory:
    """Makes a new logits processor for each constrained sample of one model."""

    def __init__(self, tokenizer: Any, embedding_rows: int, stop_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        # A model's embedding is often padded beyond its tokenizer, and the mask must cover the ids of both.
        self._vocabulary_size = max(embedding_rows, len(tokenizer))
        self._stop_ids = stop_ids

    @functools.cached_property
    def _guidance_tokenizer(self) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self._tokenizer, self._vocabulary_size, self._stop_ids)

    def new_matcher(self, pattern: str) -> Matcher:
        """Returns a new matcher for one sample. It raises `UsageError` if llguidance cannot compile `pattern`."""
        from llguidance import LLMatcher

        guidance_matcher = LLMatcher(self._guidance_tokenizer, LLMatcher.grammar_from_regex(pattern), log_level=0)
        if guidance_matcher.is_error():
            raise UsageError(f"The pattern {pattern!r:.80} cannot be used: {guidance_matcher.get_error()}")
        return Matcher(guidance_matcher)
