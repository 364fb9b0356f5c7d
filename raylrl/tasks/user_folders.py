"""Lets each of a user's files import the modules of its own folder, even where two folders each have a `utils.py`.

A folder goes at the end of `sys.path`, and its modules have their plain names. But `sys.modules` has room for one
`utils`. So where Python would give a user's code that of another folder, it gets `raylrl_folder_DIGEST.utils`.
The files that settings name are in that package too, as this node need not have them.
"""

import builtins
import functools
import importlib
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from raylrl.filesystem import write_whole
from raylrl.models.files import cache_folder
from raylrl.records import digest
from raylrl.tasks.namesakes import means_neighbour
from raylrl.tasks.neighbours import Neighbours, folder_with

PREFIX = "raylrl_folder_"

Layout = list[tuple[str, list[str], list[str], list[str], list[str]]]
"""For each folder: its path, where it is searched, what it put before and behind `sys.path`, and its plain names."""

_owners: dict[str, "UserFolder"] = {}  # By the name of a folder's package, or the plain name of one of its modules.
_folders: dict[str, "UserFolder"] = {}  # By path, and by the path of each copy.
_added_paths: set[str] = set()  # The entries that users' files have added to `sys.path`.
_pythons_import = builtins.__import__
_pythons_import_module = importlib.import_module


class UserFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.package = PREFIX + digest(str(path))[:12]
        self.searched = [str(path)]
        """The folder, and any copies of its modules."""
        self.sources: dict[str, str | bytes] = {}
        """By file, the code as it was when the command began. It may have been edited since."""
        self.files: dict[str, str] = {}
        """By module, the files that settings name."""
        self.added_in_front: list[str] = []
        self.added_behind: list[str] = []
        self._known: dict[Path, tuple[str, Neighbours]] = {}
        self._path_before: set[str] | None = None
        self._preferred: set[tuple[str, str]] = set()
        """Each importer that means a module of this folder and not the library of that name, with the name."""
        self._names: dict[tuple[str, str], str] = {}
        spec = ModuleSpec(self.package, None, is_package=True)
        spec.submodule_search_locations = self.searched
        sys.modules[self.package] = module_from_spec(spec)
        _owners[self.package] = self

    @staticmethod
    def at(path: Path) -> "UserFolder":
        _watch_imports()
        if str(path) not in _folders:
            _folders[str(path)] = UserFolder(path)
        return _folders[str(path)]

    def add(self, file: Path, source: str, neighbours: Neighbours) -> str:
        """Makes a file of this folder importable, and returns the name of its module."""
        stem = file.stem.replace(".", "_")
        if self._known.get(file) != (source, neighbours):
            sources: dict[str, str | bytes] = {str(file): source}
            for relative, content in neighbours:
                sources[str(self.path / relative)] = _text_of(content)
            if any(self.sources.get(path, code) != code for path, code in sources.items()):
                self._forget()  # A file was edited, under `try watch=true`.
            self.sources |= sources
            self.search(str(folder_with(neighbours, self.path)))
            self._settle_namesakes(sources, neighbours)
            self._known[file] = source, neighbours
        is_a_neighbour_too = _owners.get(stem) is self and not (self.path / stem / "__init__.py").exists()
        name = stem if is_a_neighbour_too else f"{self.package}.{stem}"
        self.files[name] = str(file)
        return name

    def search(self, entry: str) -> None:
        """`entry` is this folder, or a copy of some of its modules."""
        _folders[entry] = self
        if entry not in self.searched:
            self.searched.insert(0, entry)
        if entry not in sys.path:
            sys.path.append(entry)
        self._names.clear()
        importlib.invalidate_caches()

    def _settle_namesakes(self, sources: dict[str, str | bytes], neighbours: Neighbours) -> None:
        if (self.path / "__init__.py").exists():  # Python never searches a package's own folder.
            return
        for name in {_first_part(relative) for relative, _ in neighbours}:
            own = PathFinder.find_spec(name, self.searched)
            if own is None or own.origin is None or self._is_found_by_python(name) or not _is_installed(name):
                continue
            for path, code in sources.items():
                importer = _first_part(str(Path(path).relative_to(self.path)))
                if importer != name and means_neighbour(path, code, own):
                    self._preferred.add((importer, name))

    def _forget(self) -> None:
        for name in list(sys.modules):
            if name != self.package and _owners.get(name.partition(".")[0]) is self:
                del sys.modules[name]
                vars(sys.modules[self.package]).pop(name.removeprefix(f"{self.package}."), None)
        for known in (self.sources, self.files, self._known, self._preferred):
            known.clear()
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
        added = self.added_in_front
        for entry in map(str, sys.path):
            if entry in self._path_before:
                added = self.added_behind
            elif entry not in added and "site-packages" not in entry:  # Some libraries add a folder of their own.
                added.append(entry)
                _added_paths.add(entry)
                self._names.clear()

    def full_name(self, name: str, importer: str) -> str:
        """The module that `import name` means in the module `importer`."""
        first, dot, rest = name.partition(".")
        key = importer.removeprefix(f"{self.package}.").partition(".")[0], first
        self._note_added_paths()
        if key not in self._names:
            self._names[key] = self._private_name(first) if key in self._preferred else self._find(first)
        return self._names[key] + dot + rest

    def _find(self, name: str) -> str:
        for entry in [*self.added_in_front, str(self.path), *self.added_behind]:
            path = Path(entry).resolve()
            spec = PathFinder.find_spec(name, self.searched if path == self.path else [str(path)])
            if spec is None or name == "raylrl":
                continue
            folder = UserFolder.at(path)
            is_installed = _is_installed(name)
            is_loaded_privately = f"{folder.package}.{name}" in sys.modules.keys() | folder.files.keys()
            if is_installed and (is_loaded_privately or spec.origin is None or not folder._is_found_by_python(name)):
                return name
            if is_loaded_privately or not folder._is_found_by_python(name):
                return folder._private_name(name)
            _owners[name] = folder
            break
        return name

    def _is_found_by_python(self, name: str) -> bool:
        """Whether a plain import gives the module of this folder."""
        if name in _owners:
            return _owners[name] is self
        spec = getattr(sys.modules[name], "__spec__", None) if name in sys.modules else _spec_of(name, None)
        places = [*(spec.submodule_search_locations or []), spec.origin] if spec else []
        found_in = Path(places[0]).parent.resolve() if places and places[0] and Path(places[0]).exists() else None
        return any(found_in == Path(entry).resolve() for entry in self.searched)

    def _private_name(self, name: str) -> str:
        """A process that the user's code spawns inherits only `sys.path`, so the package is put there too."""
        if not PathFinder.find_spec(self.package):
            code = f"import {__name__}\n{__name__}.adopt({layout()!r})\n"
            folder = cache_folder(f"modules/{digest(self.package + code)}")
            folder.mkdir(parents=True, exist_ok=True)
            write_whole(folder / f"{self.package}.py", code.encode())
            sys.path.append(str(folder))
        return f"{self.package}.{name}"


def layout() -> Layout:
    """What another process must `adopt`, so that each name means there what it means here."""
    found: Layout = []
    for folder in dict.fromkeys(_folders.values()):
        names = [name for name, owner in _owners.items() if owner is folder]
        found.append((str(folder.path), folder.searched, folder.added_in_front, folder.added_behind, names))
    return found


def adopt(parents: Layout) -> None:
    for path, searched, in_front, behind, names in parents:
        folder = UserFolder.at(Path(path))
        folder.searched[:] = searched
        folder.added_in_front = in_front
        folder.added_behind = behind
        _added_paths.update(in_front, behind)
        _folders.update(dict.fromkeys(searched, folder))
        _owners.update(dict.fromkeys(names, folder))


def stop_searching(entry: str | None) -> None:
    """Takes a folder off `sys.path`, unless a user's file lies in it."""
    if entry in sys.path and entry not in _folders:
        sys.path[:] = [other for other in sys.path if other != entry]


def is_in_a_users_folder(module: str) -> bool:
    return module.partition(".")[0] in _owners


def _first_part(relative: str) -> str:
    return relative.partition("/")[0].removesuffix(".py")


def _text_of(content: bytes) -> str | bytes:
    try:
        return decode_source(content)
    except (SyntaxError, UnicodeDecodeError):  # Importing the file will say what is wrong with it.
        return content


def _spec_of(name: str, entries: list[str] | None) -> ModuleSpec | None:
    """What Python would find by itself, with `entries` in place of `sys.path`."""
    for finder in sys.meta_path:  # An editable install may have a finder of its own.
        if isinstance(finder, _OwnModules):
            continue
        if spec := finder.find_spec(name, entries if finder is PathFinder else None):
            return spec
    return None


def _is_installed(name: str) -> bool:
    """Whether Python finds the module in no folder of the user's. Ray and `python -m` search the current one too."""
    theirs = {Path.cwd(), *(Path(entry).resolve() for entry in [*_folders, *_added_paths])}
    return _spec_of(name, [entry for entry in sys.path if Path(entry).resolve() not in theirs]) is not None


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """Never from a .pyc file, which misses an edit that is made within the same second."""
        sources = _owners[fullname.partition(".")[0]].sources
        if self.path not in sources:
            sources[self.path] = _text_of(self.get_data(self.path))
        source = sources[self.path]
        if isinstance(source, str):
            linecache.cache[self.path] = (len(source), None, source.splitlines(keepends=True), self.path)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        with _owners[module.__name__.partition(".")[0]].loading():
            super().exec_module(module)


class _OwnModules:
    """Finds the modules of the users' folders, under either kind of name."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        folder = _owners.get(name.partition(".")[0])
        if folder is None:
            return None
        if file := folder.files.get(name):
            return spec_from_file_location(name, file, loader=_Loader(name, file), submodule_search_locations=None)
        spec = PathFinder.find_spec(name, path or folder.searched)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        elif spec and spec.submodule_search_locations:  # A mere directory would merge with those of other folders.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec


def _full_name(name: str, scope: Mapping[str, Any] | None) -> str:
    """The module that `import name` means in the module whose globals are `scope`."""
    importer = scope.get("__name__") if isinstance(scope, dict) else None
    if not name or not isinstance(importer, str) or not is_in_a_users_folder(importer):
        return name
    return _owners[importer.partition(".")[0]].full_name(name, importer)


def _import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> ModuleType:
    # C code passes an empty list, and then looks for the plain name in `sys.modules`.
    is_left_to_python = level > 0 or (isinstance(fromlist, list) and not fromlist)
    full_name = name if is_left_to_python else _full_name(name, globals or sys._getframe(1).f_globals)
    module = _pythons_import(full_name, globals, locals, fromlist, level)
    if fromlist or full_name == name:
        return module
    package, first, *_ = full_name.split(".")  # `import a.b` binds `a`.
    return sys.modules[f"{package}.{first}"]


def _import_module(name: str, package: str | None = None) -> ModuleType:
    full_name = name if name.startswith(".") else _full_name(name, sys._getframe(1).f_globals)
    return _pythons_import_module(full_name, package)


@functools.cache
def _watch_imports() -> None:
    """For the whole process, as a function that `ctx.call` has pickled would lose any builtins of its own."""
    builtins.__import__ = _import
    importlib.import_module = _import_module
    sys.meta_path.insert(0, _OwnModules())
