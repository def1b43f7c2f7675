"""Saying what to change, for those of torch's errors that a config can mend."""

import contextlib
import traceback
from collections.abc import Iterator

import torch

from onward.config.sections import Config
from onward.device.determinism import operation_without_kernel
from onward.device.inspection import peak_and_total_bytes
from onward.errors import LastingError, is_out_of_gpu_memory, is_out_of_memory
from onward.telemetry.devices import peak_memory

# Memory that runs out within these is wanted for state, so no smaller batch would help.
_FOR_STATE = ("build_model", "Ema.follow", "Updater.update")


@contextlib.contextmanager
def naming_remedies(config: Config, device: torch.device, ranks: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):  # It keeps its type, which a search for the largest batch would catch.
            savings = ", or ".join(_savings(config, ranks, error))
            error.add_note(f"onward: out of memory, {_peak(device, error)}; {savings}")
        elif config.trainer.deterministic is True and (operation := operation_without_kernel(error)):
            raise LastingError(
                f"torch has no deterministic kernel for {operation} on {device.type}; "
                "use another operation, or set trainer.deterministic=auto"
            ) from error
        raise


def _peak(device: torch.device, error: BaseException) -> str:
    if device.type == "cuda" and is_out_of_gpu_memory(error):
        peak, total = peak_and_total_bytes(device)
        return f"after a peak of {peak / 1e9:.3g} GB of the GPU's {total / 1e9:.3g} GB"
    return f"after a peak of {peak_memory()['peak_memory_bytes'] / 1e9:.3g} GB in this process"


def _savings(config: Config, ranks: int, error: BaseException) -> Iterator[str]:
    trainer = config.trainer
    if any(frame.f_code.co_qualname in _FOR_STATE for frame, _ in traceback.walk_tb(error.__traceback__)):
        yield "the weights and their optimizer's state do not fit: shard them among more ranks, or train fewer"
    else:
        yield "halve the loader's batch_size and keep the global batch with trainer.global_batch_size"
        if trainer.precision == "fp32":
            yield "set trainer.precision=bf16"
        if not trainer.activation_checkpointing:
            yield "set trainer.activation_checkpointing=true"
    if ranks > 1 and trainer.distributed_parallelism != "fsdp":
        yield "set trainer.distributed_parallelism=fsdp"
