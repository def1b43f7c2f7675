"""Loading large libraries a quarter quicker."""

import contextlib
import gc
import sys
from collections.abc import Iterator

_MANY_MODULES = 100


@contextlib.contextmanager
def importing_libraries() -> Iterator[None]:
    """All that they make stays to the end, so the garbage collector need not look at it: now, later, or at the exit."""
    modules, collects = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules + _MANY_MODULES:
            gc.freeze()
        if collects:
            gc.enable()
