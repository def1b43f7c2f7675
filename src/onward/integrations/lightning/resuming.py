"""Resuming a `fit`, where Lightning's own way would surprise."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import EarlyStopping

from onward.integrations.lightning.callbacks import callbacks_of
from onward.integrations.lightning.config import ExpManagerConfig
from onward.integrations.lightning.shelf import Shelf


class ResumingFit:
    """In place of `trainer.fit`: `trainer.ckpt_path` would hold for a later test too, and an earlier one clears it."""

    def __init__(self, trainer: pl.Trainer, shelf: Shelf, config: ExpManagerConfig, start: Path | str | None) -> None:
        self._trainer, self._shelf, self._config = trainer, shelf, config
        self._start, self._has_fitted = start and str(start), False
        if start:
            trainer.ckpt_path = self._start

    def __call__(self, *arguments: Any, **more: Any) -> None:
        trainer = self._trainer
        if trainer._checkpoint_connector._user_managed:
            self._start, trainer.ckpt_path = trainer.ckpt_path and str(trainer.ckpt_path), None
        elif self._has_fitted:
            config = replace(self._config, resume_ignore_no_checkpoint=True)
            if config.resume_if_exists and (newest := self._shelf.to_resume(config)):
                self._start = str(newest)
            elif trainer.global_step:
                self._start = None
        if len(arguments) < 5 and more.get("ckpt_path") is None:  # It is the fifth argument of `fit`.
            more["ckpt_path"] = self._start
        self._has_fitted = True
        type(trainer).fit(trainer, *arguments, **more)


class OnResume(pl.Callback):
    """A run that has stopped early stays stopped."""

    def __init__(self, validates: bool) -> None:
        self._validates = validates

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.ckpt_path is None:
            return
        stoppers = callbacks_of(trainer, EarlyStopping)
        trainer.should_stop |= any(each.wait_count >= max(each.patience, 1) for each in stoppers)
        if self._validates and trainer.enable_validation and not trainer.should_stop:
            loop = trainer.fit_loop.epoch_loop.val_loop
            progress = loop.batch_progress.state_dict()
            trainer.validating, loop.restarting = True, False
            loop.run()
            trainer.training = True
            loop.batch_progress.load_state_dict(progress)
