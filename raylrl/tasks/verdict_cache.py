"""Asks a judge only once for each verdict (its answer about a reply), however many callers want that verdict.

A `ChatQuery` is one request to the judge, and a `ChatResult` has its answers, as `completions`, and their token counts.
A result with `is_reused` counts as no new call. A query's `pattern` is a regular expression that constrains the
answers. Its `verdict_format` is an object whose `fault(text)` says why an answer is malformed, or returns None.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from raylrl.records import ChatQuery, ChatResult, Completion, digest

Ask = Callable[[ChatQuery], Awaitable[ChatResult]]
"""Sends a query to the judge."""


class VerdictStore(Protocol):
    """Keeps the judge's answers by key. A plain dictionary will do."""

    def get(self, key: str, /) -> list[Completion] | None: ...

    def __setitem__(self, key: str, completions: list[Completion], /) -> None: ...


@dataclass
class _SharedCall:
    """A call to the judge that is in flight."""

    task: asyncio.Task[ChatResult]
    waiting_callers: int = 0


class VerdictCache:
    """Lets equal queries share one call while it is in flight, and its stored answers afterwards.

    Answers are stored only if they hold a usable verdict. With no `store`, only calls in flight are shared.
    """

    def __init__(self, store: VerdictStore | None) -> None:
        self._store = store
        self._in_flight: dict[str, _SharedCall] = {}

    async def answer(self, judge: object, query: ChatQuery, ask: Ask) -> ChatResult:
        """Returns the judge's answers to `query`: from the store, from a call in flight, or by calling `ask`.

        `judge` is a JSON value that identifies the judge. A call is cancelled only when all of its callers are.
        """
        # `query.verdict_cache_key` identifies what the judge is asked about. `query.n` is the number of answers.
        key = digest([judge, query.verdict_cache_key, query.n, query.pattern, query.sampling.model_dump()])
        if self._store is not None:
            stored_completions = self._store.get(key)
            if stored_completions:
                return ChatResult(stored_completions, is_reused=True)

        if key not in self._in_flight:
            self._in_flight[key] = _SharedCall(asyncio.create_task(self._ask_and_store(key, query, ask)))
        call = self._in_flight[key]
        call.waiting_callers += 1
        try:
            result = await asyncio.shield(call.task)  # Cancelling this caller must not cancel the shared call.
        finally:
            call.waiting_callers -= 1
            is_over = call.task.done() or call.waiting_callers == 0
            is_first_to_see_the_end = is_over and self._in_flight.get(key) is call
            if is_first_to_see_the_end:
                del self._in_flight[key]
                call.task.cancel()  # This does nothing to a task that is done.

        # Only one caller gets the result with its token counts, so that the cost is reported once. That is the first
        # caller to get the answer, because the caller that started the call may have been cancelled.
        if is_first_to_see_the_end:
            return result
        return ChatResult(result.completions, is_reused=True)

    async def _ask_and_store(self, key: str, query: ChatQuery, ask: Ask) -> ChatResult:
        result = await ask(query)
        if self._store is not None and any(_is_verdict(completion, query) for completion in result.completions):
            self._store[key] = result.completions
        return result


def _is_verdict(completion: Completion, query: ChatQuery) -> bool:
    """Returns whether the answer is finished, is not empty, and has any format that the query asks for."""
    text = (completion.text or "").strip()
    if completion.finish_reason != "stop" or not text:
        return False
    if query.verdict_format is None:
        return True
    reason_it_is_malformed = query.verdict_format.fault(text)
    return not reason_it_is_malformed
