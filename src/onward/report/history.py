"""The logged values of the iterations that the run kept."""

from typing import Any

from onward.report.timeline import Timeline


def kept_history(timeline: Timeline) -> list[dict[str, Any]]:
    """One row for each logged iteration, in order."""
    rows: dict[int, dict[str, Any]] = {}
    for life in timeline.lives:
        for record in life.journal.records["metrics"]:
            iteration = record["iteration"]
            if iteration <= life.kept_through or life.end_reason == "running":
                rows.setdefault(iteration, {"iteration": iteration}).update(record["values"])
    return [rows[iteration] for iteration in sorted(rows)]
