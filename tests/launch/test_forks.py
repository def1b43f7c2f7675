import contextlib
import os
import signal

import pytest

from onward.launch.forks import Forks

_LONG_SEC = 3600  # A wait that is not woken hangs the test.


@pytest.mark.slow
def test_a_wait_ends_with_a_rank_and_on_a_signal(forked):
    with contextlib.closing(Forks(dict(os.environ))) as forks, forks.waking_on_signals():
        before = signal.signal(signal.SIGUSR2, lambda *_: None)
        signal.raise_signal(signal.SIGUSR2)
        signal.signal(signal.SIGUSR2, before)
        forks.wait(_LONG_SEC)
        [rank] = forks.start(["onward", "--version"], [{}])
        forks.wait(_LONG_SEC)
        assert forks.exit_codes() == {rank: 0}
