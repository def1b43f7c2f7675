"""The tensors that layers can get at without being given them: through attributes, classes and globals."""

import inspect
import itertools
import sys
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn

_LIBRARIES = sys.stdlib_module_names | {"numpy", "onward", "torch"}  # Their code keeps no activations.
_TORCHS_OWN = frozenset(vars(nn.Module()))
_MOST_OBJECTS, _MOST_ITEMS = 100_000, 1000


def tensors_in_reach(modules: Iterable[nn.Module], shut: Collection[nn.Module]) -> dict[int, Tensor]:
    """By `id`, the nearest first. It looks into no module that is `shut`."""
    seen: dict[int, Any] = {id(each): each for each in shut}
    todo = deque[Any](modules)
    while todo and len(seen) < _MOST_OBJECTS:
        if id(value := todo.popleft()) not in seen:
            seen[id(value)] = value
            todo.extend(_held_by(value))
    return {key: each for key, each in seen.items() if isinstance(each, Tensor)}


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple | deque):
        return itertools.islice(reversed(value.values() if isinstance(value, dict) else value), _MOST_ITEMS)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if inspect.isfunction(value):
        return [getattr(value, "__wrapped__", None), *([] if _is_librarys(value) else _used_by(value))]
    if isinstance(value, type):
        return [each for cls in value.__mro__ if not _is_librarys(cls) for each in vars(cls).values()]
    is_machinery = type(value).__module__.startswith(("onward.", "torch.")) and not isinstance(value, nn.Module)
    if is_machinery or isinstance(value, Tensor) or inspect.ismodule(value):
        return []
    attributes = getattr(value, "__dict__", {})
    own = attributes.keys() - _TORCHS_OWN if isinstance(value, nn.Module) else attributes
    return [type(value), *(attributes[key] for key in own)]


def _used_by(function: Any) -> list[Any]:
    """Its globals and its closure, and what it names in a Python module that it uses."""
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # A variable of its closure has no value yet.
        return []
    used = [*variables.globals.values(), *variables.nonlocals.values()]
    imported = [vars(each) for each in used if inspect.ismodule(each)]
    return [*used, *(each.get(name) for each in imported for name in function.__code__.co_names)]


def _is_librarys(code: Any) -> bool:
    return str(code.__module__).partition(".")[0] in _LIBRARIES
