"""docs/tasks.md explains these."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from raylrl import Settings


def _listed(value: Any) -> Any:
    """One value, or several with commas between, needs no brackets."""
    if isinstance(value, str):
        return [it.strip() for it in value.split(",")]
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


class PromptsSettings(Settings):
    reward: Annotated[list[str], BeforeValidator(_listed)] = []
    reward_weights: Annotated[list[float], BeforeValidator(_listed)] = []
    reward_timeout_s: PositiveFloat = 60
    rubric: str | None = None
    rubric_weight: float = 1.0
    tools: Annotated[list[str], BeforeValidator(_listed)] = []
    max_turns: PositiveInt = 8
    max_total_tokens: PositiveInt | None = None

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
