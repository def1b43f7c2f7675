"""A scheduler of any library as the trainer steps it, and its place in the run."""

import copy
import inspect
import warnings
from typing import Any, NamedTuple

from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward.optim import scheduler_state
from onward.optim.schedules import WarmupSchedule


class WithInterval(NamedTuple):
    """A scheduler whose builder knows how often it steps, so that `trainer.scheduler_interval` is not needed."""

    scheduler: Any
    interval: str


class Built(NamedTuple):
    """A scheduler as the config has built it. A checkpoint holds it as a list."""

    kind: str
    interval: str
    description: Any
    state: Any


class Schedule:
    """A scheduler of any library, with when it steps and how often it has."""

    def __init__(self, scheduler: Any, interval: str, description: Any) -> None:
        """`description` is the scheduler's part of the config, by which a change is seen."""
        self.scheduler, self.interval, self.description = scheduler, interval, description
        self.steps = 0
        self.scores: list[float] = []  # What a scheduler that watches a metric has been told.
        state = copy.deepcopy(scheduler_state.save(scheduler))
        self.built = Built(type(scheduler).__name__, interval, description, state)
        held = scheduler_state.schedulers_in(scheduler)
        self.plateaus = [each for each in held if isinstance(each, ReduceLROnPlateau)]
        arguments = inspect.signature(scheduler.step).parameters.values()
        needed = [each.name for each in arguments if each.default is each.empty and each.kind < each.VAR_POSITIONAL]
        offered = [each.name for each in arguments] if self.plateaus else needed
        self._score_name = next((name for name in offered if "metric" in name or "loss" in name), None)
        self._count_name = next((name for name in needed if name != self._score_name), None)
        self._counts_updates = hasattr(scheduler, "step_update") and interval == "iteration"

    @property
    def watches_metric(self) -> bool:
        return self._score_name is not None

    def advance(self, score: float | None = None) -> None:
        self.steps += 1
        if self._score_name is not None:
            assert score is not None
            self.scores.append(score)
        self._step(self.steps, score)

    def _step(self, count: int, score: float | None) -> None:
        """Step the scheduler once. timm's are told the count by one of two methods, and the other does nothing."""
        arguments = {self._count_name: count, self._score_name: score}
        self.scheduler.step(**{name: value for name, value in arguments.items() if name})
        if self._counts_updates:
            self.scheduler.step_update(count)

    def replay(self) -> None:
        """Take a scheduler that is as it was built to its place."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of|Seems like")
            if isinstance(self.scheduler, WarmupSchedule):
                self.scheduler.last_epoch, self.scheduler._step_count = self.steps - 1, self.steps
                self.scheduler.step()
            else:
                for count, score in enumerate(self.scores if self.watches_metric else [None] * self.steps, 1):
                    self._step(count, score)
