"""Settings that have no effect as things stand, and which of their own the built-in tasks do not read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Unread:
    """Settings that have no effect as things stand. A key stands for all that lies under it."""

    keys: Sequence[str]
    refusal: str | None = None
    """Why, and what to set. None if nobody would expect an effect, as of a reward under SFT. Those are only listed."""
    causes: Sequence[str] = ()
    """The settings that make it so. A word that sets one switches off a file's `keys`, which are then only listed."""

    def under(self, prefix: str) -> "Unread":
        """With its keys and causes as those of one section, such as `models.judge`, but for `profile`."""
        keys = [f"{prefix}.{key}" for key in self.keys]
        causes = [cause if cause == "profile" else f"{prefix}.{cause}" for cause in self.causes]
        return Unread(keys, self.refusal, causes)


def keys_of(section: str, names: str) -> list[str]:
    """`keys_of("kl", "coef target")` is `["kl.coef", "kl.target"]`."""
    return [f"{section}.{name}" for name in names.split()]


def _environment(settings: Any, command: str) -> Iterator[Unread]:
    if settings.is_offline:
        yield Unread(["reward", "reward_weights", "reward_timeout_s", "rubric", "rubric_weight"])
    elif not settings.rubric:
        yield Unread(["rubric_weight"], "there is no rubric. Set rubric, or weigh with reward_weights.", ["rubric"])


def _prompts(settings: Any, command: str) -> Iterator[Unread]:
    yield from _environment(settings, command)
    limits = ["max_turns", "max_total_tokens"]
    if settings.is_offline:
        yield Unread(limits)
    elif not settings.tools:
        refusal = "with no tools, a reply is one turn. Set tools, or models.policy.sampling.max_tokens."
        yield Unread(limits, refusal, ["tools"])


def _learn2ask(settings: Any, command: str) -> Iterator[Unread]:
    yield Unread(["system_prompt"], "each prompt of task=learn2ask has its own. Replace it with prompts.policy=FILE.")
    if settings.train_mode != "Ra+Rs":
        yield Unread(["fusion_mode"])  # An ablation crosses the two modes.
    if settings.train_mode == "Ra":
        yield Unread(["prompts.stop_rule"], "with train_mode=Ra the policy never stops. Leave it out.", ["train_mode"])
    yield from _without_a_judge(["prompts.judge", "prompts.extraction", "extraction"], settings, command)


def _rlaif(settings: Any, command: str) -> Iterator[Unread]:
    yield from _without_a_judge(["votes", "prompts.question"], settings, command)
    if settings.target_of("judge") != "policy":
        refusal = "it stands in only for a judge that is the policy. Set it for models.judge."
        yield Unread(keys_of("models.frozen_judge", "path url alias"), refusal, ["models.judge"])
        yield Unread(["models.frozen_judge"])


def _without_a_judge(keys: list[str], settings: Any, command: str) -> Iterator[Unread]:
    if settings.has_model("judge"):
        return
    refusal = "there is no LLM judge. Set models.judge.url or models.judge.path."
    calls_none = settings.is_offline or command == "rows"
    yield Unread(keys, None if calls_none else refusal, ["models.judge", "profile"])


def _writing(settings: Any, command: str) -> Iterator[Unread]:
    if settings.turns == 1:
        keys = ["discount", "early_termination_threshold"]
        yield Unread(keys, "the agents have one turn. Set turns to 2 or more.", ["turns"])
    if not settings.baselines:
        yield Unread(keys_of("models", "single untrained_0 untrained_1"))


def _code(settings: Any, command: str) -> Iterator[Unread]:
    if not settings.repairs:
        refusal = None if command == "score" else "a program gets no repair. Set repairs to 1 or more."
        yield Unread(["repair_discount", "prompts.repair"], refusal, ["repairs"])


UNREAD_BY_TASK: dict[str, Callable[[Any, str], Iterator[Unread]]] = {
    "prompts": _prompts,
    "environment": _environment,
    "learn2ask": _learn2ask,
    "rlaif": _rlaif,
    "tldr": _writing,
    "arxiv": _writing,
    "code": _code,
}
