"""Ending a `fit` between two steps, with a checkpoint: at a time limit, or on SIGTERM."""

import logging
import signal
import sys
import threading
import time
from datetime import timedelta
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, Timer

from onward.integrations.lightning.callbacks import Stopping, callbacks_of, stop_reason
from onward.integrations.lightning.checkpoints import SafeCheckpoint
from onward.integrations.lightning.config import duration_of
from onward.runs.attempts import EndReason
from onward.stops import EXIT_STOPPED

logger = logging.getLogger(__name__)


class _Stopper(Stopping):
    _reason: EndReason
    _before: tuple[tuple[Any, str, Any], ...] = ()

    def _wishes_to_stop(self, trainer: pl.Trainer) -> bool:
        raise NotImplementedError

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stopped_for, self._step = None, trainer.global_step

    def on_train_batch_end(self, trainer: pl.Trainer, *arguments: Any, **more: Any) -> None:
        stepped, self._step = trainer.global_step != self._step, trainer.global_step
        at_end = trainer.global_step >= trainer.max_steps > 0 or (
            trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        )
        if not stepped or at_end or stop_reason(trainer):
            return
        if trainer.strategy.reduce_boolean_decision(self._wishes_to_stop(trainer), all=False):
            self._stop(trainer)

    def _stop(self, trainer: pl.Trainer) -> None:
        """Lightning would go on until its minimums, and validate, for which there may be no time.

        What goes by the scores of that validation is suspended too.
        """
        loop = trainer.fit_loop
        changes: list[tuple[Any, str, Any]] = [
            (trainer, "limit_val_batches", 0),
            (loop, "min_epochs", None),
            (loop.epoch_loop, "min_steps", None),
        ]
        changes += [(each, "_check_on_train_epoch_end", False) for each in callbacks_of(trainer, EarlyStopping)]
        changes += [(each, "strict", False) for each in trainer.lr_scheduler_configs]
        self._before = tuple((holder, name, getattr(holder, name)) for holder, name, _ in changes)
        for change in changes:
            setattr(*change)
        self._stopped_for, trainer.should_stop = self._reason, True
        saver = trainer.checkpoint_callback
        if saver is None:
            logger.warning("stopping without a save, as the trainer has no checkpoint callback; give it one")
        elif isinstance(saver, ModelCheckpoint) and not isinstance(saver, SafeCheckpoint):
            wanted, saver.save_last = saver.save_last, True
            saver._save_last_checkpoint(trainer, saver._monitor_candidates(trainer))
            saver.save_last = wanted

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        before, self._before = self._before, ()
        for change in before:
            setattr(*change)


class StatelessTimer(_Stopper, Timer):
    """Ends a `fit` in time to save within `duration` of this timer's making, and after one step at least.

    It stores no elapsed time, so a resumed run has the whole duration again.
    """

    _reason = "time_limit"

    def __init__(self, duration: str | timedelta | dict[str, int] | None = None) -> None:
        Timer.__init__(self, duration_of(duration, "max_time_per_run"))
        self._began: float | None = time.time()
        self._step_sec = 0.0
        self._looked: float | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            self._began, self._looked = self._began or time.time(), None

    def on_fit_start(self, trainer: pl.Trainer, *arguments: Any, **more: Any) -> None:
        """Lightning's own would stop before the first step."""

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _Stopper.on_train_start(self, trainer, pl_module)
        Timer.on_train_start(self, trainer, pl_module)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        _Stopper.on_train_end(self, trainer, pl_module)
        Timer.on_train_end(self, trainer, pl_module)
        self._began = None

    def _wishes_to_stop(self, trainer: pl.Trainer) -> bool:
        now = time.time()
        if self._looked is not None:  # The longest so far, since a validation may come before the next look.
            self._step_sec = max(self._step_sec, now - self._looked)
        self._looked = now
        needed = self._step_sec + 2 * getattr(trainer.checkpoint_callback, "save_sec", 0.0)
        return self._duration is not None and now - (self._began or now) + needed >= self._duration

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


class Preemption(_Stopper):
    """SIGTERM to any rank stops all."""

    _reason = "signal"
    _received = False

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        connector = trainer._signal_connector
        self._received, connector.received_sigterm = connector.received_sigterm, False
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._note)  # In place of Lightning's, which puts the earlier one back.

    def _note(self, number: int, frame: object) -> None:
        self._received = True

    def _wishes_to_stop(self, trainer: pl.Trainer) -> bool:
        return self._received


class ExitIfPreempted(Checkpoint):
    """So that the script does not go on as if the run were finished. As a `Checkpoint` it is called last."""

    def __init__(self, preemption: Preemption) -> None:
        self._preemption = preemption

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._preemption._stopped_for and stage == "fit":
            self._preemption._stopped_for = None
            trainer.strategy.barrier()
            sys.exit(EXIT_STOPPED if trainer.is_global_zero else 0)  # Lightning kills all ranks if another fails.
