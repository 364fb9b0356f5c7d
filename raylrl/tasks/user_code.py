"""A user's modules and functions, in a form that any process can load, and their faults as the user should see them."""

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
from typing import Any

import cloudpickle

from raylrl.errors import UsageError, did_you_mean
from raylrl.records import derive_seed
from raylrl.tasks.neighbours import Neighbours, neighbours_of
from raylrl.tasks.user_folders import UserFolder, stop_searching

MACHINERY = ("raylrl", "ray", "pebble", "asyncio", "concurrent", "importlib")
FRAMES_ELSEWHERE = "_raylrl_frames"
PICKLED = ".pickle"
IN_A_FILE = re.compile(r"\.(py|pickle):")

Frame = tuple[str, traceback.FrameSummary]  # With the package that it ran in.


def _unsearched_folder() -> str | None:
    current = Path.cwd()
    is_searched = any(Path(entry).resolve() == current for entry in sys.path)
    return None if is_searched else str(current)


@dataclass(frozen=True)
class UserModule:
    """An installed module's name, or a file with its content: other nodes may not have the file."""

    location: str
    source: str | bytes | None = None
    """Python's text, or else a pickled table of the objects that `raylrl.train` was given."""
    neighbours: Neighbours = ()
    unsearched: str | None = field(default_factory=_unsearched_folder, compare=False, repr=False)
    """The command's current folder, if the command imports nothing from it. Ray's workers would search it first."""

    @staticmethod
    def read(file: str, purpose: str) -> "UserModule":
        path = Path(file).expanduser().resolve()
        try:
            if path.suffix == PICKLED:
                return UserModule(str(path), path.read_bytes())
            with tokenize.open(path) as stream:
                return UserModule(str(path), stream.read(), neighbours_of(path))
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read the {purpose} file {file}: {getattr(error, 'strerror', error)}.") from None

    @property
    def files(self) -> list[Path]:
        """Those that it was read from."""
        path = Path(self.location)
        return [] if self.source is None else [path, *(path.parent / name for name, _ in self.neighbours)]

    def make_importable(self) -> str:
        """Returns the name of its module, and runs none of its code."""
        stop_searching(self.unsearched)
        if self.source is None:
            return self.location
        if isinstance(self.source, bytes):
            return self._name_of_table
        file = Path(self.location)
        return UserFolder.at(file.parent).add(file, self.source, self.neighbours)

    def load(self) -> types.ModuleType:
        name = self.make_importable()
        try:
            if isinstance(self.source, bytes) and name not in sys.modules:
                table = types.ModuleType(name)
                vars(table).update(cloudpickle.loads(self.source), __file__=self.location)
                sys.modules[name] = table
            module = import_module(name)
        except Exception as error:
            raise UsageError(f"{self.location} does not load:\n{users_traceback(error)}") from None
        if self.source is not None:
            cloudpickle.register_pickle_by_value(module)  # `ctx.call` then need not run the whole file again.
        return module

    @cached_property
    def _name_of_table(self) -> str:
        return f"raylrl_task_{derive_seed(self.location, self.source)}"


@dataclass(frozen=True)
class UserFunction:
    """What a setting names as `./file.py:function` or `package.module:function`."""

    module: UserModule
    name: str

    @staticmethod
    def find(reference: str, key: str) -> "UserFunction":
        place, _, name = reference.rpartition(":")
        is_file = place.endswith((".py", PICKLED))
        if not name.isidentifier() or not (is_file or all(map(str.isidentifier, place.split(".")))):
            raise UsageError(f'{key} is "{reference}"; expected ./file.py:function or package.module:function.')
        return UserFunction(UserModule.read(place, key) if is_file else UserModule(place), name)

    def load(self) -> Callable[..., Any]:
        module = self.module.load()
        if not callable(function := getattr(module, self.name, None)):
            known = [it for it in dir(module) if it[0] != "_" and callable(getattr(module, it, None))]
            raise UsageError(f"{self.module.location} has no function {self.name}. {did_you_mean(self.name, known)}")
        return function


@dataclass(frozen=True)
class Keywords:
    """The names by which a function takes arguments."""

    named: list[str]
    required: list[str]
    takes_any: bool

    @staticmethod
    def of(function: Callable[..., Any]) -> "Keywords":
        parameters = inspect.signature(function).parameters.values()
        named = [it for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
        required = [it.name for it in named if it.default is it.empty]
        return Keywords([it.name for it in named], required, any(it.kind is it.VAR_KEYWORD for it in parameters))

    def taken_from(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: it for name, it in offered.items() if self.takes_any or name in self.named}


def users_traceback(error: BaseException) -> str:
    """Without the frames of Ray or raylrl that led to the user's code, unless there are no others."""
    shown = traceback.TracebackException.from_exception(error)
    frames = frames_of(error)
    theirs = [place for place, (package, _) in enumerate(frames) if package not in MACHINERY]
    kept = sorted({*theirs, len(frames) - 1}) if theirs else range(1, len(frames))
    shown.stack = traceback.StackSummary.from_list([frames[place][1] for place in kept])
    return "".join(shown.format()).rstrip()


def frames_of(error: BaseException) -> list[Frame]:
    """Those in this process, and then those in the process that it came from."""
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    here = zip((it.partition(".")[0] for it in modules), traceback.extract_tb(error.__traceback__), strict=False)
    return [*here, *getattr(error, FRAMES_ELSEWHERE, [])]
