"""Every field of a config, with its type and default."""

import re
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, Literal

from onward.config.describe import describe, pretty
from onward.config.lazy import check_calls
from onward.config.resolve import resolve_tree
from onward.config.section import Section, at_least, positive, section, setting
from onward.config.units import Period, parse_duration
from onward.errors import ConfigError

Duration = timedelta | str


def _period(value: int | str) -> int | str:
    Period.parse(value)
    return value


def _location(value: str) -> str:
    if not value or "\0" in value:
        raise ValueError(f"must be a path, not {value!r}")
    if "://" in value:
        raise ValueError(f"must be a path on this machine, not the URL {value!r}")
    return value


def _folder_name(value: str) -> str:
    if value.strip() in ("", ".", "..") or re.search(r"[/\0]", value):
        raise ValueError(f"must be the name of one folder, not {value!r}; for a whole path, set job.run_dir")
    return value


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", value):
        raise ValueError(f"must be auto, cpu, cuda or cuda:N, not {value!r}")
    return value


@section
class JobConfig(Section):
    _path: ClassVar[str] = "job"

    project: str = setting("default", _folder_name)
    group: str = setting("default", _folder_name)
    name: str | None = setting(None, _folder_name)
    local_root: str = setting("runs", _location)
    run_dir: str | None = setting(None, _location)
    resume: Literal["auto", "must", "never"] = setting("auto")


@section
class TrainerConfig(Section):
    _path: ClassVar[str] = "trainer"

    type: Any = setting(None)
    max_iter: int | None = setting(None, at_least(1))
    max_epochs: int | float | None = setting(None, positive)
    global_batch_size: int | None = setting(None, at_least(1))
    grad_accum_iter: int | None = setting(None, at_least(1))
    scheduler_interval: Literal["iteration", "epoch", "validation", None] = setting(None)
    seed: int = setting(0, at_least(0))
    deterministic: bool = setting(False)
    device: str = setting("auto", _device)
    precision: Literal["fp32", "bf16", "fp16"] = setting("fp32")
    grad_scaler_args: dict[str, Any] = setting(dict)
    clip_grad_norm: float | None = setting(None, positive)
    clip_grad_norm_type: float = setting(2.0, positive)
    logging_iter: int = setting(10, at_least(1))
    run_validation: bool = setting(True)
    validation_iter: int | str | None = setting("1ep", _period)
    max_val_iter: int | None = setting(None, at_least(1))
    skip_first_validation: bool = setting(False)
    max_time_per_run: Duration | None = setting(None, parse_duration)
    callbacks: dict[str, Any] = setting(dict)


@section
class CheckpointConfig(Section):
    _path: ClassVar[str] = "checkpoint"

    save_iter: int | str | None = setting(None, _period)
    save_interval: Duration | None = setting("10m", parse_duration)
    keep_last: int = setting(2, at_least(1))
    keep_every: int | str | None = setting(None, _period)
    monitor: str = setting("val_loss")
    mode: Literal["min", "max"] = setting("min")
    save_top_k: int = setting(1, at_least(-1))


@section
class TelemetryConfig(Section):
    _path: ClassVar[str] = "telemetry"

    exporters: Any = setting(None)
    flops_per_sample: float | None = setting(None, at_least(1))
    seq_length: int | None = setting(None, at_least(1))
    peak_flops: float | None = setting(None, at_least(1))
    perf_tag: str | list[str] | None = setting(None)
    custom_metadata: dict[str, Any] = setting(dict)


@section
class Config(Section):
    """What to train and how. Wherever a lazy call is taken, a ready-made object is too."""

    _path: ClassVar[str] = ""

    model: Any = setting(None)
    frozen_models: dict[str, Any] = setting(dict)
    step: Any = setting(None)
    optimizer: Any = setting(None)
    scheduler: Any = setting(None)
    dataloader_train: Any = setting(None)
    dataloader_val: Any = setting(None)
    vars: dict[str, Any] = setting(dict)
    job: JobConfig = setting(JobConfig)
    trainer: TrainerConfig = setting(TrainerConfig)
    checkpoint: CheckpointConfig = setting(CheckpointConfig)
    telemetry: TelemetryConfig = setting(TelemetryConfig)

    def validate(self) -> None:
        """Raise `ConfigError` for anything that can be seen to be wrong without building it."""
        config = resolve(self)
        check_calls(config._tree(), "")
        if config.trainer.max_iter is None and config.trainer.max_epochs is None:
            raise ConfigError("the run has no length; set trainer.max_iter or trainer.max_epochs")
        if config.trainer.max_epochs == float("inf"):
            raise ConfigError("trainer.max_epochs must be finite; remove it, and set trainer.max_iter")
        if config.job.name is None and config.job.run_dir is None:
            raise ConfigError("the run has no name; set job.name or job.run_dir")
        if config.trainer.grad_scaler_args and config.trainer.precision != "fp16":
            raise ConfigError("trainer.grad_scaler_args has no effect; set trainer.precision=fp16 or remove it")

    def pretty_print(self, use_color: bool = False) -> str:
        """The config as indented `* name: value` lines."""
        return pretty(describe(self._tree()), use_color)


def resolve(config: Config) -> Config:
    """A copy with every `${...}` filled in and everything that the user typed read as its type."""
    return Config._from_resolved(resolve_tree(config._tree(), interpolate=not config._resolved))


def run_path(job: JobConfig) -> Path:
    if job.run_dir is not None:
        return Path(job.run_dir).expanduser()
    return Path(job.local_root, job.project, job.group, job.name or "").expanduser()
