"""Running this machine's ranks as child processes, and making one outcome of theirs.

torchrun's agent would turn every exit code into 1, kill a rank 30 s into its save, and listen on all
interfaces.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from onward.launch.nodes import Node

FOLDER = "ONWARD_LAUNCH_FOLDER"  # Where a rank leaves its last words.
STARTED = "ONWARD_LAUNCH_STARTED"

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_ORDERLY = (0, 75)
_GRACE_SEC = 10.0  # For the others, once a rank has failed.
_SET_PARENT_DEATH_SIGNAL = 1


def launched() -> bool:
    return FOLDER in os.environ


def leave_last_words(text: str, *, first_hand: bool) -> None:
    """A rank's error. Of all ranks' the launcher shows one: the first that is not just the echo of another."""
    if not launched():
        print(text, file=sys.stderr)
        return
    words = {"echo": not first_hand, "time": time.time(), "text": text}
    Path(os.environ[FOLDER], f"{os.environ['RANK']}.json").write_text(json.dumps(words))


def run_ranks(arguments: list[str], node: Node, started: int) -> int:
    """Returns the exit code."""
    children: dict[int, subprocess.Popen[bytes]] = {}

    def pass_on(number: int, frame: object) -> None:
        for child in children.values():
            child.send_signal(signal.SIGTERM if number == signal.SIGHUP else number)

    with tempfile.TemporaryDirectory(prefix="onward-") as folder:
        # Children inherit the mask, so a signal waits until each has its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            for number in _SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, pass_on)
            for local in range(node.local_ranks):
                children[node.first_rank + local] = _start(arguments, _environment(node, local, folder, started))
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            return _outcome(_wait(children), Path(folder))
        finally:
            for child in children.values():  # With their loaders' workers.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.wait()


def _environment(node: Node, local: int, folder: str, started: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    alone = {"ONWARD_STORE_FILE": f"{folder}/store", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    place = {"RANK": node.first_rank + local, "WORLD_SIZE": node.world_size, "LOCAL_RANK": local}
    return {
        "OMP_NUM_THREADS": str(max(1, cores // node.local_ranks)),
        **os.environ,
        **(node.environment or alone),
        **{name: str(value) for name, value in {**place, "LOCAL_WORLD_SIZE": node.local_ranks}.items()},
        FOLDER: folder,
        STARTED: str(started),
    }


def _start(arguments: list[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    prctl: Any = getattr(ctypes.CDLL(None), "prctl", lambda *_: 0)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "onward", *arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Or a Ctrl-C would reach it twice, from the terminal and from here.
        preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL),  # noqa: PLW1509
    )


def _wait(children: dict[int, "subprocess.Popen[bytes]"]) -> dict[int, int]:
    """The exit codes of those that end by themselves, in the order in which they do."""
    codes: dict[int, int] = {}
    deadline = float("inf")
    while len(codes) < len(children) and time.monotonic() < deadline:
        time.sleep(0.05)
        for rank, child in children.items():
            if rank not in codes and (code := child.poll()) is not None:
                codes[rank] = code
                if code not in _ORDERLY:
                    deadline = min(deadline, time.monotonic() + _GRACE_SEC)
    return codes


def _outcome(codes: dict[int, int], folder: Path) -> int:
    failed = {rank: code for rank, code in codes.items() if code not in _ORDERLY}
    if not failed:
        return max(codes.values())
    said = {rank: json.loads(path.read_text()) for rank in failed if (path := folder / f"{rank}.json").exists()}
    first = min(said, key=lambda rank: (said[rank]["echo"], said[rank]["time"]), default=None)
    silent = next((rank for rank in failed if rank not in said), None)
    if first is not None and (silent is None or not said[first]["echo"]):
        print(said[first]["text"], file=sys.stderr)
        return failed[first] if failed[first] in (2, 130) else 1
    assert silent is not None
    code = failed[silent]
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    print(f"onward: rank {silent} {how}; the same command goes on from the last checkpoint", file=sys.stderr)
    return 1
