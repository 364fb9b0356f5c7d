"""One learner rank's part of a training step. Each rank sees the whole batch, and computes its own share."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.algos import losses, ppo
from raylrl.config.settings import Settings, WarmupSettings
from raylrl.learner.custom import CustomLoss
from raylrl.learner.expert_load import ExpertLoad
from raylrl.learner.micro_batches import MetricSums, MicroBatch, by_example, share_of_rank
from raylrl.learner.packing import Pack
from raylrl.learner.policy_model import PolicyModel, Prediction
from raylrl.records import Batch, Example, ForwardOutput, derive_seed


class Trainer:
    """SFT and RL steps. The advantages come with the batch, and `_policy_losses` chooses the loss."""

    def __init__(
        self, model: PolicyModel, settings: Settings, micro_batch_tokens: int, custom: CustomLoss | None = None
    ) -> None:
        self.model = model
        self.settings = settings
        self.micro_batch_tokens = micro_batch_tokens
        self._custom = custom
        self._kl_in_loss = bool(settings.kl.coef) and not settings.kl.in_reward
        self._sums = MetricSums(model.device)
        self._expert_load = ExpertLoad(model.module.model, model.module.architecture, model.device)

    def reset_optimizer_and_reference(self) -> None:
        """Anchors KL to the present weights, and forgets the last stage's momentum."""
        self.model.reset_optimizer()
        if self.settings.kl.coef:
            self.model.keep_reference()

    def step(self, batch: Batch) -> dict[str, float]:
        self._sums = MetricSums(self.model.device)
        return {"sft": self._sft_step, "weighted_sft": self._sft_step, "rl": self._rl_step}[batch.kind](batch)

    def probe(self, ids: list[int]) -> list[float]:
        """The log-prob of each token of `ids` after the first."""
        pack = self.model.module.pack([Example(np.array(ids), prompt_length=1)])
        return self._frozen_logprobs(pack.to(self.model.device)).tolist()

    @torch.no_grad()
    def compute_logprobs(self, examples: list[Example], minibatches: int, with_reference: bool) -> list[ForwardOutput]:
        """Packed as the step will be, so that the log-probs round alike and its first update has ratios of 1."""
        ranges = _minibatch_ranges(len(examples), minibatches)
        micro_batches = [
            micro for minibatch in ranges for micro in self._micro_batches(examples, minibatch, "token_mean")
        ]
        if with_reference:
            self._add_references(micro_batches)
        outputs = []
        for micro in micro_batches:
            logprobs, _, values = self.model.predict(micro.pack)
            rows = (
                torch.zeros_like(logprobs) if it is None else it for it in (logprobs, micro.reference_logprobs, values)
            )
            outputs.append(torch.stack(list(rows)))
        return [ForwardOutput(*it) for it in by_example(micro_batches, outputs, examples)]

    def _sft_step(self, batch: Batch) -> dict[str, float]:
        is_warmup = batch.kind == "sft" and self.settings.algo != "sft"
        warmup = self.settings.warmup if is_warmup else WarmupSettings()  # No dropout, and the model's own clip.
        torch.manual_seed(derive_seed(self.settings.seed, "dropout", batch.step, dist.get_rank()))
        with self.model.adapter_dropout(warmup.lora_dropout):
            for micro in self._micro_batches(batch.examples, range(len(batch.examples)), "token_mean"):
                logprobs, _, values = self.model.predict(micro.pack)
                # ZeRO expects a gradient for every parameter, so an idle value head gets one of zero.
                token_losses = -logprobs * (micro.advantages if batch.kind == "weighted_sft" else 1)
                self._accumulate(micro, micro.weights * (token_losses if values is None else 0 * values + token_losses))
        norm = self.model.update(batch.lr, warmup.max_grad_norm)
        return self._metrics(self._sums.over_ranks(), [norm], passes=1)

    def _rl_step(self, batch: Batch) -> dict[str, float]:
        settings, examples = self.settings, batch.examples
        kl_coef = settings.kl.coef if batch.kl_coef is None else batch.kl_coef
        ranges = _minibatch_ranges(len(examples), settings.batch.minibatches)
        updates = [
            self._micro_batches(examples, it, settings.loss.aggregate, self._needed(examples, it)) for it in ranges
        ]
        self._prepare([micro for update in updates for micro in update], examples)
        norms = []
        for update in updates * settings.batch.passes:
            for micro in update:
                self._accumulate(micro, self._losses(micro, kl_coef))
            norms.append(self.model.update(batch.lr))
        total = self._sums.over_ranks()
        metrics = self._metrics(total, norms, settings.batch.passes) | self._rl_metrics(total, len(examples))
        return metrics | self._expert_load.take_metrics()

    def _needed(self, examples: list[Example], minibatch: range) -> Sequence[int]:
        """Skips replies with zero advantage unless the loss gives them a gradient. One always stays, for metrics."""
        if self._kl_in_loss or self.settings.loss.entropy_coef or self._custom or examples[0].has_token_advantages:
            return minibatch
        needed = [it for it in minibatch if examples[it].advantage or examples[it].teacher_advantages is not None]
        return needed or minibatch[:1]

    def _prepare(self, micro_batches: list[MicroBatch], examples: list[Example]) -> None:
        """The passes that come before any update."""
        if self._kl_in_loss:
            self._add_references(micro_batches)
        updates = self.settings.batch.passes * min(self.settings.batch.minibatches, len(examples))
        # With one update, the old log-probs are the present ones. Per-token advantages come with their own.
        needs_old = not examples[0].has_token_advantages
        needs_replay = any(example.needs_replay for example in examples)  # Of the whole batch, to keep ranks in step.
        if updates > 1 and (needs_old or needs_replay):
            for micro in micro_batches:
                with torch.no_grad():
                    logprobs = self._predict(micro).logprobs
                if needs_old:
                    micro.old_logprobs = logprobs

    def _predict(self, micro: MicroBatch) -> Prediction:
        """The first call for a micro-batch must come before any update, as it also replays truncated sampling.

        That takes out of the sampler's log-probs what truncation adds to the learner's. What then lies between the old
        log-probs and the sampler's is the log of the importance weight, as it is with plain sampling.
        """
        replay, micro.replay = micro.replay, None
        predicted = self.model.predict(replace(micro.pack, replay=replay))
        if replay:
            assert replay.logprobs is not None
            added_by_truncation = replay.logprobs - predicted.logprobs.detach()
            micro.sampler_logprobs = micro.sampler_logprobs - added_by_truncation
            micro.is_cut_off = replay.is_cut_off
        return predicted

    def _add_references(self, micro_batches: list[MicroBatch]) -> None:
        with self.model.as_reference():
            for micro in micro_batches:
                micro.reference_logprobs = self._frozen_logprobs(micro.pack)

    def _frozen_logprobs(self, pack: Pack) -> Tensor:
        with torch.no_grad():
            return self.model.predict(pack).logprobs

    def _losses(self, micro: MicroBatch, kl_coef: float) -> Tensor:
        """Each token's loss, weighted so that they sum to the update's. Under PPO, that includes the value loss."""
        with nullcontext() if micro.is_filler else self._expert_load.counting():
            predicted, settings = self._predict(micro), self.settings.ppo
        policy_losses = self._policy_losses(micro, predicted, kl_coef)
        if predicted.values is None:
            return policy_losses
        assert not (micro.old_logprobs is None or micro.old_values is None or micro.returns is None)
        value_losses = ppo.clipped_value_loss(
            predicted.values, micro.old_values, micro.returns, clip=settings.value_clip
        )
        ratios = losses.ratio(predicted.logprobs.detach(), micro.old_logprobs)
        is_runaway = ppo.runaway_tokens(ratios, micro.lengths, settings.max_ratio or torch.inf)
        # The metric `skipped` is the share of tokens whose ratio ran beyond `ppo.max_ratio`.
        self._sums.add(micro, value_loss=value_losses, value=micro.old_values, skipped=is_runaway)
        return (policy_losses + micro.weights * settings.value_coef * value_losses) * ~is_runaway

    def _policy_losses(self, micro: MicroBatch, predicted: Prediction, kl_coef: float) -> Tensor:
        """An objective gives each token's loss, and whether it was clipped. Importance weights, KL and entropy follow.

        To add one, add its branch here and its name to `LossSettings.objective` in `raylrl.config.settings`, and
        regenerate docs/settings.md. If it has a gradient at zero advantage, exempt it in `_needed`.

        To log a per-token value, pass it to `self._sums.add` for every micro-batch, and in `_rl_metrics` divide its
        total by `total["trained"]`, the tokens that got a loss.
        """
        loss, logprobs = self.settings.loss, predicted.logprobs
        old = logprobs.detach() if micro.old_logprobs is None else micro.old_logprobs
        has_sampler_logprob = ~micro.sampler_logprobs.isnan()
        sampler = torch.where(has_sampler_logprob, micro.sampler_logprobs, old)
        ratios, clip_high = losses.policy_ratios(logprobs, old, micro.lengths, loss.ratio), loss.clip_high or loss.clip
        if custom := self._custom:
            others = {"old_logprobs": old, "sampler_logprobs": sampler, "reference_logprobs": micro.reference_logprobs}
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
        low, high = loss.importance_band or (0, math.inf)
        is_masked = losses.outside_band(old, sampler, low=low, high=high)
        if loss.importance_cap is not None and not (custom and custom.asks_for("sampler_logprobs")):
            token_losses = token_losses * losses.importance_weights(old, sampler, cap=loss.importance_cap)
            if micro.is_cut_off is not None:  # The weight of a token that could no longer be drawn is zero.
                is_masked |= micro.is_cut_off & has_sampler_logprob
        is_capped = losses.outside_band(old, sampler, low=0, high=loss.importance_cap or math.inf) & ~is_masked
        token_losses = token_losses * ~is_masked
        self._sums.add(micro, importance_capped=is_capped, importance_masked=is_masked)
        if self._kl_in_loss:
            assert micro.reference_logprobs is not None
            penalty = losses.kl_penalty(logprobs, micro.reference_logprobs, self.settings.kl.estimator)
            if not (custom and custom.asks_for("reference_logprobs")):
                token_losses = token_losses + kl_coef * penalty
            self._sums.add(micro, kl=penalty)
        self._sums.add(micro, clipped=clipped, sampler_gap=(old - sampler).abs(), sampled=has_sampler_logprob)
        self._sums.add(micro, entropy=predicted.entropies)
        bonus = loss.entropy_coef * micro.mean_weight * predicted.entropies if loss.entropy_coef else 0.0
        return micro.weights * token_losses - bonus

    def _accumulate(self, micro: MicroBatch, weighted: Tensor) -> None:
        self.model.accumulate(weighted.sum())
        self._sums.add(
            micro, loss=weighted, trained=torch.ones_like(weighted), computed=torch.ones_like(micro.pack.input_ids)
        )

    def _micro_batches(
        self,
        examples: list[Example],
        minibatch: range,
        aggregate: losses.Aggregate,
        needed: Sequence[int] | None = None,
    ) -> list[MicroBatch]:
        return share_of_rank(self.model, examples, minibatch, needed or minibatch, aggregate, self.micro_batch_tokens)

    def _metrics(self, total: dict[str, float], norms: list[float], passes: int) -> dict[str, float]:
        tokens = {"tokens_trained": total["trained"] / passes, "tokens_computed": total["computed"] / passes}
        return {"loss": total["loss"] / len(norms), **update_metrics(norms), **tokens}

    def _rl_metrics(self, total: dict[str, float], replies: int) -> dict[str, float]:
        """`total` has each name that `self._sums.add` was given, summed over the step's tokens on all ranks."""
        metrics = {"clip_fraction": total["clipped"] / total["trained"], "entropy": total["entropy"] / total["trained"]}
        if "kl" in total:
            metrics["kl"] = total["kl"] / total["trained"]
            metrics["kl_per_reply"] = total["kl"] / (replies * self.settings.batch.passes)
        metrics |= {
            name: total[name] / total["trained"] for name in ("value_loss", "value", "skipped") if name in total
        }
        if total["sampled"]:
            metrics["logprob_gap"] = total["sampler_gap"] / total["sampled"]
            metrics |= {name: total[name] / total["sampled"] for name in ("importance_capped", "importance_masked")}
        return metrics


def update_metrics(norms: list[float]) -> dict[str, float]:
    return {"grad_norm": sum(norms) / len(norms), "nonfinite_updates": sum(not math.isfinite(it) for it in norms)}


def _minibatch_ranges(count: int, parts: int) -> list[range]:
    """Runs of neighbours, so that groups mostly stay whole and keep sharing their prompts."""
    bounds = [count * part // parts for part in range(parts + 1)]
    return [range(start, end) for start, end in pairwise(bounds) if start < end]
