"""Moves a tool that needs a main thread to another process, unless that would change what it does."""

import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from raylrl.errors import CallExpired, first_line
from raylrl.rollout.killable import call_in_process, completed
from raylrl.rollout.module_state import Reach, State, pickled
from raylrl.tasks.threads import CannotMove, Unfinished, without_arguments
from raylrl.tasks.user_code import UserFunction, UserModule


@dataclass(frozen=True)
class MainThread:
    modules: tuple[UserModule, ...]
    """All that the job's settings name."""
    processes: int | None

    async def call(self, function: Callable[..., Any], arguments: Sequence[Any], timeout_s: float | None) -> Any:
        work = functools.partial(function, *arguments)  # This flattens a `partial` that it is given.
        bare = without_arguments(work)
        name = getattr(bare, "__name__", type(bare).__name__)
        homes = tuple(module for module in self.modules if getattr(module.load(), name, None) is bare)[:1]
        try:
            if homes:
                moved: Callable[[], Any] = _NamedCall(
                    UserFunction(homes[0], name), pickled((work.args, work.keywords)), Reach(bare).data()
                )
            else:
                moved = _CopiedCall(name, cloudpickle.dumps(work), Reach(bare).data())
        except Exception as error:  # Each object that cannot be pickled says so in its own way.
            raise CannotMove(f"it holds what cannot be copied there ({first_line(error)})") from None
        try:
            return await call_in_process(
                moved, timeout_s=timeout_s, processes=self.processes, modules=homes, importable=self.modules
            )
        except CallExpired as error:
            raise Unfinished(str(error)) from None


@dataclass(frozen=True)
class _NamedCall:
    """Of a function at the top of a file. The process loads that file, and so has connections of its own."""

    function: UserFunction
    arguments: bytes
    state: State

    @property
    def __name__(self) -> str:
        return self.function.name

    def __call__(self) -> Any:
        function = self.function.load()
        arguments, keywords = pickle.loads(self.arguments)
        return _call_keeping(self.state, functools.partial(function, *arguments, **keywords))


@dataclass(frozen=True)
class _CopiedCall:
    """Of a method or a closure, with a copy of all that it refers to. A change to that copy would be lost."""

    name: str
    work: bytes
    state: State

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self) -> Any:
        work = pickle.loads(self.work)
        before = _state_of(work)
        try:
            return _call_keeping(self.state, work)
        finally:
            if _state_of(work) != before:
                raise CannotMove("it changes its own state, and that change would be lost")


def _call_keeping(state: State, work: functools.partial[Any]) -> Any:
    """Runs it with the globals that the caller's process has, and refuses a change to them."""
    Reach(work.func).take_on(state)
    before = Reach(work.func).state()
    try:
        return completed(work())
    finally:
        for (module, name), value in Reach(work.func).state().items():
            if before.get((module, name), value) != value:
                raise CannotMove(f"it changes the variable {name}, and that change would be lost")


def _state_of(work: functools.partial[Any]) -> bytes | None:
    """A function's arguments are its own to change."""
    try:
        return bytes(cloudpickle.dumps(work.func))
    except Exception:  # It has come to hold something like a connection.
        return None
