"""The process that ranks are forked from, so that a restart does not wait for imports.

It has loaded libraries and nothing else: after a tensor operation or a CUDA call, its children could hang.
It is in a session of its own, so that it outlives a killed supervisor for long enough to kill the ranks.
"""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from onward.errors import ConfigError
from onward.launch.importing import importing_libraries
from onward.stops import EXIT_STOPPED, PASSED_ON, held_back

_SERVER = "from onward.launch.forks import serve; serve(); from onward.cli import main; main()"
_LIBRARIES = ("onward.cli", "onward.train.trainer", "onward.parallel.replicated", "numpy.polynomial", "psutil")
_SET_PARENT_DEATH_SIGNAL = 1


class Forks:
    """The supervisor's handle on the fork server. If that dies, its ranks count as killed, and a new one is made."""

    def __init__(self, environment: dict[str, str], output: int | None = None) -> None:
        if sys.platform != "linux":  # On macOS a child that is forked after torch has loaded may crash.
            raise ConfigError("--nproc, --max-restarts and the drill need Linux; train in one process, without them")
        self._environment, self._output = environment, output
        self._ranks: list[int] = []
        self._wake_ups, self._waker = socket.socketpair()  # The server writes to the second when a rank ends.
        self._waker.setblocking(False)
        self._open()

    def _open(self) -> None:
        self._line, theirs = Pipe()
        with theirs, held_back(PASSED_ON):  # It never takes them; a rank does once it can.
            files = theirs.fileno(), self._waker.fileno()
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVER, *map(str, files)],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=files,
                start_new_session=True,
            )

    def _ask(self, *request: Any) -> Any:
        try:
            self._line.send(request)
            return self._line.recv()
        except (EOFError, OSError):
            return None

    def wait_until_loaded(self, meanwhile: Callable[[], None]) -> None:
        """`meanwhile` is called again and again. If it raises, only `close` may follow."""
        with contextlib.suppress(EOFError, OSError):  # The next `start` makes a new server.
            self._line.send(("poll",))
            while not self._line.poll(0.05):
                meanwhile()
            self._line.recv()
        meanwhile()

    def start(self, argv: list[str], environments: list[dict[str, str]]) -> list[int] | None:
        """Start ranks, and return their process ids; or None if the server could not load the libraries."""
        if self._server.poll() is not None:
            self._line.close()
            self._open()
        self._ranks = self._ask("start", argv, environments) or []
        return self._ranks or None

    @contextlib.contextmanager
    def waking_on_signals(self) -> Iterator[None]:
        """In the block, a signal to this process ends a `wait` too."""
        before = signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)

    def wait(self, seconds: float) -> None:
        """Sleep that long, or until a rank or the server ends."""
        if self._wake_ups in wait([self._wake_ups, self._line], seconds):
            self._wake_ups.recv(1 << 12)

    def exit_codes(self) -> dict[int, int]:
        """The exit codes of the ranks that have ended, by process id."""
        codes: dict[int, int] | None = self._ask("poll")
        return dict.fromkeys(self._ranks, -signal.SIGKILL) if codes is None else codes

    def kill_ranks(self) -> None:
        if self._ask("kill") is None:
            _kill_groups(self._ranks)
            self._server.wait()
        self._ranks = []

    def close(self) -> None:
        if self._ranks:
            self.kill_ranks()
        self._line.close()
        self._server.kill()
        self._server.wait()
        self._wake_ups.close()
        self._waker.close()


def _kill_groups(ranks: list[int]) -> None:
    """Kill the ranks with their loaders' workers."""
    for rank in ranks:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(rank, signal.SIGKILL)


def serve() -> None:
    """Answer the supervisor. It returns only in a rank, which then has its own arguments and environment."""
    line, waker, codes = Connection(int(sys.argv[1])), int(sys.argv[2]), dict[int, int | None]()
    _load_libraries()
    signal.signal(signal.SIGCHLD, lambda *_: None)  # Only a signal with a handler is written to `waker`.
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    try:
        while True:
            request, *arguments = line.recv()
            if request == "start":
                for environment in arguments[1]:
                    if not (rank := _fork()):
                        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                        signal.set_wakeup_fd(-1)
                        os.close(waker)
                        line.close()
                        sys.argv = arguments[0]
                        return os.environ.update(environment)
                    codes[rank] = None
                line.send(list(codes))
            elif request == "poll":
                _reap(codes, os.WNOHANG)
                line.send({rank: code for rank, code in codes.items() if code is not None})
            else:
                _kill_groups(list(codes))
                _reap(codes, 0)
                codes.clear()
                line.send(True)
    except (EOFError, ConnectionError):
        _kill_groups(list(codes))
        os._exit(1)


def _load_libraries() -> None:
    given = "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # Should an import ask, CUDA then stays untouched.
    with importing_libraries():  # Nor do collections then copy their pages in each rank.
        for name in _LIBRARIES:
            import_module(name)
        import_module("onward.torch_private").load_compiler()
        import_module("onward.cli").load_parser()
        import_module("onward.config.resolve").load_interpolation()
    if not given:
        del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]


def _fork() -> int:
    prctl = ctypes.CDLL(None).prctl
    sys.stdout.flush()
    rank = os.fork()
    with contextlib.suppress(OSError):
        os.setpgid(rank, rank)  # On both sides, so that the group exists whichever runs first.
    if not rank:
        prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    return rank


def _reap(codes: dict[int, int | None], options: int) -> None:
    for rank in [rank for rank, code in codes.items() if code is None]:
        ended, status = os.waitpid(rank, options)
        if ended:
            codes[rank] = os.waitstatus_to_exitcode(status)
            # Its workers hold its connections open, and the others would wait.
            if codes[rank] not in (0, EXIT_STOPPED):
                _kill_groups([rank])
