"""One pass over the validation data."""

import contextlib
import time
from collections.abc import Iterator

import torch

from onward import telemetry
from onward.data.loaders import empty
from onward.errors import OnwardError
from onward.parallel.layout import Outcome
from onward.train.job import Job
from onward.train.pulse import Phase


def validate(job: Job) -> dict[str, float] | None:
    """Returns the scores; or None if a stop cut it off, and then all is as it was before."""
    ctx = job.ctx
    job.pulse.enter(Phase.VALIDATION, ctx.iteration)
    if job.stopper.during_validation(0.0):
        return None
    with telemetry.validation_loop(), job.averaged():
        job.layout.before_validation()
        undo = job.hooks.remember()
        with _evaluating(job):
            job.hooks.fire("on_validation_start")
            outcomes = _outcomes(job)
            if outcomes is None:
                undo()
                return None
            means = {key: float(value) for key, value in job.layout.weighted_means(outcomes).items()}
            scores = {key if key.startswith("val_") else f"val_{key}": value for key, value in means.items()}
            job.logbook.note(scores)
        job.validations.owed, job.validations.last_iteration = False, ctx.iteration
        if ctx.iteration > 0:
            job.validations.count += 1
            job.updater.advance_schedules("validation", score=_watched_score(job, scores))
        with _evaluating(job):
            job.hooks.fire("on_validation_end")
    return scores


def _outcomes(job: Job) -> list[Outcome] | None:
    assert job.validation_feed is not None
    outcomes: list[Outcome] = []
    batch_sec, began = 0.0, time.perf_counter()
    batches, layout = job.validation_feed.validation_batches(job.ctx.config.trainer.max_val_iter), job.layout
    with contextlib.closing(batches), torch.no_grad():
        for number, batch in enumerate(batches):
            if job.stopper.during_validation(batch_sec):
                return None
            with telemetry.validation_iteration():
                outcomes.append(job.step.validate(batch, number * layout.shape.data + layout.data_rank))
            job.pulse.beat()
            batch_sec = (time.perf_counter() - began) / (number + 1)
    if not outcomes:
        raise empty("dataloader_val")
    return outcomes


@contextlib.contextmanager
def _evaluating(job: Job) -> Iterator[None]:
    """Afterwards each module has its own mode again: the user may keep some in eval mode."""
    modes = [(module, module.training) for module in job.ctx.model.modules()]
    job.ctx.model.eval()
    job.ctx.training = False
    try:
        yield
    finally:
        job.ctx.training = True
        job.ctx.model.train(modes[0][1])  # A module may do more in `train` than set its flag.
        for module, training in modes:
            module.training = training


def _watched_score(job: Job, scores: dict[str, float]) -> float | None:
    monitor = job.ctx.config.checkpoint.monitor
    if monitor not in scores and any(stepper.watches_metric for stepper in job.updater.steppers):
        raise OnwardError(
            f"the scheduler watches {monitor}, but validation gave {', '.join(scores) or 'nothing'}; "
            "set checkpoint.monitor to one of those"
        )
    return scores.get(monitor)
