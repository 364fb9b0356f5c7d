"""Calls a reward function as TRL or verl would. This runs in a process that can be killed."""

import copy
import inspect
import math
from collections.abc import Awaitable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from raylrl import Keywords, Message, Row, UsageError, UserFunction
from raylrl.tasks.prompts.rows import ground_truth

FROM_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
FROM_VERL = ("solution_str", "data_source", "ground_truth", "extra_info")


@dataclass(frozen=True)
class Written:
    """One reply, with any turns before it."""

    messages: list[Message]
    text: str
    token_ids: list[int]
    version: int


@dataclass
class Score:
    value: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RewardFunction:
    function: UserFunction
    steps: int | None = None

    @property
    def __name__(self) -> str:
        return self.function.name

    def keywords(self) -> Keywords:
        keywords = Keywords.of(self.function.load())
        if not keywords.takes_any and not {"completions", "completion_ids", "environments", "solution_str"} & set(
            keywords.named
        ):
            raise UsageError(
                f"The reward {self.__name__} must take `completions`, as in TRL, or `solution_str`, as in verl. "
                "If it makes a reward function, call it in a file of your own, and name the result."
            )
        return keywords

    def __call__(self, row: Row, group: list[Written], **further: Any) -> Any:
        """The scores, or something to await for them. A plain function runs outside any loop, so it may start one."""
        keywords, scores = self.keywords(), [Score() for _ in group]
        if is_verls(keywords):
            offers, absent = [_verl_offer(row, it) for it in group], {}
        else:
            offers = [self._trl_offer(row, group, scores) | further]
            absent = {name: [None] * len(group) for name in keywords.required}
        results = [self.function.load()(**absent | keywords.taken_from(it)) for it in offers]

        def finish(results: list[Any]) -> list[Score]:
            for score, value in zip(
                scores, results if is_verls(keywords) else self._each(results[0], group), strict=True
            ):
                self._enter(score, value)
            return scores

        async def awaited(results: list[Awaitable[Any]]) -> list[Score]:
            return finish([await it for it in results])

        return awaited(results) if inspect.isawaitable(results[0]) else finish(results)

    def _trl_offer(self, row: Row, group: list[Written], scores: list[Score]) -> dict[str, Any]:
        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=False):
                score.info[column] = value

        def log_metric(name: str, value: float) -> None:
            for score in scores:
                score.metrics[name] = float(value)

        columns = {name: [copy.deepcopy(value) for _ in group] for name, value in row.items()}
        is_text = isinstance(row["prompt"], str)
        completions = [it.text if is_text else it.messages for it in group]
        state = SimpleNamespace(global_step=min(it.version for it in group), max_steps=self.steps)
        ours = columns.pop("prompt"), completions, [it.token_ids for it in group], state, log_extra, log_metric
        return columns | dict(zip(FROM_TRL, ours, strict=True))

    def _each(self, result: Any, group: list[Written]) -> list[Any]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(group):
            expected = f"a list with a number or None for each of {len(group)} completions"
            raise UsageError(f"The reward {self.__name__} returned {result!r:.80}; expected {expected}")
        return list(values)

    def _enter(self, score: Score, value: Any) -> None:
        if isinstance(value, dict) and "score" in value:
            for name, it in value.items():
                if name != "score":
                    (score.metrics if _is_number(it) else score.info)[f"{self.__name__}/{name}"] = it
            value = value["score"]
        if value is not None and not hasattr(value, "__float__"):
            raise UsageError(f"The reward {self.__name__} gave {value!r:.80}; expected a number or None")
        score.value = None if value is None or math.isnan(value) else float(value)


def is_verls(keywords: Keywords) -> bool:
    return "solution_str" in keywords.named


def _verl_offer(row: Row, written: Written) -> dict[str, Any]:
    values = written.text, row.get("data_source"), ground_truth(row), dict(row.get("extra_info") or {})
    return dict(zip(FROM_VERL, values, strict=True))


def _is_number(value: Any) -> bool:
    """numpy's text has `__float__` too."""
    return hasattr(value, "__float__") and not isinstance(value, str | bytes) and not getattr(value, "shape", ())
