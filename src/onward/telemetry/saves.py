"""Counting saves, and the work that each makes safe."""

from typing import TYPE_CHECKING, Any

from onward.telemetry.tallies import Times

if TYPE_CHECKING:
    from onward.telemetry.session import Session

_MOST_DUE = 100  # A loop may never say how its saves ended.


class Saves:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._due: dict[int, dict[str, Any]] = {}  # By step: the work as it stood when the save began.
        self._blocked = Times()
        self._attempts = self._successes = 0
        self._first_success: float | None = None

    def _work(self) -> dict[str, Any]:
        meter = self._session.meter
        return {
            "productive_train_iterations": meter.iteration,
            "productive_train_samples": meter.samples,
            "productive_train_iterations_sec": meter.times.total / 1e9,
            "productive_validation_iterations_sec": meter.validation_times.total / 1e9,
            "productive_train_tflops": meter.flops / 1e12 or None,
        }

    def _labels(self, step: int) -> dict[str, Any]:
        return {"checkpoint_strategy": self._session.settings.save_checkpoint_strategy, "current_iteration": step}

    def begin(self, step: int) -> dict[str, Any]:
        """Returns the attributes of the save's span."""
        self._attempts += 1
        self._due[step] = self._work()
        # Loops count their steps from 0 or from 1, and save within an iteration or after it.
        reached = self._session.meter.iteration + self._session.meter.in_iteration
        self._due[step]["holds"] = reached if step >= reached - 1 else step
        if len(self._due) > _MOST_DUE:
            self._due.pop(next(iter(self._due)), None)
        return {**self._labels(step), "save_checkpoint_attempt_count": self._attempts}

    def is_due(self, step: int) -> bool:
        return step in self._due

    def succeed(self, step: int, at: int, size_bytes: int | None) -> dict[str, Any]:
        session, work = self._session, self._due.pop(step, {})
        session.recorder.record("saved", at, iteration=work.pop("holds", step), size_bytes=size_bytes)
        session.recorder.hurry()  # Or a crash just now would leave a gap between the journal and the checkpoint.
        now, began = session.msec_of(at) / 1e3, session.meter.loop_began
        self._successes += 1
        self._first_success = self._first_success or now
        return {
            **self._labels(step),
            **work,
            "save_checkpoint_success_count": self._successes,
            "first_successful_save_checkpoint_timestamp_sec": self._first_success,
            "latest_successful_save_checkpoint_timestamp_sec": now,
            "training_start_timestamp_sec": None if began is None else session.msec_of(began) / 1e3,
            "checkpoint_size": size_bytes,
        }

    def end(self, blocked: int) -> dict[str, float]:
        self._blocked.add(blocked)
        times = {"total": self._blocked.total, "min": self._blocked.least, "max": self._blocked.most}
        return {f"save_checkpoint_sync_time_{name}_sec": time / 1e9 for name, time in times.items()}
