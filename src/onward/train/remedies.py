"""Saying what to change, for those of torch's errors that a config can mend."""

import contextlib
import re
from collections.abc import Iterator

import torch

from onward.config.sections import Config
from onward.errors import LastingError, is_out_of_memory
from onward.telemetry.devices import peak_memory

_NOT_DETERMINISTIC = re.compile(r"(.+?) does not have a deterministic implementation")


@contextlib.contextmanager
def naming_remedies(config: Config, device: torch.device, ranks: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):  # It keeps its type, which a search for the largest batch would catch.
            error.add_note(f"onward: out of memory, {_peak(device, error)}; {', or '.join(_savings(config, ranks))}")
        elif config.trainer.deterministic and (found := _NOT_DETERMINISTIC.match(str(error))):
            raise LastingError(
                f"torch has no deterministic kernel for {found[1]} on {device.type}; "
                "use another operation, or set trainer.deterministic=false"
            ) from error
        raise


def _peak(device: torch.device, error: BaseException) -> str:
    if device.type == "cuda" and isinstance(error, torch.OutOfMemoryError):
        peak, total = torch.cuda.max_memory_allocated(device), torch.cuda.get_device_properties(device).total_memory
        return f"after a peak of {peak / 1e9:.3g} GB of the GPU's {total / 1e9:.3g} GB"
    return f"after a peak of {peak_memory()['peak_memory_bytes'] / 1e9:.3g} GB in this process"


def _savings(config: Config, ranks: int) -> Iterator[str]:
    trainer = config.trainer
    yield "halve the loader's batch_size and keep the global batch with trainer.global_batch_size"
    if trainer.precision == "fp32":
        yield "set trainer.precision=bf16"
    if not trainer.activation_checkpointing:
        yield "set trainer.activation_checkpointing=true"
    if ranks > 1 and trainer.distributed_parallelism != "fsdp":
        yield "set trainer.distributed_parallelism=fsdp"
