"""Speeds up large imports, which take most of a process's start-up time, and checks that optional packages exist."""

import atexit
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from raylrl.errors import UsageError

LARGE_IMPORT_MODULES = 100  # An import that loads this many modules counts as large.

# `gc_paused_for_imports` calls `gc.freeze`. If objects stayed frozen at exit, compiled extensions would report
# them as leaked.
atexit.register(gc.unfreeze)


def require_extra(extra: str, modules: Iterable[str], needed_by: str) -> None:
    """Raises UsageError unless all `modules`, which pip installs with raylrl[`extra`], can be imported.

    `needed_by` names the feature that needs them, and begins the error's message.
    """
    missing = [module for module in modules if not find_spec(module)]
    if missing:
        raise UsageError(f"{needed_by} needs {', '.join(missing)}. In raylrl's folder, run: pip install '.[{extra}]'")


@contextmanager
def gc_paused_for_imports() -> Iterator[None]:
    """Speeds up the imports within the context, by keeping the garbage collector away from them.

    Modules never become garbage. So the collector is paused while they load, and after a large import all existing
    objects are frozen, which leaves them out of its later passes.
    """
    was_enabled = gc.isenabled()
    module_count_before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) - module_count_before >= LARGE_IMPORT_MODULES:
            gc.freeze()
        if was_enabled:
            gc.enable()
