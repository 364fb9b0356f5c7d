"""One learner rank's part of a training step. Each rank sees the whole batch, and computes its own share."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.algos import losses
from raylrl.config.settings import Settings
from raylrl.learner.custom import CustomLoss
from raylrl.learner.micro_batches import MicroBatch, Tally, share_of_rank, sum_by_example
from raylrl.learner.packing import Pack
from raylrl.learner.policy_model import PolicyModel, Prediction
from raylrl.records import Batch, Example, derive_seed


class Trainer:
    """SFT, and the policy loss for advantages that the driver has computed."""

    def __init__(
        self, model: PolicyModel, settings: Settings, micro_batch_tokens: int, custom: CustomLoss | None = None
    ) -> None:
        self.model = model
        self.settings = settings
        self.micro_batch_tokens = micro_batch_tokens
        self._custom = custom
        self._kl_in_loss = bool(settings.kl.coef) and not settings.kl.in_reward
        self._tally = Tally(model.device)

    def begin_rl(self) -> None:
        """Anchors KL to the present weights, and forgets the warm-up's momentum."""
        self.model.reset_optimizer()
        if self.settings.kl.coef:
            self.model.keep_reference()

    def step(self, batch: Batch) -> dict[str, float]:
        self._tally = Tally(self.model.device)
        return self._imitate(batch) if batch.objective == "sft" else self._reinforce(batch)

    def probe(self, ids: list[int]) -> list[float]:
        """The log-prob of each token of `ids` after the first."""
        tree = self.model.module.pack([Example(np.array(ids), prompt_length=1)])
        return self._frozen_logprobs(tree.to(self.model.device)).tolist()

    def reply_kl(self, examples: list[Example]) -> list[float]:
        """Each example's KL to the reference, summed over its tokens."""
        everything = self._micro_batches(examples, range(len(examples)), "token_mean")
        self._add_references(everything)
        sums = [self._kl(micro, self._frozen_logprobs(micro.tree)) for micro in everything]
        return sum_by_example(everything, sums, len(examples))

    def _imitate(self, batch: Batch) -> dict[str, float]:
        warmup = self.settings.warmup
        torch.manual_seed(derive_seed(self.settings.seed, "dropout", batch.step, dist.get_rank()))
        with self.model.adapter_dropout(warmup.lora_dropout):
            for micro in self._micro_batches(batch.examples, range(len(batch.examples)), "token_mean"):
                logprobs, _, values = self.model.predict(micro.tree)
                # ZeRO expects a gradient for every parameter, so an idle value head gets one of zero.
                self._accumulate(micro, micro.weights * (-logprobs if values is None else 0 * values - logprobs))
        norm = self.model.update(batch.lr, warmup.max_grad_norm)
        return self._figures(self._tally.over_ranks(), [norm], passes=1)

    def _reinforce(self, batch: Batch) -> dict[str, float]:
        settings, examples = self.settings, batch.examples
        kl_coef = settings.kl.coef if batch.kl_coef is None else batch.kl_coef
        parts = _split(len(examples), settings.batch.minibatches)
        updates = [
            self._micro_batches(examples, it, settings.loss.aggregate, self._needed(examples, it)) for it in parts
        ]
        self._prepare([micro for update in updates for micro in update], examples, kl_coef)
        norms = []
        for update in updates * settings.batch.passes:
            for micro in update:
                self._accumulate(micro, self._losses(micro, kl_coef))
            norms.append(self.model.update(batch.lr))
        total = self._tally.over_ranks()
        return self._figures(total, norms, settings.batch.passes) | self._rl_figures(total, len(examples))

    def _needed(self, examples: list[Example], part: range) -> Sequence[int]:
        """Without KL or entropy in the loss, a reply with no advantage has no gradient. One stays, for logprob_gap."""
        if self._kl_in_loss or self.settings.loss.entropy_coef or self._custom:
            return part
        return [place for place in part if examples[place].advantage] or part[:1]

    def _prepare(self, everything: list[MicroBatch], examples: list[Example], kl_coef: float) -> None:
        """The passes that come before any update."""
        if self._kl_in_loss:
            self._add_references(everything)
        if self.settings.batch.passes * min(self.settings.batch.minibatches, len(examples)) > 1:
            for micro in everything:  # With one update, the old log-probs are the present ones.
                micro.old = self._frozen_logprobs(micro.tree)

    def _add_references(self, everything: list[MicroBatch]) -> None:
        with self.model.as_reference():
            for micro in everything:
                micro.reference = self._frozen_logprobs(micro.tree)

    def _frozen_logprobs(self, tree: Pack) -> Tensor:
        with torch.no_grad():
            return self.model.predict(tree).logprobs

    def _kl(self, micro: MicroBatch, logprobs: Tensor) -> Tensor:
        assert micro.reference is not None
        return losses.kl_penalty(logprobs, micro.reference, self.settings.kl.estimator)

    def _losses(self, micro: MicroBatch, kl_coef: float) -> Tensor:
        """Each token's, weighted so that they sum to the update's loss."""
        return self._policy_losses(micro, self.model.predict(micro.tree), kl_coef)

    def _policy_losses(self, micro: MicroBatch, predicted: Prediction, kl_coef: float) -> Tensor:
        loss, logprobs = self.settings.loss, predicted.logprobs
        old = logprobs.detach() if micro.old is None else micro.old
        is_comparable = ~micro.sampler.isnan()
        sampler = torch.where(is_comparable, micro.sampler, old)
        ratios, clip_high = losses.policy_ratios(logprobs, old, micro.lengths, loss.ratio), loss.clip_high or loss.clip
        if custom := self._custom:
            others = {"old_logprobs": old, "sampler_logprobs": sampler, "reference_logprobs": micro.reference}
            token_losses, clipped = custom(
                logprobs=logprobs,
                ratios=ratios,
                advantages=micro.advantages,
                entropies=predicted.entropies,
                lengths=micro.lengths,
                kl_coef=kl_coef,
                **others,
            )
        elif loss.objective == "cispo":
            token_losses, clipped = losses.cispo_loss(logprobs, ratios, micro.advantages, clip_high=clip_high)
        else:
            token_losses, clipped = losses.clipped_policy_loss(
                ratios, micro.advantages, clip=loss.clip, clip_high=clip_high, dual_clip=loss.dual_clip
            )
        if loss.importance_cap is not None and not (custom and custom.asks_for("sampler_logprobs")):
            token_losses = token_losses * losses.importance_weights(old, sampler, cap=loss.importance_cap)
        if self._kl_in_loss:
            penalty = self._kl(micro, logprobs)
            if not (custom and custom.asks_for("reference_logprobs")):
                token_losses = token_losses + kl_coef * penalty
            self._tally.add(micro, kl=penalty)
        self._tally.add(micro, clipped=clipped, gap=(old - sampler).abs(), compared=is_comparable)
        self._tally.add(micro, entropy=predicted.entropies)
        bonus = loss.entropy_coef * micro.mean_weight * predicted.entropies if loss.entropy_coef else 0.0
        return micro.weights * token_losses - bonus

    def _accumulate(self, micro: MicroBatch, weighted: Tensor) -> None:
        self.model.accumulate(weighted.sum())
        self._tally.add(
            micro, loss=weighted, trained=torch.ones_like(weighted), computed=torch.ones_like(micro.tree.input_ids)
        )

    def _micro_batches(
        self, examples: list[Example], part: range, aggregate: losses.Aggregate, needed: Sequence[int] | None = None
    ) -> list[MicroBatch]:
        return share_of_rank(self.model, examples, part, needed or part, aggregate, self.micro_batch_tokens)

    def _figures(self, total: dict[str, float], norms: list[float], passes: int) -> dict[str, float]:
        tokens = {"tokens_trained": total["trained"] / passes, "tokens_computed": total["computed"] / passes}
        return {"loss": total["loss"] / len(norms), **update_figures(norms), **tokens}

    def _rl_figures(self, total: dict[str, float], replies: int) -> dict[str, float]:
        figures = {"clip_fraction": total["clipped"] / total["trained"], "entropy": total["entropy"] / total["trained"]}
        if "kl" in total:
            figures["kl"] = total["kl"] / total["trained"]
            figures["kl_per_reply"] = total["kl"] / (replies * self.settings.batch.passes)
        if total["compared"]:
            figures["logprob_gap"] = total["gap"] / total["compared"]
        return figures


def update_figures(norms: list[float]) -> dict[str, float]:
    return {"grad_norm": sum(norms) / len(norms), "nonfinite_updates": sum(not math.isfinite(it) for it in norms)}


def _split(count: int, parts: int) -> list[range]:
    """Runs of neighbours, so that groups mostly stay whole and keep sharing their prompts."""
    bounds = [count * part // parts for part in range(parts + 1)]
    return [range(start, end) for start, end in pairwise(bounds) if start < end]
