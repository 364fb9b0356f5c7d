"""Moves a call of a user's function to the main thread of a helper process, unless that would change what it does.

Tools normally run in threads (`raylrl.tasks.threads`). One that sets an alarm, for example, needs a main thread. In
another process it works on copies of its variables, so any change to them would be lost. Such a change is detected,
and raises `CannotMove`.
"""

import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from raylrl.errors import CallExpired, first_line
from raylrl.rollout.killable import awaited_if_async, call_in_process
from raylrl.rollout.module_state import PickledVariables, ReachableVariables, pickled
from raylrl.tasks.threads import CannotMove, Unfinished, without_arguments
from raylrl.tasks.user_code import UserFunction, UserModule


@dataclass(frozen=True)
class MainThread:
    modules: tuple[UserModule, ...]
    """The user's code: the task's own file, and each file that a setting names."""
    processes: int | None
    """How many helper processes there may be. None takes the default."""

    async def call(self, function: Callable[..., Any], arguments: Sequence[Any], timeout_s: float | None) -> Any:
        """Returns `function(*arguments)` from a helper process. Raises `Unfinished` if it overruns or exits."""
        bound_call = functools.partial(function, *arguments)  # If `function` is a partial too, this flattens it.
        plain_function = without_arguments(bound_call)
        name = getattr(plain_function, "__name__", type(plain_function).__name__)
        home_module = self._module_that_has(plain_function, name)

        moved_call: Callable[[], Any]
        try:
            if home_module is None:
                pickled_call = cloudpickle.dumps(bound_call)
                moved_call = _CopiedCall(name, pickled_call, ReachableVariables(plain_function).data())
            else:
                pickled_arguments = pickled((bound_call.args, bound_call.keywords))
                variables = ReachableVariables(plain_function).data()
                moved_call = _NamedCall(UserFunction(home_module, name), pickled_arguments, variables)
        except Exception as error:  # Each object that cannot be pickled says so in its own way.
            raise CannotMove(f"it holds what cannot be copied there ({first_line(error)})") from None

        try:
            return await call_in_process(
                moved_call,
                timeout_s=timeout_s,
                processes=self.processes,
                modules=() if home_module is None else (home_module,),
                importable=self.modules,
            )
        except CallExpired as error:
            raise Unfinished(str(error)) from None

    def _module_that_has(self, function: Callable[..., Any], name: str) -> UserModule | None:
        """Returns the first of the user's modules that has this very function at its top level, or None."""
        homes = [module for module in self.modules if getattr(module.load(), name, None) is function]
        return homes[0] if homes else None


@dataclass(frozen=True)
class _NamedCall:
    """A call of a top-level function. The helper process loads its file, and so opens connections of its own."""

    function: UserFunction
    pickled_arguments: bytes
    callers_variables: PickledVariables

    @property
    def __name__(self) -> str:
        """The name by which errors refer to the call."""
        return self.function.name

    def __call__(self) -> Any:
        function = self.function.load()
        arguments, keywords = pickle.loads(self.pickled_arguments)
        return _call_with_variables(functools.partial(function, *arguments, **keywords), self.callers_variables)


@dataclass(frozen=True)
class _CopiedCall:
    """A call of a method or a closure, with a copy of all that it refers to. A change to that copy would be lost."""

    name: str
    pickled_call: bytes
    callers_variables: PickledVariables

    @property
    def __name__(self) -> str:
        """The name by which errors refer to the call."""
        return self.name

    def __call__(self) -> Any:
        bound_call = pickle.loads(self.pickled_call)
        snapshot_before = _snapshot_of_function(bound_call)
        try:
            return _call_with_variables(bound_call, self.callers_variables)
        finally:
            if _snapshot_of_function(bound_call) != snapshot_before:
                raise CannotMove("it changes its own state, and that change would be lost")


def _call_with_variables(bound_call: functools.partial[Any], callers_variables: PickledVariables) -> Any:
    """Makes the call with the variables that the calling process has. Raises `CannotMove` if it changes one."""
    # Each step looks the variables up anew, as the step before may have bound them to other objects.
    ReachableVariables(bound_call.func).assign(callers_variables)
    snapshot_before = ReachableVariables(bound_call.func).snapshot()
    try:
        return awaited_if_async(bound_call())
    finally:
        for place, value in ReachableVariables(bound_call.func).snapshot().items():
            if place in snapshot_before and snapshot_before[place] != value:
                raise CannotMove(f"it changes the variable {place.name}, and that change would be lost")


def _snapshot_of_function(bound_call: functools.partial[Any]) -> bytes | None:
    """Returns the pickle of the function with its object or closure. The arguments are left out, as they may change."""
    try:
        return bytes(cloudpickle.dumps(bound_call.func))
    except Exception:  # The function has come to hold something that cannot be pickled, such as a connection.
        return None
