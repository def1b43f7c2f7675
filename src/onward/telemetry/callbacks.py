"""The standard spans as pairs of calls, for a framework's callbacks.

Each time is in milliseconds since 1970, and by default now.
"""

from onward.telemetry import standard
from onward.telemetry.contexts import Target
from onward.telemetry.names import Name
from onward.telemetry.session import active
from onward.telemetry.settings import checked, count
from onward.telemetry.spans import Span
from onward.telemetry.standard import end_span


def on_app_start(start_time_msec: float | None = None) -> Span:
    return standard.Application()._begin(start_time_msec)


def on_app_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.APPLICATION)


def on_distributed_init_start(start_time_msec: float | None = None) -> Span:
    return standard.StandardSpan(Name.DIST_INIT)._begin(start_time_msec)


def on_distributed_init_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.DIST_INIT)


def on_model_init_start(start_time_msec: float | None = None) -> Span:
    return standard.StandardSpan(Name.MODEL_INIT)._begin(start_time_msec)


def on_model_init_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.MODEL_INIT)


def on_dataloader_init_start(start_time_msec: float | None = None) -> Span:
    return standard.StandardSpan(Name.DATA_LOADER_INIT)._begin(start_time_msec)


def on_dataloader_init_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.DATA_LOADER_INIT)


def on_optimizer_init_start(start_time_msec: float | None = None) -> Span:
    return standard.StandardSpan(Name.OPTIMIZER_INIT)._begin(start_time_msec)


def on_optimizer_init_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.OPTIMIZER_INIT)


def on_load_checkpoint_start(start_time_msec: float | None = None) -> Span:
    return standard.Pause(Name.CHECKPOINT_LOAD)._begin(start_time_msec)


def on_load_checkpoint_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.CHECKPOINT_LOAD)


def on_train_start(
    train_iterations_start: int,
    train_samples_start: int | None = None,
    train_iterations_target_or_fn: Target = None,
    train_samples_target_or_fn: Target = None,
    start_time_msec: float | None = None,
) -> Span:
    return standard.TrainingLoop(
        train_iterations_start, train_samples_start, train_iterations_target_or_fn, train_samples_target_or_fn
    )._begin(start_time_msec)


def on_train_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.TRAINING_LOOP)


def on_training_single_iteration_start(start_time_msec: float | None = None) -> Span:
    return standard.Iteration()._begin(start_time_msec)


def on_training_single_iteration_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.TRAINING_SINGLE_ITERATION)


def on_validation_start(start_time_msec: float | None = None) -> Span:
    return standard.Evaluation(Name.VALIDATION_LOOP)._begin(start_time_msec)


def on_validation_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.VALIDATION_LOOP)


def on_validation_single_iteration_start(start_time_msec: float | None = None) -> Span:
    return standard.ValidationIteration()._begin(start_time_msec)


def on_validation_single_iteration_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.VALIDATION_SINGLE_ITERATION)


def on_testing_start(start_time_msec: float | None = None) -> Span:
    return standard.Evaluation(Name.TESTING_LOOP)._begin(start_time_msec)


def on_testing_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.TESTING_LOOP)


def on_save_checkpoint_start(global_step: int, start_time_msec: float | None = None) -> Span:
    return standard.Save(global_step)._begin(start_time_msec)


def on_save_checkpoint_success(
    global_step: int, time_msec: float | None = None, *, size_bytes: int | None = None
) -> None:
    """The checkpoint is complete. Any thread may say so, also after `on_save_checkpoint_end`."""
    if (session := active.session).on:
        try:
            host = standard.find_open(Name.CHECKPOINT_SAVE_SYNC) or session.application
            step = checked("global_step", global_step, count)
            standard.note_save(session, step, session.time_of(time_msec), size_bytes, host)
        except Exception as error:
            session.fault(error)


def on_save_checkpoint_end(finish_time_msec: float | None = None) -> None:
    end_span(finish_time_msec, Name.CHECKPOINT_SAVE_SYNC, Name.CHECKPOINT_SAVE_ASYNC)
