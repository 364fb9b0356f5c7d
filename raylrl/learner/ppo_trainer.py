"""The steps of REINFORCE++ and PPO. Their advantages depend on each token's KL and value, so they are computed here."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from raylrl.algos import losses, ppo
from raylrl.learner.micro_batches import MicroBatch, sum_by_example
from raylrl.learner.trainer import Trainer
from raylrl.records import Example


class ReturnTrainer(Trainer):
    """A token's advantage is its return, less its value if there is a value head, whitened over the step."""

    advantages: list[float]
    """For each example of the last step, the mean over its tokens."""

    def _needed(self, examples: list[Example], part: range) -> Sequence[int]:
        return part

    def _prepare(self, everything: list[MicroBatch], examples: list[Example], kl_coef: float) -> None:
        if self.settings.kl.coef:
            self._add_references(everything)
        raw = [self._raw_advantages(micro, examples, kl_coef) for micro in everything]
        moments = torch.zeros(3, dtype=torch.float64, device=self.model.device)
        for micro, advantages in zip(everything, raw, strict=True):
            moments += ppo.moments(advantages) if micro.places else 0
        dist.all_reduce(moments)
        for micro, advantages in zip(everything, raw, strict=True):
            micro.advantages = ppo.whitened(advantages, moments)
        sums = sum_by_example(everything, [micro.advantages for micro in everything], len(examples))
        self.advantages = [total / example.trained_tokens for total, example in zip(sums, examples, strict=True)]

    @torch.no_grad()
    def _raw_advantages(self, micro: MicroBatch, examples: list[Example], kl_coef: float) -> Tensor:
        """Also keeps the old log-probs and values, and the returns."""
        settings = self.settings
        micro.old, _, values = self.model.predict(micro.tree)
        lam = 1.0 if values is None else settings.ppo.lam
        values = torch.zeros_like(micro.old) if values is None else values
        kl = torch.zeros_like(values)
        if settings.kl.coef and settings.kl.in_reward:
            kl = self._kl(micro, micro.old)
            self._tally.add(micro, kl=kl * settings.batch.passes)  # The figures are means over the passes.
        scores = [examples[place].reward for place in micro.places] or [0.0]
        rewards = [ppo.token_rewards(*it, kl_coef) for it in zip(scores, kl.split(micro.lengths), strict=True)]
        by_reply = ppo.generalized_advantages(rewards, values.split(micro.lengths), gamma=settings.ppo.gamma, lam=lam)
        advantages = torch.cat(by_reply)
        micro.old_values, micro.returns = values, advantages + values
        return advantages


class PpoTrainer(ReturnTrainer):
    def _losses(self, micro: MicroBatch, kl_coef: float) -> Tensor:
        settings = self.settings.ppo
        logprobs, _, values = predicted = self.model.predict(micro.tree)
        assert not (values is None or micro.old is None or micro.old_values is None or micro.returns is None)
        value_losses = ppo.clipped_value_loss(values, micro.old_values, micro.returns, clip=settings.value_clip)
        ratios = losses.ratio(logprobs.detach(), micro.old)
        skipped = ppo.runaway_tokens(ratios, micro.lengths, settings.max_ratio or torch.inf)
        self._tally.add(micro, value_loss=value_losses, value=micro.old_values, skipped=skipped)
        policy_losses = self._policy_losses(micro, predicted, kl_coef)
        return (policy_losses + micro.weights * settings.value_coef * value_losses) * ~skipped

    def _rl_figures(self, total: dict[str, float], replies: int) -> dict[str, float]:
        means = {name: total[name] / total["trained"] for name in ("value_loss", "value", "skipped")}
        return super()._rl_figures(total, replies) | means
