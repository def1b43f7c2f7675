"""From gradients to new weights: unscale, clip, and update unless the guard objects."""

import logging
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from onward.config.sections import TrainerConfig
from onward.errors import ConfigError, some_of
from onward.optim import kernels
from onward.optim.buffers import BufferBackup
from onward.optim.groups import clipping_of
from onward.optim.guard import Guard
from onward.optim.stepper import Stepper
from onward.shards import local

logger = logging.getLogger(__name__)

# Of the whole model's gradient, given this rank's part, the norm's type and whether it is for clipping.
NormOf = Callable[[list[nn.Parameter], float, bool], float | Tensor | None]


class Updater:
    def __init__(
        self, config: TrainerConfig, steppers: list[Stepper], model: nn.Module, device: torch.device, norm_of: NormOf
    ) -> None:
        self.steppers, self._norm_of = steppers, norm_of
        self._scheduled = [stepper for stepper in steppers if stepper.scheduler is not None]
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
        self._scales = self.scaler.is_enabled()
        self._has_weight: Tensor | None = None  # Only a GPU's, which cannot be asked without waiting for it.

    def _with_gradients(self) -> list[nn.Parameter]:
        """Each once, though a tied one may be in its group twice."""
        found = {}
        for stepper in self.steppers:
            for group in stepper.optimizer.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        found[id(parameter)] = parameter
        return list(found.values())

    def warn_of_idle_parameters(self) -> None:
        """Once of each that is trainable and in no optimizer."""
        owned = {
            each for stepper in self.steppers for group in stepper.optimizer.param_groups for each in group["params"]
        }
        if idle := [
            self._unremarked.pop(each) for each in list(self._unremarked) if each.requires_grad and each not in owned
        ]:
            logger.warning(
                "no optimizer trains %s; give one those parameters (later with add_param_group), or freeze them",
                some_of(idle, 4),
            )

    def unscale(self, factor: float | Tensor, has_weight: bool | Tensor) -> None:
        """Make the gradients those of the weighted mean loss."""
        self._has_weight = has_weight if isinstance(has_weight, Tensor) else None
        if has_weight is False:
            return self.clear_gradients()
        if self._scales:
            factor = factor / self.scaler.scale(torch.ones((), device=self._probe.device))
        return _multiply(self._parameters, factor)

    def update(self) -> dict[str, float | Tensor]:
        """Returns what to log: the rates that it used, and the gradient's norm before clipping."""
        parameters, values = self._with_gradients(), self._rates()
        norm = self._norm_of(parameters, self._norm_type, self._max_norm is not None)
        if norm is None:
            self.guard.skipped_last = False
            return values | {"grad_norm": 0.0}
        if (has_weight := self._has_weight) is not None:
            norm = torch.where(has_weight, norm, 0.0)
        values["grad_norm"] = norm
        skip = self.guard.judge(norm, has_weight)  # The norm is the same on all ranks, so they skip together.
        if skip is not False:
            self.buffers.restore(self.guard.skipped_last)
        if self._max_norm is not None:
            _multiply(parameters, torch.as_tensor(self._max_norm / (norm + 1e-6)).clamp(max=1.0))
        for stepper in self.steppers:
            optimizer: Any = stepper.optimizer
            fused = kernels.ready_for_fusing(optimizer)
            if not isinstance(skip, bool) and kernels.skips_by_itself(optimizer):
                optimizer.found_inf = skip.float()  # It skips without a host sync.
                self._step(optimizer)
                del optimizer.found_inf
            elif not skip:
                self._step(optimizer)
            if fused:
                torch._C._increment_version(fused)  # As the other kernels do; a cache may go by it.
        if self._scales:
            self._probe.grad = torch.as_tensor(norm).to(self._probe, copy=True)
            self.scaler.unscale_(self._prober)
            self.scaler.update()
        return values

    def _rates(self) -> dict[str, float | Tensor]:
        rates: dict[str, float | Tensor] = {}
        for stepper in self.steppers:
            if (rate := stepper.optimizer.param_groups[0].get("lr")) is not None:
                rates[stepper.rate_key] = rate.clone() if isinstance(rate, Tensor) else rate
        return rates

    def _step(self, optimizer: Any) -> None:
        """An optimizer's kernels take many tensors at once, but only ones that are cut among the same ranks."""
        groups = optimizer.param_groups
        if self._is_mixed:
            optimizer.param_groups = [
                {**group, "params": part} for group in groups for part in _by_mesh(group["params"])
            ]
        try:
            kernels.step(optimizer)
        finally:
            optimizer.param_groups = groups

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def advance_schedules(self, *, score: float | None = None, **passed: int) -> None:
        """`passed` says how many of each interval have passed."""
        for stepper in self._scheduled:
            for _ in range(passed.get(stepper.interval or "", 0)):
                stepper.advance(score)


def _by_mesh(parameters: list[nn.Parameter]) -> list[list[nn.Parameter]]:
    parts: dict[Any, list[nn.Parameter]] = {}
    for each in parameters:
        parts.setdefault(getattr(each, "device_mesh", None), []).append(each)
    return list(parts.values())


def _multiply(parameters: list[Any], factor: float | Tensor) -> None:
    if (isinstance(factor, float) or factor.is_cpu) and factor == 1:
        return
    if gradients := [local(each.grad) for each in parameters if each.grad is not None]:
        torch._foreach_mul_(gradients, factor)
