"""Chooses how the transformers engine decodes a model. There are three ways, from the fastest to the slowest:

1. With `SharedCache`, all requests are one batch, and a prompt's keys and values are stored once for its samples.
2. With `PlainCache`, each request is a batch of its own, with the cache that the model has in transformers.
3. With no cache, each whole sequence is computed again for every token.

A model gets the fastest way in which its *miniature*, a small copy with random weights, gives the same log-probs as in
a plain forward pass. A *stream* is one sequence that is being sampled, and a *group* is the streams of one prompt.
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
from raylrl.models.miniature import fast_path_fault_on_miniature
from raylrl.records import Request


@dataclass(frozen=True)
class DecodingPath:
    """One of the three ways to decode: way 1 if neither field is set, way 2 if only the first is, and otherwise 3."""

    why_no_shared_cache: str | None = None
    """Why the model cannot use `SharedCache`, or None if it can."""
    why_no_own_cache: str | None = None
    """Why the model cannot use its own cache either, or None if it can."""

    @staticmethod
    def fastest_for(model: Any, max_length: int | None) -> "DecodingPath":
        """Returns the fastest way that decodes `model` correctly, for sequences of up to `max_length` tokens."""
        # Each of these checks returns a reason in words, or None if it finds nothing wrong. The first goes by the
        # model's config. The others measure the gap in log-probs on the miniature.
        why_no_shared_cache = Architecture.of(model).prefix_sharing_obstacle(max_length)
        if not why_no_shared_cache:
            why_no_shared_cache = fast_path_fault_on_miniature(model.config, _gap_with_shared_cache)
        if not why_no_shared_cache:
            return DecodingPath()
        if fast_path_fault_on_miniature(model.config, _gap_without_cache):
            # The miniature fails even with no cache, so it is no fair test, and the model's own cache is trusted.
            return DecodingPath(why_no_shared_cache)
        return DecodingPath(
            why_no_shared_cache, why_no_own_cache=fast_path_fault_on_miniature(model.config, _gap_with_own_cache)
        )

    def __str__(self) -> str:
        """Returns what the engine does on this path, as a sentence without its subject."""
        if self.why_no_own_cache:
            return f"computes each sequence again for every token, as with a cache {self.why_no_own_cache}"
        if self.why_no_shared_cache:
            return f"decodes one group at a time, which is slower: {self.why_no_shared_cache}"
        return "decodes all groups in one batch, and stores each prompt once"

    def prepare(
        self, model: Any, stop_ids: list[int], prefixes: PrefixCache
    ) -> tuple[Decoder, dict[str, PackedLinear]]:
        """Changes `model` in place for this way of decoding.

        Returns the model's decoder, and any linear layers that were replaced with faster ones for a CPU, by the names
        of their weights. `prefixes` keeps the keys and values of earlier sequences, for prompts that begin alike.
        """
        use_fp32_head(model)
        if self.why_no_shared_cache:
            new_plain_cache = partial(PlainCache, use_cache=not self.why_no_own_cache)
            return Decoder(model, stop_ids, new_plain_cache, prefixes), {}
        model.set_attn_implementation(SHARED_ATTENTION)
        decoder = Decoder(model, stop_ids, partial(SharedCache, prefixes=prefixes), prefixes)
        return decoder, pack_linears(model)


@torch.no_grad()
def max_decoding_logprob_gap(path: DecodingPath, model: Any) -> float:
    """Returns the largest gap between the log-probs that `path` samples with and those of a plain forward pass.

    The trial has two groups whose prompts start alike, with samples of different lengths, and then a second turn.
    The token ids are arbitrary.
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
        sequence_logprobs = plain_logprobs(model, torch.tensor(stream.ids))
        first_sampled_index = len(stream.request.prompt_ids) - 1  # The sequence's first token has no log-prob.
        expected_logprobs.append(sequence_logprobs[first_sampled_index:])
        sampled_logprobs += stream.completion.logprobs
    return (torch.cat(expected_logprobs) - torch.tensor(sampled_logprobs)).abs().max().item()


def _trial_stream(prompt_ids: Iterable[int], max_tokens: int) -> Stream:
    request = Request(list(prompt_ids), n=1, sampling=Sampling(max_tokens=max_tokens), seed=0)
    return Stream(request, random.Random(max_tokens))  # Seeded so, the samples of one prompt differ.


def _decode_to_the_end(decoder: Decoder, groups: list[list[Stream]]) -> None:
    decoder.admit(groups)
    while decoder.running:
        decoder.step()


# A function for each of the three ways, which takes a model and returns its largest gap in log-probs. They are created
# once, as `fast_path_fault_on_miniature` caches its result by function. The placeholder only serves to select a slower
# way.
_PLACEHOLDER_REASON = "another is tried"
_gap_with_shared_cache = partial(max_decoding_logprob_gap, DecodingPath())
_gap_with_own_cache = partial(max_decoding_logprob_gap, DecodingPath(why_no_shared_cache=_PLACEHOLDER_REASON))
_gap_without_cache = partial(
    max_decoding_logprob_gap,
    DecodingPath(why_no_shared_cache=_PLACEHOLDER_REASON, why_no_own_cache=_PLACEHOLDER_REASON),
)
