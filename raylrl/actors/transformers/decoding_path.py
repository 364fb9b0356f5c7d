"""Which cache the transformers engine gives a model: the fastest that decodes its twin as plain transformers would."""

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
from raylrl.models.twin import twin_fault
from raylrl.records import Request


@dataclass(frozen=True)
class DecodingPath:
    """Why a model cannot have each cache, or None where it can."""

    no_shared_cache: str | None = None
    no_own_cache: str | None = None

    @staticmethod
    def of(model: Any, max_length: int | None) -> "DecodingPath":
        obstacle = Architecture.of(model).sharing_obstacle(max_length) or twin_fault(model.config, _shared_error)
        has_no_twin = obstacle and twin_fault(model.config, _uncached_error)  # Then its own cache is taken on trust.
        return DecodingPath(obstacle, twin_fault(model.config, _own_error) if obstacle and not has_no_twin else None)

    def __str__(self) -> str:
        if self.no_own_cache:
            return f"computes each sequence again for every token, as with a cache {self.no_own_cache}"
        if self.no_shared_cache:
            return f"decodes one group at a time, which is slower: {self.no_shared_cache}"
        return "decodes all groups in one batch, and stores each prompt once"

    def prepare(
        self, model: Any, stop_ids: list[int], prefixes: PrefixCache
    ) -> tuple[Decoder, dict[str, PackedLinear]]:
        """Takes over `model`. Returns its decoder, and the linear layers that were replaced."""
        use_fp32_head(model)
        if self.no_shared_cache:
            return Decoder(model, stop_ids, partial(PlainCache, keeps_state=not self.no_own_cache), prefixes), {}
        model.set_attn_implementation(SHARED_ATTENTION)
        return Decoder(model, stop_ids, partial(SharedCache, prefixes=prefixes), prefixes), pack_linears(model)


@torch.no_grad()
def decoding_error(path: DecodingPath, model: Any) -> float:
    """The largest gap to plain transformers' log-probs, for two groups with a common start, and then a second turn."""
    decoder, _ = path.prepare(copy.deepcopy(model), [], PrefixCache(max_tokens=100))
    streams = [_stream(range(3, 20), 3), _stream(range(3, 20), 5), _stream([3, 4, 9], 4)]
    _finish(decoder, [streams[:2], streams[2:]])
    streams.append(_stream([*streams[0].ids, 5], 1))
    _finish(decoder, [streams[3:]])
    plain = [plain_logprobs(model, torch.tensor(it.ids))[len(it.request.prompt_ids) - 1 :] for it in streams]
    sampled = torch.tensor([logprob for it in streams for logprob in it.completion.logprobs])
    return (torch.cat(plain) - sampled).abs().max().item()


def _stream(prompt: Iterable[int], max_tokens: int) -> Stream:
    return Stream(Request(list(prompt), 1, Sampling(max_tokens=max_tokens), 0), random.Random(max_tokens))


def _finish(decoder: Decoder, groups: list[list[Stream]]) -> None:
    decoder.admit(groups)
    while decoder.running:
        decoder.step()


_shared_error = partial(decoding_error, DecodingPath())
_own_error = partial(decoding_error, DecodingPath("another is tried"))
_uncached_error = partial(decoding_error, DecodingPath("another is tried", "another is tried"))
