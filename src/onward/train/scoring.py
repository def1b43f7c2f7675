"""Evaluating a checkpoint without training, and without an attempt."""

import contextlib
import logging
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from onward.checkpoint.sources import read_source
from onward.config.sections import Config
from onward.device.choice import choose_device
from onward.device.settings import configured_torch
from onward.errors import ConfigError, RefusedError
from onward.parallel.choice import make_layout
from onward.parallel.world import join
from onward.runs.checkpoints import list_checkpoints
from onward.train.job import Job
from onward.train.logs import attempt_log
from onward.train.pulse import Pulse
from onward.train.restoring import Choice, restore
from onward.train.resuming import base_weights, bases_of
from onward.train.signals import StopSignals
from onward.train.site import Connection, find_run
from onward.train.stopping import Stopper
from onward.train.validation import evaluate

if TYPE_CHECKING:
    from onward.train.trainer import Trainer

logger = logging.getLogger(__name__)


def evaluate_only(trainer: "Trainer") -> dict[str, float]:
    config, world = trainer.config, join()
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(attempt_log(prints=world.rank == 0))
        connect = stack.enter_context(contextlib.closing(Connection(config.job)))
        device = choose_device(config.trainer.device, world)
        source = world.lead(lambda: _source(config, connect))
        stack.enter_context(configured_torch(device, config.trainer))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onward-")))
        stopper = Stopper(None, 0.0, StopSignals(), world)
        job = Job(trainer, scratch, make_layout(config, world, device), stopper, Pulse(), {}, trains=False)
        stack.callback(job.close)
        if not any(job.evaluation_feeds.values()):
            raise ConfigError(
                "there is nothing to evaluate on; give a dataloader_test, or a dataloader_val with run_validation on"
            )
        with world.together():
            state = read_source(source, device, job.checkpointer, job.reader(), connect)
        given = config.checkpoint.load_path
        bases = state.get("bases", []) if given in (None, source) else bases_of(state, given)
        parts = frozenset({"model", "ema", "trainer", "callbacks"} if "progress" in state else {"model"})
        restore(
            job,
            state,
            {},
            Choice(parts, (), False, source, "choose another checkpoint"),
            base_weights(job, bases, connect),
        )
        logger.info("evaluating %s", source)
        log.open(None)
        for kind, feeds in job.evaluation_feeds.items():
            if feeds:
                evaluate(job, kind)
        return {"iteration": job.ctx.iteration, **job.logbook.measured(finite=False)}


def _source(config: Config, connect: Connection) -> str:
    """A `load_path` is where the run began, unless it names one of the run's own checkpoints."""
    (path, url), given = find_run(config.job, connect), config.checkpoint.load_path
    if given and (Path(given).expanduser().resolve().is_relative_to(path.resolve()) or given.startswith(f"{url}/")):
        return given
    if list_checkpoints(path / "checkpoints"):
        return str(path)
    if url and connect().sizes(f"{url}/checkpoints"):
        return url
    if given:
        return given
    raise RefusedError(f"{path} has no checkpoint to evaluate; train it first, or set checkpoint.load_path")
