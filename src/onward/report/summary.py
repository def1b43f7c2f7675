"""The report as plain data. `onward report --json` prints it, and the other views draw it."""

from typing import Any

from onward.report.ledger import ENTRIES, attempt_ledger, downtimes
from onward.report.timeline import Life, Timeline


def summarize(timeline: Timeline) -> dict[str, Any]:
    ledgers = [attempt_ledger(life) for life in timeline.lives]
    for ledger, downtime in zip(ledgers, downtimes(timeline), strict=True):
        ledger["downtime"] = downtime
    totals = {entry: sum(ledger[entry] for ledger in ledgers) for entry in ENTRIES}
    wall = sum(totals.values())
    attempts = [_attempt(life, ledger) for life, ledger in zip(timeline.lives, ledgers, strict=True)]
    return {
        "run_dir": str(timeline.run.path),
        "status": timeline.status,
        "iteration": timeline.iteration,
        "max_iter": timeline.max_iter,
        "wall_sec": wall / 1e9,
        "goodput": totals["productive"] / wall if wall else 0.0,
        "time_sec": _seconds(totals),
        "lost_iterations": sum(attempt["lost_iterations"] for attempt in attempts),
        "attempts": attempts,
        "findings": [],
    }


def _seconds(ledger: dict[str, int]) -> dict[str, float]:
    return {entry: nanoseconds / 1e9 for entry, nanoseconds in ledger.items()}


def _attempt(life: Life, ledger: dict[str, int]) -> dict[str, Any]:
    return {
        "number": life.attempt.number,
        "started_at": (life.start + life.offset) / 1e9,
        "wall_sec": (life.end - life.start) / 1e9,
        "host": life.attempt.record.get("host"),
        "start_iteration": life.start_iteration,
        "end_iteration": life.end_iteration,
        "end_reason": life.end_reason,
        "end_detail": life.attempt.record.get("end_detail"),
        "lost_iterations": life.kept_flags().count(False),
        "time_sec": _seconds(ledger),  # Its downtime is that before it.
    }
