"""Counting iterations as they happen, for logged rows and for the events that exporters get."""

from typing import TYPE_CHECKING, Any

from onward.telemetry import devices
from onward.telemetry.rates import PER_SAMPLE, Totals, peak_flops_of
from onward.telemetry.recorder import Track
from onward.telemetry.rows import Rows
from onward.telemetry.saves import Saves
from onward.telemetry.tallies import OpenWindow, Times

if TYPE_CHECKING:
    from onward.telemetry.session import Session

_FACTS = (
    "global_batch_size",
    "micro_batch_size",
    "world_size",
    "seq_length",
    "flops_per_sample",
    "peak_flops",
    "perf_tag",
    "custom_metadata",
)
_PROBE_EVERY = 10**9


class Meter:
    def __init__(self, session: "Session") -> None:
        self.iteration = 0  # Completed, in the whole run.
        self.in_iteration = False
        self.facts: dict[str, Any] = {}  # The settings as last read.
        self.memory: dict[str, int] = {}
        self.totals: Totals | None = None  # Only where they do not follow from the facts.
        self.given_start: int | None = None
        self.loop_began: int | None = None
        self.validation_times = Times()
        self.rows, self.saves = Rows(session), Saves(session)
        self._session = session
        self._expects_totals = False
        self._window = OpenWindow()  # Since the last update.
        self._untimed = 0  # Iterations that are counted, and whose time a GPU has yet to tell.
        self._probed: int | None = None
        self._pauses: dict[Track, list[int]] = {}  # [depth, since]
        self._restart(0, 0, None)

    def _restart(self, iteration: int, samples: int, at: int | None) -> None:
        self.iteration = self._start = iteration
        self.samples = self._samples_start = samples
        self.flops: float = samples * (self.facts.get("flops_per_sample") or 0)
        self.times = Times()
        self._flops_start: float = self.flops
        self._evaluated = {"validation": iteration, "testing": iteration}
        self._throughputs: list[float] = []  # The latest, the least and the most.
        self._first_end = self._last_end = 0
        self._since, self._paused = at, 0
        self._track = self._session.local.track

    def read_facts(self) -> None:
        facts = {name: value for name in _FACTS if (value := self._session.read(name)) is not None}
        if gpu := devices.gpu_name():
            facts["gpu"] = gpu
            facts.setdefault("peak_flops", peak_flops_of(gpu))
        if facts != self.facts:
            self.facts = facts
            self._session.recorder.record("settings", facts=facts)

    def learn_flops(self, per_sample: float) -> None:
        """They hold for the samples so far too."""
        if not self._expects_totals:
            self._session.settings.values["flops_per_sample"] = per_sample
            self.flops, self._flops_start = self.samples * per_sample, self._samples_start * per_sample
            self.read_facts()

    def expect_totals(self) -> None:
        """The samples are not all alike, so what was said of each no longer counts."""
        if not self._expects_totals:
            self._expects_totals = True
            self._session.settings.values.update(dict.fromkeys(PER_SAMPLE))
            self.flops = self._flops_start = 0
            self.read_facts()
            self._session.recorder.record("totals", **Totals(self._start, 0, None, None)._asdict())

    def note_totals(self, totals: Totals) -> None:
        self.expect_totals()
        self.totals = totals
        self._session.recorder.record("totals", **totals._asdict())

    def begin_loop(self, at: int, **given: int | None) -> dict[str, Any]:
        """Returns the attributes of the loop's span."""
        self.read_facts()
        start, batch = given["train_iterations_start"] or 0, self.facts.get("global_batch_size")
        again, self.given_start = start == self.given_start, start
        if again:  # One loop for each epoch, with no checkpoint loaded in between: the count goes on.
            start = given["train_iterations_start"] = self.iteration
            given["train_samples_start"] = self.samples
        for name in ("train_iterations_target", "train_samples_target"):
            given[name] = self._session.read(name) if given[name] is None else given[name]
        if given["train_samples_start"] is None and batch:
            given["train_samples_start"] = start * batch
        self._restart(start, given["train_samples_start"] or 0, at)
        self.loop_began = at if self.loop_began is None else self.loop_began
        length, thread = given["train_iterations_target"], self._track.number
        self._session.recorder.record("loop", at, start_iteration=start, max_iter=length, thread=thread)
        target, length = given["train_samples_target"], self.facts.get("seq_length")
        return {
            **given,
            "train_tokens_target": target * length if target and length else None,
            "completed_floating_point_operations_overall": self.flops if "flops_per_sample" in self.facts else None,
            "perf_tag": self.facts.get("perf_tag"),
            **self.facts.get("custom_metadata", {}),
        }

    def pause(self, track: Track, at: int) -> None:
        self._pauses.setdefault(track, [0, at])[0] += 1

    def unpause(self, track: Track, at: int) -> None:
        pause = self._pauses[track]
        pause[0] -= 1
        if not pause[0]:
            del self._pauses[track]
            if track is self._track and self._since is not None:  # Another thread does not hold training up.
                self._paused += max(0, at - max(pause[1], self._since))

    def fail_iteration(self, start: int, end: int) -> None:
        self.in_iteration, self._since, self._paused = False, end, 0
        self.rows.forget_held()

    def count_iteration(self, samples: int | None) -> int:
        """Returns its samples, which by default are the global batch."""
        self.iteration += 1
        self.in_iteration = False
        self._untimed += 1
        if not self.times.count:
            self.read_facts()  # By now the program has chosen its device.
        counted: int = (self._session.read("global_batch_size") or 0) if samples is None else samples
        self.samples += counted
        self.flops += counted * (self._session.read("flops_per_sample") or 0)
        return counted

    def time_iteration(self, samples: int, start: int, end: int) -> None:
        """Of one that has been counted. A GPU tells its time a few iterations later."""
        self._untimed -= 1
        time = end - start
        elapsed = max(0, end - min(start, start if self._since is None else self._since) - self._paused)
        self._since, self._paused, self._last_end = end, 0, end
        if not self.times.count:
            self._first_end = end
        self.times.add(time)
        self.rows.time_iteration(time, elapsed, samples)
        if self._probed is None or end - self._probed >= _PROBE_EVERY:
            self._probed = end
            self._probe_memory()
        if self._session.dispatcher:
            self._window.add(time, elapsed, samples)

    def end_iteration(self) -> dict[str, Any] | None:
        """Returns the attributes of an update, if one is due."""
        due = self.iteration % self._session.settings.log_every_n_train_iterations == 0
        self.rows.end_iteration(due)
        if not self._session.dispatcher:
            return None
        if not self._untimed and self.flops > self._flops_start and self.times.total:
            now = (self.flops - self._flops_start) / (self.times.total * 1e3 * self.facts.get("world_size", 1))
            self._throughputs = [now, min([now, *self._throughputs]), max([now, *self._throughputs])]
        return self._update() if due and self.iteration > 1 else None

    def end_loop(self) -> dict[str, Any] | None:
        self.rows.note_pace()
        return self._update()

    def _update(self) -> dict[str, Any] | None:
        if (window := self._window.take()) is None:
            return None
        samples, length = self.samples - self._samples_start, self.facts.get("seq_length")
        update = {
            "train_iterations_start": self._start,
            "train_samples_start": self._samples_start,
            "current_iteration": self.iteration - 1,
            "interval": self._session.settings.log_every_n_train_iterations,
            "num_iterations": self.times.count,
            "num_train_samples": samples,
            "train_tokens": length and samples * length,
            "first_logged_train_iterations_finish_timestamp_sec": self._session.msec_of(self._first_end) / 1e3,
            "last_logged_train_iterations_finish_timestamp_sec": self._session.msec_of(self._last_end) / 1e3,
            "loss": self.rows.loss,
            **self.times.per_iteration(),
            **window.rates(self.facts),
            **self.memory,
        }
        if self.totals is not None:
            update.update(train_tokens=self.totals.tokens, total_flops=self.totals.flops, **self.rows.work_rates)
        if self.flops and self._session.settings.reports_flops():
            update["total_flops"] = self.flops - self._flops_start
            update["completed_floating_point_operations_overall"] = self.flops
            for suffix, throughput in zip(("", "_min", "_max"), self._throughputs, strict=False):
                update[f"train_throughput_per_gpu{suffix}"] = throughput
        return update

    def end_evaluation(self, kind: str) -> dict[str, Any]:
        interval, self._evaluated[kind] = self.iteration - self._evaluated[kind], self.iteration
        times = self.validation_times.per_iteration() if kind == "validation" else {}
        return {"current_iteration": max(0, self.iteration - 1), "interval": interval, **times}

    def _probe_memory(self) -> None:
        if (peaks := devices.peak_memory()) != self.memory:
            self.memory = peaks
            self._session.recorder.record("memory", peaks=peaks)

    def close(self) -> None:
        try:
            self._probe_memory()
            self.rows.write(wait=True)
        except Exception as error:  # As after a fault of the GPU.
            self._session.fault(error)
