"""A batch cut into each rank's micro-batches, and what those yield put together again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.algos.losses import Aggregate, token_weights
from raylrl.learner.packing import Pack
from raylrl.learner.policy_model import PolicyModel
from raylrl.learner.replay import Replay
from raylrl.records import Example

FILLER = Example(np.zeros(2, np.int64), prompt_length=1)  # Keeps a rank with no work in step, at weight zero.


@dataclass
class MicroBatch:
    """A pack, and what its loss needs. Every tensor is [trained]."""

    pack: Pack
    indices: list[int]  # Of its examples in the batch. Empty for a filler, and where another rank reports the pack.
    lengths: list[int]
    weights: Tensor
    mean_weight: float  # A token's weight in a mean over the update's tokens. Zero for a filler.
    advantages: Tensor
    sampler_logprobs: Tensor  # NaN where it has none.
    replay: Replay | None = None  # Until this has run, `sampler_logprobs` do not compare with the learner's.
    is_cut_off: Tensor | None = None  # Where top-k or top-p would not have let the learner's weights draw the token.
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None

    @property
    def is_filler(self) -> bool:
        """A dummy of weight zero, which lets a rank with no work join the others' collective calls."""
        return not self.mean_weight


def share_of_rank(
    model: PolicyModel, batch: list[Example], minibatch: range, needed: Sequence[int], aggregate: Aggregate, budget: int
) -> list[MicroBatch]:
    """This rank's share of the update on one `minibatch`. What is not `needed` counts only in the weights."""
    lengths = torch.tensor([batch[index].trained_tokens for index in minibatch])
    budgets = torch.tensor([batch[index].max_tokens for index in minibatch])
    prompts = torch.tensor([batch[index].group for index in minibatch])
    weights = dict(zip(minibatch, token_weights(lengths, aggregate, budgets, prompts).tolist(), strict=True))
    parts = model.module.split.size if model.module.split else 1
    groups, (group, place) = dist.get_world_size() // parts, divmod(dist.get_rank(), parts)
    plans = model.module.plan([batch[index] for index in needed], ranks=groups, budget=budget * parts)
    shares = ([needed[it] for it in plan] for plan in plans[group])
    own = [_micro_batch(model, batch, indices, weights, bool(indices) / int(lengths.sum())) for indices in shares]
    return [replace(it, indices=[]) for it in own] if place else own  # Ranks that split a pack have the same losses.


def _micro_batch(
    model: PolicyModel, batch: list[Example], indices: list[int], weights: dict[int, float], mean_weight: float
) -> MicroBatch:
    examples = [batch[index] for index in indices] or [FILLER]
    lengths = [example.trained_tokens for example in examples]
    sampler = [
        np.full(it.trained_tokens, np.nan) if it.sampler_logprobs is None else it.sampler_logprobs for it in examples
    ]
    columns = (
        np.repeat([weights[index] for index in indices] or [0.0], lengths),
        np.repeat([it.advantage for it in examples], lengths),
        np.concatenate(sampler),
    )
    weight, advantage, sampled = (torch.tensor(it, dtype=torch.float32, device=model.device) for it in columns)
    tree = model.module.pack(examples).to(model.device)
    micro = MicroBatch(
        tree, indices, lengths, weight, mean_weight, advantage, sampled, Replay.of(examples, model.device)
    )
    if batch[0].has_token_advantages:
        joined = np.concatenate([it.targets or np.zeros((4, 1), np.float32) for it in examples], axis=1)
        micro.advantages, micro.old_logprobs, micro.old_values, micro.returns = torch.tensor(
            joined, device=model.device
        )
    if any(it.teacher_advantages is not None for it in examples):
        added = [
            np.zeros(it.trained_tokens) if it.teacher_advantages is None else it.teacher_advantages for it in examples
        ]
        micro.advantages = micro.advantages + micro.advantages.new_tensor(np.concatenate(added))
    return micro


def by_example(micro_batches: list[MicroBatch], values: list[Tensor], examples: list[Example]) -> list[np.ndarray]:
    """Puts every rank's per-token values back in the batch's order. values: [kinds, trained] for each micro-batch."""
    lengths = [example.trained_tokens for example in examples]
    whole = values[0].new_zeros(len(values[0]), sum(lengths))
    slots = whole.split(lengths, dim=1)
    for micro, of_micro in zip(micro_batches, values, strict=True):
        for index, own in zip(micro.indices, of_micro.split(micro.lengths, dim=1), strict=False):
            slots[index].copy_(own)
    dist.all_reduce(whole)
    return np.split(whole.cpu().numpy(), np.cumsum(lengths)[:-1], axis=1)


class MetricSums:
    """A step's sums. They stay on the device until it ends. Every rank must add the same names."""

    def __init__(self, device: torch.device) -> None:
        self._sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))

    def add(self, micro: MicroBatch, **by_token: Tensor) -> None:
        for name, values in by_token.items():
            self._sums[name] += values.detach().sum() if micro.indices else 0

    def over_ranks(self) -> dict[str, float]:
        names = sorted(self._sums)
        totals = torch.stack([self._sums[name] for name in names])
        dist.all_reduce(totals)
        return dict(zip(names, totals.tolist(), strict=True))
