"""The HTTP client through which the openai library makes each try of a call to a remote model.

The library does the retrying, and decides from a response's status and headers whether to try again. This client keeps
every try within the model's rate limits and timeout, and corrects a status or a header that would mislead the library.
"""

import asyncio
import time
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import httpx2  # The openai library is built on this, and not on httpx.
import openai

from raylrl.actors.remote.outcomes import classify_http_error, why_response_is_unusable

SECONDS_PER_MINUTE = 60


class RateLimit:
    """A limit per minute, kept by spacing calls evenly. Servers enforce it over seconds, so a burst would fail."""

    def __init__(self, per_minute: float | None) -> None:
        """With `per_minute` None, there is no limit."""
        self._seconds_per_unit = SECONDS_PER_MINUTE / per_minute if per_minute else 0.0
        self._next_allowed_at = 0.0

    @property
    def wait_s(self) -> float:
        """How long the next call must wait. It is zero or negative if the call may go at once."""
        return self._next_allowed_at - time.monotonic()

    def charge(self, amount: float) -> None:
        """Counts `amount` requests or tokens against the limit, which delays the next call."""
        self._next_allowed_at = max(self._next_allowed_at, time.monotonic()) + amount * self._seconds_per_unit


class Quota:
    """A model's limits on requests and on tokens per minute."""

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self.requests = RateLimit(requests_per_minute)
        self.tokens = RateLimit(tokens_per_minute)
        self._first_in_line = asyncio.Lock()

    async def wait_and_charge(self, tokens: float) -> None:
        """Waits until both limits allow a request, and charges for it. Callers go in the order in which they came."""
        async with self._first_in_line:
            while self._wait_s > 0:  # During the sleep, a call that used more than its estimate may be charged.
                await asyncio.sleep(self._wait_s)
            self.requests.charge(1)
            self.tokens.charge(tokens)

    @property
    def _wait_s(self) -> float:
        return max(self.requests.wait_s, self.tokens.wait_s)


@dataclass
class CallState:
    """What the caller of the openai library and the `HttpClient` beneath it tell each other about one call."""

    estimated_tokens: float
    """How many tokens each try counts for, against the limit on tokens per minute."""
    is_verdict: bool
    """Whether the answer is a judge's verdict, which is accepted only if the response has a `finish_reason`."""
    sent_at: float = 0.0
    """When the last try was sent, by `time.monotonic`."""
    rejection_reason: str | None = None
    """Why the last try's response was rejected although its status was 200, or None if it was not."""


# The library has no way to pass our data on to its HTTP client. So the present call is kept in a context variable, of
# which each asyncio task has its own value. It is None until the task asks for a completion, as while it lists models.
current_call: ContextVar[CallState | None] = ContextVar("call", default=None)


class HttpClient(openai.DefaultAsyncHttpxClient):
    """The openai library's own HTTP client, with rate limits, a total timeout, and a check of each response."""

    def __init__(self, quota: Quota, timeout_s: float) -> None:
        super().__init__()
        self._quota = quota
        self._timeout_s = timeout_s

    async def send(self, request: Any, **options: Any) -> Any:
        """Makes one try, and returns its response with the whole body read."""
        call = current_call.get()
        if call:
            await self._quota.wait_and_charge(call.estimated_tokens)  # This limits the library's retries too.
            call.sent_at = time.monotonic()
            call.rejection_reason = None

        try:
            # The library's own timeout bounds each read, so a server that trickles its answer would never exceed it.
            async with asyncio.timeout(self._timeout_s):
                response = await super().send(request, **options)
                await response.aread()
        except TimeoutError:
            raise httpx2.ReadTimeout(f"no whole answer came within {self._timeout_s:g} s", request=request) from None

        if call and response.status_code == HTTPStatus.OK and request.method == "POST":
            call.rejection_reason = why_response_is_unusable(response.text, is_verdict=call.is_verdict)
            if call.rejection_reason:
                response.status_code = HTTPStatus.BAD_GATEWAY.value  # The library tries again after this status.
        # Retrying helps neither an account without credit nor a prompt that is too long.
        if response.is_error and classify_http_error(response.status_code, response.text) in ("no_credit", "too_long"):
            response.headers["x-should-retry"] = "false"  # The library obeys this header, whatever the status.
        return response
