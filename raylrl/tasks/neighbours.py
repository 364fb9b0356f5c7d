"""The modules beside a user's file that it imports. They travel with it, as other nodes may not have its folder."""

import ast
from pathlib import Path

from raylrl.filesystem import write_whole
from raylrl.models.files import cache_folder
from raylrl.records import digest

Neighbours = tuple[tuple[str, bytes], ...]
"""Each file's path within the folder, and its content."""

IMPORTING_FUNCTIONS = ("import_module", "__import__")


def neighbours_of(file: Path) -> Neighbours:
    """Also those that they import in turn, and those that are imported only within a function."""
    folder = file.parent
    found: dict[Path, bytes] = {}
    waiting = [file]
    while waiting:
        path = waiting.pop()
        if path in found:
            continue
        found[path] = path.read_bytes()
        depth = len(path.relative_to(folder).parts)
        for name in _imported_names(found[path], depth):
            waiting += folder.glob(f"{name}.py")
            waiting += folder.glob(f"{name}/**/*.py")
    del found[file]
    return tuple(sorted((path.relative_to(folder).as_posix(), content) for path, content in found.items()))


def _imported_names(source: bytes, depth: int) -> set[str]:
    """The names that a file may look for in the user's folder. A relative import of `depth` dots reaches that."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # Loading the file will say what is wrong with it.
        return set()
    names: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level in (0, depth):
            names += [node.module] if node.module else [alias.name for alias in node.names]
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            function = getattr(node.func, "attr", getattr(node.func, "id", None))
            if function in IMPORTING_FUNCTIONS:
                names.append(str(node.args[0].value))
    first_parts = {name.partition(".")[0] for name in names}
    return {name for name in first_parts if name.isidentifier() and name != "raylrl"}


def folder_with(neighbours: Neighbours, folder: Path) -> Path:
    """The folder itself where this node has all of them, as a module may read files beside it. Else a copy."""
    if all((folder / name).is_file() for name, _ in neighbours):
        return folder
    copy = cache_folder(f"modules/{digest(repr(neighbours))}")
    for name, content in neighbours:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        write_whole(copy / name, content)
    return copy
