"""Short digests of tensors, batches and state, which are equal in two processes if the bits are."""

import dataclasses
import functools
import inspect
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from onward.shards import local

_PLAIN = (bool, int, float, str, bytes, type(None), np.generic)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_MOST_DEPTH = 12
_MOST_ITEMS = 1000
_MOST_BYTES = 1 << 24


def fingerprint(value: Any) -> str:
    digest = xxhash.xxh3_64()
    for piece in _pieces(value, 0):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, Tensor):
        value = local(value.detach())
        value = torch.cat([each.flatten() for each in value.unbind()]) if value.is_nested else value.to_dense()
        yield repr(value.shape).encode()
        flat = value.cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
        yield flat.view(torch.uint8).numpy()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, _PLAIN):
        yield repr(value).encode()
    elif depth < _MOST_DEPTH:
        for part in _parts(value):
            yield from _pieces(part, depth + 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple | deque | np.ndarray):
        return list(value)
    if isinstance(value, _GENERATORS):
        return [] if isinstance(value, random.SystemRandom) else [_state_of(value)]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [vars(value)] if hasattr(value, "__dict__") and not callable(value) else []


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def loose_state(holder: Any, name: str, depth: int = 0) -> dict[str, str]:
    """The small attributes of an object, or the variables that a function uses: where state might hide."""
    found = {}
    for key, value in _attributes(holder).items():
        path = f"{name}.{key}" if not inspect.isfunction(holder) else f"{key}, which {name} uses"
        if isinstance(value, _GENERATORS):
            found[f"the generator {path}"] = fingerprint(value)
        elif _is_small(value):
            found[path] = fingerprint(value)
        elif depth < 3 and not isinstance(value, type) and not inspect.ismodule(value) and not inspect.isroutine(value):
            found |= loose_state(value, f"{name}.{key}", depth + 1)
    return found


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
    if isinstance(holder, nn.Module):
        unsaved = {key: holder._buffers.get(key) for key in holder._non_persistent_buffers_set}
        return {key: value for key, value in own.items() if key not in _of_every_module()} | unsaved
    return own


@functools.cache
def _of_every_module() -> frozenset[str]:
    return frozenset(vars(nn.Module()))


def _is_small(value: Any, depth: int = 0) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return (
            getattr(value, "layout", torch.strided) == torch.strided
            and not getattr(value, "is_meta", False)
            and value.nbytes <= _MOST_BYTES
        )
    if isinstance(value, dict | list | tuple | deque) and depth < 2 and len(value) <= _MOST_ITEMS:
        return all(_is_small(each, depth + 1) for each in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, _PLAIN)
