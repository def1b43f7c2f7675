"""The span names that readers understand."""

from enum import StrEnum


class StandardTrainingJobSpanName(StrEnum):
    APPLICATION = "application"
    DIST_INIT = "distributed_code_initialization"
    MODEL_INIT = "model_initialization"
    DATA_LOADER_INIT = "data_loader_initialization"
    OPTIMIZER_INIT = "optimizer_initialization"
    CHECKPOINT_LOAD = "checkpoint_load"
    COMPILATION = "compilation"
    TRAINING_LOOP = "training_loop"
    TRAINING_SINGLE_ITERATION = "training_single_iteration"
    DATA_LOADING = "data_loading"
    MODEL_FORWARD = "model_forward"
    ZERO_GRAD = "zero_grad"
    MODEL_BACKWARD = "model_backward"
    OPTIMIZER_UPDATE = "optimizer_update"
    VALIDATION_LOOP = "validation_loop"
    VALIDATION_SINGLE_ITERATION = "validation_single_iteration"
    TESTING_LOOP = "testing_loop"
    TESTING_SINGLE_ITERATION = "TESTING_SINGLE_ITERATION"  # In capitals, as nv-one-logger has it.
    CHECKPOINT_SAVE_SYNC = "checkpoint_save_sync"
    CHECKPOINT_SAVE_ASYNC = "checkpoint_save_async"
    CHECKPOINT_SAVE_FINALIZATION = "checkpoint_save_finalization"


Name = StandardTrainingJobSpanName
