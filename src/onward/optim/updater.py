"""From gradients to new weights: unscale, clip, and update unless the guard objects."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from onward.config.sections import TrainerConfig
from onward.errors import ConfigError
from onward.optim.groups import clipping_of
from onward.optim.guard import BufferBackup, Guard
from onward.optim.stepper import Stepper
from onward.shards import local

logger = logging.getLogger(__name__)


class Updater:
    def __init__(self, config: TrainerConfig, steppers: list[Stepper], model: nn.Module, device: torch.device) -> None:
        self.steppers = steppers
        groups = [group for stepper in steppers for group in stepper.optimizer.param_groups]
        self._max_norm, self._norm_type = clipping_of(groups, (config.clip_grad_norm, config.clip_grad_norm_type))
        self._parameters = list(model.parameters())
        self._unremarked = {each: name for name, each in model.named_parameters()}
        self.guard, self.buffers = Guard(config.skip_grad_spikes), BufferBackup(model)
        self._is_mixed = len(_by_mesh(self._parameters)) > 1
        # The scaler learns of an overflow through this, whose gradient is the whole model's norm.
        self._probe = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
        self._prober: Any = SimpleNamespace(param_groups=[{"params": [self._probe]}])
        arguments: dict[str, Any] = {"enabled": config.precision == "fp16", **config.grad_scaler_args}
        try:
            self.scaler = torch.amp.GradScaler(device.type, **arguments)
        except (TypeError, AssertionError, ValueError) as error:
            raise ConfigError(f"trainer.grad_scaler_args: {error}; see torch.amp.GradScaler") from None

    def _with_gradients(self) -> list[nn.Parameter]:
        groups = (group for stepper in self.steppers for group in stepper.optimizer.param_groups)
        return list({each: None for group in groups for each in group["params"] if each.grad is not None})

    def warn_of_idle_parameters(self) -> None:
        """Once of each that is trainable and in no optimizer."""
        owned = {
            each for stepper in self.steppers for group in stepper.optimizer.param_groups for each in group["params"]
        }
        if idle := [
            self._unremarked.pop(each) for each in list(self._unremarked) if each.requires_grad and each not in owned
        ]:
            logger.warning(
                "no optimizer trains %s%s; give one those parameters (later with add_param_group), or freeze them",
                *(", ".join(idle[:4]), f" and {len(idle) - 4} more" if idle[4:] else ""),
            )

    def unscale(self, factor: float | Tensor | None) -> None:
        """Make the gradients those of the weighted mean loss. Without a factor, nothing had any weight."""
        if factor is None:
            return self.clear_gradients()
        if self.scaler.is_enabled():
            factor = factor / self.scaler.scale(torch.ones((), device=self._probe.device))
        return _multiply([each for each in self._parameters if each.grad is not None], factor)

    def update(self, norm_of: Callable[[list[nn.Parameter], float], Tensor | None]) -> float | Tensor:
        """Returns the gradient's norm before clipping. It is the same on all ranks, so they skip together."""
        parameters = self._with_gradients()
        if (norm := norm_of(parameters, self._norm_type)) is None:
            return 0.0
        self.buffers.restore(skip := self.guard.judge(norm))
        if self._max_norm is not None:
            _multiply(parameters, (self._max_norm / (norm + 1e-6)).clamp(max=1.0))
        for stepper in self.steppers:
            optimizer: Any = stepper.optimizer
            if isinstance(skip, Tensor) and getattr(optimizer, "_step_supports_amp_scaling", False):
                optimizer.found_inf = skip.float()  # A fused kernel skips without a host sync.
                self._step(optimizer)
                del optimizer.found_inf
            elif not skip:
                self._step(optimizer)
        if self.scaler.is_enabled():
            self._probe.grad = norm.to(self._probe, copy=True)
            self.scaler.unscale_(self._prober)
            self.scaler.update()
        return norm

    def _step(self, optimizer: Any) -> None:
        """An optimizer's kernels take many tensors at once, but only ones that are cut among the same ranks."""
        groups = optimizer.param_groups
        if self._is_mixed:
            optimizer.param_groups = [
                {**group, "params": part} for group in groups for part in _by_mesh(group["params"])
            ]
        try:
            optimizer.step()
        finally:
            optimizer.param_groups = groups

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def advance_schedules(self, interval: str, times: int = 1, score: float | None = None) -> None:
        for stepper in self.steppers:
            if stepper.interval == interval:
                for _ in range(times):
                    stepper.advance(score)


def _by_mesh(parameters: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    parts: dict[Any, list[nn.Parameter]] = {}
    for each in parameters:
        parts.setdefault(getattr(each, "device_mesh", None), []).append(each)
    return list(parts.values())


def _multiply(parameters: list[Any], factor: float | Tensor) -> None:
    known = not isinstance(factor, Tensor) or factor.is_cpu
    if parameters and not (known and factor == 1):
        torch._foreach_mul_([local(each.grad) for each in parameters], factor)
