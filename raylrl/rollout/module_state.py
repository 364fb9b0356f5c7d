"""Finds the variables of a user's modules that a function can reach.

Each process has its own copy of those variables. When `main_thread.py` moves a call to another process, it uses this
file to carry the variables' values there, and to notice if the call changes any of them.
"""

import functools
import inspect
import pickle
import sqlite3
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from raylrl.tasks.user_folders import is_in_a_users_folder

# A value counts as data if it has one of these types, if its type is from one of these modules, or if its type is the
# user's own. Any other object of a library is left out, since a client or a parser changes merely by being used.
DATA_TYPES = (dict, list, set, tuple, bytearray, str, bytes, int, float, type(None))
MODULES_OF_DATA_TYPES = ("collections", "itertools", "types")


class VariableId(NamedTuple):
    """Identifies a variable, in the same way in every process."""

    module: str
    name: str
    """A global's name, "Class.attribute", or "variable of function" for a variable in a closure."""


PickledVariables = dict[VariableId, bytes]


@dataclass(frozen=True)
class _Variable:
    value: Any
    assign: Callable[[Any], None]
    """Binds the variable to another value."""


class ReachableVariables:
    """The variables in the user's modules that a function mentions, itself or through the functions that it calls.

    The search goes by names alone, so it may find more than a call would really use.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function_package = _top_package(getattr(function, "__module__", ""))
        self._names_in_code: set[str] = set()
        self._globals_by_module: dict[str, dict[str, Any]] = {}
        self._variables: dict[VariableId, _Variable] = {}

        # A variable's value may be a function, a class, an object or a module that leads to further variables.
        self._follow(function)
        followed_ids: set[VariableId] = set()
        while True:
            new_ids = self._variables.keys() - followed_ids
            if not new_ids:
                break
            followed_ids |= new_ids
            for variable_id in sorted(new_ids):
                self._follow(self._variables[variable_id].value)

    def pickle_data_values(self) -> PickledVariables:
        """Returns the pickled value of each variable that holds data and can be pickled."""
        data: PickledVariables = {}
        for variable_id, variable in self._variables.items():
            type_module = type(variable.value).__module__
            has_standard_data_type = isinstance(variable.value, DATA_TYPES) or type_module in MODULES_OF_DATA_TYPES
            if has_standard_data_type or self._is_user_module(type_module):
                with suppress(Exception):  # The type of a pickling error depends on the object that fails.
                    data[variable_id] = pickle_value(variable.value)
        return data

    def pickle_state_to_compare(self) -> PickledVariables:
        """Returns the pickled state of the variables, to be compared before and after a call.

        A variable that holds data is represented by its value. A connection to an SQLite database in memory is
        represented by its count of writes. An SQLite database in a file is left out, as all processes share it.
        """
        snapshot = self.pickle_data_values()
        for variable_id, variable in self._variables.items():
            if isinstance(variable.value, sqlite3.Connection):
                with suppress(sqlite3.Error):  # The connection is closed.
                    _, _, database_file = variable.value.execute("pragma database_list").fetchone()
                    if not database_file:
                        snapshot[variable_id] = pickle_value(variable.value.total_changes)
        return snapshot

    def assign(self, other_data: PickledVariables) -> None:
        """Gives the variables in this process the values that they have in another process, where those differ."""
        for variable_id, pickled_value in self.pickle_data_values().items():
            if variable_id in other_data and other_data[variable_id] != pickled_value:
                self._variables[variable_id].assign(pickle.loads(other_data[variable_id]))

    def _is_user_module(self, module: str | None) -> bool:
        """Returns whether the module is the user's own code. The package that defines the function always counts."""
        package = _top_package(module)
        return is_in_a_users_folder(package) or package == self._function_package

    def _follow(self, value: Any) -> None:
        """Adds the variables that `value` leads to directly."""
        functions = self._user_functions_in(value)
        for function in functions:
            self._names_in_code |= _names_in(function.__code__)
            self._globals_by_module.setdefault(function.__globals__.get("__name__", ""), function.__globals__)
            self._add_closure_variables(function)
        if inspect.ismodule(value):
            self._globals_by_module.setdefault(value.__name__, vars(value))
        for name in self._names_in_code & sys.modules.keys():  # A function may import these modules as it runs.
            if self._is_user_module(name):
                self._globals_by_module.setdefault(name, vars(sys.modules[name]))
        if functions or inspect.ismodule(value):
            for module in self._globals_by_module:
                if self._is_user_module(module):
                    self._add_module_variables(module)

    def _add_closure_variables(self, function: FunctionType) -> None:
        """Adds the variables of enclosing functions that `function` uses."""
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # The cell is empty, as the variable has not been assigned yet.
                variable = _Variable(cell.cell_contents, assign=functools.partial(setattr, cell, "cell_contents"))
                self._variables.setdefault(VariableId(function.__module__, f"{name} of {function.__name__}"), variable)

    def _add_module_variables(self, module: str) -> None:
        """Adds the module's globals that the code names, and the attributes of its classes that the code names."""
        module_globals = self._globals_by_module[module]
        for name in self._names_in_code & module_globals.keys():
            value = module_globals[name]
            variable = _Variable(value, assign=functools.partial(module_globals.__setitem__, name))
            self._variables.setdefault(VariableId(module, name), variable)
            if inspect.isclass(value) and value.__module__ == module:
                for attribute in self._names_in_code & vars(value).keys():
                    variable = _Variable(vars(value)[attribute], assign=functools.partial(setattr, value, attribute))
                    self._variables.setdefault(VariableId(module, f"{name}.{attribute}"), variable)

    def _user_functions_in(self, value: Any) -> list[FunctionType]:
        """Returns the user's functions that may run if `value`, or one of its methods, is called."""
        owner = value.__self__ if inspect.ismethod(value) else value
        owner_class = owner if inspect.isclass(owner) else type(owner)
        candidates = [value]
        if self._is_user_module(owner_class.__module__):
            for base_class in owner_class.__mro__:
                candidates += vars(base_class).values()
        # A decorator keeps the function that it wraps as `__wrapped__`, and a class or static method as `__func__`.
        candidates += [inspect.getattr_static(candidate, "__wrapped__", None) for candidate in candidates]
        candidates += [candidate.__func__ for candidate in candidates if type(candidate) in (classmethod, staticmethod)]
        functions = [candidate for candidate in candidates if inspect.isfunction(candidate)]
        return [function for function in functions if self._is_user_module(function.__module__)]


def pickle_value(value: object) -> bytes:
    """Returns the value's pickle, from cloudpickle only if plain pickle fails.

    Plain pickle is preferred because it refers to a class by name, where cloudpickle may copy the class. An enum's
    member is then unpickled as the very member that the function's file defines, and compares equal to it.
    """
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(value))


def _top_package(module: str | None) -> str:
    """Returns "a" for the module "a.b.c"."""
    return str(module).partition(".")[0]


def _names_in(code: CodeType) -> set[str]:
    """Returns the names of globals, attributes and imports that the code uses, with those of the functions in it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names
