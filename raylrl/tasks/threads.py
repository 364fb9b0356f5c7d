"""Runs a user's blocking code, such as a tool, without blocking the event loop that runs the episodes.

A call is first tried in a thread of this process, where it keeps its state. Some code cannot work there: Python allows
signal handlers only on a main thread, and SQLite ties a connection to the thread that opened it. Such a call is
started again on the main thread of another process.

Why the signal module is patched: many tools and libraries time themselves out with an alarm. Off the main thread,
Python refuses to set the alarm's handler, but a library may swallow that error. An alarm that is then set with no
handler would ring on the main thread, in raylrl's own code.

What is patched: `_signal.signal` (which `signal.signal` calls), `signal.alarm` and `signal.setitimer`. The wrappers act
only within a user's call that this module runs off the main thread. All other callers get Python's own behaviour.
If a call goes on without its alarm's handler, the copies of the last two that its modules imported are patched too.

For how long: from a process's first such call until the process ends. Calls overlap, and a thread may outlive its
call, so there is no moment at which the patches could safely be removed.
"""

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
from queue import SimpleQueue
from types import FrameType
from typing import Any, NoReturn

from raylrl.errors import UsageError
from raylrl.tasks.fallbacks import works_without_alarm

OnMainThread = Callable[[Callable[..., Any], Sequence[Any], float | None], Awaitable[Any]]
"""Runs a function in another process, given its arguments and a time limit.

Raises `CannotRunInOtherProcess` or `CallUnfinished`.
"""

ALARM_SIGNALS = (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF)
SETS_ALARM = "it sets an alarm with the signal module"

_known_obstacles: dict[Callable[..., Any], str] = {}  # For each top-level function that needs a main thread, why.


class CallUnfinished(Exception):
    """A call ran out of time, or exited."""


class CannotRunInOtherProcess(Exception):
    """A function cannot run in another process as it would in this one. The message says why."""


class _NeedsMainThread(BaseException):
    """Stops a call that cannot work in a thread. It is no `Exception`, so a user's `except Exception` lets it pass."""


class _Attempt:
    """Watches one call for an obstacle: a reason why the call cannot work in a thread."""

    def __init__(self) -> None:
        self.has_set_alarm = False
        self.tried_to_set_handler = False
        self.thread_ids = {threading.get_ident()}
        """The event loop's thread, and the thread that the call is given."""

    def obstacle_in(self, outcome: object) -> str | None:
        """Returns the obstacle that the call met, or None.

        `outcome` is the call's error or its result. A result is searched too, as many tools catch every error and
        return its text.
        """
        if self.has_set_alarm:
            return SETS_ALARM
        # A dictionary may hold an error's text among its values, and an error may wrap the one that caused it.
        parts = outcome.values() if isinstance(outcome, dict) else [outcome, getattr(outcome, "__cause__", None)]
        text = " ".join(str(part) for part in parts if isinstance(part, str | BaseException))
        # Python's error says "signal only works in main thread", and SQLite's ends with "this is thread id N". A tool
        # may return a page that only quotes those words, so the call must have tried to set a handler, or N be ours.
        if self.tried_to_set_handler and "main thread" in text:
            return "it sets a signal handler"
        if any(f"this is thread id {thread_id}" in text for thread_id in self.thread_ids):
            return "it uses a SQLite connection that another thread has opened"
        return None


_current_attempt: ContextVar[_Attempt] = ContextVar("attempt")


class Threads:
    """Runs the blocking calls of one episode, each in a new thread.

    There is no pool of threads. A thread cannot be killed, so calls that never return would fill a pool.
    """

    def __init__(self, on_main_thread: OnMainThread | None = None) -> None:
        """An episode always gives `on_main_thread`. It is left out for tools that are only described, and not run."""
        self._on_main_thread = on_main_thread
        self._kept_threads: list[tuple[object, _Thread]] = []
        """Each object that a call with `keeps_thread` returned, with the thread that made it."""

    async def call(
        self, function: Callable[..., Any], *arguments: Any, timeout_s: float | None = None, keeps_thread: bool = False
    ) -> Any:
        """Calls a plain or async function, and returns its result. Raises `CallUnfinished` after `timeout_s`.

        With `keeps_thread`, later calls of the result's methods run on the thread that made the result.
        """
        bare_function = unwrap_partial(function)
        name = getattr(bare_function, "__name__", type(bare_function).__name__)
        # Only a top-level function's obstacle is remembered. A method or a closure is tried in a thread each time,
        # because its next call may need to change state that exists only in this process.
        is_top_level = inspect.isfunction(bare_function) and "." not in bare_function.__qualname__
        obstacle = _known_obstacles.get(bare_function) if is_top_level else None

        if obstacle is None:
            try:
                async with asyncio.timeout(timeout_s) as deadline:
                    return await self._attempt_in_thread(function, arguments, keeps_thread)
            except TimeoutError:
                if not deadline.expired():  # The function itself raised the error.
                    raise
                raise CallUnfinished(f"{name} did not finish within {timeout_s:g} s") from None
            except _NeedsMainThread as error:
                obstacle = str(error)

        if is_top_level:
            _known_obstacles[bare_function] = obstacle
        try:
            if self._on_main_thread is None or keeps_thread:
                # "This one" is this process. The text completes the error message below.
                raise CannotRunInOtherProcess("its result is needed in this one")
            return await self._on_main_thread(function, arguments, timeout_s)
        except CannotRunInOtherProcess as error:
            raise UsageError(
                f"{name} cannot run in a thread, as {obstacle}. Nor can it run in another process, as {error}. "
                "Run only that part of it in another process, with `ctx.call` or multiprocessing"
            ) from None

    async def _attempt_in_thread(
        self, function: Callable[..., Any], arguments: Sequence[Any], keeps_thread: bool
    ) -> Any:
        """Returns the call's result, or raises `_NeedsMainThread` if the call met an obstacle."""
        _patch_signal_functions()
        attempt = _Attempt()
        reset_token = _current_attempt.set(attempt)
        try:
            result = await self._run_in_thread(function, arguments, keeps_thread)
            if inspect.isawaitable(result):  # The body of an async function runs here, on the event loop.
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
            _current_attempt.reset(reset_token)
        raise _NeedsMainThread(obstacle)

    async def _run_in_thread(self, function: Callable[..., Any], arguments: Sequence[Any], keeps_thread: bool) -> Any:
        """Runs a method on the thread that is kept for its object, and any other function on a new thread."""
        work = functools.partial(function, *arguments)
        method_owner = getattr(unwrap_partial(function), "__self__", None)
        for kept_object, kept_thread in self._kept_threads:
            if kept_object is method_owner and not kept_thread.is_stuck:
                return await kept_thread.run(work)

        thread = _Thread()
        try:
            result = await thread.run(work)
        except BaseException:
            thread.end()
            raise
        if keeps_thread and result is not None:
            self._kept_threads.append((result, thread))
        else:
            thread.end()
        return result

    def end(self) -> None:
        """Lets every kept thread exit, once it has finished its calls."""
        for _, thread in self._kept_threads:
            thread.end()
        self._kept_threads.clear()


class _Thread:
    """A thread that runs one call after another, until `end` is called."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        """Each waiting call, with the future that gets its outcome. None tells the thread to exit."""
        self._abandoned_call: Future[Any] | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    @property
    def is_stuck(self) -> bool:
        """Whether the thread is still in a call that nobody waits for."""
        return self._abandoned_call is not None and not self._abandoned_call.done()

    async def run(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on this thread, with the caller's context variables, and returns its result."""
        _current_attempt.get().thread_ids.add(self._thread.ident or 0)  # `ident` is None only before `start`.
        outcome = Future[Any]()
        outcome.set_running_or_notify_cancel()  # A running future cannot be cancelled, so `_serve` can always set it.
        work_in_context = functools.partial(copy_context().run, work)
        self._calls.put((work_in_context, outcome))
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            self._abandoned_call = outcome
            raise

    def end(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while True:
            call = self._calls.get()
            if call is None:
                return
            work, outcome = call
            try:
                outcome.set_result(work())
            except (SystemExit, StopIteration) as error:  # Neither can pass through an event loop.
                outcome.set_exception(CallUnfinished(f"{type(error).__name__}: {error}"))
            except BaseException as error:
                outcome.set_exception(error)


def unwrap_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function that a `functools.partial` wraps. Any other function is returned as it is."""
    return function.func if isinstance(function, functools.partial) else function


_original_signal = _signal.signal
_original_alarm = signal.alarm
_original_setitimer = signal.setitimer


@functools.cache
def _patch_signal_functions() -> None:
    """Installs the patches that this module's docstring describes. The cache makes that happen once in a process."""
    _signal.signal = _patched_signal  # `signal.signal` calls this, however it was imported.
    signal.alarm = _patched_alarm
    signal.setitimer = _patched_setitimer


def _patched_signal(signal_number: int, handler: Any) -> Any:
    """Stands in for `signal.signal`, and stops a call in a thread that cannot do without its alarm's handler.

    Any other call in a thread gets Python's own `ValueError`, as some code catches that and works without its handler.
    """
    attempt = _attempt_off_main_thread()
    if attempt is not None:
        attempt.tried_to_set_handler = True
        if signal_number in ALARM_SIGNALS:
            callers_frames = _frames_of_users_call(sys._getframe(1))
            # Some code catches Python's `ValueError` and still does its work. This reads the source to tell.
            if not works_without_alarm(callers_frames):
                _stop_at_alarm(attempt)
            for frame, _ in callers_frames:
                _patch_imported_alarm_functions(frame.f_globals)
    return _original_signal(signal_number, handler)


def _patch_imported_alarm_functions(module_globals: dict[str, Any]) -> None:
    """Patches the names in a module that ran `from signal import alarm, setitimer` before `signal` was patched."""
    for name, value in list(module_globals.items()):
        if value is _original_alarm:
            module_globals[name] = _patched_alarm
        elif value is _original_setitimer:
            module_globals[name] = _patched_setitimer


def _patched_alarm(seconds: int) -> int:
    """Stands in for `signal.alarm`. A call in a thread sets nothing, and is told that no alarm was pending."""
    attempt = _attempt_off_main_thread()
    if attempt is None:
        return _original_alarm(seconds)
    _stop_if_alarm_is_needed(attempt, seconds)
    return 0


def _patched_setitimer(which: int, seconds: float, interval: float = 0.0) -> tuple[float, float]:
    """Stands in for `signal.setitimer`. A call in a thread sets nothing, and is told that no timer was running."""
    attempt = _attempt_off_main_thread()
    if attempt is None:
        return _original_setitimer(which, seconds, interval)
    _stop_if_alarm_is_needed(attempt, seconds)
    return 0.0, 0.0


def _attempt_off_main_thread() -> _Attempt | None:
    """Returns the attempt that the caller is part of. Returns None on the main thread, where signals work."""
    if threading.current_thread() is threading.main_thread():
        return None
    return _current_attempt.get(None)


def _frames_of_users_call(innermost_frame: FrameType) -> list[tuple[FrameType, int]]:
    """Returns each frame with its current line, from `innermost_frame` out to where this module made the call."""
    frames = []
    for frame, line in traceback.walk_stack(innermost_frame):
        if frame.f_globals is globals():
            break
        frames.append((frame, line))
    return frames


def _stop_if_alarm_is_needed(attempt: _Attempt, seconds: float) -> None:
    """Stops a call that sets an alarm in a thread, unless the call has already gone on without its handler.

    Zero seconds only cancels an alarm, and a thread has none to cancel.
    """
    if seconds and not attempt.tried_to_set_handler:
        _stop_at_alarm(attempt)


def _stop_at_alarm(attempt: _Attempt) -> NoReturn:
    attempt.has_set_alarm = True  # The user's code may catch even a BaseException, so the attempt remembers.
    raise _NeedsMainThread(SETS_ALARM)
