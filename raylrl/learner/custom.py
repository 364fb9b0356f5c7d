"""A user's own loss and advantage. Each asks by name for what it needs, and what it returns is checked."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from raylrl.config.settings import Settings
from raylrl.errors import UsageError
from raylrl.tasks.user_code import Keywords, UserFunction, users_traceback

LOSS_TENSORS = ("logprobs", "old_logprobs", "ratios", "advantages", "sampler_logprobs", "entropies")


class _Custom:
    def __init__(self, key: str, function: UserFunction) -> None:
        self._role, self._function = f"{key}, {function.name},", function.load()
        self._keywords = Keywords.of(self._function)

    def asks_for(self, name: str) -> bool:
        return name in self._keywords.named

    def _call(self, offered: Mapping[str, Any]) -> Any:
        if unknown := [it for it in self._keywords.required if it not in offered]:
            raise UsageError(f"{self._role} asks for {unknown[0]}. It can have: {', '.join(offered)}.")
        try:
            return self._function(**self._keywords.taken_from(offered))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise UsageError(f"{self._role} failed:\n{users_traceback(error)}") from None

    def _one_each(self, result: Any, like: Tensor, unit: str) -> Tensor:
        if not isinstance(result, Tensor) or result.shape != like.shape:
            found = f"the shape {list(result.shape)}" if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise UsageError(f"{self._role} returned {found}; expected a tensor with a value for each {unit}.")
        return result


class CustomAdvantage(_Custom):
    def __init__(self, function: UserFunction, settings: Settings) -> None:
        super().__init__("advantage.custom", function)
        self._settings = settings.advantage.model_dump(exclude={"custom"})

    def __call__(self, rewards: Tensor, lengths: Tensor) -> Tensor:
        """One group's advantages. Each tensor is [replies]."""
        result = self._one_each(
            self._call({"rewards": rewards, "lengths": lengths, **self._settings}), rewards, "reply"
        )
        if result.isfinite().all():
            return result
        if rewards.min() == rewards.max():  # As when a spread of zero, or of one reply, is divided by.
            return torch.zeros_like(rewards)
        raise UsageError(f"{self._role} gave {result.tolist()} for the rewards {rewards.tolist()}.")

    def try_out(self) -> None:
        self(torch.tensor([0.0, 1.0, 0.5], dtype=torch.float64), torch.tensor([2, 3, 1]))


class CustomLoss(_Custom):
    """It takes over the KL penalty if it names `reference_logprobs`, and the correction if `sampler_logprobs`."""

    def __init__(self, function: UserFunction, settings: Settings) -> None:
        super().__init__("loss.custom", function)
        loss = settings.loss
        self._settings = {"clip": loss.clip, "clip_high": loss.clip_high or loss.clip, "dual_clip": loss.dual_clip}
        if self.asks_for("reference_logprobs") and (not settings.kl.coef or settings.kl.in_reward):
            raise UsageError(f"{self._role} asks for reference_logprobs. Set kl.coef above 0, and kl.in_reward=false.")

    def __call__(self, **offered: Any) -> tuple[Tensor, Tensor]:
        """Each token's loss, and where it was clipped. Every tensor is [tokens]."""
        result, logprobs = self._call(offered | self._settings), offered["logprobs"]
        losses, clipped = result if isinstance(result, tuple) and len(result) == 2 else (result, logprobs.isnan())
        if not self._one_each(losses, logprobs, "token, as raylrl sums them over the whole batch").requires_grad:
            raise UsageError(f"{self._role} returned a loss that does not depend on logprobs, so it has no gradient.")
        return losses, self._one_each(clipped, logprobs, "token")

    def try_out(self) -> None:
        tensors = {name: torch.full([5], 0.5, requires_grad=True) for name in (*LOSS_TENSORS, "reference_logprobs")}
        constant = {name: it.detach() for name, it in tensors.items() if name.endswith(("_logprobs", "advantages"))}
        self(**tensors | constant, lengths=[2, 3], kl_coef=0.1)
