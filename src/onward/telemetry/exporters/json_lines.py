"""JSON lines in a file."""

import os
from pathlib import Path

from onward.telemetry.exporters.records import RecordExporter


class JsonLinesExporter(RecordExporter):
    """Appends to `path`; by default `telemetry.jsonl` in the run directory, or `telemetry.rankN.jsonl`."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path = None if path is None else Path(path).expanduser().absolute()

    def initialize(self) -> None:
        rank = f".rank{self.run.rank}" if self.run.rank else ""
        path = self._path or self.run.directory / f"telemetry{rank}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)  # One write for each line, so that ranks can share a file.
        self._torn = _ends_within_a_line(path)

    def _write(self, line: str, kind: str) -> None:
        data = b"\n" * self._torn + line.encode() + b"\n"
        written = self._file.write(data)
        self._torn = written != len(data)
        if self._torn:
            raise OSError(f"{self._file.name} took only part of a line; is the disk full?")

    def close(self) -> None:
        self._file.close()


def _ends_within_a_line(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read(1) != b"\n"
