"""Calls a user's reward function as TRL or verl would. This usually runs in another process, which can be killed.

A function with TRL's signature is called once for a group of replies, and returns a list of scores. A function with
verl's signature is called once for each reply.

A *reply* is one rollout, which may have several turns. Its `Transcript` is all that came after the opening prompt: the
model's turns and any messages from tools or an environment. It has those as messages, as text and as token ids.

A `Keywords` lists a function's parameters: the `named` ones, the `required` ones, and whether it `takes_any` other
through `**kwargs`. Its method `taken_from` keeps only the arguments that the function accepts.
"""

import copy
import inspect
import math
from collections.abc import Awaitable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from raylrl import Keywords, Row, UsageError, UserFunction
from raylrl.tasks.prompts.rows import ground_truth
from raylrl.tasks.prompts.transcripts import Transcript

# These are offered to a function of each signature. One with TRL's also gets the row's columns, other than `prompt`.
# Before a run starts, the task refuses a function that requires an argument which is never offered.
TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
VERL_ARGUMENTS = ("solution_str", "data_source", "ground_truth", "extra_info")
# A function that takes none of these would see nothing of the replies.
ARGUMENTS_WITH_REPLIES = {"completions", "completion_ids", "environments", "solution_str"}


@dataclass
class Score:
    """What one part of the reward says about one reply."""

    value: float | None = None
    """None means that this part does not apply to the reply."""
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RewardFunction:
    """A user's reward function, in a form that can be pickled and called in any process."""

    function: UserFunction
    total_steps: int | None = None
    """The run's number of RL steps, which TRL's functions read as `trainer_state.max_steps`."""

    @property
    def __name__(self) -> str:
        """The function's name, by which metrics and error messages refer to it."""
        return self.function.name

    def keywords(self) -> Keywords:
        """Returns the function's parameters. Raises `UsageError` if none of them would give it the replies."""
        keywords = Keywords.of(self.function.load())
        if not keywords.takes_any and ARGUMENTS_WITH_REPLIES.isdisjoint(keywords.named):
            raise UsageError(
                f"The reward {self.__name__} must take `completions`, as in TRL, or `solution_str`, as in verl. "
                "If it makes a reward function, call it in a file of your own, and name the result."
            )
        return keywords

    def __call__(self, row: Row, group: list[Transcript], **extra_arguments: Any) -> Any:
        """Returns a `Score` for each reply in the group or, if the function is async, an awaitable of those scores.

        `extra_arguments`, such as each reply's environment in `environments`, are offered only to a function with TRL's
        signature.

        This method is not async itself, so that a plain function runs outside any event loop, and may start its own.
        """
        keywords = self.keywords()
        function = self.function.load()
        scores = [Score() for _ in group]
        is_called_per_reply = has_verls_signature(keywords)
        if is_called_per_reply:
            arguments_by_call = [keywords.taken_from(_verl_arguments(row, transcript)) for transcript in group]
        else:
            offered = self._trl_arguments(row, group, scores) | extra_arguments
            # A required column that this row lacks is None for each reply, as it would be in a table.
            absent_columns = {name: [None] * len(group) for name in keywords.required}
            arguments_by_call = [absent_columns | keywords.taken_from(offered)]
        results = [function(**arguments) for arguments in arguments_by_call]

        def fill_scores(finished_results: list[Any]) -> list[Score]:
            values = finished_results if is_called_per_reply else self._value_per_reply(finished_results[0], group)
            for score, value in zip(scores, values, strict=True):
                self._record(score, value)
            return scores

        async def await_and_fill_scores(pending_results: list[Awaitable[Any]]) -> list[Score]:
            return fill_scores([await result for result in pending_results])

        if inspect.isawaitable(results[0]):
            return await_and_fill_scores(results)
        return fill_scores(results)

    def _trl_arguments(self, row: Row, group: list[Transcript], scores: list[Score]) -> dict[str, Any]:
        """Returns all that TRL offers a reward function. What the function logs goes into `scores`."""

        def log_extra(column: str, values: list[Any]) -> None:
            for score, value in zip(scores, values, strict=False):
                score.info[column] = value

        def log_metric(name: str, value: float) -> None:
            for score in scores:
                score.metrics[name] = float(value)

        columns = {}
        for name, value in row.items():
            columns[name] = [copy.deepcopy(value) for _ in group]  # The function may change what it is given.
        prompts = columns.pop("prompt")
        if isinstance(row["prompt"], str):  # As in TRL, the completions have the same form as the prompt.
            completions: list[Any] = [transcript.text for transcript in group]
        else:
            completions = [copy.deepcopy(transcript.messages) for transcript in group]
        # In asynchronous training, the replies of one group may have begun at different RL steps.
        earliest_step = min(transcript.starting_step for transcript in group)
        return columns | {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [transcript.token_ids for transcript in group],
            "trainer_state": SimpleNamespace(global_step=earliest_step, max_steps=self.total_steps),
            "log_extra": log_extra,
            "log_metric": log_metric,
        }

    def _value_per_reply(self, result: Any, group: list[Transcript]) -> list[Any]:
        """Returns the result of a function with TRL's signature as a list. That result may be an array or a tensor."""
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(group):
            expected = f"a list with a number or None for each of {len(group)} completions"
            raise UsageError(f"The reward {self.__name__} returned {result!r:.80}; expected {expected}")
        return list(values)

    def _record(self, score: Score, value: Any) -> None:
        """Puts the function's value for one reply into `score`. NaN counts as None.

        As in verl, the value may be a dictionary with a "score". Its other numbers become metrics, and the rest info.
        """
        if isinstance(value, dict) and "score" in value:
            for name, detail in value.items():
                if name == "score":
                    continue
                if _is_number(detail):
                    score.metrics[f"{self.__name__}/{name}"] = detail
                else:
                    score.info[f"{self.__name__}/{name}"] = detail
            value = value["score"]
        if value is not None and not _converts_to_float(value):
            raise UsageError(f"The reward {self.__name__} gave {value!r:.80}; expected a number or None")
        score.value = None if value is None or math.isnan(value) else float(value)


def has_verls_signature(keywords: Keywords) -> bool:
    return "solution_str" in keywords.named


def _verl_arguments(row: Row, transcript: Transcript) -> dict[str, Any]:
    """Returns all that verl offers a reward function. Each call gets its own copies, which it may change."""
    return {
        "solution_str": transcript.text,
        "data_source": row.get("data_source"),
        "ground_truth": copy.deepcopy(ground_truth(row)),
        "extra_info": copy.deepcopy(dict(row.get("extra_info") or {})),
    }


def _converts_to_float(value: Any) -> bool:
    """Returns whether `value` can be a score. A tensor of one number can, and a tensor of several cannot."""
    if not hasattr(value, "__float__"):
        return False
    try:
        float(value)
    except (TypeError, ValueError, RuntimeError):  # Libraries differ in which of these they raise.
        return False
    return True


def _is_number(value: Any) -> bool:
    """Returns whether `value` is a single number. NumPy's strings and arrays have `__float__` too, but are not."""
    if not hasattr(value, "__float__") or isinstance(value, str | bytes):
        return False
    dimensions = getattr(value, "shape", ())
    return not dimensions
