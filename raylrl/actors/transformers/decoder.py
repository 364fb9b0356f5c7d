"""Samples from a transformers model, one token at a time, for a batch that sequences join and leave as they go.

A *stream* is one sequence that is being sampled, and a *group* is the streams of one request, which share a prompt.
The model is run by a cache, `SharedCache` or `PlainCache`, which holds the attention keys and values, and has one row
for each running stream, in order.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from raylrl.actors.stop_strings import StopStrings
from raylrl.actors.transformers.patterns import Matcher
from raylrl.actors.transformers.plain_cache import PlainCache
from raylrl.actors.transformers.prefix_cache import PrefixCache
from raylrl.actors.transformers.shared_cache import SharedCache
from raylrl.models.logits import sampling_logits
from raylrl.records import SAMPLER_LOGPROBS, Completion, Request

LogitsProcessor = Callable[[Any, Any], Tensor]
"""Takes a stream's ids, [1, tokens], and its logits, [1, vocabulary], and returns new logits."""


@dataclass(eq=False)
class Stream:
    """One of a request's samples."""

    request: Request
    random: random.Random
    """The stream's own random numbers, which make its draws independent of what else is in the batch."""
    matcher: Matcher | None = None
    """The logits processor that constrains the stream to the request's regular expression, if there is one."""
    stop_strings: StopStrings | None = None
    completion: Completion = field(default_factory=lambda: Completion(finish_reason=""))
    """What has been sampled so far. Its `finish_reason` is empty until the stream ends."""

    @property
    def ids(self) -> list[int]:
        """The prompt, followed by the tokens that have been sampled."""
        return self.request.prompt_ids + self.completion.token_ids

    @property
    def cached_length(self) -> int:
        """How many of `ids` have been through the model: all but the token that was sampled last."""
        return len(self.request.prompt_ids) + len(self.completion.token_ids) - 1

    @property
    def tokens_left(self) -> int:
        return self.request.sampling.max_tokens - len(self.completion.token_ids)

    @property
    def is_finished(self) -> bool:
        return bool(self.completion.finish_reason)


class Decoder:
    """The batch of running streams. It is not thread-safe."""

    def __init__(
        self,
        model: Any,
        stop_ids: list[int],
        new_cache: Callable[[Any], SharedCache | PlainCache],
        prefixes: PrefixCache,
    ) -> None:
        """`new_cache` makes an empty cache for the model. `prefixes` keeps finished sequences for later requests."""
        self.model = model
        self.stop_ids = stop_ids
        self.version = 0
        """How many RL steps the model's weights have had. It is recorded with each sampled token."""
        self.running: list[Stream] = []
        self._new_cache = new_cache
        self._cache = new_cache(model)
        self._prefixes = prefixes
        self._stale_streams: set[Stream] = set()  # The streams that were running when the weights last changed.

    @torch.inference_mode()
    def admit(self, groups: Sequence[Sequence[Stream]]) -> None:
        """Prefills each group's prompt once, samples first tokens, and adds the unfinished streams to the batch.

        A stream may have tokens already, if it lost its keys and values when the engine slept. It continues from those
        tokens, and must be passed as a group of its own.
        """
        new_rows: list[Any] = []  # For each group, its prefilled prompt and its number of unfinished streams.
        # In sorted order, prompts with a common start follow one another, and so find it in the prefix cache.
        for group in sorted(groups, key=lambda group: group[0].ids):
            first_stream = group[0]
            logits, prefilled_prompt = self._cache.prefill(first_stream.ids)
            is_resumed = bool(first_stream.completion.token_ids)
            if not is_resumed:
                first_stream.completion.cached_tokens = prefilled_prompt.cached_tokens
                for stream in group[1:]:  # They reuse the first stream's prefill, so all of it counts as cached.
                    stream.completion.cached_tokens = len(stream.ids)
            self._sample(group, logits.expand(len(group), -1))
            unfinished = [stream for stream in group if not stream.is_finished]
            if unfinished:
                self.running += unfinished
                new_rows.append((prefilled_prompt, len(unfinished)))
        self._cache.add_rows(new_rows)

    @torch.inference_mode()
    def step(self) -> None:
        """Adds a token to each running stream, and drops the streams that finish."""
        if not self.running:
            return
        device = self.model.device
        positions = torch.tensor([[stream.cached_length] for stream in self.running], device=device)
        last_tokens = torch.tensor([stream.completion.token_ids[-1:] for stream in self.running], device=device)
        self._sample(self.running, self._cache.step(last_tokens, positions))

        for row, stream in enumerate(self.running):
            if stream.is_finished and stream not in self._stale_streams:
                # A later turn of the dialogue may continue from here. The last token has not been through the model.
                self._cache.save_as_prefix(row, stream.ids[:-1])
        if all(stream.is_finished for stream in self.running):
            self.clear()
        for row in reversed(range(len(self.running))):
            if self.running[row].is_finished:  # The last row takes its place, both in the cache and here.
                self._cache.drop_row(row)
                self.running[row] = self.running[-1]
                self.running.pop()

    def clear(self) -> None:
        """Drops the whole batch."""
        self.running = []
        self._cache = self._new_cache(self.model)
        self._stale_streams = set()

    def forget_prefixes(self) -> None:
        """Keeps later requests from reusing any keys and values that have been computed so far.

        The running streams continue with their own keys and values, which will not go into the prefix cache.
        """
        self._prefixes.clear()
        self._stale_streams = set(self.running)

    def _sample(self, streams: Sequence[Stream], logits: Tensor) -> None:
        """Draws one token for each stream, and appends it to the stream. logits: [streams, vocabulary]."""
        logprobs = self._distribution(streams, logits).log_softmax(-1)
        # Each stream draws a uniform number from its own generator, and takes the token at which the cumulative
        # probability first exceeds that number.
        cumulative = logprobs.exp().cumsum(-1)
        total = cumulative[:, -1:]  # [streams, 1]. It is 1, but for rounding.
        if not total.isfinite().all():
            raise FloatingPointError("the model's logits are not finite")
        draws = torch.tensor([[stream.random.random()] for stream in streams], device=logits.device) * total
        # Kept below the total, a draw cannot land on a token whose probability is zero.
        just_below_total = total.nextafter(total.new_zeros(()))
        tokens = torch.searchsorted(cumulative, draws.minimum(just_below_total), right=True)  # [streams, 1]

        token_ids = tokens[:, 0].tolist()
        token_logprobs = logprobs.gather(1, tokens)[:, 0].tolist()
        for stream, token, logprob in zip(streams, token_ids, token_logprobs, strict=True):
            completion = stream.completion
            completion.tokens.append(token, self.version, {SAMPLER_LOGPROBS: logprob})
            if token in self.stop_ids or _has_reached_stop_string(stream):
                completion.finish_reason = "stop"
            elif not stream.tokens_left:
                completion.finish_reason = "length"

    def _distribution(self, streams: Sequence[Stream], logits: Tensor) -> Tensor:
        """Returns the logits to draw from, after each stream's sampling settings. Both are [streams, vocabulary]."""
        device = logits.device
        # A greedy stream gets the temperature 1 here, to avoid dividing by 0. `_keep_only_best_token` handles it below.
        temperatures = [stream.request.sampling.temperature or 1.0 for stream in streams]
        cannot_stop = [len(stream.completion.token_ids) < stream.request.sampling.min_tokens for stream in streams]
        # This divides by the temperatures, and bans the stop tokens in the rows that cannot stop yet.
        logits = sampling_logits(
            logits, torch.tensor(temperatures, device=device), torch.tensor(cannot_stop, device=device), self.stop_ids
        )
        for row, stream in enumerate(streams):
            for processor in _logits_processors(stream):
                ids = torch.tensor([stream.ids], device=device)
                logits[row] = processor(ids, logits[row : row + 1])[0]
        return logits


def _has_reached_stop_string(stream: Stream) -> bool:
    return stream.stop_strings is not None and stream.stop_strings.appear_at_end_of(stream.completion.token_ids)


def _logits_processors(stream: Stream) -> list[LogitsProcessor]:
    """Returns what must be applied to the stream's logits, in order, after the temperature and `min_tokens`."""
    sampling = stream.request.sampling
    processors: list[LogitsProcessor] = []
    if stream.matcher:
        processors.append(stream.matcher)
    if sampling.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty))
    if sampling.temperature == 0:
        processors.append(_keep_only_best_token)
        return processors
    if sampling.top_k:
        processors.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        processors.append(TopPLogitsWarper(sampling.top_p))
    return processors


def _keep_only_best_token(ids: Tensor, logits: Tensor) -> Tensor:
    """Returns logits in which the most likely token is certain, for greedy sampling."""
    best_tokens = logits.argmax(-1, keepdim=True)
    return torch.full_like(logits, -torch.inf).scatter_(1, best_tokens, 0.0)
