"""Every field of a config, with its type and default."""

from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, Literal

from onward.config import checks
from onward.config.describe import describe, pretty
from onward.config.lazy import check_calls
from onward.config.nodes import Node
from onward.config.resolve import resolve_tree
from onward.config.scalars import Text
from onward.config.section import Section, at_least, positive, section, setting
from onward.config.units import parse_duration
from onward.errors import ConfigError

Duration = timedelta | str


@section
class ObjectStoreConfig(Section):
    _path: ClassVar[str] = "job.object_store"

    endpoint: str | None = setting(None, checks.url("https", "http"))
    credentials: str | None = setting(None)
    timeout: Duration = setting("20s", parse_duration)


@section
class JobConfig(Section):
    _path: ClassVar[str] = "job"

    project: str = setting("default", checks.folder_name)
    group: str = setting("default", checks.folder_name)
    name: str | None = setting(None, checks.folder_name)
    local_root: str = setting("runs", checks.location)
    run_dir: str | None = setting(None, checks.location)
    resume: Literal["auto", "must", "never"] = setting("auto")
    prepend_datetime: bool = setting(False)
    append_datetime: bool = setting(False)
    s3_root: str | None = setting(None, checks.url("s3"))
    object_store: ObjectStoreConfig = setting(ObjectStoreConfig)


@section
class EmaConfig(Section):
    _path: ClassVar[str] = "trainer.ema"

    enabled: bool | None = setting(None)
    beta: float | None = setting(None, checks.below(1))
    s: float | None = setting(None, checks.below(0.2886, least=0.0001))  # A flat average is 1 / sqrt(12) wide.
    every: int = setting(1, at_least(1))

    @property
    def on(self) -> bool:
        return (self.beta, self.s, self.every) != (None, None, 1) if self.enabled is None else self.enabled


@section
class DdpConfig(Section):
    _path: ClassVar[str] = "trainer.ddp"

    find_unused_parameters: bool = setting(True)
    static_graph: bool = setting(False)
    broadcast_buffers: bool = setting(True)
    bucket_cap_mb: float = setting(25.0, positive)


@section
class CudnnConfig(Section):
    _path: ClassVar[str] = "trainer.cudnn"

    benchmark: bool | None = setting(None)
    deterministic: bool | None = setting(None)


@section
class EarlyStoppingConfig(Section):
    _path: ClassVar[str] = "trainer.early_stopping"

    enabled: bool | None = setting(None)
    patience: int | None = setting(None, at_least(1))
    min_delta: float = setting(0.0, at_least(0))

    @property
    def on(self) -> bool:
        return (self.patience, self.min_delta) != (None, 0) if self.enabled is None else self.enabled


@section
class ProfilingConfig(Section):
    _path: ClassVar[str] = "trainer.profiling"

    enable_profiling: bool = setting(False)
    enable_memory_snapshot: bool = setting(False)
    profile_freq: int = setting(100, at_least(1))
    first_n_rank: int = setting(8, at_least(-1))
    record_shape: bool = setting(True)
    profile_memory: bool = setting(True)
    with_stack: bool = setting(True)
    with_modules: bool = setting(True)

    @classmethod
    def _translate(cls, value: Any) -> Any:
        return Node(enable_profiling=value) if isinstance(value, bool | Text) and value not in ("", "null") else value


@section
class NvtxConfig(Section):
    _path: ClassVar[str] = "trainer.nvtx"

    enabled: bool = setting(False)
    cuda_synchronize: bool = setting(False)


@section
class ModelParallelConfig(Section):
    _path: ClassVar[str] = "model_parallel"

    data_parallel_size: int | None = setting(None, at_least(1))
    shard_size: int | None = setting(None, at_least(1))
    tensor_parallel_size: int = setting(1, at_least(1))
    tensor_plan: dict[str, Any] = setting(dict)
    pipeline_parallel_size: int = setting(1, at_least(1))
    pipeline_layers: str | None = setting(None)
    pipeline_num_layers: int | None = setting(None, at_least(1))
    pipeline_schedule: str = setting("1f1b", checks.schedule)
    build_on_meta: bool = setting(False)

    @classmethod
    def _translate(cls, value: Any) -> Any:
        """Megatron's `ModelParallelConfig` gives its sizes."""
        if not hasattr(type(value), "tensor_model_parallel_size") and "tensor_model_parallel_size" not in getattr(
            value, "__dict__", ()
        ):
            return value
        for name in ("context_parallel_size", "expert_model_parallel_size"):
            if getattr(value, name, 1) != 1:
                raise ConfigError(
                    f"model_parallel has {name}={getattr(value, name)}, which Onward cannot do; set it to 1"
                )
        return Node(
            tensor_parallel_size=value.tensor_model_parallel_size,
            pipeline_parallel_size=value.pipeline_model_parallel_size,
        )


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
    device: str = setting("auto", checks.device)
    precision: Literal["fp32", "bf16", "fp16"] = setting("fp32")
    grad_scaler_args: dict[str, Any] = setting(dict)
    clip_grad_norm: float | None = setting(None, positive)
    clip_grad_norm_type: float = setting(2.0, positive)
    skip_grad_spikes: float | None = setting(None, checks.above(1))
    max_skipped_in_a_row: int | None = setting(50, at_least(0))
    compile: bool | str = setting(False, checks.compilation)
    activation_checkpointing: bool = setting(False)
    memory_format: Literal["preserve_format", "channels_last"] = setting("preserve_format")
    cudnn: CudnnConfig = setting(CudnnConfig)
    distributed_parallelism: Literal["ddp", "fsdp"] = setting("ddp")
    ddp: DdpConfig = setting(DdpConfig)
    ema: EmaConfig = setting(EmaConfig)
    logging_iter: int = setting(10, at_least(1))
    run_validation: bool = setting(True)
    validation_iter: int | str | None = setting("1ep", checks.period)
    max_val_iter: int | None = setting(None, at_least(1))
    max_test_iter: int | None = setting(None, at_least(1))
    skip_first_validation: bool | str = setting(False, checks.first_validation)
    early_stopping: EarlyStoppingConfig = setting(EarlyStoppingConfig)
    max_time_per_run: Duration | None = setting(None, parse_duration)
    timeout_period: Duration | float | None = setting("auto", checks.timeout)
    timeout_allowance: Duration | None = setting("1h", parse_duration)
    profiling: ProfilingConfig = setting(ProfilingConfig)
    nvtx: NvtxConfig = setting(NvtxConfig)
    callbacks: dict[str, Any] = setting(dict)

    @property
    def compile_arguments(self) -> dict[str, Any]:
        return {} if self.compile is True else {"backend" if self.compile in checks.BACKENDS else "mode": self.compile}


@section
class JitConfig(Section):
    _path: ClassVar[str] = "checkpoint.jit"

    enabled: bool | None = setting(None)
    input_shape: list[int] = setting(list)
    dtype: str = setting("float32")
    device: str = setting("cpu")
    strict: bool = setting(True)

    @property
    def on(self) -> bool:
        return bool(self.input_shape) if self.enabled is None else self.enabled


@section
class CheckpointConfig(Section):
    _path: ClassVar[str] = "checkpoint"

    type: Any = setting(None)
    save_iter: int | str | None = setting(None, checks.period)
    save_interval: Duration | None = setting("10m", checks.interval)
    early_sanity_check: int | None = setting(5, at_least(-1))
    save_frozen: bool = setting(True)
    async_save: bool = setting(True)
    keep_last: int = setting(2, at_least(1))
    keep_every: int | str | None = setting(None, checks.period)
    monitor: str = setting("val_loss")
    mode: Literal["min", "max"] = setting("min")
    save_top_k: int = setting(1, at_least(-1))
    keep_local: bool = setting(True)
    load_path: str | None = setting(None, checks.source)
    load_training_state: bool = setting(False)
    only_load_scheduler_state: bool = setting(False)
    strict_resume: bool = setting(True)
    keys_not_to_resume: list[str] = setting(list, checks.parts)
    load_ema_to_reg: bool = setting(False)
    allow_mismatched_size: bool = setting(False)
    allow_optimizer_reinit_on_mismatch: bool = setting(False)
    jit: JitConfig = setting(JitConfig)
    verbose: bool = setting(True)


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
    dataloader_test: Any = setting(None)
    metrics: Any = setting(None)
    vars: dict[str, Any] = setting(dict)
    job: JobConfig = setting(JobConfig)
    trainer: TrainerConfig = setting(TrainerConfig)
    model_parallel: ModelParallelConfig = setting(ModelParallelConfig)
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
        if config.trainer.ema.beta is not None and config.trainer.ema.s is not None:
            raise ConfigError("trainer.ema.beta makes the EMA constant, and trainer.ema.s a power function; set one")
        if config.model_parallel.shard_size is not None and config.trainer.distributed_parallelism != "fsdp":
            raise ConfigError("model_parallel.shard_size has no effect; set trainer.distributed_parallelism=fsdp")
        if config.trainer.deterministic and (
            config.trainer.cudnn.benchmark or config.trainer.cudnn.deterministic is False
        ):
            raise ConfigError("trainer.cudnn would undo trainer.deterministic; remove one of them")
        if config.job.prepend_datetime and config.job.append_datetime:
            raise ConfigError("job.prepend_datetime and job.append_datetime would date the name twice; set one")
        if config.trainer.nvtx.cuda_synchronize and not config.trainer.nvtx.enabled:
            raise ConfigError("trainer.nvtx.cuda_synchronize has no effect; set trainer.nvtx.enabled=true or remove it")
        _check_checkpoint(config.checkpoint, config.job)

    def pretty_print(self, use_color: bool = False) -> str:
        """The config as indented `* name: value` lines."""
        return pretty(describe(self._tree()), use_color)


def _check_checkpoint(config: CheckpointConfig, job: JobConfig) -> None:
    if not config.keep_local and job.s3_root is None:
        raise ConfigError("checkpoint.keep_local=false would keep no checkpoint at all; set job.s3_root")
    if config.load_training_state and config.only_load_scheduler_state:
        raise ConfigError("checkpoint.load_training_state and only_load_scheduler_state exclude each other; set one")
    for name in ("load_training_state", "only_load_scheduler_state"):
        if getattr(config, name) and config.load_path is None:
            raise ConfigError(f"checkpoint.{name} has no effect; set checkpoint.load_path or remove it")
    if config.jit.on and not config.jit.input_shape:
        raise ConfigError("checkpoint.jit needs an example; set checkpoint.jit.input_shape, such as [1,3,224,224]")


def resolve(config: Config) -> Config:
    """A copy with every `${...}` filled in and everything that the user typed read as its type."""
    return Config._from_resolved(resolve_tree(config._tree(), interpolate=not config._resolved))


def run_path(job: JobConfig) -> Path:
    if job.run_dir is not None:
        return Path(job.run_dir).expanduser()
    return Path(job.local_root, job.project, job.group, job.name or "").expanduser()


def run_url(job: JobConfig) -> str | None:
    if job.s3_root is None:
        return None
    if job.run_dir is not None:
        return f"{job.s3_root}/{run_path(job).resolve().name}"
    return f"{job.s3_root}/{job.project}/{job.group}/{job.name}"
