"""Makes each folder of a user's code a package of its own, so that two folders can each have a `utils.py`.

`sys.modules` has room for one `utils`. So where a user's code says `import utils`, and its folder has that module, it
gets `raylrl_folder_DIGEST.utils`. The imports of all other code are left as they are.
"""

import builtins
import functools
import importlib
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import BuiltinImporter, FrozenImporter, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from raylrl.records import digest
from raylrl.tasks.neighbours import Neighbours, folder_with

PREFIX = "raylrl_folder_"

_folders: dict[str, "UserFolder"] = {}  # By the name of the package.
_added_paths: set[str] = set()  # The entries that users' files have added to `sys.path`.
_pythons_import = builtins.__import__
_pythons_import_module = importlib.import_module


class UserFolder:
    def __init__(self, path: Path, package: str) -> None:
        self.path = path
        self.package = package
        self.searched = [str(path)]
        """The folder, and any copies of its modules."""
        self.sources: dict[str, str | bytes] = {}
        """By module, the code as it was when the command began. The file may have been edited since."""
        self.files: dict[str, str] = {}
        """By module, the files that settings name. This node need not have them."""
        self._known: dict[str, tuple[str, Neighbours]] = {}
        self._added_in_front: list[str] = []
        self._added_behind: list[str] = []
        self._path_before: set[str] | None = None
        self._private_names: dict[str, str | None] = {}
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = self.searched
        sys.modules[package] = module_from_spec(spec)

    @staticmethod
    def at(path: Path) -> "UserFolder":
        _watch_imports()
        package = PREFIX + digest(str(path))[:12]
        if package not in _folders:
            _folders[package] = UserFolder(path, package)
        return _folders[package]

    def add(self, file: Path, source: str, neighbours: Neighbours) -> str:
        """Makes a file of this folder importable, and returns the name of its module."""
        name = f"{self.package}.{file.stem.replace('.', '_')}"
        if self._known.get(name) == (source, neighbours):
            return name
        sources: dict[str, str | bytes] = {name: source}
        for relative, content in neighbours:
            parts = relative.removesuffix(".py").removesuffix("/__init__").split("/")
            sources[".".join([self.package, *parts])] = _text_of(content)
        if any(self.sources.get(module, code) != code for module, code in sources.items()):
            self._forget()  # A file was edited, under `try watch=true`.
        self.sources |= sources
        self.files[name] = str(file)
        self._known[name] = source, neighbours
        found_in = str(folder_with(neighbours, self.path))
        if found_in not in self.searched:
            self.searched.insert(0, found_in)
        self._private_names.clear()
        importlib.invalidate_caches()
        return name

    def _forget(self) -> None:
        for name in list(sys.modules):
            if name.startswith(f"{self.package}."):
                del sys.modules[name]
                vars(sys.modules[self.package]).pop(name.removeprefix(f"{self.package}."), None)
        self.sources.clear()
        self.files.clear()
        self._known.clear()
        self.searched[:] = [str(self.path)]

    @contextmanager
    def loading(self) -> Iterator[None]:
        """What its modules add to `sys.path` as they load is searched for them before what others add."""
        outer = self._path_before
        if outer is None:
            self._path_before = set(map(str, sys.path))
        try:
            yield
        finally:
            self._note_added_paths()
            self._path_before = outer

    def _note_added_paths(self) -> None:
        if self._path_before is None:
            return
        added = self._added_in_front
        for entry in map(str, sys.path):
            if entry in self._path_before:
                added = self._added_behind
            elif entry not in added and "site-packages" not in entry:  # Some libraries add a folder of their own.
                added.append(entry)
                _added_paths.add(entry)
                self._private_names.clear()

    def private_name(self, name: str, importer: str) -> str | None:
        """The module that `import name` means in the module `importer`. None leaves the import to Python."""
        first, dot, rest = name.partition(".")
        if importer == f"{self.package}.{first}" and _is_installed(first):  # As in a math_verify.py that wraps it.
            return None
        self._note_added_paths()
        if first not in self._private_names:
            self._private_names[first] = self._find(first)
        found = self._private_names[first]
        return found and found + dot + rest

    def _find(self, name: str) -> str | None:
        if name == "raylrl" or BuiltinImporter.find_spec(name) or FrozenImporter.find_spec(name):
            return None
        added_by_any = [entry for entry in sys.path if entry in _added_paths]
        for entry in [*self._added_in_front, str(self.path), *self._added_behind, *added_by_any]:
            path = Path(entry).resolve()
            is_own = path == self.path
            spec = PathFinder.find_spec(name, self.searched if is_own else [str(path)])
            if spec is None:
                continue
            # A script's folder comes before all that is installed. A package's folder, or a mere directory, does not.
            comes_first = is_own and spec.origin is not None and not (path / "__init__.py").exists()
            if comes_first or not _is_installed(name):
                return UserFolder.at(path)._name_for(spec)
        return None

    def _name_for(self, spec: ModuleSpec) -> str | None:
        """None for a library with compiled parts, which works only under its own name."""
        files = [Path(spec.origin)] if spec.origin else []
        if spec.origin and spec.submodule_search_locations:
            files += Path(spec.origin).parent.rglob("*.so")
        if not any(file.suffix == ".so" for file in files):
            return f"{self.package}.{spec.name}"
        if str(self.path) not in sys.path:
            sys.path.append(str(self.path))
        return None


def _text_of(content: bytes) -> str | bytes:
    try:
        return decode_source(content)
    except (SyntaxError, UnicodeDecodeError):  # Importing the file will say what is wrong with it.
        return content


def _is_installed(name: str) -> bool:
    """Whether Python finds the module in no folder of the user's. Ray and `python -m` search the current one too."""
    theirs = {Path.cwd(), *(folder.path for folder in _folders.values())}
    entries = [entry for entry in sys.path if entry not in _added_paths and Path(entry).resolve() not in theirs]
    for finder in sys.meta_path:  # An editable install may have a finder of its own.
        if not isinstance(finder, _PlainNames) and finder.find_spec(name, entries if finder is PathFinder else None):
            return True
    return False


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never from a .pyc file, which misses an edit that is made within the same second."""
        sources = _folder_of(fullname).sources
        if fullname not in sources:
            sources[fullname] = _text_of(self.get_data(self.path))
        source = sources[fullname]
        if isinstance(source, str):
            linecache.cache[self.path] = (len(source), None, source.splitlines(keepends=True), self.path)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        with _folder_of(module.__name__).loading():
            super().exec_module(module)


class _OwnModules:
    """Finds the modules within the folders' packages."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _folders:
            return None
        if file := _folder_of(name).files.get(name):
            return spec_from_file_location(name, file, loader=_Loader(name, file), submodule_search_locations=None)
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _PlainNames:
    """The last resort for a library that imports a user's module by its plain name, as `pickle.load` does."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        frame: Any = sys._getframe()
        while frame and not _importer_in(frame.f_globals):
            frame = frame.f_back
        private = _private_name(name, frame.f_globals) if frame and path is None else None
        return ModuleSpec(name, self, loader_state=private) if private else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = _pythons_import_module(module.__spec__.loader_state)


def _folder_of(module: str) -> UserFolder:
    return _folders[module.partition(".")[0]]


def _importer_in(scope: Mapping[str, Any] | None) -> str | None:
    """The name of the module whose globals these are, if that is a user's."""
    name = scope.get("__name__") if isinstance(scope, dict) else None
    return name if isinstance(name, str) and name.partition(".")[0] in _folders else None


def _private_name(name: str, scope: Mapping[str, Any] | None) -> str | None:
    importer = _importer_in(scope)
    return _folder_of(importer).private_name(name, importer) if importer and name else None


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    # C code passes an empty list, and then looks for the plain name in `sys.modules`.
    is_left_to_python = level > 0 or (isinstance(fromlist, list) and not fromlist)
    private = None if is_left_to_python else _private_name(name, globals or sys._getframe(1).f_globals)
    if private is None:
        return _pythons_import(name, globals, locals, fromlist, level)
    module = _pythons_import(private, globals, locals, fromlist)
    if fromlist:
        return module
    package, first, *_ = private.split(".")  # `import a.b` binds `a`.
    return sys.modules[f"{package}.{first}"]


def _import_module(name: str, package: str | None = None) -> ModuleType:
    private = None if name.startswith(".") else _private_name(name, sys._getframe(1).f_globals)
    return _pythons_import_module(private or name, package)


@functools.cache
def _watch_imports() -> None:
    """For the whole process, as a function that `ctx.call` has pickled would lose any builtins of its own."""
    builtins.__import__ = _import
    importlib.import_module = _import_module
    sys.meta_path.insert(0, _OwnModules())
    sys.meta_path.append(_PlainNames())
