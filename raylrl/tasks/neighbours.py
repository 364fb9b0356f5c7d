"""Finds a file's neighbours: the modules in the same folder that a user's file imports.

The neighbours travel with the file, as other nodes may not have its folder.
"""

import ast
from pathlib import Path

from raylrl.filesystem import write_atomically
from raylrl.models.files import cache_folder
from raylrl.records import digest

Neighbours = tuple[tuple[str, bytes], ...]
"""Each neighbour's path within the folder, and its content, sorted by path."""

IMPORTING_FUNCTIONS = ("import_module", "__import__")


def neighbours_of(file: Path) -> Neighbours:
    """Returns the modules beside `file` that it imports, directly or through each other.

    An import within a function counts too. Importing any part of a package brings in all of its Python files.
    """
    folder = file.parent
    contents: dict[Path, bytes] = {}
    unread_files = [file]
    while unread_files:
        path = unread_files.pop()
        if path in contents:
            continue
        contents[path] = path.read_bytes()
        depth = len(path.relative_to(folder).parts)
        for name in _imported_names(contents[path], depth):
            unread_files += folder.glob(f"{name}.py")
            unread_files += folder.glob(f"{name}/**/*.py")
    del contents[file]
    neighbours = [(path.relative_to(folder).as_posix(), content) for path, content in contents.items()]
    return tuple(sorted(neighbours))


def _imported_names(source: bytes, depth: int) -> set[str]:
    """Returns the top-level module names that a file imports, any of which may be a module in the user's folder.

    `depth` is 1 for a file in that folder, 2 for a file in a subfolder, and so on. A relative import reaches the user's
    folder if it has that many dots.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Loading the file will say what is wrong with it.
        return set()
    module_names: list[str] = []
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                module_names += [alias.name for alias in aliases]
            # An absolute import has no dots.
            case ast.ImportFrom(module=module, names=aliases, level=dots) if dots in (0, depth):
                if module:
                    module_names.append(module)
                else:  # As in `from . import utils`.
                    module_names += [alias.name for alias in aliases]
            # A call whose first argument is a literal, as in `importlib.import_module("utils")`.
            case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function), args=[ast.Constant(name), *_]):
                if function in IMPORTING_FUNCTIONS:
                    module_names.append(str(name))
    top_level_names = {name.partition(".")[0] for name in module_names}
    return {name for name in top_level_names if name.isidentifier() and name != "raylrl"}


def find_or_copy_neighbours(neighbours: Neighbours, folder: Path) -> Path:
    """Returns a folder on this node that holds all the neighbours: `folder` if it has them, and otherwise a copy.

    The user's own folder is preferred, because a module may read data files that lie beside it.
    """
    if all((folder / relative_path).is_file() for relative_path, _ in neighbours):
        return folder
    copy_folder = cache_folder(f"modules/{digest(repr(neighbours))}")
    for relative_path, content in neighbours:
        copied_file = copy_folder / relative_path
        copied_file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(copied_file, content)  # The write is atomic, so another process never imports half a file.
    return copy_folder
