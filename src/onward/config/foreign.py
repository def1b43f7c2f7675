"""The fields of NeMo's experiment manager, Imaginaire and LiBai, and what takes their place."""

from collections.abc import Sequence

_ALWAYS = "nothing, as "

# Onward's way, and the names that it stands for. One with a dot counts only under that parent.
_NAMES = {
    "job.run_dir": "explicit_log_dir output_dir path_local job.path dirpath",
    "job.local_root": "exp_dir",
    "job.append_datetime, or job.resume=never for version_N": "version use_datetime_version",
    "job.name, which is never dated itself": "undated_name processed",
    "job.resume, whose default is to go on if it can": "resume_if_exists resume_ignore_no_checkpoint",
    "job.s3_root": "bucket object_store.enabled save_to_object_store load_from_object_store",
    "the sections job, trainer and checkpoint": "exp_manager train",
    "checkpoint": "checkpoint_callback_params checkpointer",
    "checkpoint.save_iter": "every_n_epochs every_n_train_steps checkpointer.period save_steps",
    "checkpoint.save_interval": "train_time_interval",
    "checkpoint.keep_last": "save_last max_to_keep save_total_limit",
    "checkpoint.async_save": "dcp_async_mode_enabled",
    "checkpoint.allow_mismatched_size": "dcp_allow_mismatched_size",
    "checkpoint.load_path": "pretrained load_weight",
    "checkpoint.load_path with checkpoint.load_training_state": "resume_from_checkpoint checkpoint.resume",
    "`onward export`": "save_weights_only save_nemo_on_train_end",
    "`onward export --best`": "save_best_model",
    "trainer.max_iter": "train_iter max_steps",
    "trainer.max_iter, raised": "resume_past_end",
    "trainer.max_epochs": "train_epoch num_train_epochs",
    "trainer.grad_accum_iter": "num_accumulation_steps accumulate_grad_batches gradient_accumulation_steps",
    "trainer.validation_iter": "eval_period evaluation val_check_interval check_val_every_n_epoch eval_steps",
    "trainer.logging_iter": "log_period log_every_n_steps logging_steps",
    "trainer.early_stopping": "create_early_stopping_callback early_stopping_callback_params",
    "trainer.timeout_period with --max-restarts": "create_fault_tolerance_callback fault_tolerance",
    "trainer.ema.enabled": "ema.enable",
    "trainer.ema.beta": "ema.decay",
    "trainer.ema.every": "ema.every_n_steps",
    "trainer.clip_grad_norm": "gradient_clip_val max_grad_norm",
    "trainer.max_val_iter": "limit_val_batches",
    "trainer.compile": "graph",
    "trainer.precision": "amp",
    "trainer.activation_checkpointing": "activation_checkpoint",
    "trainer.distributed_parallelism=fsdp": "zero_optimization",
    "trainer.ddp.bucket_cap_mb": "nccl_fusion_threshold_mb nccl_fusion_max_ops",
    "model_parallel": "dist",
    "model_parallel.tensor_parallel_size": "tensor_model_parallel_size",
    "model_parallel.pipeline_parallel_size": "pipeline_model_parallel_size",
    "dataloader_train.batch_size": "train_micro_batch_size",
    "dataloader_test.batch_size": "test_micro_batch_size",
    "scheduler.warmup_ratio": "warmup_ratio lr_warmup_fraction",
    "scheduler.milestones": "milestones",
    "scheduler.max_iter": "lr_decay_iter",
    "telemetry.exporters=tensorboard": "create_tensorboard_logger",
    "telemetry.exporters={wandb: {...}}": "params_for_wandb create_wandb_logger wandb_logger_kwargs",
    "telemetry.exporters={mlflow: {...}}": "create_mlflow_logger mlflow_logger_kwargs",
    f"{_ALWAYS}a run always saves": "create_checkpoint_callback",
    f"{_ALWAYS}SIGTERM always saves and stops": "create_preemption_callback",
    f"{_ALWAYS}a resume validates only if a stop had cut that off": "disable_validation_on_resume",
    f"{_ALWAYS}`onward report` always has that": "log_step_timing create_straggler_detection_callback",
    f"{_ALWAYS}checkpoints are named by their iteration": "filename",
    f"{_ALWAYS}the checkpoint tells it": "start_iter",
    f"{_ALWAYS}each rank reads its part of a checkpoint itself": "broadcast_via_filesystem",
    f"{_ALWAYS}saved names never have a compiler's prefix": "torch_compile_buffer_renaming",
    f"{_ALWAYS}it has no context parallelism": "context_parallel_size",
}
EQUIVALENTS = {name: ours for ours, names in _NAMES.items() for name in names.split()}


def equivalent_of(keys: Sequence[str], own: dict[str, str]) -> str | None:
    """For the innermost of the keys that is another system's, or is Onward's within another system's section."""
    for depth in reversed(range(len(keys))):
        if found := EQUIVALENTS.get(".".join(keys[max(depth - 1, 0) : depth + 1])) or EQUIVALENTS.get(keys[depth]):
            return found
        if keys[depth] in own and keys[depth] != "enabled" and any(key in EQUIVALENTS for key in keys[:depth]):
            return own[keys[depth]]
    return None
