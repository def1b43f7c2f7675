"""Taking a job to where its run stands, or refusing to."""

import contextlib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import yaml

from onward import telemetry
from onward.checkpoint.custom import read_with
from onward.checkpoint.sources import read_source
from onward.checkpoint.store import Store
from onward.config.checks import PARTS
from onward.config.describe import differences
from onward.device.settings import device_name
from onward.errors import RefusedError
from onward.runs.attempts import Attempt
from onward.runs.bucket import Bucket, is_url
from onward.runs.checkpoints import Checkpoint
from onward.runs.directory import MARKER, Claim, Seat
from onward.runs.remote import HEARTBEAT
from onward.train.job import Job
from onward.train.restoring import Choice, restore
from onward.train.resume_check import read_expected

logger = logging.getLogger(__name__)

CONFIG_FILE = "config.yaml"

_DECISIVE = re.compile(r"(model|optimizer|dataloader_train|trainer\.seed)(\..*)?")
_HARMLESS = re.compile(
    r"dataloader_train\.(num_workers|pin_memory|prefetch_factor|persistent_workers|timeout|multiprocessing_context)"
)
_KEEPS_THE_LOSS = re.compile(
    rf"{_HARMLESS.pattern}|(job|telemetry|dataloader_test)\b.*|checkpoint\.(save|keep|async|early|verbose).*"
    r"|trainer\.(logging_iter|max_time_per_run|timeout_.*|profiling.*|nvtx.*)"
)


def find_checkpoint(claim: Claim | Seat, store: Store, must: bool) -> Checkpoint | None:
    """The newest good one. None only for a run that has never saved."""
    if not store.is_empty:
        with telemetry.checkpoint_load():
            return store.newest_good()
    if any(attempt.record.get("has_saved") for attempt in claim.earlier):
        raise RefusedError(
            f"{claim.run.checkpoints_path} holds no checkpoint{claim.run.where_else()}, "
            "though this run has saved before; restore it or give its job.s3_root, or start anew with another job.name"
        )
    if must:
        raise RefusedError(
            f"job.resume=must, but {claim.run.path} has no checkpoint; check the run's name, or use job.resume=auto"
        )
    return None


def last_trained(claim: Claim | Seat) -> Attempt | None:
    """The newest earlier attempt that got as far as its loop."""
    return next((each for each in reversed(claim.earlier) if "start_iteration" in each.record), None)


def warm_start(job: Job, connect: Callable[[], Bucket]) -> None:
    """For a run that has no checkpoint of its own."""
    ctx, config = job.ctx, job.ctx.config.checkpoint
    assert config.load_path is not None
    with telemetry.checkpoint_load():
        with job.layout.world.together():
            state = read_source(config.load_path, ctx.device, job.checkpointer, job.reader(), connect)
        earlier = state["bases"] if state.get("frozen") else []
        restore(job, state, {}, Choice.for_warm_start(config, state), base_weights(job, earlier, connect))
    job.frozen.bases = [*earlier, _absolute(config.load_path)]
    if not config.save_frozen and Path(job.frozen.bases[-1], MARKER).exists():
        logger.warning("each resume reads the frozen weights from %s, so that run must not train on", config.load_path)
    job.origin = ctx.iteration
    if job.finished:
        raise RefusedError(
            f"{config.load_path} stands at iteration {ctx.iteration}, so this run would train nothing; "
            "raise trainer.max_iter, or load only its weights"
        )


def base_weights(job: Job, sources: list[str], connect: Callable[[], Bucket]) -> Callable[[], dict[str, Any]] | None:
    """Frozen weights that came from a `load_path`, and were left out since, must come from there again."""

    def read() -> dict[str, Any]:
        weights: dict[str, Any] = {}
        for source in sources:
            state = read_source(source, job.ctx.device, job.checkpointer, job.reader(), connect)
            swaps = job.ctx.config.checkpoint.load_ema_to_reg and state.get("ema") and source is sources[-1]
            weights |= {**state["model"], **(state["ema"]["weights"] if swaps else {})}
        return weights

    return read if sources else None


def bases_of(state: dict[str, Any], load_path: str | None) -> list[str]:
    """For a run's own checkpoint. Its `load_path` may have moved since."""
    return [*state["bases"][:-1], _absolute(load_path)] if load_path and "bases" in state else []


def _absolute(source: str) -> str:
    return source if is_url(source) else str(Path(source).expanduser().absolute())


def resume(
    job: Job, checkpoint: Checkpoint, claim: Claim | Seat, config_text: str, connect: Callable[[], Bucket]
) -> None:
    previous = last_trained(claim)
    with telemetry.checkpoint_load():
        with job.layout.world.together():
            state = read_with(job.checkpointer, checkpoint, job.ctx.device, job.reader())
        choice = Choice.for_resume(job.ctx.config.checkpoint, state)
        job.frozen.bases = bases_of(state, job.ctx.config.checkpoint.load_path)
        restore(job, state, checkpoint.metrics, choice, base_weights(job, job.frozen.bases, connect))
        job.frozen.limit_to(state["frozen"])
    for name, found in job.frozen_hashes.items():
        if state["frozen_models"].get(name, found) != found:
            logger.warning("frozen_models.%s has other weights than at the checkpoint; check what it loads", name)
    if job.finished and (choice.patterns or choice.ema_to_weights or len(choice.parts) < len(PARTS)):
        raise RefusedError(
            f"{job.ctx.run_dir} has reached its length, so leaving out or swapping state would train nothing; "
            "drop that option, or raise trainer.max_iter"
        )
    if job.finished and job.validations.last_iteration != job.ctx.iteration:
        job.validations.owed = True
    if "data" in choice.parts and not job.finished:
        _prepare_check(job, checkpoint, claim, config_text)
    if previous is None:
        return
    changes = _changes(previous, config_text)
    decisive = [key for key in changes if _DECISIVE.fullmatch(key) and not _HARMLESS.fullmatch(key)]
    if job.finished and decisive:
        raise RefusedError(
            f"{job.ctx.run_dir} has reached its length, so the change of {decisive[0]} ({changes[decisive[0]]}) "
            "would train nothing; start a new run with another job.name, or raise trainer.max_iter"
        )
    for key, change in changes.items():
        logger.info("changed since the last attempt: %s: %s", key, change)
    if "job.run_dir" in changes and HEARTBEAT in previous.record:
        logger.warning(
            "this goes on with the run in %s, whose job.run_dir was another (%s); if it is another run, stop it, "
            "and give it another last part of job.run_dir or another job.s3_root",
            *(previous.record.get("mirror"), changes["job.run_dir"]),
        )
    threads, now = previous.record.get("threads"), device_name(job.ctx.device)
    if (before := previous.record.get("device_name") or now) != now:
        logger.warning(
            "the last attempt trained on %s and this one does on %s, whose kernels and random numbers differ, "
            "so from here on the run does not have the bits of an unbroken one",
            *(before, now),
        )
    elif job.ctx.device.type == "cpu" and threads not in (None, torch.get_num_threads()):
        logger.warning(
            "the last attempt computed on %d threads and this one does on %d, which can change the last bits; "
            "to keep them, set OMP_NUM_THREADS=%d",
            *(threads, torch.get_num_threads(), threads),
        )


def _prepare_check(job: Job, checkpoint: Checkpoint, claim: Claim | Seat, config_text: str) -> None:
    """Against the attempt that saved the checkpoint, if that cut its batches up alike."""
    saver = next((each for each in claim.earlier if each.number == checkpoint.manifest["attempt"]), None)
    count, device, expected = job.sizes.micro_batches, job.ctx.device, {}
    if saver and (saver.record.get("layout"), saver.record.get("micro_batches")) == (str(job.layout.shape), count):
        expected = read_expected(saver.journal_path(job.ctx.rank), job.ctx.iteration * count, count)
        repeatable = device.type == "cpu" or not job.ctx.config.trainer._against_determinism
        job.resume_check.expect(
            expected,
            saver.number,
            compares_loss=repeatable and all(map(_KEEPS_THE_LOSS.fullmatch, _changes(saver, config_text))),
            hooks_first=job.hooks.listens_to("on_iteration_start"),
        )
    job.resume_check.on_verdict = lambda verdict, difference: _note_verdict(claim.attempt, verdict, difference)
    job.feed.expect([expected[number].batch for number in sorted(expected)])


def _note_verdict(attempt: Attempt, verdict: str, difference: str | None) -> None:
    if attempt.record.get("resume_check") != verdict:
        with contextlib.suppress(OSError):
            attempt.update(resume_check=verdict, resume_difference=difference)


def _changes(previous: Attempt, config_text: str) -> dict[str, str]:
    try:
        before = yaml.safe_load((previous.path / CONFIG_FILE).read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError):
        logger.warning("cannot read the config of attempt %d, so changes to it are not shown", previous.number)
        return {}
    return differences(before, yaml.safe_load(config_text))
