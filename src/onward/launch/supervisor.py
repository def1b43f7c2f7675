"""Running this machine's ranks, and starting them again after a failure.

It does the job of torch's elastic agent. That would turn every exit code into 1, kill a rank 30 s into its save,
start each rank cold, and let each node decide alone to restart.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from onward.attempt.launch import RunLocation
from onward.errors import printable
from onward.launch import memory
from onward.launch.briefing import Briefing
from onward.launch.endings import Ending
from onward.launch.forks import Forks
from onward.launch.nodes import Flags, Node, Nodes
from onward.launch.ranks import run_ranks, shared_environment
from onward.launch.waiting import WaitEnded, Waiting, say
from onward.runs.attempts import CLEAN_ENDS, AttemptRecord
from onward.stops import EXIT_STOPPED, PASSED_ON
from onward.telemetry.recorder import clock

_RESPITE_SEC = 30.0  # For a file system or a network that has failed a start which nobody watches.
_FIRST_BACK_OFF_SEC, _BACK_OFF_FACTOR, _LONGEST_BACK_OFF_SEC = 2.0, 3, 300.0


class Supervisor:
    """The process that starts a machine's ranks, and starts them again after a failure."""

    def __init__(self, arguments: list[str], flags: Flags, max_restarts: int, started: int) -> None:
        self._argv, self._flags, self._max_restarts = [sys.argv[0], *arguments], flags, max_restarts
        self._started = started
        self._memory = replace(memory.Memory.recall(), attempts=0, restarts=0)
        self._received: list[int] = []
        self._waiting = Waiting(self._received, arguments, started)
        self._attempt: Path | None = None

    def run(self) -> int:
        """Returns the exit code."""
        nodes, code_of_job = Nodes(self._flags), None
        with (
            self._taking_signals(),
            contextlib.closing(Forks(shared_environment(nodes))) as forks,
            forks.waking_on_signals(),
        ):
            try:
                code_of_job = self._run_attempts(nodes, forks)
            except WaitEnded as end:
                say(f"onward: {printable(end)}")
                return end.code
            finally:
                nodes.close(code_of_job)
        return code_of_job

    def _run_attempts(self, nodes: Nodes, forks: Forks) -> int:
        is_first = True
        while True:
            forks.wait_until_loaded(self._waiting.check_signals)  # So that all nodes' ranks start at one moment.
            node = nodes.meet(self._memory, self._waiting.for_nodes())
            started = self._started if is_first else clock()
            ending, is_first = self._attempt_on(forks, node, started), False
            repeats = self._memory.note(ending)
            if node.first_rank == 0:
                self._keep_memory()
                self._record(ending, up_sec=(clock() - started) / 1e9)
            is_stopped = ending.signalled or bool(self._received)
            if ending.failure is None:
                if not (ending.code and ending.regroups) or is_stopped:
                    return ending.code
                say("onward: going on with the nodes that are there now")
            elif not self._restarts(ending, repeats, is_stopped):
                return EXIT_STOPPED if ending.has_lost_a_node and is_stopped else ending.code

    @contextlib.contextmanager
    def _taking_signals(self) -> Iterator[None]:
        numbers = [each for each in PASSED_ON if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
        for number in numbers:
            signal.signal(number, self._note_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)  # The command has held them back.
        try:
            yield
        finally:
            for number in numbers:  # A late one must not change the exit code.
                signal.signal(number, signal.SIG_IGN)

    def _note_signal(self, number: int, frame: object) -> None:
        self._received.append(signal.SIGTERM if number == signal.SIGHUP else number)

    def _attempt_on(self, forks: Forks, node: Node, started: int) -> Ending:
        def when_claimed(pin: RunLocation, attempt: Path, deadline: float | None) -> None:
            if deadline is not None:
                self._waiting.note_limit(deadline)
            if node.first_rank == 0:
                self._memory.pin, self._attempt = pin, attempt
                self._keep_memory()
                node.tell(pin=list(pin))

        self._attempt, restarts = None, self._max_restarts > 0 or memory.VARIABLE in os.environ
        briefing = Briefing(started, self._started, restarts, self._memory.pin)
        ending = run_ranks(forks, node, self._argv, briefing, self._received, when_claimed)
        ending = node.agree(ending, self._received)
        if pin := node.news().pin:  # For a node 0 that is lost, and comes back without it.
            self._memory.pin = self._memory.pin or RunLocation(*pin)
        return ending

    def _keep_memory(self) -> None:
        with contextlib.suppress(OSError):
            self._memory.keep()

    def _record(self, ending: Ending, up_sec: float) -> None:
        """A launch that was refused has no record, and gets none."""
        if ending.failure is None or self._attempt is None:
            return
        with contextlib.suppress(OSError):
            attempt = AttemptRecord.read(self._attempt)
            if attempt.record and attempt.record.get("end_reason") not in CLEAN_ENDS:
                if ending.failure != "error" or "end_reason" not in attempt.record:
                    attempt.record.update(end_reason=ending.failure, end_detail=ending.text.splitlines()[-1])
                attempt.update(up_sec=up_sec)

    def _restarts(self, ending: Ending, repeats: int, is_stopped: bool) -> bool:
        """Say what has happened and what follows, and wait if the cause needs time to pass."""
        used = self._memory.restarts
        story = [] if ending.failure == "error" else [printable(ending.text)]
        say(ending.text if ending.failure == "error" else "")
        again = used < self._max_restarts and not (self._memory.lasting or is_stopped)
        if repeats:
            where = f"at iteration {ending.iteration:,}" if ending.iteration else "in start-up"
            story.append(f"this has happened {repeats} times {where}, so another restart would not help")
        elif again:
            story.append(f"restarting from the last checkpoint ({used + 1} of {self._max_restarts})")
        elif not ending.lasting and (story or used):
            if 0 < used == self._max_restarts:
                story.append(f"all {used} restarts are used up" if used > 1 else "the one restart is used up")
            story.append("the same command goes on from the last checkpoint")
        say(f"onward: {'; '.join(story)}" if story else "")
        if again:
            self._memory.restarts += 1
            if seconds := self._back_off_sec(ending, is_unwatched=used > 0 or memory.VARIABLE in os.environ):
                self._waiting.rest(seconds)
        return again

    def _back_off_sec(self, ending: Ending, is_unwatched: bool) -> float:
        if ending.passing:
            growth: int = _BACK_OFF_FACTOR ** min(self._memory.setbacks - 1, 10)
            return min(_FIRST_BACK_OFF_SEC * growth, _LONGEST_BACK_OFF_SEC)
        return _RESPITE_SEC if is_unwatched and ending.failure == "error" and not ending.iteration else 0.0
