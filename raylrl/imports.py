"""Imports that need care: large ones, which are most of a role's start-up, and those of optional packages."""

import atexit
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from raylrl.errors import UsageError

LARGE_IMPORT_MODULES = 100

atexit.register(gc.unfreeze)  # Or extensions report their objects as leaked.


def require_extra(extra: str, modules: Iterable[str], needed_by: str) -> None:
    """Raises unless each of `modules`, which pip installs with raylrl[`extra`], can be imported."""
    if missing := [it for it in modules if not find_spec(it)]:
        raise UsageError(f"{needed_by} needs {', '.join(missing)}. In raylrl's folder, run: pip install '.[{extra}]'")


@contextmanager
def quick_imports() -> Iterator[None]:
    """Modules are never garbage, so the collector neither scans them as they load nor in its later passes."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) >= modules + LARGE_IMPORT_MODULES:
            gc.freeze()
        if was_enabled:
            gc.enable()
