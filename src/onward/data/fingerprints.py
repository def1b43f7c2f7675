"""Short digests of tensors, batches and state, which are equal in two processes if the bits are."""

import dataclasses
import random
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from onward.shards import local

PLAIN = (bool, int, float, str, bytes, type(None), np.generic)
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_MOST_DEPTH = 12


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
    elif isinstance(value, PLAIN):
        yield repr(value).encode()
    elif depth < _MOST_DEPTH:
        for part in _parts(value):
            yield from _pieces(part, depth + 1)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple | deque | np.ndarray):
        return list(value)
    if isinstance(value, GENERATORS):
        return [] if isinstance(value, random.SystemRandom) else [_state_of(value)]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return [vars(value)] if hasattr(value, "__dict__") and not callable(value) else []


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
