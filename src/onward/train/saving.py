"""When to save, and doing it."""

import logging
import math
import time

from onward import telemetry
from onward.checkpoint.store import Store
from onward.checkpoint.tree import UnsavableError
from onward.config.units import Period, parse_duration
from onward.errors import OnwardError
from onward.runs.attempts import Attempt
from onward.telemetry.session import active
from onward.train.job import Job

logger = logging.getLogger(__name__)


class Saver:
    def __init__(self, job: Job, store: Store, attempt: Attempt, *, changed: bool) -> None:
        self.changed = changed  # Whether the job's state is ahead of the newest checkpoint.
        self._job, self._store, self._attempt = job, store, attempt
        config = job.ctx.config.checkpoint
        self._every = None if config.save_iter is None else Period.parse(config.save_iter)
        self._keep_every = None if config.keep_every is None else Period.parse(config.keep_every)
        interval = config.save_interval
        self._interval_sec = math.inf if interval is None else parse_duration(interval).total_seconds()
        self._monitor = config.monitor
        self._warn_of_monitor = config.monitor != "val_loss"
        self._last_save = time.perf_counter()
        self._wanted = self._permanent = False

    def note_iteration(self, epoch_before: int) -> None:
        position = (self._job.ctx.iteration, epoch_before, self._job.ctx.epoch)
        self.changed = True
        self._permanent = self._keep_every is not None and self._keep_every.fires(*position)
        self._wanted = self._permanent or (self._every is not None and self._every.fires(*position))

    def note_validation(self) -> None:
        self.changed = True
        measured = self._job.logbook.measured()
        if self._monitor in measured:
            self._wanted |= self._job.ctx.iteration > 0 and self._store.would_rank(measured[self._monitor])
        elif self._warn_of_monitor and self._job.ctx.iteration > 0:
            self._warn_of_monitor = False
            logger.warning(
                "checkpoint.monitor=%s is not among the run's values: %s", self._monitor, ", ".join(measured)
            )

    def save_if_due(self) -> None:
        overdue = time.perf_counter() - self._last_save >= self._interval_sec
        if any(self._job.layout.agree(self._wanted, self._job.ctx._save_requested, overdue)):
            self.save()

    def save(self) -> None:
        job, iteration = self._job, self._job.ctx.iteration
        self._wanted = job.ctx._save_requested = False
        if not self.changed:
            return
        began = time.perf_counter()
        with telemetry.checkpoint_save(iteration):
            try:
                snapshot = job.snapshot()
            except UnsavableError as error:
                raise OnwardError(str(error)) from None
            # A checkpoint never gets ahead of the history that led to it.
            active.session.meter.rows.write(wait=True)
            active.session.recorder.flush(durable=True)
            scores = job.logbook.measured() if iteration > 0 else {}  # An untrained model is nobody's best.
            checkpoint = self._store.commit(iteration, snapshot, scores, self._permanent)
            telemetry.on_save_checkpoint_success(iteration, size_bytes=checkpoint.size_bytes)
            if "has_saved" not in self._attempt.record:
                self._attempt.update(has_saved=True)
            self._store.prune()
        self.changed, self._last_save = False, time.perf_counter()
        job.stopper.save_sec = self._last_save - began
        logger.info("saved iteration %d in %.2f s", iteration, job.stopper.save_sec)
        job.hooks.fire("on_checkpoint_saved")
