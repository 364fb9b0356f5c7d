"""Sequence parallelism: splits the tokens of one pack over neighbouring ranks, with DeepSpeed's Ulysses.

A *rank* is one of a learner's processes. A *pack* is a micro-batch's sequences in one row, stored as a prefix tree, and
its *targets* are the tokens that get a loss. Each rank runs the model on an equal part of the row. For attention,
Ulysses regroups the data: a rank that had all heads of some tokens gets some heads of all tokens. So attention over the
tree runs as it does on one rank. At the end, every rank gets all the log-probs and computes the whole loss, whose
gradient flows only into that rank's own tokens. DeepSpeed sums those gradients over the ranks.
"""

import math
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
from raylrl.models.causal_attention import pad_value_to_key_width


class SequenceParallel:
    """This rank's place in a group of `size` ranks that share each pack. Every rank of the learner must make one.

    The ranks of a group have consecutive numbers, which keeps their exchanges within one node.
    """

    ATTENTION_NAME = "raylrl_split_tree"  # transformers knows `split_attention` by this name.

    def __init__(self, size: int) -> None:
        self.size = size
        self.rank = dist.get_rank() % size
        own_group, _all_groups = dist.new_subgroups(size)
        self.group: Any = own_group

    def own_part(self, tree: Pack) -> Pack:
        """Returns the pack with only this rank's tokens, and only the targets that those tokens predict.

        A dummy target comes first, so that the model's head is in the autograd graph even on a rank with no targets.
        """
        part_length = self._part_length(tree)
        padding = part_length * self.size - len(tree.input_ids)

        def own_tokens(per_token: Tensor) -> Tensor:
            return pad(per_token, (0, padding)).split(part_length)[self.rank]

        dummy_and_own_targets = pad(self._own_targets(tree), (1, 0))  # The dummy is the pack's target 0.
        part = tree.select_targets(dummy_and_own_targets)
        return replace(
            part,
            input_ids=own_tokens(tree.input_ids),
            position_ids=own_tokens(tree.position_ids),
            # The index of the token that predicts each target now counts from the start of this part.
            predictor_indices=part.predictor_indices % part_length,
        )

    def gather_target_values(self, part: Tensor, tree: Pack) -> Tensor:
        """Returns a value for each target of the whole pack, given one for each target of this rank's `own_part`.

        Every rank of the group must call this. Only this rank's own values carry a gradient.
        """
        own_targets = self._own_targets(tree)
        own_values = part[1:]  # This drops the dummy target.
        whole = part.new_zeros(len(tree.targets)).index_put_((own_targets,), own_values.detach())
        dist.all_reduce(whole, group=self.group)
        return whole.index_put((own_targets,), own_values)

    def _part_length(self, tree: Pack) -> int:
        """Returns how many tokens each rank has, counting the padding that makes the parts equal."""
        return math.ceil(len(tree.input_ids) / self.size)

    def _own_targets(self, tree: Pack) -> Tensor:
        """Returns the indices of the targets that this rank's tokens predict."""
        predicting_ranks = tree.predictor_indices // self._part_length(tree)
        (indices,) = torch.where(predicting_ranks == self.rank)
        return indices


def split_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    sequence_parallel: SequenceParallel,
    **options: Any,
) -> tuple[Tensor, None]:
    """Computes attention for this rank's tokens. Takes [1, heads, tokens, dim], and returns [1, tokens, heads, dim].

    `options["tree"]` is the whole `Pack`, with the tokens of every rank.
    """
    _, heads, tokens, head_dim = query.shape
    key_heads = key.shape[1]
    value_dim = value.shape[-1]  # In latent attention this is less than `head_dim`, so the values are padded below.
    if options.get("s_aux") is not None:  # These are attention sinks, one per head. A rank keeps those of its heads.
        options["s_aux"] = options["s_aux"].chunk(sequence_parallel.size)[sequence_parallel.rank]
    # Ulysses gathers the position ids from all ranks. Our attention reads them from the tree, so only one id is passed.
    options["position_ids"] = options["tree"].position_ids[None, :1]
    ulysses = _ulysses(sequence_parallel.group, heads, key_heads, head_dim)
    output, _ = ulysses(module, query, key, pad_value_to_key_width(key, value), mask, **options)
    return output.view(1, tokens, heads, head_dim)[..., :value_dim], None


@cache
def _ulysses(group: Any, heads: int, key_heads: int, head_dim: int) -> Any:
    """Returns DeepSpeed's attention, which exchanges tokens for heads, calls `_over_all_tokens`, and exchanges back."""
    return UlyssesSPAttentionHF(
        attn=_over_all_tokens,
        batch_size=1,
        attn_head_count=heads,
        attn_head_size=head_dim,
        kv_head_count=key_heads,
        num_hidden_layers=1,  # Ulysses reads this only in a debugging mode.
        process_group=group,
        seq_length_is_variable=True,
    )


def _over_all_tokens(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, tree: Pack, **options: Any
) -> tuple[Tensor, None]:
    """Computes attention over the whole tree, for this rank's heads. The padding at the end gets zeros."""
    real_tokens = len(tree.input_ids)
    padding = query.shape[2] - real_tokens
    query = query[:, :, :real_tokens]
    key = key[:, :, :real_tokens]
    value = value[:, :, :real_tokens]
    output, _ = tree_attention(module, query, key, value, mask, tree=tree, **options)
    return pad(output, (0, 0, 0, 0, 0, padding)), None  # `output` is [1, tokens, heads, dim], and this pads the tokens.


AttentionInterface.register(SequenceParallel.ATTENTION_NAME, split_attention)
