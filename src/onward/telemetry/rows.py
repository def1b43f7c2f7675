"""Logged values on their way to the journal and the exporters, each row with the pace since the one before."""

import threading
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from onward.telemetry.devices import Arriving
from onward.telemetry.rates import Totals, Window
from onward.telemetry.tallies import OpenWindow

if TYPE_CHECKING:
    from onward.telemetry.session import Session

Values = dict[str, float | Arriving]


class _Row(NamedTuple):
    iteration: int
    values: Values
    window: Window | None = None
    is_late: bool = False


class Rows:
    def __init__(self, session: "Session") -> None:
        self.loss: float | None = None  # The latest.
        self.work_rates: dict[str, float] = {}  # The latest that came from totals.
        self._session = session
        self._lock = threading.RLock()
        self._window = OpenWindow()  # Since the last row.
        self._pace = OpenWindow()  # For a loop that logs nothing.
        self._has_logged = False
        self._rated = Totals(0, 0, 0, 0)  # As they were at the latest row that had them.
        self._unrated = 0  # The time since then.
        self._held: Values = {}  # Logged within the iteration that is running.
        self._unwritten: deque[_Row] = deque()

    def log(self, values: Values) -> None:
        with self._lock:
            self._has_logged = True
            if self._session.meter.in_iteration:
                self._held.update(values)
            else:
                self._add(values)

    def log_late(self, iteration: int, values: Mapping[str, float | Arriving]) -> None:
        """Add values to the row of an earlier iteration. A checkpoint must not come between that and this call."""
        with self._lock:
            self._has_logged = True
            self._unwritten.append(_Row(iteration, dict(values), is_late=True))
            self.write()

    def forget_held(self) -> None:
        self._held = {}

    def time_iteration(self, time: int, elapsed: int, samples: int) -> None:
        with self._lock:
            self._window.add(time, elapsed, samples)
            if not self._has_logged:
                self._pace.add(time, elapsed, samples)

    def end_iteration(self, due: bool) -> None:
        with self._lock:
            if self._held:
                values, self._held = self._held, {}
                self._add(values)
            elif self._unwritten:
                self.write()
            elif due:
                self.note_pace()

    def note_pace(self) -> None:
        if not self._has_logged and (window := self._pace.take()):
            self._publish("pace", self._session.meter.iteration, {}, window)

    def _add(self, values: Values) -> None:
        if window := self._window.take():
            values = {**self._take_work_rates(window), **values}
        self._unwritten.append(_Row(self._session.meter.iteration, values, window))
        self.write()

    def _take_work_rates(self, window: Window) -> dict[str, float]:
        """Of tokens and FLOPs, where the trainer gives totals. It does so only at some rows."""
        meter = self._session.meter
        self._unrated += window.elapsed
        if meter.totals is None or meter.totals.iteration != meter.iteration:
            return {}
        self.work_rates = meter.totals.rates_since(self._rated, self._unrated, meter.facts)
        self._rated, self._unrated = meter.totals, 0
        return self.work_rates

    def write(self, *, wait: bool = False) -> None:
        """In order, as far as the numbers have arrived from the GPU."""
        with self._lock:
            while self._unwritten:
                iteration, values, window, is_late = self._unwritten[0]
                if not wait and any(type(each) is Arriving and not each.has_arrived() for each in values.values()):
                    return
                self._unwritten.popleft()
                numbers = {key: float(each) for key, each in values.items()}
                if is_late:
                    self._session.recorder.record("metrics", iteration=iteration, values=numbers, late=True)
                    self._session.dispatcher.send("export_metrics", iteration, numbers)
                else:
                    self._publish("metrics", iteration, numbers, window)

    def _publish(self, kind: str, iteration: int, values: dict[str, float], window: Window | None) -> None:
        session, meter = self._session, self._session.meter
        self.loss = values.get("loss", self.loss)
        session.recorder.record(kind, iteration=iteration, values=values, window=window)
        if session.dispatcher:
            derived = {**window.rates(meter.facts), **meter.memory} if window else {}
            session.dispatcher.send("export_metrics", iteration, {**derived, **values})
