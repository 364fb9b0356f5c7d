"""Chooses how the transformers engine decodes a model. There are three ways, from the fastest to the slowest:

1. With `SharedCache`, all requests are one batch, and a prompt's keys and values are stored once for its samples.
2. With `PlainCache`, each request is a batch of its own, with the cache that the model has in transformers.
3. With no cache, each whole sequence is computed again for every token.

A model gets the fastest way in which its *miniature*, a small copy with random weights, gives the same log-probs as in
a plain forward pass.
"""

import copy
import random
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from raylrl.actors.transformers.decoder import Decoder, Stream
from raylrl.actors.transformers.packed_linear import PackedLinear, pack_linears
from raylrl.actors.transformers.plain_cache import PlainCache
from raylrl.actors.transformers.prefix_cache import PrefixCache
from raylrl.actors.transformers.shared_cache import SHARED_ATTENTION, SharedCache
from raylrl.config.models import Sampling
from raylrl.models.architecture import Architecture
from raylrl.models.logits import plain_logprobs, use_fp32_head
from raylrl.models.miniature import miniature_fault
from raylrl.records import Request


@dataclass(frozen=True)
class DecodingPath:
    """One of the three ways to decode, given by the reasons against the faster ones."""

    no_shared_cache: str | None = None
    """Why the model cannot use `SharedCache`, or None if it can."""
    no_own_cache: str | None = None
    """Why the model cannot use its own cache either, or None if it can."""

    @staticmethod
    def of(model: Any, max_length: int | None) -> "DecodingPath":
        """Returns the fastest way that decodes `model` correctly, for sequences of up to `max_length` tokens."""
        no_shared_cache = Architecture.of(model).sharing_obstacle(max_length)
        if not no_shared_cache:
            no_shared_cache = miniature_fault(model.config, _error_with_shared_cache)
        if not no_shared_cache:
            return DecodingPath()
        if miniature_fault(model.config, _error_without_cache):
            # The miniature fails even with no cache, so it shows nothing, and the model's own cache is taken on trust.
            return DecodingPath(no_shared_cache)
        return DecodingPath(no_shared_cache, no_own_cache=miniature_fault(model.config, _error_with_own_cache))

    def __str__(self) -> str:
        """Returns what the engine does on this path, as a sentence without its subject."""
        if self.no_own_cache:
            return f"computes each sequence again for every token, as with a cache {self.no_own_cache}"
        if self.no_shared_cache:
            return f"decodes one group at a time, which is slower: {self.no_shared_cache}"
        return "decodes all groups in one batch, and stores each prompt once"

    def prepare(
        self, model: Any, stop_ids: list[int], prefixes: PrefixCache
    ) -> tuple[Decoder, dict[str, PackedLinear]]:
        """Changes `model` in place for this way of decoding. Returns its decoder, and any replaced linear layers."""
        use_fp32_head(model)
        if self.no_shared_cache:
            new_plain_cache = partial(PlainCache, keeps_state=not self.no_own_cache)
            return Decoder(model, stop_ids, new_plain_cache, prefixes), {}
        model.set_attn_implementation(SHARED_ATTENTION)
        decoder = Decoder(model, stop_ids, partial(SharedCache, prefixes=prefixes), prefixes)
        return decoder, pack_linears(model)


@torch.no_grad()
def decoding_error(path: DecodingPath, model: Any) -> float:
    """Returns the largest gap between the log-probs that `path` samples with and those of a plain forward pass.

    The trial has two groups whose prompts start alike, with samples of different lengths, and then a second turn.
    """
    decoder, _ = path.prepare(copy.deepcopy(model), stop_ids=[], prefixes=PrefixCache(max_tokens=100))
    first_group = [_trial_stream(range(3, 20), max_tokens=3), _trial_stream(range(3, 20), max_tokens=5)]
    second_group = [_trial_stream([3, 4, 9], max_tokens=4)]
    _decode_to_the_end(decoder, [first_group, second_group])
    second_turn = [_trial_stream([*first_group[0].ids, 5], max_tokens=1)]
    _decode_to_the_end(decoder, [second_turn])

    expected_logprobs = []
    sampled_logprobs: list[float] = []
    for stream in first_group + second_group + second_turn:
        after_first_token = plain_logprobs(model, torch.tensor(stream.ids))
        expected_logprobs.append(after_first_token[len(stream.request.prompt_ids) - 1 :])
        sampled_logprobs += stream.completion.logprobs
    return (torch.cat(expected_logprobs) - torch.tensor(sampled_logprobs)).abs().max().item()


def _trial_stream(prompt_ids: Iterable[int], max_tokens: int) -> Stream:
    request = Request(list(prompt_ids), 1, Sampling(max_tokens=max_tokens), seed=0)
    return Stream(request, random.Random(max_tokens))  # Streams of different lengths thus draw different tokens.


def _decode_to_the_end(decoder: Decoder, groups: list[list[Stream]]) -> None:
    decoder.admit(groups)
    while decoder.running:
        decoder.step()


# These are made once, as `miniature_fault` remembers its answer for each function. Any reason selects a slower way.
_ON_TRIAL = "another is tried"
_error_with_shared_cache = partial(decoding_error, DecodingPath())
_error_with_own_cache = partial(decoding_error, DecodingPath(no_shared_cache=_ON_TRIAL))
_error_without_cache = partial(decoding_error, DecodingPath(no_shared_cache=_ON_TRIAL, no_own_cache=_ON_TRIAL))
