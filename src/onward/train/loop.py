"""The training loop."""

import contextlib
import functools
import time

from onward.config.units import Period
from onward.data.feed import Batches
from onward.parallel.layout import Outcome, Scalar
from onward.telemetry.names import Name
from onward.telemetry.phases import Iteration
from onward.telemetry.session import active
from onward.telemetry.spans import timed_span
from onward.train.flops import FlopCounter
from onward.train.job import Job
from onward.train.parts import SINGLE
from onward.train.progress import Display
from onward.train.saving import Saver
from onward.train.validation import validate

_DATA_LOADING = Name.DATA_LOADING.value


class Loop:
    def __init__(self, job: Job, saver: Saver) -> None:
        self._job, self._saver, self._config = job, saver, job.ctx.config.trainer
        self._display = Display(job.ctx.iteration, job.ctx.max_iter)
        every = self._config.validation_iter
        self._validate_every = None if every is None else Period.parse(every)
        self._samples = 0  # Of the iteration that is running.
        self._flops = FlopCounter() if job.ctx.config.telemetry.flops_per_sample is None else None

    def run(self) -> None:
        job, saver = self._job, self._saver
        batches = job.feed.training_batches(job.ctx.iteration * job.sizes.micro_batches)
        with contextlib.closing(batches), self._display:
            job.hooks.fire("on_attempt_start")
            # What a stop had cut off counts as this attempt's progress; the validation before training does not.
            job.stopper.progressed = self._validate_if_owed() and job.ctx.iteration > 0
            saver.save_if_due()
            while not job.finished and not job.stopper.before_iteration():
                self._iterate(batches)
                self._validate_if_owed()
                saver.save_if_due()
            saver.save_and_wait()

    def _iterate(self, batches: Batches) -> None:
        job, ctx, updater, book = self._job, self._job.ctx, self._job.updater, self._job.logbook
        began, epoch_before = time.perf_counter(), ctx.epoch
        with Iteration() as span:
            book.begin_iteration()
            job.hooks.fire("on_iteration_start")
            updater.unscale(self._accumulate(batches))
            span._samples = self._samples
            job.hooks.fire("on_before_update")
            book.note(self._rates())
            if job.ema is not None:
                job.ema.follow()
            book.note({"grad_norm": updater.update(job.layout.gradient_norm)})
            updater.advance_schedules("iteration")
            updater.advance_schedules("epoch", times=job.feed.epoch - epoch_before)
            job.hooks.fire("on_after_update")
            if job.ema is not None:
                job.ema.update()
            updater.clear_gradients()
            ctx.iteration, ctx.epoch = ctx.iteration + 1, job.feed.epoch
            job.validations.owed = self._validation_is_due(epoch_before)
            self._log_if_due()
            job.hooks.fire("on_iteration_end")
            if book.due:
                self._log_if_due()
        job.stopper.note_iteration(time.perf_counter() - began)
        self._saver.note_iteration(epoch_before)

    def _accumulate(self, batches: Batches) -> Scalar:
        job, self._samples = self._job, 0
        try:
            forward = functools.partial(self._forward, batches)
            return job.layout.accumulate(forward, job.sizes.micro_batches, job.updater.scaler.scale)
        finally:
            if self._flops is not None and (flops := self._flops.stop()):
                active.session.settings.values["flops_per_sample"] = flops
                active.session.meter.read_facts()

    def _forward(self, batches: Batches, index: int) -> Outcome:
        job = self._job
        with timed_span(_DATA_LOADING):
            batch = next(batches)
        self._samples += batch.samples
        if self._flops is not None and index == job.sizes.micro_batches - 1:
            self._flops.start(batch.samples)
        outcome = job.step.train(batch, job.ctx.iteration * job.sizes.micro_batches + index)
        job.logbook.note_outcome(outcome)
        return outcome

    def _rates(self) -> dict[str, float]:
        rates = {name: each.param_groups[0].get("lr") for name, each in self._job.ctx.optimizers.items()}
        return {
            "lr" if name == SINGLE else f"lr_{name}": float(rate) for name, rate in rates.items() if rate is not None
        }

    def _validation_is_due(self, epoch_before: int) -> bool:
        job, every = self._job, self._validate_every
        periodic = every is not None and every.fires(job.ctx.iteration, epoch_before, job.ctx.epoch)
        return job.validation_feed is not None and (periodic or job.finished)

    def _log_if_due(self) -> None:
        job, iteration = self._job, self._job.ctx.iteration
        row: dict[str, float] = {}
        if iteration % self._config.logging_iter == 0 or job.logbook.due or job.validations.owed or job.finished:
            row = job.logbook.write()
        self._display.iteration(iteration, row)

    def _validate_if_owed(self) -> bool:
        """Returns whether a validation was completed."""
        job = self._job
        scores = validate(job) if job.validations.owed else None
        if scores is not None:
            self._display.validation(job.ctx.iteration, scores)
            self._saver.note_validation()
        if scores is not None or job.logbook.due:
            job.logbook.write()
        return scores is not None
