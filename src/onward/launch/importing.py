"""Loading large libraries a quarter quicker."""

import atexit
import contextlib
import gc
import sys
from collections.abc import Iterator

_MANY_MODULES = 100

_may_freeze = True


def expect_users_objects() -> None:
    """Nothing is frozen from now on: what is frozen is not freed when the user lets go of it."""
    global _may_freeze  # noqa: PLW0603
    _may_freeze = False


@contextlib.contextmanager
def importing_libraries() -> Iterator[None]:
    """All that they make stays to the end, so the garbage collector need not look at it, now or later."""
    modules, collects = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if _may_freeze and len(sys.modules) > modules + _MANY_MODULES:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Or Triton's bindings would complain of leaks.
        if collects:
            gc.enable()
