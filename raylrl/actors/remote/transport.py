"""Each try of a call to a remote model. The openai library decides from its outcome whether to try again."""

import asyncio
import time
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import httpx2
import openai

from raylrl.actors.remote.outcomes import cause_of, flaw_in

BAD_GATEWAY = 502


class RateLimit:
    """A limit per minute, kept by spacing calls evenly: servers enforce it over seconds, so a burst would fail."""

    def __init__(self, per_minute: float | None) -> None:
        self._seconds_each = 60 / per_minute if per_minute else 0.0
        self._free_at = 0.0

    @property
    def wait_s(self) -> float:
        return self._free_at - time.monotonic()

    def charge(self, amount: float) -> None:
        self._free_at = max(self._free_at, time.monotonic()) + amount * self._seconds_each


class Quota:
    """Requests and tokens per minute. Callers go in the order in which they came."""

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self.requests, self.tokens = RateLimit(requests_per_minute), RateLimit(tokens_per_minute)
        self._queue = asyncio.Lock()

    async def take(self, tokens: float) -> None:
        async with self._queue:
            while (wait_s := max(self.requests.wait_s, self.tokens.wait_s)) > 0:
                await asyncio.sleep(wait_s)
            self.requests.charge(1)
            self.tokens.charge(tokens)


@dataclass
class Call:
    tokens: float
    is_verdict: bool
    sent_at: float = 0.0
    flaw: str | None = None
    """Why the last try's answer was turned down, if the server had given it as a success."""


current_call: ContextVar[Call | None] = ContextVar("call", default=None)


class Transport(openai.DefaultAsyncHttpxClient):
    def __init__(self, quota: Quota, timeout_s: float) -> None:
        super().__init__()
        self._quota, self._timeout_s = quota, timeout_s

    async def send(self, request: Any, **options: Any) -> Any:
        if call := current_call.get():  # Here, so that the library's retries keep to the quota too.
            await self._quota.take(call.tokens)
            call.sent_at, call.flaw = time.monotonic(), None
        try:
            async with asyncio.timeout(self._timeout_s):  # The library's own bounds each read, which a trickle passes.
                response = await super().send(request, **options)
                await response.aread()
        except TimeoutError:
            raise httpx2.ReadTimeout(f"no whole answer came within {self._timeout_s:g} s", request=request) from None
        if call and response.status_code == 200 and request.method == "POST":
            call.flaw = flaw_in(response.text, is_verdict=call.is_verdict)
            if call.flaw:
                response.status_code = BAD_GATEWAY
        if response.is_error and cause_of(response.status_code, response.text) in ("no_credit", "too_long"):
            response.headers["x-should-retry"] = "false"  # Whatever the status says, waiting does not help.
        return response
