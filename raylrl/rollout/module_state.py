"""The variables of a user's modules that a function can reach. Each process has its own copy of them."""

import functools
import inspect
import pickle
import sqlite3
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from raylrl.tasks.user_folders import is_in_a_users_folder

PLAIN = (dict, list, set, tuple, bytearray, str, bytes, int, float, type(None))
PLAIN_MODULES = ("collections", "itertools", "types")

Place = tuple[str, str]
"""A module, and a name within it."""
State = dict[Place, bytes]


@dataclass(frozen=True)
class _Variable:
    value: Any
    assign: Callable[[Any], None]


class Reach:
    """Each variable, in the modules that a function leads to, that its code or the code that it calls names."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._names: set[str] = set()
        self._scopes: dict[str, dict[str, Any]] = {}
        self._variables: dict[Place, _Variable] = {}
        self._follow(function)
        followed: set[Place] = set()
        while waiting := self._variables.keys() - followed:
            followed |= waiting
            for place in sorted(waiting):
                self._follow(self._variables[place].value)

    def data(self) -> State:
        """A library's objects are left out, but for its containers: a client or a parser changes as it is used."""
        state: State = {}
        for place, variable in self._variables.items():
            home = type(variable.value).__module__
            if isinstance(variable.value, PLAIN) or home in PLAIN_MODULES or self._is_users(home):
                with suppress(Exception):  # Each object that cannot be pickled says so in its own way.
                    state[place] = pickled(variable.value)
        return state

    def state(self) -> State:
        """Its data, and a count of the writes to each database in memory. One in a file is shared by all processes."""
        state = self.data()
        for place, variable in self._variables.items():
            if isinstance(variable.value, sqlite3.Connection):
                with suppress(sqlite3.Error):  # It is closed.
                    _, _, file = variable.value.execute("pragma database_list").fetchone()
                    if not file:
                        state[place] = pickled(variable.value.total_changes)
        return state

    def take_on(self, data: State) -> None:
        """Gives this process the values that another has."""
        for place, own in self.data().items():
            if data.get(place, own) != own:
                self._variables[place].assign(pickle.loads(data[place]))

    def _is_users(self, module: str | None) -> bool:
        package = str(module).partition(".")[0]
        return is_in_a_users_folder(package) or package == self._package

    def _follow(self, value: Any) -> None:
        functions = self._functions_in(value)
        for function in functions:
            self._names |= _names_in(function.__code__)
            self._scopes.setdefault(function.__globals__.get("__name__", ""), function.__globals__)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with suppress(ValueError):  # The cell is empty.
                    variable = _Variable(cell.cell_contents, functools.partial(setattr, cell, "cell_contents"))
                    self._variables.setdefault((function.__module__, f"{name} of {function.__name__}"), variable)
        if inspect.ismodule(value):
            self._scopes.setdefault(value.__name__, vars(value))
        for name in self._names & sys.modules.keys():  # Those that it imports as it runs.
            if self._is_users(name):
                self._scopes.setdefault(name, vars(sys.modules[name]))
        if functions or inspect.ismodule(value):
            for module in filter(self._is_users, self._scopes):
                self._note_members(module)

    def _note_members(self, module: str) -> None:
        """With the attributes of its classes."""
        scope = self._scopes[module]
        for name in self._names & scope.keys():
            value = scope[name]
            self._variables.setdefault((module, name), _Variable(value, functools.partial(scope.__setitem__, name)))
            if inspect.isclass(value) and value.__module__ == module:
                for attribute in self._names & vars(value).keys():
                    variable = _Variable(vars(value)[attribute], functools.partial(setattr, value, attribute))
                    self._variables.setdefault((module, f"{name}.{attribute}"), variable)

    def _functions_in(self, value: Any) -> list[FunctionType]:
        """The user's functions that calling it, or a method of it, may run."""
        owner = value.__self__ if inspect.ismethod(value) else value
        kind = owner if inspect.isclass(owner) else type(owner)
        candidates = [value]
        if self._is_users(kind.__module__):
            candidates += [member for base in kind.__mro__ for member in vars(base).values()]
        candidates += [inspect.getattr_static(candidate, "__wrapped__", None) for candidate in candidates]
        candidates += [candidate.__func__ for candidate in candidates if type(candidate) in (classmethod, staticmethod)]
        return [found for found in candidates if inspect.isfunction(found) and self._is_users(found.__module__)]


def pickled(value: object) -> bytes:
    """By name where that works, so that an enum's member is the very one that the function's file defines."""
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, AttributeError):
        return bytes(cloudpickle.dumps(value))


def _names_in(code: CodeType) -> set[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
    return names
