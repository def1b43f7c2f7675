"""One optimizer with its scheduler, and how both come back under a config that may have changed.

A setting such as the rate has three values on resume: as it was built then, as it was saved, and as
it is built now. If the config has not changed it, the saved one holds, with all that schedulers and
callbacks did to it. Otherwise the new one applies, and the schedule is replayed from it.
"""

import copy
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from onward.errors import RefusedError
from onward.optim import optimizer_state, scheduler_state
from onward.optim.frozen import release
from onward.optim.kernels import choose_kernels, keep_kernels
from onward.optim.modes import with_modes
from onward.optim.optimizer_state import Names
from onward.optim.scheduling import Built, Schedule
from onward.optim.wrappers import keeping_aliases, optimizers_in
from onward.shards import is_sharded

_Settings = list[dict[str, Any]]  # Of each parameter group.
_RATES = ("lr", "initial_lr")
_SHAPE_STATE = ("amsgrad", "centered")  # Settings that need state of their own.
_ABSENT = object()


class Ranks(NamedTuple):
    """What an optimizer's state depends on in the layout."""

    replicas: int  # How many ranks have the whole model; 1 if it is split.
    staged: bool  # Whether it is split into the stages of a pipeline.
    gather: Callable[[str], list[str]]


class Stepper:
    """One optimizer with its schedule, and the saving and loading of both."""

    def __init__(
        self, name: str, optimizer: Any, parameters: dict[str, torch.nn.Parameter], rate_key: str, ranks: Ranks
    ) -> None:
        self.name, self.optimizer, self.rate_key = name, optimizer, rate_key
        self.schedule: Schedule | None = None
        self._parameters, self._ranks = parameters, ranks
        self._frozen = {name for name, each in parameters.items() if not each.requires_grad}
        self._rewind_optimizer()
        choose_kernels(optimizer)
        self._enter_train_mode()
        self._built = self._settings()
        self._scheduled = set(_RATES)  # The settings that belong to the schedule.
        for each in optimizers_in(optimizer):
            each._opt_called = True  # A skipped first update is no misuse.

    def _enter_train_mode(self) -> None:
        for each in with_modes(self.optimizer):
            each.train()

    def attach(self, scheduler: Any, interval: str, description: Any) -> Schedule:
        if (fresh := vars(self.optimizer).get("_onward_schedule")) and fresh[0] is scheduler:
            scheduler_state.load(scheduler, copy.deepcopy(fresh[1]))
        self.schedule = Schedule(scheduler, interval, description)
        self.optimizer._onward_schedule = (scheduler, self.schedule.built.state)
        self._note_scheduled()
        return self.schedule

    def _note_scheduled(self) -> None:
        """Learn which settings the scheduler changes. Call it while nothing else has changed any."""
        for built, now in zip(self._built, self._settings(), strict=False):
            self._scheduled |= {key for key, value in now.items() if not _same(value, built.get(key, _ABSENT))}

    @property
    def settings_as_built(self) -> _Settings:
        return self._built

    @property
    def interval(self) -> str | None:
        return None if self.schedule is None else self.schedule.interval

    @property
    def watches_metric(self) -> bool:
        return self.schedule is not None and self.schedule.watches_metric

    def _settings(self) -> _Settings:
        """A copy of each group's settings, without functions, which are as the config builds them."""
        return [
            {
                key: copy.deepcopy(value)
                for key, value in group.items()
                if key not in ("params", "param_names") and not callable(value)
            }
            for group in self.optimizer.param_groups
        ]

    def close(self) -> None:
        """Note what training did to the settings, in case the optimizer is ready-made and comes again."""
        self.optimizer._onward_settings = (self._built, self._settings())
        vars(self.optimizer).pop("add_param_group", None)

    def _rewind_optimizer(self) -> None:
        built, left = vars(self.optimizer).get("_onward_settings", ([], []))
        for group, first, last in zip(self.optimizer.param_groups, built, left, strict=False):
            for key in last:
                if key in group and _same(group[key], last[key]):  # Otherwise the user has set it since.
                    if key in first:
                        group[key] = copy.deepcopy(first[key])
                    else:
                        del group[key]

    def _names(self) -> Names:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        try:
            return [[names[id(each)] for each in group["params"]] for group in self.optimizer.param_groups]
        except KeyError:
            raise RefusedError(
                f"the optimizer {self.name!r} has a parameter that is not the model's, so it would not be saved; "
                "make the optimizer a LazyCall, and every parameter that it trains a part of the model"
            ) from None

    def state_dict(self) -> dict[str, Any]:
        """The state of the optimizer and its schedule, by parameter name. It is a collective."""
        names, schedule = self._names(), self.schedule
        state = optimizer_state.save(self.optimizer, names)
        if any(self._ranks.staged or is_sharded(each) for each in optimizer_state.unnamed_tensors(state)):
            raise RefusedError(
                f"{type(self.optimizer).__name__}.state_dict has tensors outside torch's `state`, which Onward cannot "
                "share out among the parts of a split model; choose another optimizer, or train without splitting it"
            )
        if self._ranks.replicas > 1 and optimizer_state.may_differ_by_rank(self.optimizer):
            fingerprints = self._ranks.gather(optimizer_state.fingerprint(state))
            state["ranks"] = self._ranks.replicas if len(set(fingerprints)) > 1 else None  # Each saves its own.
        return {
            "type": type(self.optimizer).__name__,
            **state,
            "groups": names,
            "settings": self._settings(),
            "built": self._built,
            "schedule": scheduler_state.save(schedule.scheduler) if schedule else None,
            "built_schedule": list(schedule.built) if schedule else None,
            "steps": schedule.steps if schedule else 0,
            "scores": schedule.scores if schedule else [],
        }

    def misfit(self, saved: dict[str, Any], left_out: Collection[str] = ()) -> str | None:
        """Why the saved state would be of no use to this optimizer. `left_out` are the weights that start anew."""
        if saved["type"] != type(self.optimizer).__name__:
            return f"the optimizer {self.name!r} was {saved['type']} and is now {type(self.optimizer).__name__}"
        for key in _SHAPE_STATE if saved["state"] else ():
            if any(each.get(key) for each in self._built) and not any(each.get(key) for each in saved["built"]):
                return f"the optimizer {self.name!r} had no {key}, and has now"
        if saved.get("ranks") not in (None, self._ranks.replicas):
            return (
                f"the optimizer {self.name!r} had other state on each of {saved['ranks']} ranks, and they have changed"
            )
        if optimizer_state.is_positional(saved):
            names = [name for group in saved["groups"] for name in group]
            if self._is_regrouped(saved, list) or any(name in left_out for name in names):
                return f"the optimizer {self.name!r} keeps its state by position, and its parameters have changed"
        return None

    def load_schedule(self, saved: dict[str, Any] | None, steps: int) -> None:
        """Load only the place in the schedule, for an optimizer that starts anew."""
        if self.schedule is not None:
            _place(self.schedule, saved, steps)
            self.schedule.replay()

    def load_state_dict(self, saved: dict[str, Any], steps: int | None) -> None:
        """Load the optimizer and its schedule. Without `steps`, the schedule starts anew."""
        regrouped, count = self._is_regrouped(saved), len(saved["built"])
        if regrouped:
            sources = self._overlapping_groups(saved["groups"][:count])
        else:
            self._add_groups(saved)
            sources = [*range(count), *[None] * (len(self._built) - count), *range(count, len(saved["groups"]))]
        if optimizer_state.is_positional(saved):
            absent = self._frozen.difference(*saved["groups"])
            release(self.optimizer, {self._parameters[name] for name in absent})
        keep_kernels(self.optimizer, saved["settings"])
        rescheduled = steps is None or regrouped or self._is_rescheduled(saved)
        if self.schedule is not None and steps is not None:
            _place(self.schedule, saved, steps)
            # The saved state may lack a group, or hold a scheduler that this one has yet to make.
            is_unchanged = not rescheduled and len(self._built) == count
            if is_unchanged and scheduler_state.has_parts_of(self.schedule.scheduler, saved["schedule"]):
                scheduler_state.load(self.schedule.scheduler, saved["schedule"])
            else:
                self.schedule.replay()
            self._note_scheduled()
        self._restore_settings(saved, sources, skip=self._scheduled if rescheduled else ())
        optimizer_state.load(self.optimizer, self._names(), saved)
        self._enter_train_mode()  # A callback may have called `eval()` before the save.

    def _is_regrouped(self, saved: dict[str, Any], kind: type = set) -> bool:
        """Whether the groups have other members now. Frozen ones do not count, nor last groups of only those."""
        count = len(saved["built"])
        now, then = (
            [kind(name for name in each if name not in self._frozen) for each in groups]
            for groups in (self._names()[: len(self._built)], saved["groups"][:count])
        )
        return now[:count] != then or any(now[count:])

    def _overlapping_groups(self, saved: Names) -> list[int | None]:
        """The index, for each group, of the saved one that had most of its parameters."""
        shares = [[len(set(now) & set(then)) for then in saved] for now in self._names()[: len(self._built)]]
        return [each.index(max(each)) if any(each) else None for each in shares]

    def _add_groups(self, saved: dict[str, Any]) -> None:
        """Add again the groups that were added during the run."""
        known = len(saved["built"]) + len(self.optimizer.param_groups) - len(self._built)
        for names, settings in zip(saved["groups"][known:], saved["settings"][known:], strict=True):
            parameters = [self._parameters[name] for name in names if name in self._parameters]
            self.optimizer.add_param_group({"params": parameters, **settings})

    def _is_rescheduled(self, saved: dict[str, Any]) -> bool:
        rates = zip(self._built, saved["built"], strict=False)
        if any(not _same(now.get(key), then.get(key)) for now, then in rates for key in _RATES):
            return True
        if self.schedule is None or saved["built_schedule"] is None:
            return (self.schedule is None) != (saved["built_schedule"] is None)
        (*now, state), (*then, saved_state) = self.schedule.built, saved["built_schedule"]
        return not _same(now, then) or not _same(_as_far_as(saved_state, state), saved_state)

    def _restore_settings(self, saved: dict[str, Any], sources: list[int | None], skip: Collection[str]) -> None:
        """Load the settings that the config has not changed. `sources` has the index of each group's saved one."""
        for index, (group, source) in enumerate(zip(self.optimizer.param_groups, sources, strict=False)):
            if source is None:
                continue
            if index >= len(self._built):  # Added during the run, so the config says nothing about it.
                group.update({key: value for key, value in saved["settings"][source].items() if key not in skip})
                continue
            now, then = self._built[index], saved["built"][source]
            for key, value in saved["settings"][source].items():
                if key not in skip and _same(now.get(key, _ABSENT), then.get(key, _ABSENT)):
                    group[key] = value


def _place(schedule: Schedule, saved: dict[str, Any] | None, steps: int) -> None:
    """Set its count of steps to the saved one, or to `steps` if the run did not have this scheduler until now."""
    schedule.steps, schedule.scores = steps, saved["scores"] if saved else []
    if saved and saved["built_schedule"] is not None and Built(*saved["built_schedule"]).interval == schedule.interval:
        schedule.steps = saved["steps"]


def _as_far_as(saved: Any, state: Any) -> Any:
    """A scheduler's state without the keys, and the groups at the end of its lists, that the saved one lacks."""
    if type(saved) is dict and type(state) is dict:
        return {key: _as_far_as(saved[key], each) for key, each in state.items() if key in saved}
    if type(saved) is list and type(state) is list:
        return list(map(_as_far_as, saved, state))
    return state


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_same(value, other[key]) for key, value in one.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    if hasattr(one, "tolist") or hasattr(other, "tolist"):
        return _same(*(each.tolist() if hasattr(each, "tolist") else each for each in (one, other)))
    return bool(one == other or (one != one and other != other))


def rebind(optimizer: Any, before: dict[str, torch.nn.Parameter], now: dict[str, torch.nn.Parameter]) -> None:
    """Point a ready-made optimizer at the parameters that have replaced its own, by name."""
    names = {parameter: name for name, parameter in before.items()}
    has_state = any(getattr(each, "state", None) for each in optimizers_in(optimizer))
    for group in optimizer.param_groups:
        current = [now.get(names[each]) if each in names else each for each in group["params"]]
        if has_state and any(new is not old for new, old in zip(current, group["params"], strict=True)):
            raise RefusedError("the ready-made optimizer has state for parameters that are now cut up; give a LazyCall")
        group["params"] = [each for each in current if each is not None]
        group.pop("param_names", None)
    if any(map(_has_state_elsewhere, optimizers_in(optimizer))):
        with keeping_aliases(optimizer):
            optimizer.load_state_dict(optimizer.state_dict())  # This moves it.


def _has_state_elsewhere(optimizer: Any) -> bool:
    """Whether it has state from before the model moved to its device."""
    return any(
        isinstance(each, torch.Tensor) and each.ndim and each.device != parameter.device
        for parameter, state in getattr(optimizer, "state", {}).items()
        if isinstance(parameter, torch.Tensor) and isinstance(state, dict)
        for each in state.values()
    )
