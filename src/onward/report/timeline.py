"""A run's attempts on one clock, and which of their iterations the run kept."""

import math
from dataclasses import dataclass
from pathlib import Path

from onward.runs.attempts import CLEAN_ENDS, Attempt
from onward.runs.checkpoints import list_checkpoints
from onward.runs.directory import Run
from onward.telemetry.journal import Journal, read_journal


@dataclass
class Life:
    """An attempt with the journal of its rank 0. Times are on that journal's clock."""

    attempt: Attempt
    journal: Journal
    start: int
    end: int
    offset: int  # Add it to get nanoseconds since 1970.
    end_reason: str
    own_loop: bool = False
    kept_through: float = math.inf  # Later iterations had to be redone, or will have to be.

    @property
    def start_iteration(self) -> int | None:
        """None if it never reached its loop."""
        if loops := self.journal.records["loop"]:
            return int(loops[0]["start_iteration"])
        numbers = self.journal.iterations.labels
        return numbers[0] - 1 if numbers else self.attempt.record.get("start_iteration")

    @property
    def end_iteration(self) -> int | None:
        numbers = self.journal.iterations.labels
        return numbers[-1] if numbers else self.start_iteration

    def kept_flags(self) -> list[bool]:
        """For each iteration. A loop may also go back within one attempt."""
        limit, flags = self.kept_through, []
        for number in reversed(self.journal.iterations.labels):
            flags.append(kept := number <= limit)
            if kept:
                limit = number - 1
        return flags[::-1]


@dataclass
class Timeline:
    run: Run
    lives: list[Life]
    iteration: int  # Where the run stands, without what is lost.

    @classmethod
    def read(cls, path: Path) -> "Timeline":
        run = Run(path)
        live = run.is_live()  # Asked first: an attempt that ends meanwhile is not taken for a crashed one.
        attempts = run.attempts()
        lives: list[Life] = []
        for attempt in attempts:
            life = _life(attempt, running=live and attempt is attempts[-1])
            life.own_loop = run.kind == "loop"
            if lives:  # The time of day may have been set back, or be another machine's.
                life.offset = max(life.offset, lives[-1].end + lives[-1].offset - life.start)
            lives.append(life)
        return cls(run, lives, _mark_kept(run, lives))

    @property
    def max_iter(self) -> int | None:
        loops = (life.journal.last("loop") for life in reversed(self.lives))
        return next((loop.get("max_iter") for loop in loops if loop), None)

    @property
    def status(self) -> str:
        reason = self.lives[-1].end_reason if self.lives else "crashed"
        if reason == "exited":  # A user's own loop does not say whether it is done, but its target does.
            return "finished" if self.iteration >= (self.max_iter or 0) else "stopped"
        if reason == "finished":
            return reason
        return "stopped" if reason in CLEAN_ENDS else "failed" if reason == "error" else reason


def _life(attempt: Attempt, running: bool) -> Life:
    journal = read_journal(attempt.journal_path(0))
    reason = attempt.end_reason or ("running" if running else "crashed")
    begin = journal.last("begin")
    if not begin:
        return Life(attempt, journal, 0, 0, int(attempt.record.get("launched_at", 0) * 1e9), reason)
    columns = [each for each in (journal.iterations, *journal.spans.values()) if each]
    if application := journal.last("application"):
        start = application["time"]
    else:
        start = min([begin["time"], *(min(each.starts) for each in columns)])
    if last := journal.last("end"):
        end = last["time"]
    else:
        end = max([journal.last_alive or start, *(max(each.ends) for each in columns)])
    return Life(attempt, journal, start, max(start, end), begin["epoch_offset"], reason)


def _mark_kept(run: Run, lives: list[Life]) -> int:
    """Returns the iteration at which the run stands."""
    limit = math.inf
    for life in reversed(lives):
        start, end = life.start_iteration, life.end_iteration
        if start is None or end is None:
            life.kept_through = limit
            continue
        if limit == math.inf:
            stands_at = limit = end if life.end_reason in {*CLEAN_ENDS, "running"} else _last_save(run, life, start)
        life.kept_through, limit = limit, min(limit, start)
    return 0 if limit == math.inf else int(stands_at)


def _last_save(run: Run, life: Life, start: int) -> int:
    saves = [record["iteration"] for record in life.journal.records["saved"]]
    if run.kind == "trainer":  # It may have died between the commit and the record of it.
        saves += [checkpoint.iteration for checkpoint in list_checkpoints(run.checkpoints_path)]
    return int(max([start, *saves]))
