"""The standard spans as context managers and decorators, and `log`."""

from collections.abc import Callable, Mapping
from typing import Any

from onward.telemetry import standard
from onward.telemetry.devices import as_number
from onward.telemetry.names import Name
from onward.telemetry.rows import Values
from onward.telemetry.session import active
from onward.telemetry.spans import Span

Target = int | Callable[[], int] | None


def application() -> Span:
    """The whole attempt. Its end closes open spans, the exporters and the journal, and turns telemetry off."""
    return standard.Application()


def model_init() -> Span:
    return standard.StandardSpan(Name.MODEL_INIT)


def dataloader_init() -> Span:
    return standard.StandardSpan(Name.DATA_LOADER_INIT)


def optimizer_init() -> Span:
    return standard.StandardSpan(Name.OPTIMIZER_INIT)


def checkpoint_load() -> Span:
    return standard.Pause(Name.CHECKPOINT_LOAD)


def training_loop(
    train_iterations_start: int,
    train_samples_start: int | None = None,
    train_iterations_target_or_fn: Target = None,
    train_samples_target_or_fn: Target = None,
) -> Span:
    """`train_iterations_start` is how many iterations the run has completed: 0, or those of its checkpoint."""
    return standard.TrainingLoop(
        train_iterations_start, train_samples_start, train_iterations_target_or_fn, train_samples_target_or_fn
    )


def training_iteration() -> Span:
    """One global batch and its update. One that an exception leaves does not count."""
    return standard.Iteration()


def validation_loop() -> Span:
    return standard.Evaluation(Name.VALIDATION_LOOP)


def validation_iteration() -> Span:
    return standard.ValidationIteration()


def testing_loop() -> Span:
    return standard.Evaluation(Name.TESTING_LOOP)


def checkpoint_save(global_step: int) -> Span:
    """The time for which a save blocks training. The attribute `size_bytes` tells the checkpoint's size.

    With the strategy `sync` the checkpoint counts once the block ends without an exception. With `async`,
    call `on_save_checkpoint_success` when it has been written.
    """
    return standard.Save(global_step)


def log(values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """Log numbers for the iteration that is running, or else the last one. A CUDA tensor is not waited for."""
    if not (session := active.session).on:
        return
    try:
        numbers: Values = {}
        for key, value in ({**values, **more} if values else more).items():
            try:
                numbers[str(key)] = as_number(key, value)
            except TypeError as error:  # The others are still worth having.
                session.fault(TypeError(f"cannot log {key}: {error}"))
        if numbers and session.on:
            session.meter.rows.log(numbers)
    except Exception as error:
        session.fault(error)
