"""Collecting spans in memory, and the thread that moves them to the journal."""

import contextlib
import itertools
import logging
import os
import socket
import threading
import time
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.telemetry.device_clock import DeviceClock
from onward.telemetry.journal import Encoder

if TYPE_CHECKING:
    from onward.telemetry.session import Session

logger = logging.getLogger(__name__)

clock = time.perf_counter_ns

MOST_UNWRITTEN = 3 * 50_000  # Values in a track.

_WRITE_EVERY_SEC = 0.4
_CATCH_UP_SEC = 0.2
_HURRY_SEC = 0.05

# Without the newest of each of these, the rest of a journal could not be understood.
_VITAL = frozenset({"begin", "application", "loop", "settings", "saved", "end"})


class Track:
    """What one thread records. Each list is flat, so that adding a span is one atomic call."""

    __slots__ = ("device_clock", "iterations", "number", "open", "session", "spans", "thread", "watched")

    def __init__(self, session: "Session", number: int, keeps: bool) -> None:
        self.session, self.number, self.thread = session, number, threading.current_thread()
        self.watched = False  # By exporters, profilers or a device's clock.
        self.device_clock: DeviceClock | None = None  # If its spans are timed by a GPU.
        self.open: list[Any] = []
        self.spans: Any = [] if keeps else deque(maxlen=0)
        self.iterations: Any = [] if keeps else deque(maxlen=0)


class Recorder:
    """The recorder of a process without a journal: it keeps nothing."""

    def __init__(self) -> None:
        self.epoch_offset = time.time_ns() - clock()
        self.held = False
        self.tracks: list[Track] = []
        self._numbers = itertools.count()

    def new_track(self, session: "Session") -> Track:
        track = Track(session, next(self._numbers), keeps=False)
        for each in self.tracks[:]:
            if not each.thread.is_alive() and not each.open:
                with contextlib.suppress(ValueError):
                    self.tracks.remove(each)
        self.tracks.append(track)
        return track

    def record(self, kind: str, at: int | None = None, /, **fields: Any) -> None:
        """Add a record that is no span."""

    def flush(self, *, durable: bool = False) -> None:
        """Write what has been recorded so far."""

    def hurry(self) -> None:
        """Have it written now, unless that takes long."""

    def catch_up(self, track: Track) -> None:
        """The track has grown too long."""

    def close(self) -> None:
        """Write the rest, and stop."""


class JournalRecorder(Recorder):
    """Appends to a new journal. A disk that fails costs records, never the run."""

    def __init__(self, path: Path, *, held: bool = False) -> None:
        """While it is `held` it makes no file."""
        super().__init__()
        self.held = held
        self.dropped = 0
        self._path = path
        self._descriptor: int | None = None
        self._size = 0
        self._encoder = Encoder()
        self._records: list[dict[str, Any]] = []
        self._lock = threading.RLock()
        self._closing = False
        self._wake, self._written = threading.Event(), threading.Event()
        self.record("begin", epoch_offset=self.epoch_offset, pid=os.getpid(), host=socket.gethostname())
        self._writer = threading.Thread(target=self._write_often, name="onward-journal", daemon=True)
        self._writer.start()

    def new_track(self, session: "Session") -> Track:
        track = Track(session, next(self._numbers), keeps=True)
        self.tracks.append(track)
        return track

    def record(self, kind: str, at: int | None = None, /, **fields: Any) -> None:
        self._records.append({"type": kind, "time": clock() if at is None else at, **fields})

    def _write_often(self) -> None:
        while not self._closing:
            self.flush()
            self._written.set()
            self._wake.wait(_WRITE_EVERY_SEC)
            self._wake.clear()

    def hurry(self) -> None:
        deadline = time.monotonic() + _HURRY_SEC
        self._wake.set()
        while (left := deadline - time.monotonic()) > 0:
            self._written.clear()
            if not self._records and self._lock.acquire(timeout=left):
                return self._lock.release()
            self._written.wait(min(left, 0.002))
        return None

    def catch_up(self, track: Track) -> None:
        """A busy thread can keep the writer from the interpreter's lock for long, so it gives way."""
        self._written.clear()
        self._wake.set()
        if not self._written.wait(_CATCH_UP_SEC) and len(track.spans) > MOST_UNWRITTEN:
            self._count_dropped(len(_drain(track.spans)) // 3, "the disk is too slow")

    def flush(self, *, durable: bool = False) -> None:
        if self.held:
            return
        with self._lock:
            records = _drain(self._records)
            count, frames = len(records), [self._encoder.records(records)]
            still_open = [(span, span._start, track.number) for track in self.tracks[:] for span in track.open[:]]
            for track in self.tracks[:]:
                if not track.thread.is_alive() and not track.open:
                    self.tracks.remove(track)
                spans, iterations = _drain(track.spans), _drain(track.iterations)
                count += (len(spans) + len(iterations)) // 3
                frames.append(self._encoder.spans(track.number, spans))
                frames.append(self._encoder.iterations(track.number, iterations))
            # A span that has been entered again since has another start.
            still_open = [each for each in still_open if each[0]._end is None and each[0]._start == each[1]]
            flat = [each for span, *place in still_open for each in (span.name, *place)]
            frames.append(self._encoder.alive(clock(), flat))
            try:
                self._append(b"".join(frames), durable)
            except OSError as error:
                self._drop(records, count, error)

    def _append(self, data: bytes, durable: bool) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        written = 0
        while written < len(data):
            written += os.pwrite(self._descriptor, data[written:], self._size + written)
        if durable:
            os.fsync(self._descriptor)
        self._size += written

    def _drop(self, records: list[dict[str, Any]], count: int, error: OSError) -> None:
        """Cut off the torn frame, so that the journal can go on when there is room again."""
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
        self._encoder.forget()
        vital = {record["type"]: record for record in records if record["type"] in _VITAL}
        self._records[:0] = vital.values()
        self._count_dropped(count - len(vital) - sum(record["type"] == "dropped" for record in records), str(error))

    def _count_dropped(self, count: int, why: str) -> None:
        if count and not self.dropped:
            logger.warning("cannot write the telemetry journal (%s); training goes on without it", why)
        self.dropped += count
        self.record("dropped", by="journal", count=self.dropped)

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._writer.join()
        self.flush(durable=True)
        if self.dropped:
            logger.info("%d telemetry records could not be written to the journal", self.dropped)
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(self._descriptor)


def _drain(items: list[Any]) -> list[Any]:
    """Take what is there now, while other threads go on appending."""
    taken = items[:]
    del items[: len(taken)]
    return taken
