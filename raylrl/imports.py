"""Large imports, which are most of what a role does when it starts."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

LARGE_IMPORT_MODULES = 100

atexit.register(gc.unfreeze)  # Or extensions report their objects as leaked.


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
