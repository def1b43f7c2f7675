"""The signals that stop a run, and the exit code that says it has stopped."""

import contextlib
import signal
from collections.abc import Iterable, Iterator

EXIT_STOPPED = 75  # EX_TEMPFAIL

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
PASSED_ON = (*STOP_SIGNALS, signal.SIGHUP)  # By a supervisor, to its ranks.


@contextlib.contextmanager
def held_back(numbers: Iterable[int]) -> Iterator[None]:
    """They wait meanwhile. A process that is started in the block keeps them waiting until it lets them in."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
