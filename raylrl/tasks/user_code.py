"""Carries a user's modules and functions to any process, and shows their errors without raylrl's own frames.

The command reads a user's file once, and its text travels with the settings, as other nodes may not have the file.
"""

import inspect
import re
import sys
import tokenize
import traceback
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from raylrl.errors import UsageError, did_you_mean
from raylrl.records import derive_seed
from raylrl.tasks.neighbours import Neighbours, neighbours_of
from raylrl.tasks.user_folders import UserFolder, remove_from_sys_path

HIDDEN_PACKAGES = ("raylrl", "ray", "pebble", "asyncio", "concurrent", "importlib")
"""The packages whose frames are left out of a traceback that is shown to the user."""
REMOTE_FRAMES_ATTRIBUTE = "_raylrl_frames"
"""The attribute in which an error that came from another process keeps the frames that it had there."""
PICKLE_SUFFIX = ".pickle"
"""The suffix of the file that holds the functions and classes that a program gave to `raylrl.train`."""
FILE_REFERENCE_PATTERN = re.compile(r"\.(py|pickle):")
"""Matches within a reference such as "./tasks.py:MyTask"."""


class Frame(NamedTuple):
    """One entry of a traceback, with the top-level package that it ran in."""

    package: str
    summary: traceback.FrameSummary


def _current_folder_unless_on_path() -> str | None:
    """Returns the current folder, or None if that is on `sys.path`."""
    current_folder = Path.cwd()
    is_searched = any(Path(entry).resolve() == current_folder for entry in sys.path)
    return None if is_searched else str(current_folder)


@dataclass(frozen=True)
class UserModule:
    """A module that any node can load: either an installed module's name, or a file together with its content."""

    location: str
    """The installed module's name, or the file's absolute path."""
    source: str | bytes | None = None
    """A Python file's text, a pickled dictionary of the objects that `raylrl.train` was given, or None if installed."""
    neighbours: Neighbours = ()
    """The relative path and the content of each module beside the file that the file imports."""
    folder_to_exclude: str | None = field(default_factory=_current_folder_unless_on_path, compare=False, repr=False)
    """The command's current folder, if that is not on the command's `sys.path`. A Ray worker puts that folder first on
    its own `sys.path`, so it is taken off there, and imports mean the same as in the command."""

    @staticmethod
    def read(file: str, purpose: str) -> "UserModule":
        """Reads a file, and runs none of its code. `purpose`, such as "task" or "reward", names it in an error."""
        path = Path(file).expanduser().resolve()
        try:
            if path.suffix == PICKLE_SUFFIX:
                return UserModule(str(path), path.read_bytes())
            with tokenize.open(path) as stream:  # This honours any encoding that the Python file declares.
                return UserModule(str(path), stream.read(), neighbours_of(path))
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            reason = getattr(error, "strerror", error)
            raise UsageError(f"Cannot read the {purpose} file {file}: {reason}.") from None

    @property
    def files(self) -> list[Path]:
        """The paths of the file and of its neighbours. An installed module has none."""
        if self.source is None:
            return []
        path = Path(self.location)
        neighbour_paths = [path.parent / relative_path for relative_path, _ in self.neighbours]
        return [path, *neighbour_paths]

    def make_importable(self) -> str:
        """Prepares this process to import the module, and returns the module's name. None of its code runs."""
        remove_from_sys_path(self.folder_to_exclude)
        if self.source is None:
            return self.location
        if isinstance(self.source, bytes):
            return self._name_of_pickled_module
        file = Path(self.location)
        # A `UserFolder` keeps one folder's modules apart from any of the same name in the user's other folders.
        module_name = UserFolder.at(file.parent).add(file, self.source, self.neighbours)
        return module_name

    def load(self) -> types.ModuleType:
        """Imports the module and returns it. An error in its code becomes a `UsageError` with the user's traceback."""
        name = self.make_importable()
        try:
            if isinstance(self.source, bytes) and name not in sys.modules:
                pickled_module = types.ModuleType(name)
                vars(pickled_module).update(cloudpickle.loads(self.source), __file__=self.location)
                sys.modules[name] = pickled_module
            module = import_module(name)
        except Exception as error:
            raise UsageError(f"{self.location} does not load:\n{format_user_traceback(error)}") from None
        if self.source is not None:
            # A function that is sent to another process then carries its code, so that process need not run the file.
            cloudpickle.register_pickle_by_value(module)
        return module

    @cached_property
    def _name_of_pickled_module(self) -> str:
        """A name that depends on the pickle's path and content, and is the same in every process."""
        stable_hash = derive_seed(self.location, self.source)
        return f"raylrl_task_{stable_hash}"


@dataclass(frozen=True)
class UserFunction:
    """A function or class that a setting names as `./file.py:function` or `package.module:function`."""

    module: UserModule
    name: str

    @staticmethod
    def find(reference: str, key: str) -> "UserFunction":
        """Parses `reference`, which is the value of the setting `key`, and reads any file that it names."""
        location, _, name = reference.rpartition(":")
        is_file = location.endswith((".py", PICKLE_SUFFIX))
        is_module_name = all(part.isidentifier() for part in location.split("."))
        if not name.isidentifier() or not (is_file or is_module_name):
            raise UsageError(f'{key} is "{reference}"; expected ./file.py:function or package.module:function.')
        module = UserModule.read(location, purpose=key) if is_file else UserModule(location)
        return UserFunction(module, name)

    def load(self) -> Callable[..., Any]:
        """Imports the function's module, and returns the function."""
        module = self.module.load()
        function = getattr(module, self.name, None)
        if not callable(function):
            public_names = [name for name in dir(module) if not name.startswith("_")]
            function_names = [name for name in public_names if callable(getattr(module, name, None))]
            suggestion = did_you_mean(self.name, function_names)
            raise UsageError(f"{self.module.location} has no function {self.name}. {suggestion}")
        return function


@dataclass(frozen=True)
class Keywords:
    """The names by which a function takes arguments, so that it can be given just those that it asks for."""

    named: list[str]
    """Every parameter except `*args` and `**kwargs`."""
    required: list[str]
    """The named parameters that have no default."""
    takes_any: bool
    """Whether the function has `**kwargs`."""

    @staticmethod
    def of(function: Callable[..., Any]) -> "Keywords":
        """Returns the keywords in the function's signature."""
        named = []
        required = []
        takes_any = False
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                takes_any = True
            elif parameter.kind is not parameter.VAR_POSITIONAL:
                named.append(parameter.name)
                if parameter.default is parameter.empty:
                    required.append(parameter.name)
        return Keywords(named, required, takes_any)

    def taken_from(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those of the offered arguments that the function accepts."""
        return {name: value for name, value in offered.items() if self.takes_any or name in self.named}


def format_user_traceback(error: BaseException) -> str:
    """Formats the error with only the frames of the user's code, and the frame that raised it.

    If no frame is the user's, all are shown but the first, which is the frame that caught the error.
    """
    frames = traceback_frames(error)
    if all(frame.package in HIDDEN_PACKAGES for frame in frames):
        shown_frames = frames[1:]
    else:
        *outer_frames, raising_frame = frames
        shown_frames = [frame for frame in outer_frames if frame.package not in HIDDEN_PACKAGES]
        shown_frames.append(raising_frame)
    report = traceback.TracebackException.from_exception(error)
    report.stack = traceback.StackSummary.from_list([frame.summary for frame in shown_frames])
    return "".join(report.format()).rstrip()


def traceback_frames(error: BaseException) -> list[Frame]:
    """Returns the error's frames in this process, and then its frames in any process that it came from."""
    live_frames = traceback.walk_tb(error.__traceback__)
    summaries = traceback.extract_tb(error.__traceback__)
    frames = []
    for (live_frame, _line), summary in zip(live_frames, summaries, strict=False):
        module_name = str(live_frame.f_globals.get("__name__"))
        package = module_name.partition(".")[0]
        frames.append(Frame(package, summary))
    return [*frames, *getattr(error, REMOTE_FRAMES_ATTRIBUTE, [])]
