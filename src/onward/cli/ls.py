"""`onward ls`"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from onward.cli.shared import JsonOption
from onward.errors import RefusedError
from onward.report.wording import duration, moment, printable
from onward.runs.directory import MARKER, RANKS
from onward.runs.files import to_json

_KEYS = ("status", "iteration", "max_iter", "goodput", "wall_sec")


def ls(
    root: Annotated[Path, typer.Argument(metavar="ROOT", help="Where to look.", readable=False)] = Path("runs"),
    as_json: JsonOption = False,
) -> None:
    """List the runs under a directory, with status, progress and goodput."""
    from onward.report.terminal import make_console, make_table

    if not root.is_dir():
        raise RefusedError(f"{root} is not a directory; give one that holds runs")
    entries = [_entry(path) for path in _runs_under(root)]
    if as_json:
        print(to_json(entries, indent=2))
    elif entries:
        columns = ("run", "status", ">iteration", ">done", ">goodput", ">wall time", ">attempts", "last seen")
        make_console().print(make_table(columns, map(_row, entries)))
    else:
        print(printable(f"there is no run under {root}"), file=sys.stderr)


def _runs_under(root: Path) -> Iterator[Path]:
    for folder, inner, files in os.walk(root):
        if MARKER in files:
            yield Path(folder)
            inner[:] = set(inner) - {"attempts", "checkpoints", RANKS}
        inner[:] = sorted(name for name in inner if not name.startswith("."))
        yield from (path for name in inner if (path := Path(folder, name)).is_symlink() and (path / MARKER).is_file())


def _entry(path: Path) -> dict[str, Any]:
    from onward.report.summary import summarize
    from onward.report.timeline import Timeline

    try:
        summary = summarize(Timeline.read(path), brief=True)
    except (RefusedError, OSError) as error:  # One bad run must not hide the others.
        print(printable(f"warning: {error}"), file=sys.stderr)
        return {"run_dir": str(path), **dict.fromkeys((*_KEYS, "attempts", "last_seen")), "status": "unreadable"}
    attempts = summary["attempts"]
    seen = attempts[-1]["started_at"] + attempts[-1]["wall_sec"] if attempts else None
    return {"run_dir": str(path), **{key: summary[key] for key in _KEYS}, "attempts": len(attempts), "last_seen": seen}


def _row(entry: dict[str, Any]) -> list[Any]:
    if entry["last_seen"] is None:
        return [entry["run_dir"], entry["status"]]
    iteration, length = entry["iteration"], entry["max_iter"]
    progress = (
        (f"{iteration:,}/{length:,}", f"{min(100, 100 * iteration // length)}%") if length else (f"{iteration:,}", "")
    )
    times = f"{entry['goodput']:.1%}", duration(entry["wall_sec"])
    return [entry["run_dir"], entry["status"], *progress, *times, entry["attempts"], moment(entry["last_seen"])]
