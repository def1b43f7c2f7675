"""From gradients to new weights: unscale, clip, and update unless a gradient is not finite."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from onward.config.sections import TrainerConfig
from onward.errors import ConfigError
from onward.optim.stepper import Stepper

logger = logging.getLogger(__name__)


class Updater:
    def __init__(self, config: TrainerConfig, steppers: list[Stepper], model: nn.Module, device: torch.device) -> None:
        self.steppers = steppers
        self._max_norm, self._norm_type = config.clip_grad_norm, config.clip_grad_norm_type
        self._parameters = list(model.parameters())
        self._has_skipped = False
        arguments: dict[str, Any] = {"enabled": config.precision == "fp16", **config.grad_scaler_args}
        try:
            self.scaler = torch.amp.GradScaler(device.type, **arguments)
        except (TypeError, AssertionError, ValueError) as error:
            raise ConfigError(f"trainer.grad_scaler_args: {error}; see torch.amp.GradScaler") from None

    def _gradients(self) -> list[Tensor]:
        found = {
            id(parameter): gradient
            for stepper in self.steppers
            for group in stepper.optimizer.param_groups
            for parameter in group["params"]
            if (gradient := parameter.grad) is not None
        }
        return list(found.values())

    def unscale(self, factor: float | Tensor) -> None:
        """Make the gradients those of the weighted mean loss."""
        if isinstance(factor, Tensor) or factor != 1:
            _multiply(self._gradients(), factor)
        if self.scaler.is_enabled() and self._gradients():
            for stepper in self.steppers:
                self.scaler.unscale_(stepper.optimizer)

    def update(self, norm_of: Callable[[Iterable[Tensor], float], Tensor]) -> float | Tensor:
        """Returns the gradient's norm before clipping."""
        gradients = self._gradients()
        if not gradients:
            return 0.0
        norm = norm_of(gradients, self._norm_type)
        if self._max_norm is not None:
            _multiply(gradients, (self._max_norm / (norm + 1e-6)).clamp(max=1.0))
        for stepper in self.steppers:
            optimizer: Any = stepper.optimizer
            if norm.is_cuda and getattr(optimizer, "_step_supports_amp_scaling", False):
                optimizer.found_inf = (~norm.isfinite()).float()  # A fused kernel skips without a host sync.
                optimizer.step()
                del optimizer.found_inf
            elif math.isfinite(norm):
                optimizer.step()
            elif not self._has_skipped and not self.scaler.is_enabled():  # The scaler finds its scale that way.
                self._has_skipped = True
                logger.warning("a gradient is not finite, so its update is skipped; grad_norm shows whether more are")
        self.scaler.update()
        return norm

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def advance_schedules(self, interval: str, times: int = 1, score: float | None = None) -> None:
        for stepper in self.steppers:
            if stepper.interval == interval:
                for _ in range(times):
                    stepper.advance(score)


def _multiply(gradients: list[Tensor], factor: float | Tensor) -> None:
    if isinstance(factor, Tensor) and factor.is_cpu and factor == 1:
        return
    if gradients:
        torch._foreach_mul_(gradients, factor)
