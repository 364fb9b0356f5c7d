"""Asks a judge once for each verdict, however many callers want it."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from raylrl.records import ChatQuery, ChatResult, Completion, digest

Ask = Callable[[ChatQuery], Awaitable[ChatResult]]


class VerdictStore(Protocol):
    def get(self, key: str, /) -> list[Completion] | None: ...

    def __setitem__(self, key: str, completions: list[Completion], /) -> None: ...


@dataclass
class _Call:
    task: asyncio.Task[ChatResult]
    callers: int = 0


class VerdictCache:
    """Queries with one key share a call while it is in flight, and afterwards its answers, if those hold a verdict."""

    def __init__(self, store: VerdictStore | None) -> None:
        self._store = store
        self._in_flight: dict[str, _Call] = {}

    async def answer(self, judge: object, query: ChatQuery, ask: Ask) -> ChatResult:
        """`judge` is a JSON value that identifies it. A call is cancelled only when all of its callers are."""
        key = digest([judge, query.key, query.n, query.pattern, query.sampling.model_dump()])
        if self._store is not None and (completions := self._store.get(key)):
            return ChatResult(completions, is_reused=True)
        if key not in self._in_flight:
            self._in_flight[key] = _Call(asyncio.create_task(self._ask_and_store(key, query, ask)))
        call = self._in_flight[key]
        call.callers += 1
        try:
            answers = await asyncio.shield(call.task)
        finally:
            call.callers -= 1
            # The first caller to hear the answer reports its cost, as the one that asked may have been cancelled.
            if ends_call := self._in_flight.get(key) is call and (call.task.done() or not call.callers):
                del self._in_flight[key]
                call.task.cancel()
        return answers if ends_call else ChatResult(answers.completions, is_reused=True)

    async def _ask_and_store(self, key: str, query: ChatQuery, ask: Ask) -> ChatResult:
        answers = await ask(query)
        if self._store is not None and any(_is_verdict(it, query) for it in answers.completions):
            self._store[key] = answers.completions
        return answers


def _is_verdict(completion: Completion, query: ChatQuery) -> bool:
    text = (completion.text or "").strip()
    return (
        completion.finish_reason == "stop"
        and bool(text)
        and not (query.verdict_format and query.verdict_format.fault(text))
    )
