"""Samples from a transformers model, one token at a time, for a batch that sequences join and leave as they go."""

import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from raylrl.actors.stop_strings import StopStrings
from raylrl.actors.transformers.plain_cache import PlainCache
from raylrl.actors.transformers.prefix_cache import PrefixCache
from raylrl.actors.transformers.shared_cache import SharedCache
from raylrl.errors import UsageError
from raylrl.models.logits import sampling_logits
from raylrl.records import SAMPLER_LOGPROBS, Completion, Request


class Patterns:
    """Makes the logits processors that hold one model's samples to a regular expression."""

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


@dataclass(eq=False)
class Stream:
    """One of a request's samples. Its own random numbers make it independent of what else is in the batch."""

    request: Request
    random: random.Random
    matcher: Matcher | None = None
    stop_strings: StopStrings | None = None
    completion: Completion = field(default_factory=lambda: Completion(finish_reason=""))

    @property
    def ids(self) -> list[int]:
        return self.request.prompt_ids + self.completion.token_ids

    @property
    def cached_length(self) -> int:
        """The last sampled token has not been through the model yet."""
        return len(self.request.prompt_ids) + len(self.completion.token_ids) - 1

    @property
    def tokens_left(self) -> int:
        return self.request.sampling.max_tokens - len(self.completion.token_ids)

    @property
    def is_finished(self) -> bool:
        return bool(self.completion.finish_reason)


class Decoder:
    """Not thread-safe. `version` is recorded with each token. Each batch's cache adds to `prefixes`."""

    def __init__(
        self,
        model: Any,
        stop_ids: list[int],
        new_cache: Callable[[Any], SharedCache | PlainCache],
        prefixes: PrefixCache,
    ) -> None:
        self.model, self.stop_ids, self._new_cache, self._prefixes = model, stop_ids, new_cache, prefixes
        self.version = 0
        self.running: list[Stream] = []
        self._cache = new_cache(model)
        self._stale: set[Stream] = set()  # Some of their keys and values are from older weights.

    @torch.inference_mode()
    def admit(self, groups: Sequence[Sequence[Stream]]) -> None:
        """Prefills each group's prompt once, samples first tokens, and adds the unfinished streams to the batch.

        A stream that has tokens already goes on from those, and must be a group of its own.
        """
        added: list[Any] = []
        for group in sorted(groups, key=lambda group: group[0].ids):
            logits, prompt = self._cache.prefill(group[0].ids)
            if not group[0].completion.token_ids:
                for stream in group:
                    stream.completion.cached_tokens = prompt.cached_tokens if stream is group[0] else len(stream.ids)
            self._sample(group, logits.expand(len(group), -1))
            if unfinished := [stream for stream in group if not stream.is_finished]:
                self.running += unfinished
                added.append((prompt, len(unfinished)))
        self._cache.add(added)

    @torch.inference_mode()
    def step(self) -> None:
        """Adds a token to each running stream, and drops those that finish."""
        if not self.running:
            return
        device = self.model.device
        positions = torch.tensor([[stream.cached_length] for stream in self.running], device=device)
        tokens = torch.tensor([stream.completion.token_ids[-1:] for stream in self.running], device=device)
        self._sample(self.running, self._cache.step(tokens, positions))
        for row, stream in enumerate(self.running):
            if stream.is_finished and stream not in self._stale:
                self._cache.keep(row, stream.ids[:-1])
        if all(stream.is_finished for stream in self.running):
            self.clear()
        for row in reversed(range(len(self.running))):
            if self.running[row].is_finished:
                self._cache.drop(row)
                self.running[row] = self.running[-1]
                self.running.pop()

    def clear(self) -> None:
        """Drops the batch."""
        self.running, self._cache, self._stale = [], self._new_cache(self.model), set()

    def forget_prefixes(self) -> None:
        """No later request uses what has been computed so far. The running streams go on with their own."""
        self._prefixes.clear()
        self._stale = set(self.running)

    def _sample(self, streams: Sequence[Stream], logits: Tensor) -> None:
        """logits: [streams, vocabulary]."""
        logprobs = self._distribution(streams, logits).log_softmax(-1)
        cumulative = logprobs.exp().cumsum(-1)
        total = cumulative[:, -1:]
        if not total.isfinite().all():
            raise FloatingPointError("the model's logits are not finite")
        draws = torch.tensor([[stream.random.random()] for stream in streams], device=logits.device) * total
        # Kept below the total, a draw cannot land on a token whose probability is zero.
        tokens = torch.searchsorted(cumulative, draws.minimum(total.nextafter(total.new_zeros(()))), right=True)
        chosen = zip(streams, tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True)
        for stream, token, logprob in chosen:
            completion = stream.completion
            completion.tokens.append(token, self.version, {SAMPLER_LOGPROBS: logprob})
            if token in self.stop_ids or (
                stream.stop_strings and stream.stop_strings.are_reached(completion.token_ids)
            ):
                completion.finish_reason = "stop"
            elif not stream.tokens_left:
                completion.finish_reason = "length"

    def _distribution(self, streams: Sequence[Stream], logits: Tensor) -> Tensor:
        device = logits.device
        temperatures = torch.tensor([it.request.sampling.temperature or 1.0 for it in streams], device=device)
        cannot_stop = [len(it.completion.token_ids) < it.request.sampling.min_tokens for it in streams]
        logits = sampling_logits(logits, temperatures, torch.tensor(cannot_stop, device=device), self.stop_ids)
        for row, stream in enumerate(streams):
            for processor in [*filter(None, [stream.matcher]), *_processors(stream.request)]:
                logits[row] = processor(torch.tensor([stream.ids], device=device), logits[row : row + 1])[0]
        return logits


def _processors(request: Request) -> list[Any]:
    sampling, processors = request.sampling, []
    if sampling.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
    if sampling.temperature == 0:
        return [*processors, _only_the_best]
    if sampling.top_k:
        processors.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        processors.append(TopPLogitsWarper(sampling.top_p))
    return processors


def _only_the_best(ids: Tensor, logits: Tensor) -> Tensor:
    return torch.full_like(logits, -torch.inf).scatter_(1, logits.argmax(-1, keepdim=True), 0.0)
