"""The heads: log-probs and entropies, with only a chunk of the logits in memory at any time; and PPO's values.

A chunk is a part of the vocabulary, for all rows. So each row of the weight's gradient is written once.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raylrl.learner.packing import Pack
from raylrl.models.logits import fp32_logits

LOGITS_PER_CHUNK = {"cpu": 2**19, "cuda": 2**27}  # On a CPU, a chunk stays in its cache.
MIN_COLUMNS = 128
LOWEST_LOGPROB = -1e4  # In place of -inf, whose product with a probability of zero is NaN.
MASKED_LOGIT = -1e30  # In place of -inf, for the same reason.


class Chunk(NamedTuple):
    products: Tensor  # [trained, columns] In fp32, with the head's bias and scale.
    temperatures: Tensor  # [trained, 1]
    banned: Tensor | None  # [trained, columns] Where `min_tokens` masks a stop token, if it has one.
    targets: Tensor  # [trained, 1] Each target's column, or any column if it is in another chunk.
    has_target: Tensor  # [trained, 1]
    softcap: float | None

    def logits(self) -> Tensor:
        """Capped, tempered and masked, as `sampling_logits` does it."""
        capped = self.softcap * (self.products / self.softcap).tanh_() if self.softcap else self.products
        logits = capped / self.temperatures
        return logits if self.banned is None else logits.masked_fill_(self.banned, MASKED_LOGIT)


def summarize(chunk: Chunk) -> Tensor:
    """[4, trained]: the target's logit, the highest logit, and for x = logit - highest, sum(e^x) and sum(x e^x)."""
    logits = chunk.logits()
    chosen, highest = logits.gather(1, chunk.targets) * chunk.has_target, logits.amax(1, keepdim=True)
    masses = logits.sub_(highest).exp()
    return torch.stack([chosen[:, 0], highest[:, 0], masses.sum(1), logits.mul_(masses).sum(1)])


def differentiate(
    chunk: Chunk, dtype: torch.dtype, totals: Tensor, entropies: Tensor, of_logprob: Tensor, of_entropy: Tensor | None
) -> Tensor:
    """The gradient of the chunk's products. The other tensors are [trained, 1]; `totals` are the log-sum-exps."""
    logprobs, scale = chunk.logits().sub_(totals), of_logprob / chunk.temperatures
    if of_entropy is None:  # d log p(target) / d logits = one-hot - softmax
        gradient = logprobs.exp_().mul_(-scale)
    else:  # d H / d logits = -softmax * (log-softmax + H)
        gradient = logprobs.exp()
        gradient *= (
            logprobs.clamp_(min=LOWEST_LOGPROB).add_(entropies).mul_(-of_entropy / chunk.temperatures).sub_(scale)
        )
    gradient.scatter_add_(1, chunk.targets, scale * chunk.has_target)
    if chunk.softcap:
        gradient *= 1 - (chunk.products / chunk.softcap).tanh_().square_()
    return gradient.to(dtype)


class ChunkedHead(nn.Module):
    """Stands in for `lm_head`. It is one module call for any number of chunks, so ZeRO-3 ranks stay in step."""

    def __init__(
        self,
        weight: nn.Parameter,
        stop_ids: list[int],
        bias: nn.Parameter | None = None,
        scale: float = 1,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias
        self.stop_ids, self.scale, self.softcap = stop_ids, scale, softcap
        self.summarize: Callable[..., Tensor] = summarize
        self.differentiate: Callable[..., Tensor] = differentiate

    def forward(self, hidden: Tensor, tree: Pack) -> tuple[Tensor, Tensor]:
        """hidden: [trained, width]; returns the targets' log-probs and the entropies, each [trained]."""
        if tree.replay:
            tree.replay.fill_in(partial(self._logits, hidden, tree), tree.targets, len(self.weight))
        return _TargetLogProbs.apply(hidden, self.weight, self.bias, tree, self)

    def _logits(self, hidden: Tensor, tree: Pack, rows: slice) -> Tensor:
        """[rows, vocabulary]: the whole logits of a few targets."""
        chunks = _chunks(hidden[rows], self.weight, self.bias, tree.of_targets(rows), self)
        return torch.cat([chunk.logits() for _, _, chunk in chunks], dim=1)


class ValueHead(nn.Module):
    """One linear layer. It starts at zero, so the first advantages come from the rewards and not from noise."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        """hidden: [trained, width]; returns [trained] in fp32."""
        return (hidden.float() * self.weight.float()).sum(-1) + self.bias.float()


def entropies_of(logprobs: Tensor) -> Tensor:
    """logprobs: [rows, vocabulary], in which a masked token's is -inf; returns [rows]."""
    return -torch.linalg.vecdot(logprobs.exp(), logprobs.clamp(min=LOWEST_LOGPROB))


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, tree: Pack, head: ChunkedHead
) -> Iterator[tuple[slice, Tensor, Chunk]]:
    """Each chunk with its columns, and their rows of the weight."""
    size = max(LOGITS_PER_CHUNK[hidden.device.type] // len(hidden) // MIN_COLUMNS, 1) * MIN_COLUMNS
    for start, end in pairwise([*range(0, len(weight), size), len(weight)]):
        part, banned = weight[start:end], None
        if stops := [it - start for it in head.stop_ids if start <= it < end]:
            banned = hidden.new_zeros((len(hidden), end - start), dtype=torch.bool)
            for column in stops:
                banned[:, column] = tree.cannot_stop
        offsets = tree.targets[:, None] - start
        targets = offsets.clamp(0, end - start - 1)
        products = fp32_logits(hidden, part)
        if bias is not None:
            products += bias[start:end]
        if head.scale != 1:
            products *= head.scale
        chunk = Chunk(products, tree.temperatures[:, None], banned, targets, targets == offsets, head.softcap)
        yield slice(start, end), part, chunk


class _TargetLogProbs(torch.autograd.Function):
    """The backward pass computes each chunk's logits again instead of keeping them."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, tree: Pack, head: ChunkedHead
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)  # Without an entropy bonus, the entropies then cost no backward work.
        ctx.tree, ctx.head = tree, head
        summaries = [head.summarize(chunk) for _, _, chunk in _chunks(hidden.detach(), weight, bias, tree, head)]
        chosen, highests, masses, moments = torch.stack(summaries, dim=1)
        below = highests - (highest := highests.amax(0))
        mass, moment = ((below.exp() * it).sum(0) for it in (masses, moments + below * masses))
        entropies = mass.log() - moment / mass
        ctx.save_for_backward(hidden, weight, bias, highest + mass.log(), entropies)
        return chosen.sum(0) - highest - mass.log(), entropies

    @staticmethod
    def backward(
        ctx: Any, of_logprob: Tensor | None, of_entropy: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None, None, None]:
        hidden, weight, bias, totals, entropies = ctx.saved_tensors
        of_logprob = torch.zeros_like(entropies) if of_logprob is None else of_logprob
        by_row = [None if it is None else it.detach()[:, None] for it in (totals, entropies, of_logprob, of_entropy)]
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        bias_grad = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for columns, part, chunk in _chunks(hidden, weight, bias, ctx.tree, ctx.head):
            logit_grad = ctx.head.differentiate(chunk, hidden.dtype, *by_row)
            if ctx.head.scale != 1:
                logit_grad *= ctx.head.scale
            hidden_grad += logit_grad @ part
            if weight_grad is not None:
                weight_grad[columns] = logit_grad.T @ hidden
            if bias_grad is not None:
                bias_grad[columns] = logit_grad.sum(0)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None
