"""The modules beside a user's file that it imports. They travel with it, as other nodes may not have its folder."""

import ast
import importlib
import sys
from contextlib import suppress
from pathlib import Path

from raylrl.filesystem import write_whole
from raylrl.models.files import cache_folder
from raylrl.records import derive_seed

Neighbours = tuple[tuple[str, bytes], ...]
"""Each file's path within the folder, and its content."""

_imported: dict[Path, bytes] = {}  # Each neighbour's content, as this process last made it importable.


def neighbours_of(file: Path) -> Neighbours:
    """Also those that they import in turn, and those that are imported only within a function."""
    folder, found, waiting = file.parent, dict[Path, bytes](), [file]
    while waiting:
        if (path := waiting.pop()) not in found:
            found[path] = path.read_bytes()
            for name in _imported_names(found[path]) - {"raylrl"}:
                waiting += [*folder.glob(f"{name}.py"), *folder.glob(f"{name}/**/*.py")]
    return tuple(sorted((path.relative_to(folder).as_posix(), it) for path, it in found.items() if path != file))


def _imported_names(source: bytes) -> set[str]:
    names = set()
    with suppress(SyntaxError, ValueError):  # Loading the file will say what is wrong with it.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                names |= {it.name for it in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return {it.partition(".")[0] for it in names}


def make_importable(folder: Path, neighbours: Neighbours) -> None:
    """From the folder itself where this node has it, as a module may read files beside it. Else from a copy."""
    if not all((folder / name).is_file() for name, _ in neighbours):
        folder = cache_folder(f"modules/{derive_seed(neighbours)}")
        for name, content in neighbours:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(folder / name, content)
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    contents = {folder / name: content for name, content in neighbours}
    if any(_imported.get(path, it) != it for path, it in contents.items()):  # One was edited, under `try watch=true`.
        files = set(map(str, contents))
        for name in [
            name for name, it in sys.modules.copy().items() if getattr(it, "__dict__", {}).get("__file__") in files
        ]:
            del sys.modules[name]
    _imported.update(contents)
    importlib.invalidate_caches()
