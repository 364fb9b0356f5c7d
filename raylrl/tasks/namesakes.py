"""Decides what a user's file means by an import, where a module beside it has the same name as an installed library.

Take a file that says `from evaluate import score`, with an `evaluate.py` beside it (its neighbour), on a machine that
also has the library `evaluate`. The names that the file takes from the module tell which of the two it means.
"""

import ast
import importlib
import pkgutil
import symtable
from importlib.machinery import ModuleSpec
from pathlib import Path

from raylrl.errors import UsageError


def import_means_neighbour(file: str, source: str | bytes, neighbour: ModuleSpec) -> bool:
    """Returns whether the file uses a name that the neighbour has and the library lacks.

    Raises `UsageError` if the import is ambiguous: the library has every name that the file uses from the neighbour.
    """
    try:
        used_names = _names_used_from(neighbour.name, ast.parse(source))
        neighbours_names = _names_defined_in(neighbour)
    except (SyntaxError, ValueError):  # Loading the file will say what is wrong with it.
        return False
    used_neighbours_names = used_names & neighbours_names
    if not used_neighbours_names:
        return False
    try:
        library = importlib.import_module(neighbour.name)
    except ImportError:
        return True
    if not all(hasattr(library, name) for name in used_neighbours_names):
        return True
    example = min(used_neighbours_names)
    raise UsageError(
        f"{file} uses {neighbour.name}.{example}, which both {neighbour.origin} and the library {neighbour.name} "
        "have. Rename your module."
    )


def _names_used_from(module: str, tree: ast.Module) -> set[str]:
    """Returns the names that a file takes from `module`: by importing them, or as in `module.name`."""
    used_names = set()
    module_aliases = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and not node.level:  # Level 0 is an absolute import.
            imported_from = str(node.module)
            if imported_from == module:
                used_names |= {alias.name for alias in node.names}
            elif imported_from.startswith(f"{module}."):
                used_names.add(_first_submodule(imported_from))
        elif isinstance(node, ast.Import):
            for alias in node.names:
                if alias.name == module:
                    module_aliases.add(alias.asname or module)
                elif alias.name.startswith(f"{module}."):
                    used_names.add(_first_submodule(alias.name))

    has_star_import = "*" in used_names  # Any name in the file may then be the module's.
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in module_aliases:
            used_names.add(node.attr)
        elif isinstance(node, ast.Name) and has_star_import:
            used_names.add(node.id)
    return used_names


def _first_submodule(dotted_name: str) -> str:
    """Returns "b" for "a.b.c"."""
    return dotted_name.split(".")[1]


def _names_defined_in(module: ModuleSpec) -> set[str]:
    """Returns the names that a module defines at its top level, without running it.

    A package also has its submodules and the names that it imports, as that is how a package offers its parts.
    """
    file = Path(str(module.origin))
    package_folders = module.submodule_search_locations or []
    is_package = bool(package_folders)
    names = {submodule.name for submodule in pkgutil.iter_modules(package_folders)}
    symbol_table = symtable.symtable(file.read_text(errors="replace"), str(file), "exec")
    for symbol in symbol_table.get_symbols():
        if symbol.is_assigned() or (is_package and symbol.is_imported()):
            names.add(symbol.get_name())
    return names
