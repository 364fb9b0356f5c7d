"""Lets each of a user's files import the modules of its own folder, even where two folders each have a `utils.py`.

Why: a run may load `a/reward.py` and `b/reward.py`, and each may say `import utils`. Both folders go at the end of
`sys.path`, but `sys.modules` has room for only one `utils`, so Python would give both files the same module.

A module in a user's folder therefore has one of two names:

- Its plain name, `utils`, if that is the module that Python finds by itself.
- Otherwise a private name, `raylrl_folder_DIGEST.utils`, in a package that stands for the folder. A file that a setting
  names, such as `reward=./a/reward.py:score`, is in that package too, as this node may have only the file's text.

A file's *neighbours* are the modules beside it that it imports. An *importer* is the module that has the `import`.

What is patched: `builtins.__import__` and `importlib.import_module` are wrapped, so that an import in a user's module
gets the right one of those names. An import in any other module is passed on unchanged. A finder is also put first in
`sys.meta_path`, and answers only for the users' modules.

For how long: from when a process first loads a user's file until the process ends, because a function may import when
it is called, long after its file was loaded. The patch covers the whole process, because builtins that were given only
to the user's modules would be lost when one of their functions is pickled, to run in another process.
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
from typing import Any, TypedDict

from raylrl.filesystem import write_atomically
from raylrl.models.files import cache_folder
from raylrl.records import digest
from raylrl.tasks.namesakes import import_means_neighbour
from raylrl.tasks.neighbours import Neighbours, find_or_copy_neighbours

PACKAGE_PREFIX = "raylrl_folder_"
PACKAGE_DIGEST_LENGTH = 12


class UserFolderState(TypedDict):
    """The state of one `UserFolder`, as a plain dictionary whose `repr` is valid Python in any process."""

    path: str
    search_paths: list[str]
    added_in_front: list[str]
    added_behind: list[str]
    top_level_names: list[str]


UserFolderStates = list[UserFolderState]

_folders_by_name: dict[str, "UserFolder"] = {}  # By the name of its package, and by its modules' plain names.
_folders_by_path: dict[str, "UserFolder"] = {}  # By its path, and by the path of each copy of its modules.
_added_paths: set[str] = set()  # The entries that users' files have added to `sys.path`.
_original_import = builtins.__import__
_original_import_module = importlib.import_module


class UserFolder:
    """A folder that holds a user's modules. It decides which module each import in those modules means."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.package = PACKAGE_PREFIX + digest(str(path))[:PACKAGE_DIGEST_LENGTH]
        self.search_paths = [str(path)]
        """Any copies of the folder's modules that were written on this node, and then the folder itself."""
        self.source_by_file: dict[str, str | bytes] = {}
        """Each file's code as it was when the command began. The file may have been edited since."""
        self.file_by_module: dict[str, str] = {}
        """The path of each file that a setting names, by the name of its module."""
        self.added_in_front: list[str] = []
        """The entries that the folder's modules have put at the start of `sys.path`."""
        self.added_behind: list[str] = []
        """The entries that they have put anywhere else in `sys.path`."""
        self._added_files: dict[Path, tuple[str, Neighbours]] = {}
        """The source and the neighbours with which `add` was last called for each file."""
        self._sys_path_before_loading: set[str] | None = None
        """None unless one of the folder's modules is loading."""
        self._overrides_of_libraries: set[tuple[str, str]] = set()
        """(importer, imported name), wherever the importer means this folder's module and not the library so named."""
        self._resolved_names: dict[tuple[str, str], str] = {}
        """A cache of the module that each (importer, imported name) means."""

        spec = ModuleSpec(self.package, loader=None, is_package=True)
        spec.submodule_search_locations = self.search_paths  # The two share one list, so it is changed only in place.
        sys.modules[self.package] = module_from_spec(spec)
        _folders_by_name[self.package] = self

    @staticmethod
    def at(path: Path) -> "UserFolder":
        """Returns the one `UserFolder` for `path`. The first call in a process patches its imports."""
        _patch_imports()
        if str(path) not in _folders_by_path:
            _folders_by_path[str(path)] = UserFolder(path)
        return _folders_by_path[str(path)]

    def add(self, file: Path, source: str, neighbours: Neighbours) -> str:
        """Makes a file of this folder importable, and returns the name of its module.

        `neighbours` holds the relative path and the content of each module beside the file that the file imports.
        """
        if self._added_files.get(file) != (source, neighbours):
            self._store_sources(file, source, neighbours)
            self._added_files[file] = (source, neighbours)

        stem = file.stem.replace(".", "_")
        # If another file has imported this one by its plain name, a second name would run its code twice. But if a
        # package of the same name lies beside the file, the plain name means that package.
        has_plain_name = _folders_by_name.get(stem) is self and not (self.path / stem / "__init__.py").exists()
        module_name = stem if has_plain_name else f"{self.package}.{stem}"
        self.file_by_module[module_name] = str(file)
        return module_name

    def _store_sources(self, file: Path, source: str, neighbours: Neighbours) -> None:
        """Keeps the code of a file and of its neighbours, and puts the neighbours where imports will find them."""
        sources: dict[str, str | bytes] = {str(file): source}
        for relative_path, content in neighbours:
            sources[str(self.path / relative_path)] = _decoded_source(content)
        was_edited = any(self.source_by_file.get(path, code) != code for path, code in sources.items())
        if was_edited:  # `raylrl try watch=true` loads a file again after each edit.
            self._forget_modules()
        self.source_by_file |= sources
        # On a node that lacks the user's folder, the neighbours are written to a copy in the cache.
        folder_or_copy = find_or_copy_neighbours(neighbours, self.path)
        self._add_search_path(str(folder_or_copy))
        self._find_overrides_of_libraries(sources, neighbours)

    def _add_search_path(self, entry: str) -> None:
        """Lets imports find modules in `entry`, which is this folder or a copy of some of its modules."""
        _folders_by_path[entry] = self
        if entry not in self.search_paths:
            self.search_paths.insert(0, entry)
        if entry not in sys.path:
            sys.path.append(entry)
        self._resolved_names.clear()
        importlib.invalidate_caches()

    def _find_overrides_of_libraries(self, sources: dict[str, str | bytes], neighbours: Neighbours) -> None:
        """Notes which files mean a neighbour, such as the user's `evaluate.py`, and not the library of that name.

        A file means the neighbour if it uses a name that the neighbour has and the library lacks.
        """
        if (self.path / "__init__.py").exists():  # Within a package, a plain import never means a neighbour.
            return
        neighbour_names = {_top_level_name_of_file(relative_path) for relative_path, _ in neighbours}
        for name in neighbour_names:
            neighbour = PathFinder.find_spec(name, self.search_paths)
            if neighbour is None or neighbour.origin is None:
                continue
            if self._is_found_by_python(name) or not _is_installed(name):  # No library is in the neighbour's way.
                continue
            for path, code in sources.items():
                importer = _top_level_name_of_file(str(Path(path).relative_to(self.path)))
                if importer != name and import_means_neighbour(path, code, neighbour):
                    self._overrides_of_libraries.add((importer, name))

    def _forget_modules(self) -> None:
        """Unloads all of this folder's modules, so that the next import runs their new code."""
        for name in list(sys.modules):
            if name != self.package and _folders_by_name.get(_top_level_name(name)) is self:
                del sys.modules[name]
                package_attributes = vars(sys.modules[self.package])
                package_attributes.pop(name.removeprefix(f"{self.package}."), None)
        self.source_by_file.clear()
        self.file_by_module.clear()
        self._added_files.clear()
        self._overrides_of_libraries.clear()
        self.search_paths[:] = [str(self.path)]

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Records what one of this folder's modules adds to `sys.path` while it loads.

        This folder's imports then search those entries before any that another folder's modules have added.
        """
        outer_sys_path = self._sys_path_before_loading  # It is set already if one module is importing another.
        if outer_sys_path is None:
            self._sys_path_before_loading = {str(entry) for entry in sys.path}
        try:
            yield
        finally:
            self._record_added_paths()
            self._sys_path_before_loading = outer_sys_path

    def _record_added_paths(self) -> None:
        """Sorts the entries of `sys.path` that are new since loading began into `added_in_front` and `added_behind`."""
        if self._sys_path_before_loading is None:
            return
        added_entries = self.added_in_front
        for entry in map(str, sys.path):
            if entry in self._sys_path_before_loading:
                added_entries = self.added_behind  # Any new entry from here on stands behind an old one.
            # An entry in site-packages was added by a library that the module imports, and not by the user.
            elif entry not in added_entries and "site-packages" not in entry:
                added_entries.append(entry)
                _added_paths.add(entry)
                self._resolved_names.clear()

    def resolve_import(self, name: str, importer: str) -> str:
        """Returns the name of the module that `import name` means in `importer`, which is a module of this folder."""
        imported, dot, submodule = name.partition(".")
        importer = _top_level_name(importer.removeprefix(f"{self.package}."))
        key = (importer, imported)
        self._record_added_paths()
        if key not in self._resolved_names:
            if key in self._overrides_of_libraries:
                self._resolved_names[key] = self._private_name(imported)
            else:
                self._resolved_names[key] = self._resolve_top_level(imported)
        return self._resolved_names[key] + dot + submodule

    def _resolve_top_level(self, name: str) -> str:
        """Returns `name`, or a private name if a plain import would give a module of the wrong user's folder."""
        for entry in [*self.added_in_front, str(self.path), *self.added_behind]:
            path = Path(entry).resolve()
            search_paths = self.search_paths if path == self.path else [str(path)]
            spec = PathFinder.find_spec(name, search_paths)
            if spec is None or name == "raylrl":  # `import raylrl` always means this library.
                continue

            folder = UserFolder.at(path)
            private_name = f"{folder.package}.{name}"
            has_private_name = private_name in sys.modules or private_name in folder.file_by_module
            needs_private_name = has_private_name or not folder._is_found_by_python(name)
            is_bare_directory = spec.origin is None  # The directory has no __init__.py, and may hold only data.
            if _is_installed(name) and (needs_private_name or is_bare_directory):
                return name  # A library comes before a user's module of the same name.
            if needs_private_name:
                return folder._private_name(name)
            _folders_by_name[name] = folder
            return name
        return name

    def _is_found_by_python(self, name: str) -> bool:
        """Returns whether an unpatched `import name` gives the module in this folder."""
        if name in _folders_by_name:
            return _folders_by_name[name] is self
        if name in sys.modules:
            spec = getattr(sys.modules[name], "__spec__", None)
        else:
            spec = _unpatched_spec(name, search_paths=None)
        if spec is None:
            return False
        package_folders = list(spec.submodule_search_locations or [])
        location = package_folders[0] if package_folders else spec.origin
        if not location or not Path(location).exists():
            return False
        containing_folder = Path(location).parent.resolve()
        return any(containing_folder == Path(entry).resolve() for entry in self.search_paths)

    def _private_name(self, name: str) -> str:
        """Returns the name of a module within this folder's package, and lets child processes import that package.

        A process that the user's code spawns inherits only `sys.path`. So a small module with the package's name is
        put on `sys.path`, and importing it sets the folders up in that process as they are here.
        """
        if not PathFinder.find_spec(self.package):
            setup_code = f"import {__name__}\n{__name__}.restore_user_folders({user_folder_states()!r})\n"
            setup_folder = cache_folder(f"modules/{digest(self.package + setup_code)}")
            setup_folder.mkdir(parents=True, exist_ok=True)
            write_atomically(setup_folder / f"{self.package}.py", setup_code.encode())
            sys.path.append(str(setup_folder))
        return f"{self.package}.{name}"


def user_folder_states() -> UserFolderStates:
    """Returns the state of every user's folder, with which another process can resolve imports as this one does."""
    states: UserFolderStates = []
    distinct_folders = dict.fromkeys(_folders_by_path.values())
    for folder in distinct_folders:
        top_level_names = [name for name, owner in _folders_by_name.items() if owner is folder]
        state = UserFolderState(
            path=str(folder.path),
            search_paths=folder.search_paths,
            added_in_front=folder.added_in_front,
            added_behind=folder.added_behind,
            top_level_names=top_level_names,
        )
        states.append(state)
    return states


def restore_user_folders(states: UserFolderStates) -> None:
    """Sets up the users' folders in this process as they are in the process that `states` comes from."""
    for state in states:
        folder = UserFolder.at(Path(state["path"]))
        folder.search_paths[:] = state["search_paths"]
        folder.added_in_front = state["added_in_front"]
        folder.added_behind = state["added_behind"]
        _added_paths.update(folder.added_in_front, folder.added_behind)
        for entry in folder.search_paths:
            _folders_by_path[entry] = folder
        for name in state["top_level_names"]:
            _folders_by_name[name] = folder


def remove_from_sys_path(entry: str | None) -> None:
    """Takes a folder off `sys.path`, unless a user's file lies in it."""
    if entry in sys.path and entry not in _folders_by_path:
        sys.path[:] = [other_entry for other_entry in sys.path if other_entry != entry]


def is_in_a_users_folder(module: str) -> bool:
    """Returns whether the module of this name, plain or private, comes from a user's folder."""
    return _top_level_name(module) in _folders_by_name


def _top_level_name(module: str) -> str:
    """Returns "a" for the module "a.b.c"."""
    return module.partition(".")[0]


def _top_level_name_of_file(relative_path: str) -> str:
    """Returns "a" for the file "a.py", and for "a/b.py"."""
    return relative_path.partition("/")[0].removesuffix(".py")


def _decoded_source(content: bytes) -> str | bytes:
    """Returns a Python file's text, or its bytes if they cannot be decoded."""
    try:
        return decode_source(content)
    except (SyntaxError, UnicodeDecodeError):  # Importing the file will say what is wrong with it.
        return content


def _unpatched_spec(name: str, search_paths: list[str] | None) -> ModuleSpec | None:
    """Returns the module that Python would find without our finder, with any `search_paths` in place of `sys.path`."""
    for finder in sys.meta_path:  # An editable install may have a finder of its own.
        if isinstance(finder, _UserModuleFinder):
            continue
        spec = finder.find_spec(name, search_paths if finder is PathFinder else None)
        if spec:
            return spec
    return None


def _is_installed(name: str) -> bool:
    """Returns whether Python finds a module of this name outside all of the users' folders."""
    users_folders = {Path(entry).resolve() for entry in [*_folders_by_path, *_added_paths]}
    users_folders.add(Path.cwd())  # Ray and `python -m` put the current folder on `sys.path`.
    library_paths = [entry for entry in sys.path if Path(entry).resolve() not in users_folders]
    return _unpatched_spec(name, library_paths) is not None


class _UserModuleLoader(SourceFileLoader):
    """Loads a user's module from the source that its `UserFolder` keeps."""

    def get_code(self, fullname: str) -> CodeType:
        """Compiles the module. No .pyc file is used, as that would miss an edit made within the same second."""
        source_by_file = _folders_by_name[_top_level_name(fullname)].source_by_file
        if self.path not in source_by_file:
            source_by_file[self.path] = _decoded_source(self.get_data(self.path))
        source = source_by_file[self.path]
        if isinstance(source, str):
            # Tracebacks then show these lines. An entry is (size, modification time, lines, path). With no modification
            # time, linecache never reads the file again.
            linecache.cache[self.path] = (len(source), None, source.splitlines(keepends=True), self.path)
        return compile(source, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        folder = _folders_by_name[_top_level_name(module.__name__)]
        with folder.loading():
            super().exec_module(module)


class _UserModuleFinder:
    """Finds the modules of the users' folders, by their plain or private names. It stands first in `sys.meta_path`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        folder = _folders_by_name.get(_top_level_name(name))
        if folder is None:
            return None
        file = folder.file_by_module.get(name)
        if file:
            loader = _UserModuleLoader(name, file)
            return spec_from_file_location(name, file, loader=loader, submodule_search_locations=None)
        spec = PathFinder.find_spec(name, path or folder.search_paths)
        if spec is None:
            return None
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _UserModuleLoader(name, spec.loader.path)
        elif spec.submodule_search_locations:
            # Python would merge a directory with no __init__.py with all others of its name on `sys.path`. A fixed list
            # of locations prevents that.
            spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec


def _resolve_import(name: str, importer_globals: Mapping[str, Any] | None) -> str:
    """Returns the name of the module that `import name` means in the module that has these globals."""
    importer = importer_globals.get("__name__") if isinstance(importer_globals, dict) else None
    if not name or not isinstance(importer, str):
        return name
    folder = _folders_by_name.get(_top_level_name(importer))
    if folder is None:
        return name
    return folder.resolve_import(name, importer)


def _patched_import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> ModuleType:
    """Stands in for `builtins.__import__`, which every `import` statement calls."""
    is_relative = level > 0
    # An import from C code passes an empty list as `fromlist`. That code then looks for the plain name in
    # `sys.modules`, so its import must not be redirected.
    is_from_c_code = isinstance(fromlist, list) and not fromlist
    if is_relative or is_from_c_code:
        resolved_name = name
    else:
        importer_globals = globals or sys._getframe(1).f_globals
        resolved_name = _resolve_import(name, importer_globals)
    module = _original_import(resolved_name, globals, locals, fromlist, level)
    if fromlist or resolved_name == name:
        return module
    # `import a.b` must bind `a`, but Python has returned the folder's package, which holds `a`.
    folder_package, top_level_name, *_ = resolved_name.split(".")
    return sys.modules[f"{folder_package}.{top_level_name}"]


def _patched_import_module(name: str, package: str | None = None) -> ModuleType:
    """Stands in for `importlib.import_module`."""
    is_relative = name.startswith(".")
    if not is_relative:
        importer_globals = sys._getframe(1).f_globals
        name = _resolve_import(name, importer_globals)
    return _original_import_module(name, package)


@functools.cache
def _patch_imports() -> None:
    """Installs the patches that this module's docstring describes. The cache makes that happen once in a process."""
    builtins.__import__ = _patched_import
    importlib.import_module = _patched_import_module
    sys.meta_path.insert(0, _UserModuleFinder())
