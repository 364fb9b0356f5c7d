"""The settings of `task=prompts`."""

from typing import Annotated, Self

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from raylrl import Settings
from raylrl.config.section import listed


class PromptsSettings(Settings):
    reward: Annotated[list[str], BeforeValidator(listed)] = []
    """./file.py:function or package.module:function, with TRL's or verl's signature. Commas part several."""
    reward_weights: Annotated[list[float], BeforeValidator(listed)] = []
    """One for each function. Unset: 1 for each."""
    reward_timeout_s: PositiveFloat = 60
    """For a group. The function's process is then killed."""
    rubric: str | None = None
    """What a good reply is like, in plain words, for the judge to score."""
    rubric_weight: float = 1.0
    """The weight of the judge's score, which is from 0 to 1."""
    tools: Annotated[list[str], BeforeValidator(listed)] = []
    """Functions that the policy may call, named as in reward."""
    max_turns: PositiveInt = 8
    """With tools: the most turns in a trajectory."""
    max_total_tokens: PositiveInt | None = None
    """With tools: the most tokens in its turns and results together."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.reward_weights and len(self.reward_weights) != len(self.reward):
            raise ValueError(f"reward_weights has {len(self.reward_weights)} weights for {len(self.reward)} functions")
        names = [it.rpartition(":")[2] for it in self.reward] + ["rubric"] * bool(self.rubric)
        if twice := next((it for it in names if names.count(it) > 1), None):
            raise ValueError(f"each reward is logged by its name, and two are named {twice}")
        if self.rubric and not self.has_model("judge"):
            raise ValueError("a rubric needs a judge. Set models.judge.url or models.judge.path")
        return self

    def named_functions(self) -> dict[str, str]:
        return dict.fromkeys(self.reward, "reward") | dict.fromkeys(self.tools, "tools") | super().named_functions()
