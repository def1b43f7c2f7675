"""A scheduler's state as plain values.

torch's `state_dict` of a scheduler is all its attributes, so it may have other schedulers, functions and the
optimizer in it. Schedulers are saved by their own state. The rest is as the config builds it, and is left out.
"""

import dataclasses
import functools
import inspect
import logging
from typing import Any

from torch import nn

from onward.optim.wrappers import held_by, is_optimizer

_OBJECT = "_object_"  # The key of a held object's state.
_AS_BUILT = "_as_built_"  # In a list, the place of what is left out.


def save(holder: Any, outer: tuple[Any, ...] = ()) -> Any:
    """Its state as plain values. `outer` are the objects that hold it, which it may point back to."""
    return _plain(_state_of(holder), (*outer, holder))


def load(holder: Any, saved: Any) -> None:
    state = _revived(saved, _state_of(holder))
    if hasattr(holder, "load_state_dict"):
        holder.load_state_dict(state)
    else:
        vars(holder).update(state)


def has_parts_of(holder: Any, saved: Any) -> bool:
    """Whether it holds the objects that the saved one held. A scheduler may make one only when its turn comes."""
    return _places(saved) <= _places(save(holder))


def _places(state: Any, path: tuple[Any, ...] = ()) -> set[tuple[Any, ...]]:
    if type(state) not in (dict, list, tuple):
        return set()
    children = state.items() if type(state) is dict else enumerate(state)
    inner = {each for key, child in children for each in _places(child, (*path, key))}
    return inner | {path} if type(state) is dict and _OBJECT in state else inner


def schedulers_in(scheduler: Any) -> list[Any]:
    """The scheduler and those that it holds."""
    return held_by(scheduler, lambda each: _steps(each) and not is_optimizer(each))


def _steps(value: object) -> bool:
    return inspect.ismethod(getattr(value, "step", None)) and hasattr(value, "__dict__")


def _state_of(holder: Any) -> Any:
    return holder.state_dict() if hasattr(holder, "load_state_dict") else dict(vars(holder))


def _has_state(value: object) -> bool:
    holds = _steps(value) or hasattr(value, "load_state_dict") or callable(value) or dataclasses.is_dataclass(value)
    return holds and hasattr(value, "__dict__")


def _is_as_built(value: object, outer: tuple[Any, ...]) -> bool:
    if type(value) in (bool, int, float, str):  # Nearly all of it, so this comes first for speed.
        return False
    is_code = inspect.isroutine(value) or isinstance(value, type | functools.partial)
    if is_code or is_optimizer(value) or isinstance(value, nn.Module | logging.Logger):
        return True
    return any(value is each for each in outer) or (callable(value) and not _has_state(value))


def _plain(value: Any, outer: tuple[Any, ...]) -> Any:
    if _is_as_built(value, outer):
        return _AS_BUILT
    if type(value) is dict:
        return {key: _plain(each, outer) for key, each in value.items() if not _is_as_built(each, outer)}
    if type(value) in (list, tuple):
        return type(value)(_plain(each, outer) for each in value)
    return {_OBJECT: save(value, outer)} if _has_state(value) else value


def _revived(saved: Any, built: Any) -> Any:
    """What is saved, with what was left out of it. Held objects are loaded in place."""
    if isinstance(saved, str) and saved == _AS_BUILT:
        return built
    if type(saved) is dict and _OBJECT in saved:
        load(built, saved[_OBJECT])
        return built
    if type(saved) is dict:
        built = built if type(built) is dict else {}
        left_out = {key: each for key, each in built.items() if _is_as_built(each, ()) or _has_state(each)}
        return left_out | {key: _revived(each, built.get(key)) for key, each in saved.items()}
    if type(saved) in (list, tuple):
        parts = built if type(built) is type(saved) else ()
        return type(saved)(_revived(each, parts[at] if at < len(parts) else None) for at, each in enumerate(saved))
    return saved
