"""Spans: named, timed stretches of an attempt."""

from typing import Self

from onward.telemetry.names import Name
from onward.telemetry.recorder import Track, active, clock


class Span:
    name: str
    _track: Track
    _start: int
    _end: int | None = None

    def __enter__(self) -> Self:
        track = self._track = active.recorder.local.track
        self._start = clock()
        track.open.append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        end = self._end = clock()
        self._track.spans.extend((self.name, self._start, end))
        self._track.open.remove(self)


class Iteration(Span):
    """One that fails is recorded as a plain span, which readers count as lost work."""

    name = Name.TRAINING_SINGLE_ITERATION

    def __init__(self, number: int) -> None:
        self._number = number

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            return super().__exit__(kind, error, traceback)
        end = self._end = clock()
        self._track.iterations.extend((self._number, self._start, end))
        return self._track.open.remove(self)


def timed_span(name: str) -> Span:
    span = Span()
    span.name = name
    return span
