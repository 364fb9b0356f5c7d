"""Runs a user's blocking code beside the event loop: in a thread or, if it needs a main thread, in another process."""

import _signal
import asyncio
import functools
import inspect
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from itertools import takewhile
from queue import SimpleQueue
from typing import Any, NoReturn

from raylrl.errors import UsageError
from raylrl.tasks.fallbacks import has_fallback

OnMainThread = Callable[[Callable[..., Any], Sequence[Any], float | None], Awaitable[Any]]
"""Takes a function, its arguments and a time limit. Raises `CannotMove` or `Unfinished`."""

ALARMS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
SETS_ALARM = "it sets an alarm with the signal module"

_needing_main_thread: dict[Callable[..., Any], str] = {}  # Why, for each function that has been moved.


class Unfinished(Exception):
    """A call overran its time, or exited."""


class CannotMove(Exception):
    """A function cannot run in another process as it would in this one. The message says why."""


class _NeedsMainThread(BaseException):
    """Stops a call at an alarm that it cannot do without. A user's `except Exception` lets this pass."""


class _Attempt:
    """Watches one call for signs that it cannot work in its thread."""

    def __init__(self) -> None:
        self.has_set_alarm = False
        self.has_set_handler = False
        self.thread_ids = {threading.get_ident()}

    def obstacle_in(self, outcome: object) -> str | None:
        """`outcome` is the call's error or its result. Many tools catch every error, and return its text."""
        if self.has_set_alarm:
            return SETS_ALARM
        parts = outcome.values() if isinstance(outcome, dict) else [outcome, getattr(outcome, "__cause__", None)]
        text = " ".join(str(part) for part in parts if isinstance(part, str | BaseException))
        # A tool may well return a page that quotes either error, so the words alone are no sign.
        if self.has_set_handler and "main thread" in text:
            return "it sets a signal handler"
        if any(f"this is thread id {thread_id}" in text for thread_id in self.thread_ids):
            return "it uses a SQLite connection that another thread has opened"
        return None


_attempt: ContextVar[_Attempt] = ContextVar("attempt")


class Threads:
    """Those of one episode. No thread can be killed, so there is no pool: calls that never return would fill it."""

    def __init__(self, on_main_thread: OnMainThread | None = None) -> None:
        self._on_main_thread = on_main_thread
        self._kept: list[tuple[object, _Thread]] = []
        """Objects, each with the thread that made it."""

    async def call(
        self, function: Callable[..., Any], *arguments: Any, timeout_s: float | None = None, keeps_thread: bool = False
    ) -> Any:
        """Awaits what an async function returns. Raises `Unfinished` after `timeout_s`."""
        bare = without_arguments(function)
        name = getattr(bare, "__name__", type(bare).__name__)
        # A method or a closure is tried here each time, as another of its calls may have state to change.
        is_top_level = inspect.isfunction(bare) and "." not in bare.__qualname__
        obstacle = _needing_main_thread.get(bare) if is_top_level else None
        if obstacle is None:
            try:
                async with asyncio.timeout(timeout_s) as deadline:
                    return await self._attempt_here(function, arguments, keeps_thread)
            except TimeoutError:
                if not deadline.expired():
                    raise
                raise Unfinished(f"{name} did not finish within {timeout_s:g} s") from None
            except _NeedsMainThread as need:
                obstacle = str(need)
        if is_top_level:
            _needing_main_thread[bare] = obstacle
        try:
            if self._on_main_thread is None or keeps_thread:
                raise CannotMove("its result is needed in this one")
            return await self._on_main_thread(function, arguments, timeout_s)
        except CannotMove as error:
            raise UsageError(
                f"{name} cannot run in a thread, as {obstacle}. Nor can it run in another process, as {error}. "
                "Run only that part of it in another process, with `ctx.call` or multiprocessing"
            ) from None

    async def _attempt_here(self, function: Callable[..., Any], arguments: Sequence[Any], keeps_thread: bool) -> Any:
        _watch_alarms()
        attempt = _Attempt()
        token = _attempt.set(attempt)
        try:
            result = await self._in_thread(function, arguments, keeps_thread)
            if inspect.isawaitable(result):
                result = await result
        except (Exception, BaseExceptionGroup) as error:
            obstacle = attempt.obstacle_in(error)
            if obstacle is None:
                raise
        else:
            obstacle = attempt.obstacle_in(result)
            if obstacle is None:
                return result
        finally:
            _attempt.reset(token)
        raise _NeedsMainThread(obstacle)

    async def _in_thread(self, function: Callable[..., Any], arguments: Sequence[Any], keeps_thread: bool) -> Any:
        work = functools.partial(function, *arguments)
        owner = getattr(without_arguments(function), "__self__", None)
        for kept, thread in self._kept:
            if kept is owner and not thread.is_stuck:
                return await thread.run(work)
        thread = _Thread()
        try:
            result = await thread.run(work)
        except BaseException:
            thread.end()
            raise
        if keeps_thread and result is not None:
            self._kept.append((result, thread))
        else:
            thread.end()
        return result

    def end(self) -> None:
        for _, thread in self._kept:
            thread.end()
        self._kept.clear()


class _Thread:
    """Runs one call after another."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._abandoned: Future[Any] | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def is_stuck(self) -> bool:
        """Whether it is still in a call that nobody waits for."""
        return self._abandoned is not None and not self._abandoned.done()

    async def run(self, work: Callable[[], Any]) -> Any:
        _attempt.get().thread_ids.add(self._thread.ident or 0)
        outcome = Future[Any]()
        outcome.set_running_or_notify_cancel()
        self._calls.put((functools.partial(copy_context().run, work), outcome))
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            self._abandoned = outcome
            raise

    def end(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for work, outcome in iter(self._calls.get, None):
            try:
                outcome.set_result(work())
            except (SystemExit, StopIteration) as error:  # Neither can pass through an event loop.
                outcome.set_exception(Unfinished(f"{type(error).__name__}: {error}"))
            except BaseException as error:
                outcome.set_exception(error)


def without_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function that a `partial` stands for."""
    return function.func if isinstance(function, functools.partial) else function


def _attempt_in_thread() -> _Attempt | None:
    return None if threading.current_thread() is threading.main_thread() else _attempt.get(None)


def _stop_at_alarm(attempt: _Attempt) -> NoReturn:
    attempt.has_set_alarm = True
    raise _NeedsMainThread(SETS_ALARM)


_pythons_signal = _signal.signal
_pythons_alarm = signal.alarm
_pythons_setitimer = signal.setitimer


def _set_handler(number: int, handler: Any) -> Any:
    """Python refuses any handler in a thread, and some code goes on well without its own."""
    if attempt := _attempt_in_thread():
        attempt.has_set_handler = True
        frames = traceback.walk_stack(sys._getframe(1))
        if number in ALARMS and not has_fallback(takewhile(lambda entry: entry[0].f_globals is not globals(), frames)):
            _stop_at_alarm(attempt)
    return _pythons_signal(number, handler)


def _is_skipped(seconds: float) -> bool:
    """In a thread, there is no alarm to cancel, and none to set for a call that has done without its handler."""
    attempt = _attempt_in_thread()
    if attempt and seconds and not attempt.has_set_handler:
        _stop_at_alarm(attempt)
    return attempt is not None


def _alarm(seconds: int) -> int:
    return 0 if _is_skipped(seconds) else _pythons_alarm(seconds)


def _setitimer(which: int, seconds: float, interval: float = 0.0) -> tuple[float, float]:
    return (0.0, 0.0) if _is_skipped(seconds) else _pythons_setitimer(which, seconds, interval)


@functools.cache
def _watch_alarms() -> None:
    """An error would not do as the sign, as a library may swallow it, and a bare alarm would ring in our own code."""
    _signal.signal = _set_handler  # `signal.signal` calls this, however it was imported.
    signal.alarm = _alarm
    signal.setitimer = _setitimer
