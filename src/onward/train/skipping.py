"""Telling the user of skipped updates, and ending a run that has nothing else."""

import logging

from onward.errors import LastingError
from onward.runs.checkpoints import list_checkpoints
from onward.telemetry.names import SKIPPED
from onward.train.job import Job

logger = logging.getLogger(__name__)


class Skips:
    def __init__(self, job: Job) -> None:
        self._job, self._config = job, job.ctx.config.trainer
        self._known = job.updater.guard.read().skipped
        self._next_warning = 0

    def look(self, logging_now: bool) -> bool:
        """Returns whether this iteration was skipped. A GPU is asked only when logging waits for it anyway."""
        job = self._job
        if not logging_now and job.updater.guard.skipped_last is not True:
            return False
        counts = job.updater.guard.read()
        new, self._known = counts.skipped > self._known, counts.skipped
        if counts.skipped and (new or logging_now):
            job.logbook.note({SKIPPED: counts.skipped})
        if not new:
            return False
        if counts.skipped >= self._next_warning and not job.updater.scaler.is_enabled():  # That is how it probes.
            self._next_warning = 2 * counts.skipped
            logger.warning(
                "the update of iteration %d is skipped (%d so far): %s",
                job.ctx.iteration,
                counts.skipped,
                self._cause(),
            )
        if (most := self._config.max_skipped_in_a_row) is not None and counts.in_a_row > most:
            raise self._give_up(counts.in_a_row)
        return True

    def _cause(self) -> str:
        spikes = (
            f", or the gradient is {self._config.skip_grad_spikes:g} times the usual"
            if self._config.skip_grad_spikes
            else ""
        )
        return f"the loss or the gradient is not finite{spikes}"

    def _give_up(self, count: int) -> LastingError:
        ctx = self._job.ctx
        first = ctx.iteration - count + 1
        healthy = [each for each in list_checkpoints(ctx.run_dir / "checkpoints") if each.iteration < first]
        kept = f"; to go back, remove the checkpoints after {healthy[-1].path}" if healthy else ""
        return LastingError(
            f"every update from iteration {first} to {ctx.iteration} was skipped, as {self._cause()}; "
            f"look at those batches, lower the learning rate, or raise trainer.max_skipped_in_a_row{kept}"
        )
