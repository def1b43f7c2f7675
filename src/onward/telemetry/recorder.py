"""Collecting spans in memory, and the thread that moves them to the journal."""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward.telemetry.journal import Encoder

logger = logging.getLogger(__name__)

clock = time.perf_counter_ns

_WRITE_EVERY_SEC = 0.4


class Track:
    """What one thread records. Each list is flat, so that adding a span is one atomic call."""

    __slots__ = ("iterations", "number", "open", "recorder", "spans", "thread")

    def __init__(self, recorder: "Recorder", number: int) -> None:
        self.recorder, self.number, self.thread = recorder, number, threading.current_thread()
        self.open: list[Any] = []
        self.spans: Any = [] if recorder.on else deque(maxlen=0)
        self.iterations: Any = [] if recorder.on else deque(maxlen=0)


class _PerThread(threading.local):
    def __init__(self, recorder: "Recorder") -> None:
        self.track = Track(recorder, next(recorder.track_numbers))
        if recorder.on:
            recorder.tracks.append(self.track)


class Recorder:
    """The recorder of a process whose telemetry is off: it keeps nothing."""

    on = False

    def __init__(self) -> None:
        self.epoch_offset = time.time_ns() - clock()
        self.tracks: list[Track] = []
        self.track_numbers = itertools.count()
        self.local = _PerThread(self)

    def record(self, kind: str, at: int | None = None, /, **fields: Any) -> None:
        """Add a record that is no span."""

    def flush(self, *, durable: bool = False) -> None:
        """Write what has been recorded so far."""

    def close(self) -> None:
        """Write the rest, and stop."""


class JournalRecorder(Recorder):
    """Appends to a journal. A disk that fails costs records, never the run."""

    on = True

    def __init__(self, locate: Callable[[], Path | None]) -> None:
        """`locate` gives the journal's path, or None for as long as that is not known."""
        super().__init__()
        self.dropped = 0
        self._locate = locate
        self._descriptor: int | None = None
        self._size = 0
        self._encoder = Encoder()
        self._records: list[dict[str, Any]] = []
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self.record("begin", epoch_offset=self.epoch_offset, pid=os.getpid())
        self._writer = threading.Thread(target=self._write_often, name="onward-journal", daemon=True)
        self._writer.start()

    def record(self, kind: str, at: int | None = None, /, **fields: Any) -> None:
        self._records.append({"type": kind, "time": clock() if at is None else at, **fields})

    def _write_often(self) -> None:
        while not self._closing.wait(_WRITE_EVERY_SEC):
            self.flush()

    def flush(self, *, durable: bool = False) -> None:
        with self._lock:
            records = _drain(self._records)
            count, frames = len(records), [self._encoder.records(records)]
            still_open = [(span, track.number) for track in self.tracks[:] for span in track.open[:]]
            for track in self.tracks[:]:
                if not track.thread.is_alive() and not track.open:
                    self.tracks.remove(track)
                spans, iterations = _drain(track.spans), _drain(track.iterations)
                count += (len(spans) + len(iterations)) // 3
                frames.append(self._encoder.spans(track.number, spans))
                frames.append(self._encoder.iterations(track.number, iterations))
            flat = [
                value for span, thread in still_open if span._end is None for value in (span.name, span._start, thread)
            ]
            frames.append(self._encoder.alive(clock(), flat))
            try:
                self._append(b"".join(frames), durable)
            except OSError as error:
                self._drop(records, count, error)

    def _append(self, data: bytes, durable: bool) -> None:
        if self._descriptor is None:
            path = self._locate()
            if path is None:
                raise FileNotFoundError("no attempt to join")
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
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
        # Without these few, the rest of the journal could not be understood.
        vital = [record for record in records if record["type"] in ("begin", "loop", "settings", "end")]
        vital += [record for record in records if record["type"] == "saved"][-1:]
        lost = count - len(vital) - sum(record["type"] == "dropped" for record in records)
        if lost and not self.dropped:
            logger.warning("cannot write the telemetry journal (%s); training goes on without it", error)
        self.dropped += lost
        self._records[:0] = [*vital, {"type": "dropped", "time": clock(), "count": self.dropped}]

    def close(self) -> None:
        self._closing.set()
        self._writer.join()
        self.flush(durable=True)
        if self.dropped:
            logger.warning("%d telemetry records could not be written to the journal", self.dropped)
        if self._descriptor is not None:
            os.close(self._descriptor)


def _drain(items: list[Any]) -> list[Any]:
    """Take what is there now, while other threads go on appending."""
    taken = items[:]
    del items[: len(taken)]
    return taken


class _Active:
    """The recorder in use. An attribute of this is quicker to read than a function is to call."""

    __slots__ = ("recorder",)
    recorder: Recorder


OFF = Recorder()
active = _Active()
active.recorder = OFF

# A forked child, such as a loader's worker, has no writer thread and must not write its parent's journal.
os.register_at_fork(after_in_child=lambda: setattr(active, "recorder", OFF))
