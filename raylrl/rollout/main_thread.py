"""Runs a call of a user's function on the main thread of a helper process, unless that would change its effect.

Tools normally run in threads (`raylrl.tasks.threads`). But some need a main thread, such as a tool that sets an
alarm. Such a call is "moved" to a helper process, where it works on copies of the global and closure variables that
it uses. A change to a copy would be lost. So the copies are compared before and after the call, and a change raises
`CannotRunInOtherProcess`.

`ReachableVariables(function)` finds those variables. Their *data values* are the plain ones, such as numbers, lists and
objects of the user's own classes. A library's object, such as a client, changes merely by being used, so it is no data.
The *state to compare* is the data values, and the count of writes to any SQLite database in memory.

A `UserModule` is one of the user's Python files, or an installed module that a setting names. A `UserFunction` is the
name of a function in such a module. Both can be sent to another process, where `load()` gives the real object.
"""

import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cloudpickle

from raylrl.errors import CallExpired, first_line
from raylrl.rollout.killable import awaited_if_async, call_in_process
from raylrl.rollout.module_state import PickledVariables, ReachableVariables, pickle_value
from raylrl.tasks.threads import CallUnfinished, CannotRunInOtherProcess, unwrap_partial
from raylrl.tasks.user_code import UserFunction, UserModule


@dataclass(frozen=True)
class MainThreadRunner:
    """Runs calls on the main threads of helper processes."""

    modules: tuple[UserModule, ...]
    """The user's code: the task's own file, and each file that a setting names."""
    processes: int | None
    """How many helper processes there may be. With None, there is one for each CPU core, up to 8."""

    async def call(self, function: Callable[..., Any], arguments: Sequence[Any], timeout_s: float | None) -> Any:
        """Returns `function(*arguments)` from a helper process. Raises `CallUnfinished` if it overruns or exits."""
        bound_call = functools.partial(function, *arguments)  # If `function` is a partial too, this flattens it.
        plain_function = unwrap_partial(bound_call)
        name = getattr(plain_function, "__name__", type(plain_function).__name__)
        defining_module = self._module_that_defines(plain_function, name)

        moved_call: Callable[[], Any]
        try:
            if defining_module is None:  # The function cannot be looked up by name, so it is sent as a pickle.
                pickled_call = cloudpickle.dumps(bound_call)
                variables = ReachableVariables(plain_function).pickle_data_values()
                moved_call = _CallByCopy(name, pickled_call, variables)
            else:
                pickled_arguments = pickle_value((bound_call.args, bound_call.keywords))
                variables = ReachableVariables(plain_function).pickle_data_values()
                moved_call = _CallByName(UserFunction(defining_module, name), pickled_arguments, variables)
        except Exception as error:  # The type of a pickling error depends on the object that fails.
            raise CannotRunInOtherProcess(f"it holds what cannot be copied there ({first_line(error)})") from None

        modules_to_preload = () if defining_module is None else (defining_module,)
        try:
            return await call_in_process(
                moved_call,
                timeout_s=timeout_s,
                processes=self.processes,
                preloaded_modules=modules_to_preload,
                importable_modules=self.modules,
            )
        except CallExpired as error:  # The call overran or exited. `Threads` expects `CallUnfinished` for that.
            raise CallUnfinished(str(error)) from None

    def _module_that_defines(self, function: Callable[..., Any], name: str) -> UserModule | None:
        """Returns the first of the user's modules that has this very function at its top level, or None."""
        matches = [module for module in self.modules if getattr(module.load(), name, None) is function]
        return matches[0] if matches else None


@dataclass(frozen=True)
class _CallByName:
    """A call of a top-level function, which the helper process looks up by name.

    The helper process loads the function's file itself. So whatever the file opens as it loads, such as a database
    connection, is opened anew there and need not be pickled.
    """

    function: UserFunction
    pickled_arguments: bytes
    variables_of_caller: PickledVariables

    @property
    def __name__(self) -> str:
        """The name that `call_in_process` shows in its errors, as it would for a plain function."""
        return self.function.name

    def __call__(self) -> Any:
        function = self.function.load()
        arguments, keywords = pickle.loads(self.pickled_arguments)
        return _call_with_variables(functools.partial(function, *arguments, **keywords), self.variables_of_caller)


@dataclass(frozen=True)
class _CallByCopy:
    """A call of a method or a closure, which is pickled together with its object or its enclosed variables.

    The helper process works on a copy of that state, so the call raises `CannotRunInOtherProcess` if it changes the
    copy.
    """

    name: str
    pickled_call: bytes
    variables_of_caller: PickledVariables

    @property
    def __name__(self) -> str:
        """The name that `call_in_process` shows in its errors, as it would for a plain function."""
        return self.name

    def __call__(self) -> Any:
        bound_call = pickle.loads(self.pickled_call)
        pickle_before = _pickle_function(bound_call)
        try:
            return _call_with_variables(bound_call, self.variables_of_caller)
        finally:
            if _pickle_function(bound_call) != pickle_before:
                raise CannotRunInOtherProcess("it changes its own state, and that change would be lost")


def _call_with_variables(bound_call: functools.partial[Any], variables_of_caller: PickledVariables) -> Any:
    """Gives the function's variables the values that they have in the calling process, and returns the call's result.

    Raises `CannotRunInOtherProcess` if the call changes any of those variables.
    """
    # A `ReachableVariables` holds the objects that the variables referred to when it was made. Both the assignment and
    # the call may bind the variables to other objects, so a new `ReachableVariables` is made after each.
    ReachableVariables(bound_call.func).assign(variables_of_caller)
    values_before = ReachableVariables(bound_call.func).pickle_state_to_compare()
    try:
        return awaited_if_async(bound_call())
    finally:
        values_after = ReachableVariables(bound_call.func).pickle_state_to_compare()
        for variable, pickled_value in values_after.items():
            if variable in values_before and values_before[variable] != pickled_value:
                raise CannotRunInOtherProcess(f"it changes the variable {variable.name}, and that change would be lost")


def _pickle_function(bound_call: functools.partial[Any]) -> bytes | None:
    """Returns the pickle of the function with its object or closure, or None if it cannot be pickled.

    The call's arguments are left out, as the function is free to change those.
    """
    try:
        return bytes(cloudpickle.dumps(bound_call.func))
    except Exception:  # The function has come to hold something that cannot be pickled, such as a connection.
        return None
