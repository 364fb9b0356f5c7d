"""One learner rank's part of a training step. Each rank sees the whole batch, and computes its own share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.algos import losses
from raylrl.config.settings import Settings
from raylrl.errors import RunError
from raylrl.learner.packing import Pack
from raylrl.learner.zero import ZeroModel
from raylrl.records import Batch, Example

FILLER = Example(np.zeros(2, np.int64), prompt_length=1)  # Keeps a rank with no work in step, at weight zero.
SUMS = ("loss", "kl", "clipped", "gap", "compared", "trained", "computed")


@dataclass
class MicroBatch:
    """A pack, and what its loss needs. Every tensor is [trained]."""

    tree: Pack
    weights: Tensor
    advantages: Tensor
    sampler: Tensor  # NaN where the sampler's log-prob is not comparable with ours.
    old: Tensor | None = None
    reference: Tensor | None = None


class Trainer:
    def __init__(self, model: ZeroModel, settings: Settings, micro_batch_tokens: int) -> None:
        self.model = model
        self.settings = settings
        self.micro_batch_tokens = micro_batch_tokens

    def begin_rl(self) -> None:
        """Anchors KL to the present weights, and forgets the warm-up's momentum."""
        self.model.reset_optimizer()
        if self.settings.kl.coef:
            self.model.keep_reference()

    def step(self, batch: Batch) -> dict[str, float]:
        is_rl = batch.objective == "policy"
        passes, parts = (self.settings.batch.passes, self.settings.batch.minibatches) if is_rl else (1, 1)
        updates = [self._micro_batches(part, is_rl) for part in _split(batch.examples, parts)]
        everything = [micro for update in updates for micro in update]
        if is_rl and self.settings.kl.coef:
            with self.model.as_reference():
                for micro in everything:
                    micro.reference = self._frozen_logprobs(micro.tree)
        if passes * len(updates) > 1:  # With one update, the old log-probs are the present ones.
            for micro in everything:
                micro.old = self._frozen_logprobs(micro.tree)

        sums = {name: torch.zeros((), device=self.model.device) for name in SUMS}
        norms = []
        for update in updates * passes:
            for micro in update:
                logprobs = self.model.logprobs(micro.tree)
                token_losses = self._policy_losses(micro, logprobs, sums) if is_rl else -logprobs
                loss = (token_losses * micro.weights).sum()
                self.model.accumulate(loss)
                sums["loss"] += loss.detach()
                sums["trained"] += (micro.weights > 0).sum()
                sums["computed"] += len(micro.tree.input_ids)
            norms.append(self.model.update(batch.lr))
        return self._report(sums, norms, passes, is_rl)

    def probe(self, ids: list[int]) -> list[float]:
        """The log-prob of each token of `ids` after the first."""
        tree = self.model.module.pack([Example(np.array(ids), prompt_length=1)])
        return self._frozen_logprobs(tree.to(self.model.device)).tolist()

    def _frozen_logprobs(self, tree: Pack) -> Tensor:
        with torch.no_grad():
            return self.model.logprobs(tree)

    def _policy_losses(self, micro: MicroBatch, logprobs: Tensor, sums: dict[str, Tensor]) -> Tensor:
        loss, kl = self.settings.loss, self.settings.kl
        old = logprobs.detach() if micro.old is None else micro.old
        is_real, is_comparable = micro.weights > 0, ~micro.sampler.isnan()
        sampler = torch.where(is_comparable, micro.sampler, old)
        token_losses, clipped = losses.clipped_policy_loss(
            logprobs, old, micro.advantages, clip=loss.clip, dual_clip=loss.dual_clip
        )
        if loss.importance_cap is not None:
            token_losses = token_losses * losses.importance_weights(old, sampler, cap=loss.importance_cap)
        if micro.reference is not None:
            penalty = losses.kl_penalty(logprobs, micro.reference, kl.estimator)
            token_losses = token_losses + kl.coef * penalty
            sums["kl"] += (penalty.detach() * is_real).sum()
        sums["clipped"] += (clipped & is_real).sum()
        sums["gap"] += (old - sampler).abs().sum()
        sums["compared"] += is_comparable.sum()
        return token_losses

    def _micro_batches(self, examples: Sequence[Example], is_rl: bool) -> list[MicroBatch]:
        lengths = torch.tensor([example.trained_tokens for example in examples])
        weights = losses.token_weights(lengths, self.settings.loss.aggregate if is_rl else "token_mean").tolist()
        if not self.settings.kl.coef:
            # Without KL, a reply with no advantage has no gradient, though it has counted in the weights above.
            # One always stays, so that the gap to the sampler is still measured.
            needed = [index for index, example in enumerate(examples) if example.advantage] or [0]
            examples, weights = [examples[index] for index in needed], [weights[index] for index in needed]
        plans = self.model.module.plan(examples, ranks=dist.get_world_size(), budget=self.micro_batch_tokens)
        return [
            self._micro_batch([examples[i] for i in indices] or [FILLER], [weights[i] for i in indices] or [0.0])
            for indices in plans[dist.get_rank()]
        ]

    def _micro_batch(self, examples: list[Example], weights: list[float]) -> MicroBatch:
        lengths = [example.trained_tokens for example in examples]
        sampler = [
            np.full(it.trained_tokens, np.nan) if it.sampler_logprobs is None else it.sampler_logprobs
            for it in examples
        ]
        columns = (
            np.repeat(weights, lengths),
            np.repeat([it.advantage for it in examples], lengths),
            np.concatenate(sampler),
        )
        weight, advantage, sampled = (torch.tensor(it, dtype=torch.float32, device=self.model.device) for it in columns)
        return MicroBatch(self.model.module.pack(examples).to(self.model.device), weight, advantage, sampled)

    def _report(self, sums: dict[str, Tensor], norms: list[float], passes: int, is_rl: bool) -> dict[str, float]:
        totals = torch.stack(list(sums.values()))
        dist.all_reduce(totals)
        total = dict(zip(sums, totals.tolist(), strict=True))
        report = {
            "loss": total["loss"] / len(norms),
            "grad_norm": sum(norms) / len(norms),
            "tokens_trained": total["trained"] / passes,
            "tokens_computed": total["computed"] / passes,
        }
        if not all(map(math.isfinite, report.values())):
            raise RunError("The loss or its gradient is not finite. Lower the learning rate, or check the rewards.")
        if is_rl:
            report["clip_fraction"] = total["clipped"] / total["trained"]
        if is_rl and self.settings.kl.coef:
            report["kl"] = total["kl"] / total["trained"]
        if total["compared"]:
            report["logprob_gap"] = total["gap"] / total["compared"]
        return report


def _split(examples: list[Example], parts: int) -> list[list[Example]]:
    """Runs of neighbours, so that groups mostly stay whole and keep sharing their prompts."""
    bounds = [len(examples) * part // parts for part in range(parts + 1)]
    return [examples[start:end] for start, end in pairwise(bounds) if start < end]
