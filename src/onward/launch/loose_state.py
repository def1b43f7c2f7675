"""Finding state that no checkpoint holds, among the attributes of the user's objects."""

import contextlib
import functools
import inspect
import itertools
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from onward.attempt.script.kept import Kept
from onward.attempt.script.stateful import unwrapped
from onward.data.fingerprints import GENERATORS, PLAIN, fingerprint
from onward.parallel.layers import TORCHS_OWN

_MOST_ITEMS = 1000
_MOST_BYTES = 1 << 24
_MACHINERY = ("onward.train.", "onward.integrations.")  # Of what these hold, only Lightning's data is the user's.


def loose_state(holder: Any, name: str, depth: int = 0) -> dict[str, str]:
    """The small attributes of an object, or the variables that a function uses: where state might hide."""
    found = {}
    for key, value in _attributes(holder).items():
        path = f"{name}.{key}" if not inspect.isfunction(holder) else f"{key}, which {name} uses"
        if isinstance(value, GENERATORS):
            found[f"the generator {path}"] = fingerprint(value)
        elif _is_small(value):
            found[path] = fingerprint(value)
        elif depth < 3 and not isinstance(value, type) and not inspect.ismodule(value) and not inspect.isroutine(value):
            found |= loose_state(value, f"{name}.{key}", depth + 1)
    return found


def loose_variables(variables: dict[str, Any], kept: Kept) -> dict[str, str]:
    """A script's variables that it does not keep, and the attributes of kept modules that no checkpoint holds."""
    is_saved, found = {id(each) for each in (kept.state, *kept.things().values())}, {}
    is_saved |= {id(part) for module in kept.modules().values() for part in module.modules()}
    for name, value in variables.items():
        is_code = isinstance(value, type) or inspect.ismodule(value) or inspect.isroutine(value)
        is_onwards = type(value).__module__.startswith("onward.")
        if name.startswith("__") or is_code or is_onwards or (id(value) in is_saved and not isinstance(value, PLAIN)):
            continue
        if isinstance(value, GENERATORS) or _is_small(value):
            found[name] = fingerprint(value)
        elif hasattr(value, "state_dict") and not isinstance(value, DataLoader):
            with contextlib.suppress(Exception):  # It may have none to give just now.
                found[name] = fingerprint(value.state_dict())
        elif isinstance(value, dict | list | deque | set | Tensor | np.ndarray):
            found[name] = fingerprint(value)
        elif id(getattr(value, "__dict__", None)) not in is_saved:
            found |= loose_state(value, name, depth=1)
    for path, module in kept.modules().items():
        for inner, each in unwrapped(module).named_modules():
            found |= loose_state(each, f"{path}.{inner}".rstrip("."))
    return found


def loose_schedulers(variables: dict[str, Any], kept: Kept) -> list[str]:
    """The names of a script's schedulers that it keeps neither by themselves nor within another, as `SequentialLR`."""
    reached = list(kept.things().values())
    for _ in range(4):
        holders = (each for each in reached if not isinstance(each, nn.Module | Optimizer))
        parts = (each if isinstance(each, list | tuple) else getattr(each, "__dict__", {}).values() for each in holders)
        reached = list({id(each): each for each in itertools.chain(reached, *parts)}.values())
    saved = set(map(id, reached))
    return [name for name, each in variables.items() if isinstance(each, LRScheduler) and id(each) not in saved]


def _attributes(holder: Any) -> dict[str, Any]:
    if isinstance(holder, functools.partial):
        return {**_attributes(holder.func), **holder.keywords}
    if inspect.isfunction(holder):
        try:
            variables = inspect.getclosurevars(holder)
        except ValueError:
            return {}
        return {**variables.globals, **variables.nonlocals}
    own = dict(getattr(holder, "__dict__", {}))
    if type(holder).__module__.startswith(_MACHINERY):
        return {key: value for key, value in own.items() if key == "datamodule"}
    if isinstance(holder, nn.Module):
        unsaved = {key: holder._buffers.get(key) for key in holder._non_persistent_buffers_set}
        return {key: value for key, value in own.items() if key not in TORCHS_OWN} | unsaved
    return own


def _is_small(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return (
            getattr(value, "layout", torch.strided) == torch.strided
            and not getattr(value, "is_meta", False)
            and value.nbytes <= _MOST_BYTES
        )
    if isinstance(value, dict | list | tuple | deque) and depth < 2 and len(value) <= _MOST_ITEMS:
        return all(_is_small(each, depth + 1) for each in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, PLAIN)
