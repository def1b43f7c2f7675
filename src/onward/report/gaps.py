"""The stretches of a run whose logged values are not all in its journals."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from onward.report.timeline import Life, Timeline
from onward.runs.attempts import CLEAN_ENDS


@dataclass(frozen=True)
class Gap:
    attempt: int
    first_iteration: int
    last_iteration: int | None  # None if nothing tells how far the attempt got.
    cause: str

    def __str__(self) -> str:
        first, last = self.first_iteration, self.last_iteration
        if last is None:
            where = f"from iteration {first:,} on"
        else:
            where = f"at iteration {first:,}" if first == last else f"in iterations {first:,} to {last:,}"
        return f"logged values are missing {where}: the journal of attempt {self.attempt} {self.cause}"


def gaps_of(timeline: Timeline) -> list[Gap]:
    """Only in iterations that the run kept, since the others were logged again or will be."""
    gaps, reached, number = list[Gap](), 0, 0
    for life in timeline.lives:
        start = reached if life.start_iteration is None else life.start_iteration
        if life.attempt.number > number + 1 and reached < min(start, life.kept_through):
            gaps.append(Gap(number + 1, reached + 1, int(min(start, life.kept_through)), "is gone"))
        reached = max([life.end_iteration or start, *(row["iteration"] for row in life.journal.records["metrics"])])
        gaps += [gap for gap in _losses(life, start, reached) if gap.first_iteration <= life.kept_through]
        if cut := _cut(life, reached, is_last=life is timeline.lives[-1]):
            gaps.append(cut)
            reached = max(reached, cut.last_iteration or 0)
        number = life.attempt.number
    return gaps


def _losses(life: Life, start: int, reached: int) -> Iterator[Gap]:
    """Within the journal. Where it does not say which rows they were, they may be any."""
    last = int(min(reached, life.kept_through))
    unplaced = set()
    for record in life.journal.records["dropped"]:
        if record["by"] == "reader":
            unplaced.add("has records that cannot be read")
        elif record["by"] == "journal" and record["rows"]:
            first, final = record["rows"]
            yield Gap(life.attempt.number, first, int(min(final, life.kept_through)), "could not be written")
        elif record["by"] == "journal" and record["rows"] is None and record["count"]:
            unplaced.add("could not be written")
    yield from (Gap(life.attempt.number, min(start + 1, last), last, cause) for cause in sorted(unplaced))


def _cut(life: Life, reached: int, is_last: bool) -> Gap | None:
    """After the journal's end. A kill leaves none, as a journal is written before each checkpoint."""
    never_trained = life.start_iteration is None and not life.own_loop
    if life.journal.last("end") or life.end_reason == "running" or never_trained:
        return None
    number, cause = life.attempt.number, "ends early" if life.journal.last("begin") else "is gone"
    if reached < life.kept_through < math.inf:
        return Gap(number, reached + 1, int(life.kept_through), cause)
    if life.end_reason not in CLEAN_ENDS:
        return None
    if is_last:
        return Gap(number, reached, None, cause)
    return Gap(number, reached, reached, cause) if reached == life.kept_through else None  # Its scores come last.
