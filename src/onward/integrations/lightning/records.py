"""What `exp_manager` writes down besides checkpoints: the command, the commit, logs, and the times of steps."""

import contextlib
import itertools
import logging
import re
import shlex
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import lightning.pytorch as pl

from onward.integrations.lightning.telemetry import TelemetryCallback
from onward.runs.attempts import git_output

_ERROR_LOG = "nemo_error_log.txt"
_STAYS = re.compile(r"(events\.out\.tfevents|onward\.|slurm-).*|.*\.(py|sh|sbatch|ipynb)")
_LOGGERS = ("lightning.pytorch", "onward")


def start_records(folder: Path) -> None:
    """For rank 0. An earlier launch's files move to the next `run_N`."""
    folder.mkdir(parents=True, exist_ok=True)
    if old := [each for each in folder.iterdir() if each.is_file() and not _STAYS.fullmatch(each.name)]:
        aside = next(each for n in itertools.count() if not (each := folder / f"run_{n}").exists())
        aside.mkdir()
        for path in old:
            path.rename(aside / path.name)
    (folder / "cmd-args.log").write_text(shlex.join(sys.argv) + "\n", errors="backslashreplace")
    if commit := git_output(Path.cwd(), "rev-parse", "HEAD"):
        diff = git_output(Path.cwd(), "diff", "--no-ext-diff", "--no-color", "HEAD") or b""
        (folder / "git-info.log").write_bytes(b"commit hash: " + commit + diff)


class Records(TelemetryCallback):
    """The journal, and each rank's log."""

    _handler: logging.Handler | None = None

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self._run_dir = trainer.strategy.broadcast(self._run_dir)  # Ranks that were started apart have other dates.
        super().setup(trainer, pl_module, stage)
        name = f"nemo_log_globalrank-{trainer.global_rank}_localrank-{trainer.local_rank}.txt"
        self._handler = logging.FileHandler(Path(self._run_dir or "", name), encoding="utf-8", errors="replace")
        self._handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        for logger in _LOGGERS:
            logging.getLogger(logger).addHandler(self._handler)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        if isinstance(exception, Exception):
            with (
                contextlib.suppress(OSError),
                Path(self._run_dir or "", _ERROR_LOG).open("a", errors="replace") as file,
            ):
                file.write(f"rank {trainer.global_rank}: {''.join(traceback.format_exception(exception))}")
        super().on_exception(trainer, pl_module, exception)
        self._close_log()

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        self._close_log()

    def _close_log(self) -> None:
        if (handler := vars(self).pop("_handler", None)) is not None:
            for logger in _LOGGERS:
                logging.getLogger(logger).removeHandler(handler)
            handler.close()


class StepTiming(pl.Callback):
    """By the host's clock, which on a GPU runs ahead."""

    def __init__(self) -> None:
        self._began: dict[str, float] = {}

    def _begin(self, name: str) -> None:
        self._began[name] = time.perf_counter()

    def _end(self, name: str, module: pl.LightningModule) -> None:
        seconds = time.perf_counter() - self._began[name]
        module.log(f"{name}_timing in s", seconds, on_step=True, on_epoch=False, batch_size=1)

    def on_train_batch_start(self, *given: Any, **more: Any) -> None:
        self._begin("train_step")

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *given: Any, **more: Any) -> None:
        self._end("train_step", pl_module)

    def on_validation_batch_start(self, *given: Any, **more: Any) -> None:
        self._begin("validation_step")

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *given: Any, **more: Any
    ) -> None:
        self._end("validation_step", pl_module)

    def on_test_batch_start(self, *given: Any, **more: Any) -> None:
        self._begin("test_step")

    def on_test_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *given: Any, **more: Any) -> None:
        self._end("test_step", pl_module)

    def on_before_backward(self, *given: Any, **more: Any) -> None:
        self._begin("train_backward")

    def on_after_backward(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._end("train_backward", pl_module)
