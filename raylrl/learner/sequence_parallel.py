"""Splits a pack's tokens over neighbouring ranks, with DeepSpeed's Ulysses.

Each rank runs the model on an equal run of the stored tokens. For attention, Ulysses exchanges those for some of the
heads over all tokens, so the tree's attention runs as it does on one rank. Every rank then gets all the log-probs and
computes the whole loss, whose gradient flows only into its own tokens. DeepSpeed sums those over the ranks.
"""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface

from raylrl.learner.attention import tree_attention
from raylrl.learner.packing import Pack
from raylrl.models.causal_attention import as_wide_as


class SequenceParallel:
    """Every rank must make one. Each `size` ranks in a row form a group, which keeps its exchanges within a node."""

    ATTENTION = "raylrl_split_tree"

    def __init__(self, size: int) -> None:
        self.size, self.rank = size, dist.get_rank() % size
        self.group: Any = dist.new_subgroups(size)[0]

    def own_part(self, tree: Pack) -> Pack:
        """This rank's tokens, and the targets that they predict, after a dummy that keeps the head in every graph."""
        length, own = self._length(tree), self._own_targets(tree)
        tokens: dict[str, Any] = {
            name: pad(getattr(tree, name), (0, length * self.size - len(tree.input_ids))).split(length)[self.rank]
            for name in ("input_ids", "position_ids")
        }
        part = tree.of_targets(pad(own, (1, 0)))
        return replace(part, read_at=part.read_at % length, **tokens)

    def joined(self, part: Tensor, tree: Pack) -> Tensor:
        """From a value for each target of `own_part`, those of the whole pack."""
        own = (self._own_targets(tree),)
        whole = part.new_zeros(len(tree.targets)).index_put_(own, part[1:].detach())
        dist.all_reduce(whole, group=self.group)
        return whole.index_put(own, part[1:])

    def _length(self, tree: Pack) -> int:
        return -(-len(tree.input_ids) // self.size)

    def _own_targets(self, tree: Pack) -> Tensor:
        return torch.where(tree.read_at // self._length(tree) == self.rank)[0]


def split_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, split: SequenceParallel, **options: Any
) -> tuple[Tensor, None]:
    """Like `tree_attention`, on this rank's tokens."""
    _, heads, tokens, dim = query.shape
    if options.get("s_aux") is not None:
        options["s_aux"] = options["s_aux"].chunk(split.size)[split.rank]
    options["position_ids"] = options["tree"].position_ids[None, :1]  # Ulysses gathers some, but the tree has them all.
    ulysses = _ulysses(split.group, heads, key.shape[1], dim)
    output, _ = ulysses(module, query, key, as_wide_as(key, value), mask, **options)
    return output.view(1, tokens, heads, dim)[..., : value.shape[-1]], None


@cache
def _ulysses(group: Any, heads: int, key_heads: int, dim: int) -> Any:
    return UlyssesSPAttentionHF(_over_all_tokens, 1, heads, dim, key_heads, 1, group, seq_length_is_variable=True)


def _over_all_tokens(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, tree: Pack, **options: Any
) -> tuple[Tensor, None]:
    """The padding that made the ranks' parts equal attends to nothing."""
    stored = len(tree.input_ids)
    query, key, value, padding = query[:, :, :stored], key[:, :, :stored], value[:, :, :stored], query.shape[2] - stored
    output, _ = tree_attention(module, query, key, value, mask, tree=tree, **options)
    return pad(output, (0, 0, 0, 0, 0, padding)), None


AttentionInterface.register(SequenceParallel.ATTENTION, split_attention)
