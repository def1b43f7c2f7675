"""`onward metrics`"""

import csv
import sys
from typing import Annotated

import typer

from onward.cli.shared import RunArgument
from onward.errors import printable
from onward.runs.files import to_json


def metrics(run: RunArgument, as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False) -> None:
    """Print the history that a run kept, a JSON line for each logged iteration."""
    from onward.report.gaps import gaps_of
    from onward.report.history import kept_history
    from onward.report.timeline import Timeline
    from onward.runs.opening import open_run

    with open_run(run) as opened:
        timeline = Timeline.read(opened)
    rows = kept_history(timeline)
    for gap in gaps_of(timeline):
        print(f"warning: {gap}", file=sys.stderr)
    if not as_csv:
        for row in rows:
            print(to_json(row))
        return
    keys = list(dict.fromkeys(key for row in [{"iteration": 0}, *rows] for key in row))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_as_text, keys))
    writer.writerows([row.get(key, "") for key in keys] for row in rows)


def _as_text(key: str) -> str:
    """A spreadsheet would take a cell that begins with one of these for a formula."""
    key = printable(key)
    return f"'{key}" if key.lstrip().startswith(("=", "+", "-", "@")) else key
