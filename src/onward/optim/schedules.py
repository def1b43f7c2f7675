"""Schedules that are functions of the iteration."""

import math
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.errors import ConfigError


class WarmupSchedule(LRScheduler):
    """A warm-up that leads into `decayed`, which counts from iteration 0 and not from the warm-up's end."""

    def __init__(self, optimizer: Optimizer, warmup_iter: int, warmup_factor: float, warmup_method: str) -> None:
        if warmup_method not in ("linear", "constant"):
            raise ConfigError(f"warmup_method must be linear or constant, not {warmup_method!r}")
        if warmup_iter < 0 or warmup_factor < 0:
            raise ConfigError("warmup_iter and warmup_factor must be at least 0")
        self.warmup_iter, self.warmup_factor, self.warmup_method = warmup_iter, warmup_factor, warmup_method
        super().__init__(optimizer)

    def _decayed(self, base: float, iteration: int) -> float:
        raise NotImplementedError

    def _rate(self, base: float, iteration: int) -> float:
        if iteration >= self.warmup_iter:
            return self._decayed(base, iteration)
        start = base * self.warmup_factor
        if self.warmup_method == "constant":
            return start
        return start + (self._decayed(base, self.warmup_iter) - start) * iteration / self.warmup_iter

    def get_lr(self) -> list[Any]:
        # A group that was added during the run follows the schedule too.
        bases = [group.setdefault("initial_lr", float(group["lr"])) for group in self.optimizer.param_groups]
        return [self._rate(float(base), self.last_epoch) for base in bases]


class WarmupCosineLR(WarmupSchedule):
    """Warm up, then fall along a cosine to `alpha` times the base rate at `max_iter`.

    The trainer gives `optimizer`, and `max_iter` unless the config does.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        *,
        warmup_iter: int = 0,
        warmup_factor: float = 0.001,
        warmup_method: Literal["linear", "constant"] = "linear",
        alpha: float = 0.0,
    ) -> None:
        if max_iter < 1 or alpha < 0:
            raise ConfigError("WarmupCosineLR needs a max_iter of at least 1 and an alpha of at least 0")
        self.max_iter, self.alpha = max_iter, alpha
        super().__init__(optimizer, warmup_iter, warmup_factor, warmup_method)

    def _decayed(self, base: float, iteration: int) -> float:
        cosine = (1 + math.cos(math.pi * min(iteration, self.max_iter) / self.max_iter)) / 2
        return base * (self.alpha + (1 - self.alpha) * cosine)
