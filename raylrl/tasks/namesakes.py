"""Tells which a file means, where a module beside it has the name of a library: by what it takes from that module."""

import ast
import importlib
import pkgutil
import symtable
from importlib.machinery import ModuleSpec
from pathlib import Path

from raylrl.errors import UsageError


def means_neighbour(file: str, source: str | bytes, neighbour: ModuleSpec) -> bool:
    """Refuses a file that could mean either."""
    try:
        taken = _taken_from(neighbour.name, ast.parse(source)) & _defined_in(neighbour)
    except (SyntaxError, ValueError):  # Loading the file will say what is wrong with it.
        return False
    if not taken:
        return False
    try:
        library = importlib.import_module(neighbour.name)
    except ImportError:
        return True
    if not all(hasattr(library, name) for name in taken):
        return True
    raise UsageError(
        f"{file} uses {neighbour.name}.{min(taken)}, which both {neighbour.origin} and the library {neighbour.name} "
        "have. Rename your module."
    )


def _taken_from(module: str, tree: ast.Module) -> set[str]:
    taken = set()
    aliases = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module == module:
            taken |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level and str(node.module).startswith(f"{module}."):
            taken.add(str(node.module).split(".")[1])
        elif isinstance(node, ast.Import):
            aliases |= {alias.asname or module for alias in node.names if alias.name == module}
            taken |= {alias.name.split(".")[1] for alias in node.names if alias.name.startswith(f"{module}.")}
    takes_all = "*" in taken
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in aliases:
            taken.add(node.attr)
        elif isinstance(node, ast.Name) and takes_all:
            taken.add(node.id)
    return taken


def _defined_in(module: ModuleSpec) -> set[str]:
    """What a package imports counts, as that is how it offers its parts."""
    file = Path(str(module.origin))
    folders = module.submodule_search_locations or []
    defined = {part.name for part in pkgutil.iter_modules(folders)}
    for symbol in symtable.symtable(file.read_text(errors="replace"), str(file), "exec").get_symbols():
        if symbol.is_assigned() or (folders and symbol.is_imported()):
            defined.add(symbol.get_name())
    return defined
