"""The device, and the settings of torch that decide whether a run repeats bit for bit."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch

from onward.config.sections import TrainerConfig
from onward.errors import ConfigError
from onward.parallel.world import World


def choose_device(name: str, world: World) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if world.size > 1 and (":" in name or world.local_rank >= count > 0):
        raise ConfigError(
            f"each rank needs a GPU of its own, and torch sees {count}; set trainer.device=auto and --nproc {count}"
        )
    index = int(
        name.partition(":")[2] or (world.local_rank if world.size > 1 or not count else torch.cuda.current_device())
    )
    if index >= count:
        raise ConfigError(f"trainer.device={name}, but torch sees {count} CUDA devices; set trainer.device=auto")
    return torch.device("cuda", index)


@contextlib.contextmanager
def configured_torch(device: torch.device, config: TrainerConfig) -> Iterator[None]:
    """Everything is put back afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        for name, value in config.cudnn.to_dict().items():
            if value is not None:
                stack.callback(setattr, torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
                setattr(torch.backends.cudnn, name, value)
        if config.tf32 is not None:
            backends: Any = torch.backends
            # Setting torch's older flag sets its newer one too. Reading it fails once the newer has been set alone.
            for older, newer in ((backends.cuda.matmul,) * 2, (backends.cudnn, backends.cudnn.conv)):
                stack.callback(setattr, older, "allow_tf32", newer.fp32_precision == "tf32")
                older.allow_tf32 = config.tf32
        if config.deterministic:
            stack.callback(
                torch.use_deterministic_algorithms,
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
            torch.use_deterministic_algorithms(True)  # With warn_only, attention stays nondeterministic.
            for module, name in (
                (torch.backends.cudnn, "benchmark"),
                (torch.utils.deterministic, "fill_uninitialized_memory"),
            ):
                stack.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, False)
            if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
                stack.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG", None)
                os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        yield


def exactness(device: torch.device, deterministic: bool) -> str:
    """Which promise holds, for the log."""
    if device.type == "cpu":
        threads = torch.get_num_threads()
        return f"on the CPU with {threads} thread{'s' * (threads > 1)}, a resume is exact bit for bit"
    if deterministic:
        return f"on {torch.cuda.get_device_name(device)} with deterministic kernels, a resume is exact bit for bit"
    return (
        f"on {torch.cuda.get_device_name(device)} a resume restores state, data and randomness; "
        "for the same bits too, set trainer.deterministic=true"
    )
