"""The journal's format, written and read.

A journal is a series of frames: kind (1 byte), length (4), CRC-32 (4), payload. Numbers are
little-endian. Times are nanoseconds on the process's steady clock; the `begin` record says what to
add to get the time of day.

    NAMES       JSON `[first code, [name, ...]]`, which replaces the names from that code on
    SPANS       int64: the thread, then (name code, start, end) of each span
    ITERATIONS  int64: the thread, then (number, start, end) of each completed iteration
    RECORDS     JSON list of objects, each with a `type` and a `time`
    ALIVE       int64: the time, then (name code, start, thread) of each span that is still open
"""

import json
import struct
import sys
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

NAMES, SPANS, ITERATIONS, RECORDS, ALIVE = range(1, 6)

_HEADER = struct.Struct("<BII")
_MOST_NAMES = 4096  # Then the codes start over, so that ever new names take no ever growing memory.
_FRAME_VALUES = 3 * 1024


def _frame(kind: int, payload: bytes) -> bytes:
    return _HEADER.pack(kind, len(payload), zlib.crc32(payload, kind)) + payload


def _json_frame(kind: int, value: Any) -> bytes:
    return _frame(kind, json.dumps(value, separators=(",", ":"), default=str).encode())


def _numbers_frame(kind: int, head: int, values: list[int]) -> bytes:
    return _frame(kind, struct.pack(f"<q{len(values)}q", head, *values))


class Encoder:
    """Turns what was recorded into frames. It remembers which names the journal already has."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}

    def forget(self) -> None:
        """Call this when frames did not reach the file."""
        self._codes = {}

    def records(self, records: list[dict[str, Any]]) -> bytes:
        return _json_frame(RECORDS, records) if records else b""

    def spans(self, thread: int, flat: list[Any]) -> bytes:
        return b"".join(self._named(SPANS, thread, piece) for piece in _pieces(flat))

    def iterations(self, thread: int, flat: list[int]) -> bytes:
        return b"".join(_numbers_frame(ITERATIONS, thread, piece) for piece in _pieces(flat))

    def alive(self, now: int, flat: list[Any]) -> bytes:
        return self._named(ALIVE, now, flat)

    def _named(self, kind: int, head: int, flat: list[Any]) -> bytes:
        if len(self._codes) > _MOST_NAMES:
            self.forget()
        names, first = flat[0::3], len(self._codes)
        new = list(set(names).difference(self._codes))
        self._codes.update((name, code) for code, name in enumerate(new, first))
        flat[0::3] = map(self._codes.__getitem__, names)
        return (_json_frame(NAMES, [first, new]) if new else b"") + _numbers_frame(kind, head, flat)


def _pieces(flat: list[Any]) -> Iterator[list[Any]]:
    return (flat[start : start + _FRAME_VALUES] for start in range(0, len(flat), _FRAME_VALUES))


@dataclass
class Columns:
    """Spans in the order in which they ended. The label of an iteration is its number."""

    labels: list[Any] = field(default_factory=list)
    starts: "array[int]" = field(default_factory=lambda: array("q"))
    ends: "array[int]" = field(default_factory=lambda: array("q"))

    def __iter__(self) -> Iterator[tuple[Any, int, int]]:
        return zip(self.labels, self.starts, self.ends, strict=True)

    def __len__(self) -> int:
        return len(self.labels)


@dataclass
class Journal:
    """All that one rank recorded in one attempt."""

    spans: dict[int, Columns] = field(default_factory=lambda: defaultdict(Columns))  # By thread.
    iterations: Columns = field(default_factory=Columns)
    records: dict[str, list[dict[str, Any]]] = field(default_factory=lambda: defaultdict(list))  # By type.
    open_spans: list[tuple[str, int, int]] = field(default_factory=list)  # (name, start, thread)
    training_thread: int = 0
    last_alive: int | None = None

    def last(self, kind: str) -> dict[str, Any]:
        """The newest record of a type; empty if there is none."""
        return self.records[kind][-1] if self.records[kind] else {}


def read_journal(path: Path) -> Journal:
    """Read up to the last whole frame. A missing journal is an empty one."""
    journal = Journal()
    names: list[str] = []
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return journal
    with file:
        for kind, payload in _frames(file, path.stat().st_size):
            if kind == NAMES:
                first, new = json.loads(payload)
                names[first:] = new
            elif kind == RECORDS:
                for record in json.loads(payload):
                    journal.records[record["type"]].append(record)
            elif kind in (SPANS, ITERATIONS, ALIVE):
                _add_numbers(journal, kind, payload, names)
    if not journal.iterations:  # Then it is the thread that began the loop, or else the first.
        journal.training_thread = journal.last("loop").get("thread", 0)
    return journal


def _add_numbers(journal: Journal, kind: int, payload: bytes, names: list[str]) -> None:
    values = array("q", payload)
    if sys.byteorder == "big":
        values.byteswap()
    head, starts, ends = values[0], values[2::3], values[3::3]
    labels: Any = values[1::3] if kind == ITERATIONS else map(names.__getitem__, values[1::3])
    if kind == ALIVE:
        journal.last_alive, journal.open_spans = head, list(zip(labels, starts, ends, strict=True))
        return
    if kind == ITERATIONS:
        journal.training_thread = head
    columns = journal.iterations if kind == ITERATIONS else journal.spans[head]
    columns.labels.extend(labels)
    columns.starts.extend(starts)
    columns.ends.extend(ends)


def _frames(file: BinaryIO, size: int) -> Iterator[tuple[int, bytes]]:
    while len(header := file.read(_HEADER.size)) == _HEADER.size:
        kind, length, checksum = _HEADER.unpack(header)
        payload = file.read(min(length, size))
        if not payload or len(payload) < length or zlib.crc32(payload, kind) != checksum:
            return
        yield kind, payload
