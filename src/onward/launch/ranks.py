"""This machine's ranks in one attempt: starting them, and waiting for their end."""

import contextlib
import math
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from onward.attempt.launch import RunLocation
from onward.launch import memory
from onward.launch.briefing import Briefing
from onward.launch.endings import Ending, decisive, without_scratch
from onward.launch.forks import Forks
from onward.launch.nodes import Node, Nodes
from onward.place import SHARE_OF_CORES, STORE_FILE, usable_cores
from onward.runs.scratch import scratch_folder

_POLL_SEC = 0.2  # Between looks for the run's claim, and for news from other nodes.
_IDLE_POLL_SEC = 2.0  # Once neither is awaited. Each look takes a core from a rank for a moment.
_GRACE_SEC = 10.0  # For the others, once a rank has failed.
_LOST_GRACE_SEC = 2.0  # Once a node is lost. If it has lost power, they would only wait for it.

WhenClaimed = Callable[[RunLocation, Path, float | None], None]  # It gets a `Briefing.claim`, and each change of it.


def shared_environment(nodes: Nodes) -> dict[str, str]:
    """The environment of all ranks, with what the libraries read as they load."""
    share = str(max(1, usable_cores() // nodes.local_ranks))
    many = nodes.several or nodes.local_ranks > 1
    threads = {"OMP_NUM_THREADS": share, SHARE_OF_CORES: share} if many and "OMP_NUM_THREADS" not in os.environ else {}
    for_supervisors = (memory.VARIABLE, "PET_")
    return threads | {name: value for name, value in os.environ.items() if not name.startswith(for_supervisors)}


def run_ranks(
    forks: Forks,
    node: Node,
    argv: list[str],
    briefing: Briefing,
    signals: Sequence[int] = (),
    when_claimed: WhenClaimed = lambda *claim: None,
) -> Ending:
    """`signals` are passed on, also those that are added meanwhile."""
    with contextlib.ExitStack() as stack:
        try:
            folder = str(stack.enter_context(scratch_folder()))
        except OSError:
            return without_scratch(tempfile.tempdir or "TMPDIR")
        stack.callback(forks.kill_ranks)
        ranks = [replace(briefing, folder=folder, rank=node.first_rank + local) for local in range(node.local_ranks)]
        if (processes := forks.start(argv, [_environment(node, rank) for rank in ranks])) is None:
            return Ending(1, "crashed", "the process that loads torch for the ranks has died", time=time.time())
        return _await_end(forks, node, dict(zip(processes, ranks, strict=True)), signals, when_claimed)


def _await_end(
    forks: Forks, node: Node, running: dict[int, Briefing], signals: Sequence[int], when_claimed: WhenClaimed
) -> Ending:
    first, endings = next(iter(running.values())), list[Ending]()
    deadline, passed_on, claim, was_node_waiting = math.inf, 0, None, False
    while running and time.monotonic() < deadline:
        forks.wait(_IDLE_POLL_SEC if claim and node.caller is None else _POLL_SEC)
        endings += [Ending.of(running.pop(each), code) for each, code in forks.exit_codes().items() if each in running]
        if (found := first.claim()) and found != claim:
            claim = found
            when_claimed(*claim)
        for number in signals[passed_on:]:
            passed_on += 1
            for process in running:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, number)
        news, has_failed = node.news(), any(each.failure for each in endings)
        node.tell(has_failed=has_failed)  # Under NCCL the other nodes' ranks would only hang.
        if has_failed or news.has_failed:
            deadline = min(deadline, time.monotonic() + (_LOST_GRACE_SEC if news.has_lost_a_node else _GRACE_SEC))
        if news.is_node_waiting != was_node_waiting:
            with contextlib.suppress(OSError):
                first.show_waiting_node(news.is_node_waiting)
                was_node_waiting = news.is_node_waiting
    return decisive([*endings, *(Ending.cut_off(rank) for rank in running.values())])


def _environment(node: Node, rank: Briefing) -> dict[str, str]:
    alone = {STORE_FILE: f"{rank.folder}/store", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    place = {
        "RANK": rank.rank,
        "WORLD_SIZE": node.world_size,
        "LOCAL_RANK": rank.rank - node.first_rank,
        "LOCAL_WORLD_SIZE": node.local_ranks,
    }
    many = (node.environment or alone) | {name: str(value) for name, value in place.items()}
    return rank.as_environment() | (many if node.world_size > 1 or node.environment else {})
