"""The training loop."""

import contextlib
import functools
import time

from onward.config.units import Period
from onward.data.feed import Batches
from onward.parallel.layout import Outcome, Scalar, Work
from onward.telemetry.names import Name
from onward.telemetry.phases import Iteration
from onward.telemetry.session import active
from onward.telemetry.spans import timed_span
from onward.train.accord import Accord
from onward.train.flops import FlopCounter
from onward.train.job import Job
from onward.train.monitor import Monitor
from onward.train.parts import SINGLE
from onward.train.profiling import Profiler
from onward.train.progress import Display
from onward.train.pulse import Phase
from onward.train.saving import Saver
from onward.train.skipping import Skips
from onward.train.validation import evaluate

_DATA_LOADING = Name.DATA_LOADING.value
_FORWARD = Name.MODEL_FORWARD.value
_UPDATE = Name.OPTIMIZER_UPDATE.value
_DELAY = 10  # Iterations, for skip_first_validation="delay".


class Loop:
    def __init__(self, job: Job, saver: Saver, profiler: Profiler) -> None:
        self._job, self._saver, self._config, self._profiler = job, saver, job.ctx.config.trainer, profiler
        self._accord, self._skips, self._monitor = Accord(job, saver), Skips(job), Monitor(job)
        self._display = Display(job.ctx.iteration, job.ctx.max_iter, draws=job.ctx.rank == 0)
        every = self._config.validation_iter
        self._validate_every = None if every is None else Period.parse(every)
        self._delayed = job.origin + _DELAY if self._config.skip_first_validation == "delay" else None
        self._steady_from = job.ctx.iteration + 2  # The first two start the loader, compile and count FLOPs.
        self._samples = 0  # Of the iteration that is running.
        self._count = job.sizes.micro_batches // job.layout.shape.data  # This rank's in an iteration.
        counts = job.ctx.config.telemetry.flops_per_sample is None and job.layout.shape.stages == 1
        self._flops = FlopCounter(job.pulse) if counts else None

    def run(self) -> None:
        job, saver = self._job, self._saver
        batches = job.feed.training_batches(job.ctx.iteration * job.sizes.micro_batches)
        with contextlib.closing(batches), self._display:
            job.hooks.fire("on_attempt_start")
            job.updater.warn_of_idle_parameters()
            # What a stop had cut off counts as this attempt's progress; the validation before training does not.
            job.stopper.progressed = self._validate_if_owed() and job.ctx.iteration > 0
            validated = False
            while self._accord.goes_on(validated):
                with self._profiler:
                    self._iterate(batches)
                validated = job.validations.owed
                self._validate_if_owed()
            batches.close()
            self._test_if_owed()
            saver.save_and_wait()

    def _iterate(self, batches: Batches) -> None:
        job, ctx, updater, book = self._job, self._job.ctx, self._job.updater, self._job.logbook
        began, epoch_before = time.perf_counter(), ctx.epoch
        job.pulse.enter(
            Phase.ITERATION if ctx.iteration >= self._steady_from else Phase.SLOW_ITERATION, ctx.iteration + 1
        )
        with Iteration() as span:
            book.begin_iteration()
            job.hooks.fire("on_iteration_start")
            updater.unscale(self._accumulate(batches))
            span._samples = self._samples
            if job.hooks.watch_iterations:  # They may read this iteration's values, on any one rank.
                book.reduce()
            job.hooks.fire("on_before_update")
            book.note(self._rates())
            if job.ema is not None:
                job.ema.follow()
            with timed_span(_UPDATE):
                book.note({"grad_norm": updater.update(job.layout.gradient_norm)})
            updater.advance_schedules("iteration")
            updater.advance_schedules("epoch", times=job.feed.epoch - epoch_before)
            job.hooks.fire("on_after_update")
            if job.ema is not None:
                job.ema.update(ctx.iteration + 1)
            updater.clear_gradients()
            ctx.iteration, ctx.epoch = ctx.iteration + 1, job.feed.epoch
            job.validations.owed = self._validation_is_due(epoch_before)
            self._log_if_due()
            job.hooks.fire("on_iteration_end")
            if book.due:
                self._log_if_due()
        job.stopper.note_iteration(time.perf_counter() - began)
        self._saver.note_iteration(epoch_before)

    def _accumulate(self, batches: Batches) -> Scalar | None:
        job, scaler, self._samples = self._job, self._job.updater.scaler, 0
        job.updater.buffers.take()
        work = Work(
            forward=functools.partial(self._forward, batches),
            passes=self._count,
            scale=scaler.scale if scaler.is_enabled() else None,
            nominal_weight=job.sizes.global_batch or job.sizes.micro_batches,
            reseed=lambda index, stage: job.step.reseed(self._number(index), stage),
        )
        try:
            factor = job.layout.accumulate(work)
        finally:
            if self._flops is not None and (flops := self._flops.stop()):
                active.session.settings.values["flops_per_sample"] = flops
                active.session.meter.read_facts()
        job.feed.settle()
        job.pulse.beat()
        return factor

    def _number(self, index: int) -> int:
        """Of one of this rank's micro-batches, in the whole run."""
        job = self._job
        return job.ctx.iteration * job.sizes.micro_batches + index * job.layout.shape.data + job.layout.data_rank

    def _forward(self, batches: Batches, index: int) -> Outcome:
        job = self._job
        with timed_span(_DATA_LOADING):
            batch = next(batches)
        job.pulse.beat()
        self._samples += batch.samples * job.layout.shape.data
        if self._flops is not None and index == self._count - 1:
            self._flops.start(batch.samples)
        with timed_span(_FORWARD):
            outcome = job.step.train(batch, self._number(index))
        job.logbook.note_outcome(outcome)
        if index == self._count - 1:
            self._accord.ask_early()
        return outcome

    def _rates(self) -> dict[str, float]:
        rates = {name: each.param_groups[0].get("lr") for name, each in self._job.ctx.optimizers.items()}
        return {
            "lr" if name == SINGLE else f"lr_{name}": float(rate) for name, rate in rates.items() if rate is not None
        }

    def _validation_is_due(self, epoch_before: int) -> bool:
        job, every = self._job, self._validate_every
        periodic = every is not None and every.fires(job.ctx.iteration, epoch_before, job.ctx.epoch)
        return bool(job.evaluation_feeds["val"]) and (periodic or job.finished or job.ctx.iteration == self._delayed)

    def _log_if_due(self) -> None:
        job, iteration = self._job, self._job.ctx.iteration
        row: dict[str, float] = {}
        if job.hooks.callbacks and iteration % self._config.logging_iter == 0:  # One may have unfrozen some.
            job.updater.warn_of_idle_parameters()
        scheduled = iteration % self._config.logging_iter == 0 or job.validations.owed or job.finished
        if self._skips.look(scheduled) or scheduled:
            job.logbook.due = True
            job.logbook.reduce()
        if job.logbook.due:
            row = job.logbook.write()
        self._display.iteration(iteration, row)

    def _validate_if_owed(self) -> bool:
        """Returns whether a validation was completed."""
        job = self._job
        scores = evaluate(job, "val") if job.validations.owed else None
        if scores is not None or job.logbook.due:
            job.logbook.write()
        if scores is not None:
            self._display.validation(job.ctx.iteration, scores, "validation")
            self._saver.note_validation()
            if complaint := self._monitor.note_validation():
                if job.stopper.progressed:
                    self._saver.save_and_wait()
                raise complaint
        return scores is not None

    def _test_if_owed(self) -> None:
        job = self._job
        if job.owes_test and (scores := evaluate(job, "test")) is not None:
            job.logbook.write()
            self._display.validation(job.ctx.iteration, scores, "test")
            self._saver.changed = True
