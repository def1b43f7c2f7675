"""One optimizer with its scheduler, and how both come back under a config that may have changed.

A setting such as the rate has three values on resume: as it was built then, as it was saved, and as
it is built now. If the config has not changed it, the saved one holds, with all that schedulers and
callbacks did to it. Otherwise the new one applies, and the schedule is replayed from it.
"""

import copy
import warnings
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward.errors import RefusedError
from onward.optim.kernels import choose_kernels, keep_kernels
from onward.optim.schedules import WarmupSchedule

_Settings = list[dict[str, Any]]  # Of each parameter group.
_RATES = ("lr", "initial_lr")
_SHAPE_STATE = ("amsgrad", "centered")  # Settings that need state of their own.
_ABSENT = object()


class Stepper:
    def __init__(
        self, name: str, optimizer: Optimizer, parameters: dict[str, torch.nn.Parameter], rate_key: str
    ) -> None:
        self.name, self.optimizer, self.rate_key = name, optimizer, rate_key
        self.scheduler: Any = None
        self.interval: str | None = None
        self._parameters = parameters
        self._rewind_optimizer()
        choose_kernels(optimizer)
        self._built = self._settings()
        self._built_schedule: Any = None
        self._steps = 0
        self._scores: list[float] = []  # What a scheduler that watches a metric has been told.
        optimizer._opt_called = True  # type: ignore[attr-defined]  # A skipped first update is no misuse.

    def attach(self, scheduler: Any, interval: str, description: Any) -> None:
        """`description` is the scheduler's part of the config, by which a change is seen."""
        self.scheduler, self.interval = scheduler, interval
        if (fresh := getattr(self.optimizer, "_onward_schedule", None)) and fresh[0] is scheduler:
            scheduler.load_state_dict(copy.deepcopy(fresh[1]))
        state = copy.deepcopy(self._scheduler_state())
        self.optimizer._onward_schedule = (scheduler, state)  # type: ignore[attr-defined]
        self._built_schedule = [type(scheduler).__name__, interval, description, state]

    @property
    def watches_metric(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau)

    def advance(self, score: float | None = None) -> None:
        self._steps += 1
        if self.watches_metric:
            assert score is not None
            self._scores.append(score)
            self.scheduler.step(score)
        else:
            self.scheduler.step()

    def _settings(self) -> _Settings:
        groups = self.optimizer.param_groups
        return copy.deepcopy(
            [{key: each[key] for key in each if key not in ("params", "param_names")} for each in groups]
        )

    def _scheduler_state(self) -> dict[str, Any]:
        state = self.scheduler.state_dict()
        return {key: value for key, value in state.items() if not callable(value) and not key.endswith("_ref")}

    def close(self) -> None:
        """Note what training did to the settings, in case the optimizer is ready-made and comes again."""
        self.optimizer._onward_settings = (self._built, self._settings())  # type: ignore[attr-defined]

    def _rewind_optimizer(self) -> None:
        built, left = getattr(self.optimizer, "_onward_settings", ([], []))
        for group, first, last in zip(self.optimizer.param_groups, built, left, strict=False):
            for key in last:
                if key in group and _same(group[key], last[key]):  # Otherwise the user has set it since.
                    group.update({key: copy.deepcopy(first[key])}) if key in first else group.pop(key)

    def _names(self) -> list[list[str]]:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        try:
            return [[names[id(each)] for each in group["params"]] for group in self.optimizer.param_groups]
        except KeyError:
            raise RefusedError(
                f"the optimizer {self.name!r} has a parameter that is not the model's, so it would not be saved; "
                "make the optimizer a LazyCall, and every parameter that it trains a part of the model"
            ) from None

    def state_dict(self) -> dict[str, Any]:
        groups = self._names()
        names = dict(enumerate(name for group in groups for name in group))
        state = self.optimizer.state_dict()
        return {
            "type": type(self.optimizer).__name__,
            "state": {names[key]: value for key, value in state["state"].items() if key in names},
            "loose": {key: value for key, value in state["state"].items() if key not in names},
            "other": {key: value for key, value in state.items() if key not in ("state", "param_groups")},
            "groups": groups,
            "settings": self._settings(),
            "built": self._built,
            "schedule": None if self.scheduler is None else self._scheduler_state(),
            "built_schedule": self._built_schedule,
            "steps": self._steps,
            "scores": self._scores,
        }

    def misfit(self, saved: dict[str, Any]) -> str | None:
        """Why the saved state would be of no use to this optimizer."""
        if saved["type"] != type(self.optimizer).__name__:
            return f"the optimizer {self.name!r} was {saved['type']} and is now {type(self.optimizer).__name__}"
        for key in _SHAPE_STATE if saved["state"] else ():
            if any(each.get(key) for each in self._built) and not any(each.get(key) for each in saved["built"]):
                return f"the optimizer {self.name!r} had no {key}, and has now"
        return None

    def load_schedule(self, saved: dict[str, Any] | None, steps: int) -> None:
        """Only the place in the schedule, for an optimizer that starts anew."""
        self._place(saved, steps)
        if self.scheduler is not None:
            self._replay()

    def _place(self, saved: dict[str, Any] | None, steps: int) -> None:
        """`steps` is how often a scheduler that the run did not have until now would have stepped."""
        self._steps, self._scores = steps, saved["scores"] if saved else []
        if saved and saved["built_schedule"] is not None and saved["built_schedule"][1] == self.interval:
            self._steps = saved["steps"]

    def load_state_dict(self, saved: dict[str, Any], steps: int | None) -> None:
        """Without `steps`, the schedule starts anew."""
        count = len(saved["built"])
        now, then = (list(map(set, groups[:count])) for groups in (self._names(), saved["groups"]))
        regrouped = len(self._built) != count or now != then
        if not regrouped:
            known = len(self.optimizer.param_groups)
            for names, settings in zip(saved["groups"][known:], saved["settings"][known:], strict=True):
                parameters = [self._parameters[name] for name in names if name in self._parameters]
                self.optimizer.add_param_group({"params": parameters, **settings})
        keep_kernels(self.optimizer, saved["settings"])
        self._load_tensors(saved)
        if steps is None:
            return
        self._place(saved, steps)
        rescheduled = regrouped or not _same(self._built_schedule, saved["built_schedule"])
        rescheduled |= any(
            not _same(now.get(key), then.get(key))
            for now, then in zip(self._built, saved["built"], strict=False)
            for key in _RATES
        )
        if not regrouped:
            self._restore_settings(saved, skip=_RATES if rescheduled else ())
        if self.scheduler is not None:
            self._replay() if rescheduled else self.scheduler.load_state_dict(saved["schedule"])

    def _load_tensors(self, saved: dict[str, Any]) -> None:
        names = [name for group in self._names() for name in group]
        state = {index: saved["state"][name] for index, name in enumerate(names) if name in saved["state"]}
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({**saved["other"], "state": state | saved["loose"], "param_groups": groups})
        for index, values in state.items():  # torch has cast them to their parameter's dtype.
            loaded = self.optimizer.state[parameter := self._parameters[names[index]]]
            for key, value in values.items():
                if isinstance(value, torch.Tensor) and loaded[key].dtype != value.dtype:
                    loaded[key] = value.to(loaded[key].device)
                elif isinstance(value, torch.Tensor) and value.ndim == 4 and value.shape == parameter.shape:
                    loaded[key] = torch.empty_like(parameter).copy_(value)  # As an optimizer would have made it.
                elif isinstance(value, str):  # And has taken text for a list.
                    loaded[key] = value

    def _restore_settings(self, saved: dict[str, Any], skip: tuple[str, ...]) -> None:
        for index, (group, settings) in enumerate(zip(self.optimizer.param_groups, saved["settings"], strict=False)):
            if index >= len(self._built):  # Added during the run, so the config says nothing about it.
                group.update(settings)
                continue
            now, then = self._built[index], saved["built"][index]
            for key, value in settings.items():
                if key not in skip and _same(now.get(key, _ABSENT), then.get(key, _ABSENT)):
                    group[key] = value

    def _replay(self) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of|Seems like")
            if isinstance(self.scheduler, WarmupSchedule):
                self.scheduler.last_epoch = self._steps - 1
                self.scheduler.step()
            elif self.watches_metric:
                for score in self._scores:
                    self.scheduler.step(score)
            else:
                for _ in range(self._steps):
                    self.scheduler.step()


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if hasattr(one, "tolist") and hasattr(other, "tolist"):
        return _same(one.tolist(), other.tolist())
    return bool(one == other or (one != one and other != other))


def rebind(optimizer: Optimizer, before: dict[str, torch.nn.Parameter], now: dict[str, torch.nn.Parameter]) -> None:
    """Point a ready-made optimizer at the parameters that have replaced its own, by name."""
    names = {parameter: name for name, parameter in before.items()}
    for group in optimizer.param_groups:
        current = [now.get(names[each]) if each in names else each for each in group["params"]]
        if optimizer.state and any(new is not old for new, old in zip(current, group["params"], strict=True)):
            raise RefusedError("the ready-made optimizer has state for parameters that are now cut up; give a LazyCall")
        group["params"] = [each for each in current if each is not None]
        group.pop("param_names", None)
    _follow_parameters(optimizer)


def _follow_parameters(optimizer: Optimizer) -> None:
    """It may have state from before the model moved to its device. Loading it moves it too."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, torch.Tensor) and isinstance(state, dict):
            moments = (each for each in state.values() if isinstance(each, torch.Tensor) and each.ndim)
            if any(each.device != parameter.device for each in moments):
                optimizer.load_state_dict(optimizer.state_dict())
                return
