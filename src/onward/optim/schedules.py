"""Schedules that are functions of the iteration. The trainer supplies `optimizer` and `max_iter`."""

import bisect
import itertools
import logging
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from onward.errors import ConfigError

logger = logging.getLogger(__name__)

_Method = Literal["linear", "constant"]


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ConfigError(f"the schedule's {complaint}; correct it under scheduler")


def _advise(holds: bool, complaint: str) -> None:
    if not holds:
        logger.warning("the schedule's %s", complaint)


def _share(ratio: float, max_iter: int) -> Fraction:
    return Fraction(str(ratio)) * max_iter  # In floats, 0.07 x 100 is more than 7.


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


class WarmupSchedule(LRScheduler):
    """A warm-up that leads into `_decayed`, which counts from iteration 0 and not from the warm-up's end."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        warmup_iter: int,
        warmup_ratio: float | None,
        factor: float,
        method: str,
    ) -> None:
        _require(max_iter >= 1, "max_iter must be at least 1")
        _require(method in ("linear", "constant"), f"warmup_method must be linear or constant, not {method!r}")
        _require(warmup_iter >= 0 and factor >= 0, "warmup_iter and warmup_factor must be at least 0")
        if warmup_ratio is not None:
            _require(0 <= warmup_ratio < 1, f"warmup_ratio must be at least 0 and less than 1, not {warmup_ratio}")
            _require(not warmup_iter, "warmup_iter and warmup_ratio say the same, so one must go")
            warmup_iter = math.ceil(_share(warmup_ratio, max_iter))
        _advise(warmup_iter < max_iter, f"warm-up of {warmup_iter} iterations outlasts the run; use warmup_ratio")
        self.max_iter, self.warmup_iter, self.warmup_factor, self.warmup_method = max_iter, warmup_iter, factor, method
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
    """Falls along a cosine to `alpha` times the base rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        *,
        alpha: float = 0.0,
        warmup_iter: int = 0,
        warmup_ratio: float | None = None,
        warmup_factor: float = 0.001,
        warmup_method: _Method = "linear",
    ) -> None:
        _require(alpha >= 0, "alpha must be at least 0")
        self.alpha = alpha
        super().__init__(optimizer, max_iter, warmup_iter, warmup_ratio, warmup_factor, warmup_method)

    def _decayed(self, base: float, iteration: int) -> float:
        cosine = _cosine(min(iteration / self.max_iter, 1))
        return base * (self.alpha + (1 - self.alpha) * cosine)


class WarmupCosineAnnealingLR(WarmupSchedule):
    """Falls along a cosine to the rate `eta_min`, and after `max_iter` rises again."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        *,
        eta_min: float = 0.0,
        warmup_iter: int = 0,
        warmup_ratio: float | None = None,
        warmup_factor: float = 0.001,
        warmup_method: _Method = "linear",
    ) -> None:
        _require(eta_min >= 0, "eta_min must be at least 0")
        self.eta_min = eta_min
        super().__init__(optimizer, max_iter, warmup_iter, warmup_ratio, warmup_factor, warmup_method)

    def _decayed(self, base: float, iteration: int) -> float:
        return self.eta_min + (base - self.eta_min) * _cosine(iteration / self.max_iter)


class WarmupStepLR(WarmupSchedule):
    """Is multiplied by `gamma` every `step_size` iterations."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        *,
        step_size: int,
        gamma: float = 0.1,
        warmup_iter: int = 0,
        warmup_ratio: float | None = None,
        warmup_factor: float = 0.001,
        warmup_method: _Method = "linear",
    ) -> None:
        _require(step_size >= 1 and gamma >= 0, "step_size must be at least 1, and gamma at least 0")
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, max_iter, warmup_iter, warmup_ratio, warmup_factor, warmup_method)

    def _decayed(self, base: float, iteration: int) -> float:
        return base * self.gamma ** (iteration // self.step_size)


class WarmupMultiStepLR(WarmupSchedule):
    """Is multiplied by `gamma` at each milestone: all iterations, or all shares of `max_iter`."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        *,
        milestones: Sequence[float],
        gamma: float = 0.1,
        warmup_iter: int = 0,
        warmup_ratio: float | None = None,
        warmup_factor: float = 0.001,
        warmup_method: _Method = "linear",
    ) -> None:
        numbers = isinstance(milestones, Sequence) and all(isinstance(each, int | float) for each in milestones)
        _require(numbers and gamma >= 0, "milestones must be a list of numbers, and gamma at least 0")
        shares, shown = all(0 <= each < 1 for each in milestones), list(milestones)
        _require(
            shares or all(each >= 0 and each % 1 == 0 for each in milestones),
            f"milestones {shown} must be all whole iterations, or all shares below 1",
        )
        _require(all(one < other for one, other in itertools.pairwise(milestones)), f"milestones {shown} must rise")
        self.milestones, self.gamma = [int(_share(each, max_iter) if shares else each) for each in milestones], gamma
        super().__init__(optimizer, max_iter, warmup_iter, warmup_ratio, warmup_factor, warmup_method)

    def _decayed(self, base: float, iteration: int) -> float:
        return base * self.gamma ** bisect.bisect_right(self.milestones, iteration)


class WarmupExponentialLR(WarmupSchedule):
    """Is multiplied by `gamma` in each iteration."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        *,
        gamma: float,
        warmup_iter: int = 0,
        warmup_ratio: float | None = None,
        warmup_factor: float = 0.001,
        warmup_method: _Method = "linear",
    ) -> None:
        _require(gamma >= 0, "gamma must be at least 0")
        self.gamma = gamma
        super().__init__(optimizer, max_iter, warmup_iter, warmup_ratio, warmup_factor, warmup_method)

    def _decayed(self, base: float, iteration: int) -> float:
        return base * self.gamma**iteration


class WarmupPolynomialLR(WarmupSchedule):
    """Falls along a polynomial to `end_learning_rate`. With `cycle` it does so again in each further `max_iter`."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        *,
        end_learning_rate: float = 1e-4,
        power: float = 1.0,
        cycle: bool = False,
        warmup_iter: int = 0,
        warmup_ratio: float | None = None,
        warmup_factor: float = 0.001,
        warmup_method: _Method = "linear",
    ) -> None:
        _require(end_learning_rate >= 0 and power >= 0, "end_learning_rate and power must be at least 0")
        falls = all(each.get("initial_lr", each["lr"]) >= end_learning_rate for each in optimizer.param_groups)
        _advise(falls, f"end_learning_rate of {end_learning_rate} is above the base rate, which so rises; lower it")
        self.end_learning_rate, self.power, self.cycle = end_learning_rate, power, cycle
        super().__init__(optimizer, max_iter, warmup_iter, warmup_ratio, warmup_factor, warmup_method)

    def _decayed(self, base: float, iteration: int) -> float:
        length = self.max_iter * (math.ceil(max(iteration, 1) / self.max_iter) if self.cycle else 1)
        left = math.pow(1 - min(iteration, length) / length, self.power)
        return self.end_learning_rate + (base - self.end_learning_rate) * left


class WarmupStableDecayLR(WarmupSchedule):
    """Stays at the base rate, and at the end falls to `alpha` times it. A run can be lengthened until then."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_iter: int,
        *,
        decay_iter: int | None = None,
        decay_ratio: float | None = None,
        decay_method: Literal["linear", "cosine", "sqrt"] = "linear",
        alpha: float = 0.0,
        warmup_iter: int = 0,
        warmup_ratio: float | None = None,
        warmup_factor: float = 0.001,
        warmup_method: _Method = "linear",
    ) -> None:
        _require(decay_iter is None or decay_ratio is None, "decay_iter and decay_ratio say the same, so one must go")
        _require(decay_ratio is None or 0 < decay_ratio <= 1, "decay_ratio must be greater than 0 and at most 1")
        _require(decay_method in ("linear", "cosine", "sqrt"), "decay_method must be linear, cosine or sqrt")
        self.decay_iter = math.ceil(_share(decay_ratio or 0.1, max_iter)) if decay_iter is None else decay_iter
        _require(self.decay_iter >= 1 and alpha >= 0, "decay_iter must be at least 1, and alpha at least 0")
        _advise(self.decay_iter <= max_iter, "decay is longer than the run, so it starts low; use decay_ratio")
        self.decay_method, self.alpha = decay_method, alpha
        super().__init__(optimizer, max_iter, warmup_iter, warmup_ratio, warmup_factor, warmup_method)

    def _decayed(self, base: float, iteration: int) -> float:
        progress = min(max((iteration - self.max_iter) / self.decay_iter + 1, 0), 1)
        left = {"linear": 1 - progress, "cosine": _cosine(progress), "sqrt": 1 - math.sqrt(progress)}[self.decay_method]
        return base * (self.alpha + (1 - self.alpha) * left)
