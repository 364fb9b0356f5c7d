"""Packs sequences as a prefix tree, so that tokens they share are computed once, and nothing is padded.

Sorted by their ids, sequences that share a prefix stand side by side. Each then adds only its branch: the tokens
after what it shares with the one before. A branch attends to its whole sequence, wherever those tokens are stored.

    sequences   a b c d      input_ids   a b c d e f g       branch "e f" attends to  a b c e f
                a b c e f    positions   0 1 2 3 3 4 2       branch "g"   attends to  a b g
                a b g

This covers a group's prompt, a system prompt that groups share, identical replies, and the turns of a dialogue.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raylrl.learner.replay import Replay
from raylrl.models.prefix_sharing import shared_length
from raylrl.records import Example

MAX_KEYS_PER_TOKEN = 8  # Each branch gathers its own copy of the keys; this bounds that memory by the token budget.


@dataclass
class Pack:
    """One micro-batch. torch.compile would look into a frozen dataclass, and compile for each count of branches."""

    input_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens]
    branch_lengths: list[int]  # These sum to tokens.
    key_lengths: list[int]  # For each branch, the length of its whole sequence. These sum to keys.
    starts: Tensor  # [2, branches + 1] The running sums of both, in int32.
    key_index: Tensor  # [keys] Where each branch's sequence is stored.
    forks: list[int]  # For each branch, where the prefix that it continues ends among the stored tokens. 0 for none.
    read_at: Tensor  # [trained] The token whose hidden state predicts each target, example by example.
    targets: Tensor  # [trained]
    temperatures: Tensor  # [trained]
    cannot_stop: Tensor  # [trained] True where `min_tokens` masked the stop tokens.
    block_masks: dict[int | None, Any] = field(default_factory=dict)  # FlexAttention's, by window, for all layers.
    replay: Replay | None = None

    def to(self, device: torch.device) -> "Pack":
        moved: dict[str, Any] = {name: it.to(device) for name, it in vars(self).items() if isinstance(it, Tensor)}
        return replace(self, **moved)

    def of_targets(self, rows: Tensor | slice) -> "Pack":
        """The same tokens, with only these of its targets."""
        return replace(
            self,
            read_at=self.read_at[rows],
            targets=self.targets[rows],
            temperatures=self.temperatures[rows],
            cannot_stop=self.cannot_stop[rows],
            replay=self.replay.of_targets(rows) if self.replay else None,
        )


def plan(examples: Sequence[Example], *, ranks: int, budget: int, share: bool = True) -> list[list[list[int]]]:
    """For each rank, its micro-batches, as indices into `examples`.

    Ranks get about as many tokens, and exactly as many micro-batches, some perhaps empty: ZeRO needs them in step.
    A sequence longer than `budget` gets a micro-batch to itself.
    """
    order = sorted(range(len(examples)), key=lambda index: examples[index].ids.astype(">u4").tobytes())
    inputs = [examples[index].ids[:-1] for index in order]
    shared = [0, *(shared_length(*pair) if share else 0 for pair in pairwise(inputs))]
    costs = np.array([len(ids) for ids in inputs]) - shared
    owners = ((np.cumsum(costs) - costs / 2) * ranks // costs.sum()).clip(max=ranks - 1).astype(int)

    plans: list[list[list[int]]] = [[] for _ in range(ranks)]
    tokens = keys = 0
    for index, ids, cost, owner in zip(order, inputs, costs, owners, strict=True):
        tokens, keys = tokens + cost, keys + (len(ids) if cost else 0)
        if not plans[owner] or (cost and tokens > budget) or keys > budget * MAX_KEYS_PER_TOKEN:
            plans[owner].append([])
            tokens = keys = len(ids)
        plans[owner][-1].append(index)
    count = max(map(len, plans))
    return [micro_batches + [[] for _ in range(count - len(micro_batches))] for micro_batches in plans]


def pack(examples: Sequence[Example], *, share: bool = True) -> Pack:
    """Any order gives the same log-probs; the order from `plan` shares the most."""
    branches, positions, paths, read_at = [], [], [], []
    previous = path = np.zeros(0, np.int64)
    stored = 0
    for example in examples:
        ids = example.ids[:-1]  # The last token is only ever a target.
        shared = shared_length(previous, ids) if share else 0
        added = len(ids) - shared
        previous, path = ids, np.concatenate([path[:shared], np.arange(stored, stored + added)])
        stored += added
        read_at += [path[it.start - 1 : it.stop - 1] for it in example.turns]
        if added:
            branches.append(ids[shared:])
            positions.append(np.arange(shared, len(ids)))
            paths.append(path)
    lengths = [[len(it) for it in each] for each in (branches, paths)]
    return Pack(
        input_ids=_joined(branches).long(),
        position_ids=_joined(positions),
        branch_lengths=lengths[0],
        key_lengths=lengths[1],
        starts=torch.tensor([[0, *accumulate(it)] for it in lengths], dtype=torch.int32),
        key_index=_joined(paths),
        forks=[int(path[own[0] - 1]) + 1 if own[0] else 0 for path, own in zip(paths, positions, strict=True)],
        read_at=_joined(read_at),
        targets=_joined([it.ids[turn.start : turn.stop] for it in examples for turn in it.turns]).long(),
        temperatures=_joined([np.full(it.trained_tokens, it.temperature, np.float32) for it in examples]),
        cannot_stop=_joined([np.arange(len(turn)) < it.min_tokens for it in examples for turn in it.turns]),
    )


def _joined(arrays: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays))
