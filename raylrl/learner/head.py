"""The heads: log-probs and entropies, with only a chunk of the logits in memory at any time; and PPO's values."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from raylrl.learner.packing import Pack
from raylrl.models.logits import sampling_logits

LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**27}
LOWEST_LOGPROB = -1e4  # In place of -inf, whose product with a probability of zero is NaN.


class ChunkedHead(nn.Module):
    """Stands in for `lm_head`. It is one module call for any number of chunks, so ZeRO-3 ranks stay in step."""

    def __init__(self, weight: nn.Parameter, stop_ids: list[int]) -> None:
        super().__init__()
        self.weight = weight
        self.stop_ids = stop_ids

    def forward(self, hidden: Tensor, tree: Pack) -> tuple[Tensor, Tensor]:
        """hidden: [trained, width]; returns the targets' log-probs and the entropies, each [trained]."""
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.weight.dtype
        return _TargetLogProbs.apply(hidden.to(dtype), self.weight, tree, self.stop_ids)


class ValueHead(nn.Module):
    """One linear layer. It starts at zero, so the first advantages come from the rewards and not from noise."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        """hidden: [trained, width]; returns [trained] in fp32. Autocast leaves these operations alone."""
        return (hidden.float() * self.weight.float()).sum(-1) + self.bias.float()


def entropies_of(logprobs: Tensor) -> Tensor:
    """logprobs: [rows, vocabulary], in which a masked token's is -inf; returns [rows]."""
    return -torch.linalg.vecdot(logprobs.exp(), logprobs.clamp(min=LOWEST_LOGPROB))


def _chunks(hidden: Tensor, weight: Tensor, tree: Pack, stop_ids: list[int]) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each chunk's rows, log-probs and probabilities, which the caller may overwrite.

    All chunks share their buffers. New ones for each would fragment the heap, by several times their size.
    """
    size = min(max(LOGITS_PER_CHUNK[hidden.device.type] // len(weight), 1), len(hidden))
    first, second = hidden.new_empty((2, size, len(weight)), dtype=torch.float32)
    products = first if hidden.dtype == first.dtype else hidden.new_empty(first.shape)
    for start in range(0, len(hidden), size):
        rows, count = slice(start, start + size), min(size, len(hidden) - start)
        logits = torch.mm(hidden[rows], weight.T, out=products[:count])
        logits = sampling_logits(logits, tree.temperatures[rows], tree.cannot_stop[rows], stop_ids, out=first[:count])
        logprobs = torch.log_softmax(logits, -1, out=second[:count])
        yield rows, logprobs, torch.exp(logprobs, out=logits)


class _TargetLogProbs(torch.autograd.Function):
    """The backward pass computes each chunk's logits again instead of keeping them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, tree: Pack, stop_ids: list[int]) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)  # Without an entropy bonus, the entropies then cost no backward work.
        ctx.tree, ctx.stop_ids = tree, stop_ids
        chosen, entropies = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for rows, logprobs, probabilities in _chunks(hidden, weight.to(hidden.dtype), tree, stop_ids):
            chosen[rows] = logprobs.gather(1, tree.targets[rows, None])[:, 0]
            entropies[rows] = -probabilities.mul_(logprobs.clamp_(min=LOWEST_LOGPROB)).sum(-1)
        ctx.save_for_backward(hidden, weight, entropies)
        return chosen, entropies

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor | None, of_entropy: Tensor | None
    ) -> tuple[Tensor, Tensor | None, None, None]:
        (hidden, stored_weight, entropies), tree = ctx.saved_tensors, ctx.tree
        upstream = torch.zeros_like(entropies) if upstream is None else upstream
        weight = stored_weight.to(hidden.dtype)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, logprobs, probabilities in _chunks(hidden, weight, tree, ctx.stop_ids):
            # d log p(target) / d logits = (one-hot - softmax) / temperature
            scale = (upstream[rows] / tree.temperatures[rows])[:, None]
            factor = -scale
            if of_entropy is not None:  # d H / d logits = -softmax * (log-softmax + H) / temperature
                surprise = logprobs.clamp_(min=LOWEST_LOGPROB).add_(entropies[rows, None])
                factor = surprise.mul_(-(of_entropy[rows] / tree.temperatures[rows])[:, None]).sub_(scale)
            logit_grad = probabilities.mul_(factor).scatter_add_(1, tree.targets[rows, None], scale).to(hidden.dtype)
            hidden_grad[rows] = logit_grad @ weight
            if weight_grad is not None and hidden.dtype == weight_grad.dtype:
                weight_grad.addmm_(logit_grad.T, hidden[rows])
            elif weight_grad is not None:
                weight_grad += logit_grad.T @ hidden[rows]
        return hidden_grad, None if weight_grad is None else weight_grad.to(stored_weight.dtype), None, None
