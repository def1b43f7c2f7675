"""The end of a run, at which a callback may put other weights in the model, as an average of its own."""

import logging
from typing import Any

from torch import Tensor, nn

from onward.checkpoint.weights import parameters_of, weights_of
from onward.train.frozen import marks_of
from onward.train.job import Job

logger = logging.getLogger(__name__)


def fire_run_finished(job: Job) -> bool:
    """Returns whether the weights are now others, which are yet to be scored and saved. A collective.

    A callback that converts the model, or merges an adapter into its frozen base, leaves a model of another kind.
    """
    job.updater.finish()
    if not job.hooks.listens_to("on_run_finished") or job.validations.swapped_at == job.ctx.iteration:
        return False
    form, before = _form_of(job.model), marks_of(job.model)
    job.hooks.fire("on_run_finished")
    is_converted = _form_of(job.model) != form
    changed = set() if is_converted else {key for key, mark in marks_of(job.model).items() if mark != before[key]}
    is_converted |= any(key in changed and not each.requires_grad for key, each in parameters_of(job.model).items())
    swapped, converted = job.layout.world.agree(bool(changed), is_converted)
    if converted or not swapped:
        return False
    logger.info("on_run_finished has changed the weights, which are now scored and saved")
    job.validations.swapped_at = job.ctx.iteration
    if job.ema is not None:
        job.ema.restart()
    return True


def _form_of(model: nn.Module) -> dict[str, Any]:
    return {
        key: isinstance(each, Tensor) and (each.shape, each.dtype, each.device)
        for key, each in weights_of(model).items()
    }
