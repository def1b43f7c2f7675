"""Counting a job's FLOPs from the shapes that one real micro-batch shows to torch's profiler.

The profiler only watches. A dispatch mode, as torch's own counter uses, makes some operators and all
compiled code take another path, which would change the run's bits; a pass of its own would call the
user's step once too often.
"""

import logging
import math
import os
from typing import Any

import torch
from torch.autograd import profiler

from onward.train.pulse import Pulse

logger = logging.getLogger(__name__)

_MOST_TRIES = 3
_FIRST_MATRIX = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "addmm": 1, "baddbmm": 1, "addbmm": 1, "_addmm_activation": 1}


class FlopCounter:
    def __init__(self, pulse: Pulse) -> None:
        self._pulse = pulse
        self._compilations: int | None = None  # When the profiler started, while it runs.
        self._samples = self._tries = 0
        self.wanted, self._warm = True, False

    def start(self, samples: int) -> None:
        """Before the forward pass of a micro-batch."""
        warm, self._warm = self._warm, True  # The first pass is the one that compiles.
        if self.wanted and warm and samples and not _user_profiles():
            quiet = "KINETO_LOG_LEVEL" not in os.environ  # Or it prints a line at each start and stop.
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")
            try:
                _watch_operators()
                self._samples, self._compilations = samples, self._pulse.compilations
            except Exception:
                logger.debug("cannot count FLOPs", exc_info=True)
                self.wanted = False
            finally:
                if quiet:
                    del os.environ["KINETO_LOG_LEVEL"]

    def stop(self) -> float | None:
        """After its backward pass. Returns the FLOPs of a sample, if they have just been counted."""
        before, self._compilations = self._compilations, None
        if before is None:
            return None
        self._tries, self.wanted = self._tries + 1, False
        try:
            events = torch._C._autograd._disable_profiler().events()
            if self._pulse.compilations != before:  # A compilation traces operators too.
                self.wanted = self._tries < _MOST_TRIES
                return None
            return _total(events) / self._samples or None
        except Exception:
            logger.debug("cannot count FLOPs", exc_info=True)
            return None


def _watch_operators() -> None:
    """And nothing else: a collective ends its record on another thread, which may write to a profile that is gone."""
    config, activities = profiler.profile(record_shapes=True).config(), {torch.profiler.ProfilerActivity.CPU}
    autograd: Any = torch._C._autograd
    autograd._prepare_profiler(config, activities)
    autograd._enable_profiler(config, activities, {torch._C._profiler.RecordScope.FUNCTION})


def _user_profiles() -> bool:
    """A process has one profiler, and one with a schedule owns it also while it waits or warms up."""
    return torch._C._autograd._profiler_enabled() or bool(profiler.KinetoStepTracker._step_dict)


def _total(events: list[Any]) -> float:
    total, counted_until = 0.0, dict[int, int]()
    for event in sorted(events, key=lambda event: (event.start_ns(), -event.duration_ns())):
        thread, name = event.start_thread_id(), event.name()
        outermost = name.startswith("aten::") and event.start_ns() >= counted_until.get(thread, 0)
        if outermost and (flops := _flops(name.removeprefix("aten::"), event)):
            total += flops
            counted_until[thread] = event.start_ns() + event.duration_ns()
    return total


def _flops(operator: str, event: Any) -> float:
    """Of matrix products, convolutions and attention: two for each multiplication."""
    if operator in _FIRST_MATRIX:
        left, right = event.shapes()[_FIRST_MATRIX[operator] :][:2]
        return float(2 * math.prod(left) * right[-1])
    if operator == "convolution":
        (batch, _, *sizes), weight = event.shapes()[:2]
        stride, padding, dilation, transposed = event.concrete_inputs()[3:7]
        if not transposed:
            steps = (each * len(sizes) if len(each) == 1 else each for each in (stride, padding, dilation))
            sizes = [
                (size + 2 * pad - spread * (kernel - 1) - 1) // step + 1
                for size, kernel, step, pad, spread in zip(sizes, weight[2:], *steps, strict=True)
            ]
        return float(2 * batch * math.prod(sizes) * math.prod(weight))
    if operator == "convolution_backward":
        output, given, weight = event.shapes()[:3]
        transposed, _, _, wanted = event.concrete_inputs()[7:11]
        batch, _, *sizes = given if transposed else output
        return float(2 * batch * math.prod(sizes) * math.prod(weight) * sum(wanted[:2]))
    if operator.startswith("_scaled_dot_product_") and "math" not in operator:
        backward = operator.endswith("_backward")
        query, key, value = event.shapes()[backward:][:3]
        return float(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]) * (1 + backward))
    return 0.0
