"""Keeping Onward's background threads away from Python's global generator.

Network libraries draw from it, for the jitter of their retries. A draw between the trainer's seeding
and a dataset's augmentation would change the run. So while such a thread lives, the two
functions that all of `random` rests on give that thread numbers from elsewhere, and every other
thread just what it would have got.
"""

import contextlib
import os
import random
import threading
from collections.abc import Iterator

_GLOBAL = random._inst
_ORIGINALS = {"random": random.random, "getrandbits": random.getrandbits}
_OTHER = random.SystemRandom()

_diverted: set[int] = set()  # Threads.
_lock = threading.Lock()


def _forget_threads() -> None:
    global _lock  # noqa: PLW0603
    _lock = threading.Lock()
    _diverted.clear()  # A child's new threads may get the same numbers.


os.register_at_fork(after_in_child=_forget_threads)


def _random() -> float:
    return _OTHER.random() if threading.get_ident() in _diverted else random.Random.random(_GLOBAL)


def _getrandbits(count: int, /) -> int:
    if threading.get_ident() in _diverted:
        return _OTHER.getrandbits(count)
    return random.Random.getrandbits(_GLOBAL, count)


@contextlib.contextmanager
def own_randomness() -> Iterator[None]:
    """For the calling thread."""
    with _lock:
        _diverted.add(threading.get_ident())
        for holder in (random, _GLOBAL):
            vars(holder).update(random=_random, getrandbits=_getrandbits)
    try:
        yield
    finally:
        with _lock:
            _diverted.remove(threading.get_ident())
            if not _diverted:
                vars(random).update(_ORIGINALS)
                del _GLOBAL.random, _GLOBAL.getrandbits
