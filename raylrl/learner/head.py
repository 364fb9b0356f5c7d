"""The output heads: one for log-probs and entropies that holds only a chunk of the logits at a time, and PPO's values.

The logits have a row for each *target* (a token that gets a loss) and a column for each token of the vocabulary. In
shapes, [trained] counts the targets. A *chunk* is a range of columns, for all rows. Cutting the logits that way, and
not by rows, means that each row of the weight's gradient is written only once.

A `Pack` is one micro-batch. The heads read its targets, their sampling temperatures, and `cannot_stop`, which is True
for each target at which the sampler's `min_tokens` banned the stop tokens.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raylrl.learner.packing import Pack
from raylrl.models.logits import fp32_logits

LOGITS_PER_CHUNK = {"cpu": 2**19, "cuda": 2**27}  # On a CPU, a chunk of this size stays in the processor's cache.
MIN_COLUMNS = 128  # The width of a chunk is a multiple of this.

# These two stand in for -inf, whose product with a probability of zero would be NaN.
LOWEST_LOGPROB = -1e4
MASKED_LOGIT = -1e30


class Chunk(NamedTuple):
    """Some columns of the head's output, and what is needed to turn them into the logits that the sampler used."""

    products: Tensor
    """[trained, columns] The hidden states times the weight, in fp32, with the head's bias and scale applied."""
    temperatures: Tensor
    """[trained, 1]"""
    banned: Tensor | None
    """[trained, columns] True where `min_tokens` forbade a stop token. None if the chunk has no stop token."""
    targets: Tensor
    """[trained, 1] Each target's column within the chunk, or any valid column if the target is in another chunk."""
    has_target: Tensor
    """[trained, 1] True where the target is in this chunk."""
    softcap: float | None
    """The model squashes its logits with tanh, to between minus and plus this value."""

    def logits(self) -> Tensor:
        """Returns a new [trained, columns] tensor: the products after the soft cap, the temperature and the mask."""
        capped = self.products
        if self.softcap:
            capped = self.softcap * (self.products / self.softcap).tanh_()
        logits = capped / self.temperatures
        if self.banned is not None:
            logits.masked_fill_(self.banned, MASKED_LOGIT)
        return logits


def summarize_chunk(chunk: Chunk) -> Tensor:
    """Returns the four numbers for each row from which the chunks' softmaxes can be combined: [4, trained].

    With x as a logit minus the row's highest logit in this chunk, the numbers are: the target's logit (or 0 if it is
    in another chunk), the highest logit, the *mass* sum(e^x), and the *moment* sum(x e^x).
    """
    logits = chunk.logits()
    target_logits = logits.gather(1, chunk.targets) * chunk.has_target
    highest = logits.amax(1, keepdim=True)
    shifted = logits.sub_(highest)  # The operations are in place, so that no further copy of the chunk is made.
    exponentials = shifted.exp()
    mass = exponentials.sum(1)
    moment = shifted.mul_(exponentials).sum(1)
    return torch.stack([target_logits[:, 0], highest[:, 0], mass, moment])


def chunk_gradient(
    chunk: Chunk,
    dtype: torch.dtype,
    log_totals: Tensor,
    entropies: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor | None,
) -> Tensor:
    """Returns the loss's gradient for the chunk's products: [trained, columns], in `dtype`.

    The other tensors are [trained, 1]. `log_totals` is each row's log-sum-exp over the whole vocabulary. The last two
    are the loss's gradients for each row's log-prob and entropy, and `entropy_grad` is None if the loss ignores those.
    """
    logprobs = chunk.logits().sub_(log_totals)
    scale = logprob_grad / chunk.temperatures  # By the chain rule, as a logit is a product over the temperature.
    # For the logits, the gradient of the target's log-prob is one_hot - softmax, and that of the entropy H is
    # -softmax * (log_softmax + H). All terms that have a factor of softmax come first, and the one-hot term after.
    if entropy_grad is None:
        gradient = logprobs.exp_().mul_(-scale)
    else:
        gradient = logprobs.exp()
        entropy_factor = logprobs.clamp_(min=LOWEST_LOGPROB).add_(entropies).mul_(-entropy_grad / chunk.temperatures)
        gradient *= entropy_factor.sub_(scale)
    gradient.scatter_add_(1, chunk.targets, scale * chunk.has_target)
    if chunk.softcap:  # The derivative of tanh is 1 - tanh^2.
        gradient *= 1 - (chunk.products / chunk.softcap).tanh_().square_()
    return gradient.to(dtype)


class ChunkedHead(nn.Module):
    """Takes the place of a model's `lm_head`, with the same weight and bias.

    All chunks are computed within a single call of this module. ZeRO-3 gathers a module's weights once for each call,
    so the learner's processes stay in step even if their numbers of chunks differ.
    """

    def __init__(
        self,
        weight: nn.Parameter,
        stop_ids: list[int],
        bias: nn.Parameter | None = None,
        scale: float = 1,
        softcap: float | None = None,
    ) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.stop_ids = stop_ids
        self.scale = scale
        self.softcap = softcap
        # raylrl.learner.compiled_head may replace these two with compiled versions.
        self.summarize_chunk: Callable[..., Tensor] = summarize_chunk
        self.chunk_gradient: Callable[..., Tensor] = chunk_gradient

    def forward(self, hidden: Tensor, pack: Pack) -> tuple[Tensor, Tensor]:
        """Returns the log-prob of each of the pack's targets and the entropy there, each [trained].

        `hidden` is [trained, width]. A pack may have a `replay`, which holds the sampler's top-k, top-p and repetition
        penalty. The targets' log-probs under those settings are then computed too, and are stored in the replay.
        """
        if pack.replay:
            logits_of = partial(self._whole_logits, hidden, pack)
            pack.replay.fill_in_logprobs(logits_of, pack.targets, vocabulary=len(self.weight))
        return _TargetLogProbs.apply(hidden, self.weight, self.bias, pack, self)

    def _whole_logits(self, hidden: Tensor, pack: Pack, rows: slice) -> Tensor:
        """Returns all the logits of a few targets: [rows, vocabulary]."""
        chunks = _chunks(hidden[rows], self.weight, self.bias, pack.select_targets(rows), self)
        return torch.cat([chunk.logits() for _columns, chunk in chunks], dim=1)


class ValueHead(nn.Module):
    """PPO's critic: one linear layer. It starts at zero, so that the first advantages come from rewards, not noise."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor) -> Tensor:
        """Returns the value at each target: [trained], in fp32. `hidden` is [trained, width]."""
        return (hidden.float() * self.weight.float()).sum(-1) + self.bias.float()


def entropies_of(logprobs: Tensor) -> Tensor:
    """Returns each row's entropy: [rows]. `logprobs` is [rows, vocabulary], and may have -inf for a masked token."""
    return -torch.linalg.vecdot(logprobs.exp(), logprobs.clamp(min=LOWEST_LOGPROB))


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, pack: Pack, head: ChunkedHead
) -> Iterator[tuple[slice, Chunk]]:
    """Computes one chunk after another, and yields each with the range of the vocabulary that it covers."""
    row_count = len(hidden)
    vocabulary = len(weight)
    columns_that_fit = LOGITS_PER_CHUNK[hidden.device.type] // row_count
    chunk_width = max(columns_that_fit // MIN_COLUMNS, 1) * MIN_COLUMNS
    for start in range(0, vocabulary, chunk_width):
        end = min(start + chunk_width, vocabulary)
        banned = None
        stop_columns = [stop_id - start for stop_id in head.stop_ids if start <= stop_id < end]
        if stop_columns:
            banned = hidden.new_zeros((row_count, end - start), dtype=torch.bool)
            for column in stop_columns:
                banned[:, column] = pack.cannot_stop

        target_offsets = pack.targets[:, None] - start
        target_columns = target_offsets.clamp(0, end - start - 1)
        products = fp32_logits(hidden, weight[start:end])
        if bias is not None:
            products += bias[start:end]
        if head.scale != 1:
            products *= head.scale
        chunk = Chunk(
            products=products,
            temperatures=pack.temperatures[:, None],
            banned=banned,
            targets=target_columns,
            has_target=target_columns == target_offsets,
            softcap=head.softcap,
        )
        yield slice(start, end), chunk


class _TargetLogProbs(torch.autograd.Function):
    """The targets' log-probs and entropies. The backward pass computes each chunk again, so that none is kept."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, pack: Pack, head: ChunkedHead
    ) -> tuple[Tensor, Tensor]:
        # An unused output then gets None for a gradient, so without an entropy bonus the entropies cost no more work.
        ctx.set_materialize_grads(False)
        ctx.pack = pack
        ctx.head = head
        summaries = [
            head.summarize_chunk(chunk) for _columns, chunk in _chunks(hidden.detach(), weight, bias, pack, head)
        ]
        target_logits, chunk_highests, chunk_masses, chunk_moments = torch.stack(summaries, dim=1)  # [chunks, trained]

        # Each chunk's sums are relative to its own highest logit. Here they are moved to the highest of all chunks.
        highest = chunk_highests.amax(0)
        shifts = chunk_highests - highest
        mass = (shifts.exp() * chunk_masses).sum(0)
        moment = (shifts.exp() * (chunk_moments + shifts * chunk_masses)).sum(0)

        # With p = e^x / mass, the entropy -sum(p log p) comes to this.
        entropies = mass.log() - moment / mass
        log_totals = highest + mass.log()
        ctx.save_for_backward(hidden, weight, bias, log_totals, entropies)
        logprobs = target_logits.sum(0) - highest - mass.log()
        return logprobs, entropies

    @staticmethod
    def backward(
        ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None, None, None]:
        hidden, weight, bias, log_totals, entropies = ctx.saved_tensors
        head = ctx.head
        if logprob_grad is None:
            logprob_grad = torch.zeros_like(entropies)
        # `chunk_gradient` takes these as columns: [trained, 1].
        log_totals = log_totals.detach()[:, None]
        entropies = entropies.detach()[:, None]
        logprob_grad = logprob_grad.detach()[:, None]
        if entropy_grad is not None:
            entropy_grad = entropy_grad.detach()[:, None]

        _, is_weight_trained, is_bias_trained, _, _ = ctx.needs_input_grad
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if is_weight_trained else None
        bias_grad = torch.empty_like(bias) if is_bias_trained else None
        for columns, chunk in _chunks(hidden, weight, bias, ctx.pack, head):
            logit_grad = head.chunk_gradient(chunk, hidden.dtype, log_totals, entropies, logprob_grad, entropy_grad)
            if head.scale != 1:
                logit_grad *= head.scale
            hidden_grad += logit_grad @ weight[columns]
            if weight_grad is not None:
                weight_grad[columns] = logit_grad.T @ hidden
            if bias_grad is not None:
                bias_grad[columns] = logit_grad.sum(0)
        return hidden_grad.to(hidden.dtype), weight_grad, bias_grad, None, None
