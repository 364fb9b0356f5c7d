"""Packs sequences as a prefix tree, so that the tokens they share are computed once, and nothing is padded.

Sorted by their ids, sequences that share a prefix stand side by side. Each sequence then adds only its *branch*: the
tokens after those that it shares with the sequence before. A branch attends to its whole sequence, wherever in the pack
those tokens are stored.

    sequences   a b c d      input_ids   a b c d e f g       branch "e f" attends to  a b c e f
                a b c e f    positions   0 1 2 3 3 4 2       branch "g"   attends to  a b g
                a b g

This covers the prompt of a group of replies, a system prompt that groups share, identical replies, and the turns of a
dialogue. In shapes, [tokens] counts the stored tokens, and [trained] counts the *targets*: the tokens that get a loss.
[keys] counts the tokens that each branch attends to, summed over the branches: 4 + 5 + 3 above.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raylrl.learner.replay import SamplingReplay
from raylrl.models.prefix_sharing import shared_prefix_length
from raylrl.records import Example

MAX_KEYS_PER_TOKEN = 8
"""Each branch gathers its own copy of its sequence's keys. This limits those copies, per token that a pack may hold."""

BIG_ENDIAN_UINT32 = ">u4"  # In this dtype, the bytes of two sequences sort in the same order as their ids.


# This class is not frozen, as torch.compile would then look inside it, and compile anew for each number of branches.
@dataclass
class Pack:
    """The model's input for one micro-batch: several sequences, stored as a prefix tree in one row of tokens."""

    input_ids: Tensor
    """[tokens] The branches, one after another."""
    position_ids: Tensor
    """[tokens] Each token's position in its own sequence."""
    branch_lengths: list[int]
    """The length of each branch. These add up to [tokens]."""
    key_lengths: list[int]
    """For each branch, the length of its whole sequence. These add up to [keys]."""
    cumulative_lengths: Tensor
    """[2, branches + 1] The running sums, from 0, of `branch_lengths` and of `key_lengths`, in int32."""
    key_index: Tensor
    """[keys] For one branch after another, where each token of its whole sequence is stored."""
    forks: list[int]
    """For each branch, the index just after the stored token that it continues from, or 0 if it shares no prefix.

    In the example at the top of this file, these are 0, 3 and 2.
    """
    predictor_indices: Tensor
    """[trained] The stored token whose hidden state predicts each target. The targets go example by example."""
    targets: Tensor
    """[trained] The id of each target."""
    temperatures: Tensor
    """[trained] The temperature at which each target was sampled."""
    cannot_stop: Tensor
    """[trained] True where the sampler's `min_tokens` forbade the stop tokens."""
    block_masks: dict[int | None, Any] = field(default_factory=dict)
    """FlexAttention's masks, by the size of the sliding window. The first layer makes one, and the others reuse it."""
    replay: SamplingReplay | None = None
    """If this is set, the forward pass also applies the sampler's top-k, top-p and penalty, and stores the result."""

    def to(self, device: torch.device) -> "Pack":
        """Returns a copy with its tensors on `device`."""
        moved_tensors: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                moved_tensors[name] = value.to(device)
        return replace(self, **moved_tensors)

    def select_targets(self, rows: Tensor | slice) -> "Pack":
        """Returns a pack with the same tokens, and only the targets that `rows` selects."""
        return replace(
            self,
            predictor_indices=self.predictor_indices[rows],
            targets=self.targets[rows],
            temperatures=self.temperatures[rows],
            cannot_stop=self.cannot_stop[rows],
            replay=self.replay.select_targets(rows) if self.replay else None,
        )


def plan_micro_batches(
    examples: Sequence[Example], *, ranks: int, max_tokens: int, share_prefixes: bool = True
) -> list[list[list[int]]]:
    """Returns the micro-batches of each rank (a learner's process), each as a list of indices into `examples`.

    A micro-batch stores at most `max_tokens`, except that a longer sequence gets a micro-batch to itself. The ranks
    get about the same number of tokens. They get exactly the same number of micro-batches, some of which may be empty,
    because ZeRO needs the ranks in step. With `share_prefixes` off, no prefix counts as shared.
    """
    order = sorted(range(len(examples)), key=lambda index: examples[index].ids.astype(BIG_ENDIAN_UINT32).tobytes())
    sequences = [examples[index].ids[:-1] for index in order]  # A last token is only a target, and is not stored.
    shared_lengths = [0]
    for previous, sequence in pairwise(sequences):
        shared_lengths.append(shared_prefix_length(previous, sequence) if share_prefixes else 0)
    branch_lengths = np.array([len(sequence) for sequence in sequences]) - shared_lengths

    # The row of all branches is cut into an equal part for each rank. A branch goes to the part that has its midpoint.
    midpoints = np.cumsum(branch_lengths) - branch_lengths / 2
    owner_ranks = (midpoints * ranks // branch_lengths.sum()).clip(max=ranks - 1).astype(int)

    plans_by_rank: list[list[list[int]]] = [[] for _ in range(ranks)]
    token_count = 0  # These two count what the micro-batch that is being filled would hold with the next sequence.
    key_count = 0
    for index, sequence, branch_length, rank in zip(order, sequences, branch_lengths, owner_ranks, strict=True):
        micro_batches = plans_by_rank[rank]
        has_branch = branch_length > 0  # A sequence that lies wholly within the one before costs nothing.
        if has_branch:
            token_count += branch_length
            key_count += len(sequence)
        has_too_many_tokens = has_branch and token_count > max_tokens
        has_too_many_keys = key_count > max_tokens * MAX_KEYS_PER_TOKEN
        if not micro_batches or has_too_many_tokens or has_too_many_keys:
            micro_batches.append([])
            token_count = len(sequence)  # The first sequence of a micro-batch has nothing to share with.
            key_count = len(sequence)
        micro_batches[-1].append(index)

    most_micro_batches = max(len(micro_batches) for micro_batches in plans_by_rank)
    for micro_batches in plans_by_rank:
        while len(micro_batches) < most_micro_batches:
            micro_batches.append([])
    return plans_by_rank


def pack_examples(examples: Sequence[Example], *, share_prefixes: bool = True) -> Pack:
    """Returns the examples as one pack. With `share_prefixes` off, no prefix counts as shared.

    Any order of the examples gives the same log-probs. The order from `plan_micro_batches` shares the most tokens.
    """
    branches = []
    positions = []
    branch_paths = []  # A sequence's path lists where in the pack each of its tokens is stored.
    forks = []
    predictor_indices = []
    targets = []
    temperatures = []
    cannot_stop = []

    previous_ids = np.zeros(0, np.int64)
    path = np.zeros(0, np.int64)
    stored_count = 0
    for example in examples:
        ids = example.ids[:-1]  # The last token is only a target, and is not stored.
        shared_count = shared_prefix_length(previous_ids, ids) if share_prefixes else 0
        added_count = len(ids) - shared_count
        path = np.concatenate([path[:shared_count], np.arange(stored_count, stored_count + added_count)])
        stored_count += added_count
        previous_ids = ids
        if added_count:
            branches.append(ids[shared_count:])
            positions.append(np.arange(shared_count, len(ids)))
            branch_paths.append(path)
            forks.append(int(path[shared_count - 1]) + 1 if shared_count else 0)

        temperatures.append(np.full(example.trained_tokens, example.temperature, np.float32))
        for turn in example.turns:  # A turn is the range of positions of one of the model's messages.
            # Each target is predicted at the token before it.
            predictor_indices.append(path[turn.start - 1 : turn.stop - 1])
            targets.append(example.ids[turn.start : turn.stop])
            cannot_stop.append(np.arange(len(turn)) < example.min_tokens)

    branch_lengths = [len(branch) for branch in branches]
    key_lengths = [len(branch_path) for branch_path in branch_paths]
    return Pack(
        input_ids=_joined(branches).long(),
        position_ids=_joined(positions),
        branch_lengths=branch_lengths,
        key_lengths=key_lengths,
        cumulative_lengths=torch.tensor(
            [[0, *accumulate(branch_lengths)], [0, *accumulate(key_lengths)]], dtype=torch.int32
        ),
        key_index=_joined(branch_paths),
        forks=forks,
        predictor_indices=_joined(predictor_indices),
        targets=_joined(targets).long(),
        temperatures=_joined(temperatures),
        cannot_stop=_joined(cannot_stop),
    )


def _joined(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))
