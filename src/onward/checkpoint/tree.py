"""State as JSON plus named tensors, so that a checkpoint needs no pickle.

What JSON lacks is written as `{"$": kind, "value": ...}`.
"""

import math
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from onward.shards import local

FROM_DEVICE = "_onward_from_device"  # Marks a tensor on the CPU that stands for one on a device.

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}


class UnsavableError(Exception):
    """Names a value that cannot be stored, and where it is."""


class Flattener:
    """Collects the tensors of all that it encodes. Tied tensors are stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._keys: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUSMm":
            data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            kind = "array" if isinstance(value, np.ndarray) else "scalar"
            return _tagged(kind, [value.dtype.str, list(value.shape), self._key(data, path)])
        if isinstance(value, float) and not math.isfinite(value):
            return _tagged("float", str(value))
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self.encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return _tagged("deque", [items, value.maxlen])
            kind = next((name for name, cls in _COLLECTIONS.items() if isinstance(value, cls)), "")
            return _tagged(kind, items) if kind else items
        return self._rarity(value, path)

    def _mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        kind = next((name for name, cls in _MAPPINGS.items() if isinstance(value, cls)), "dict")
        pairs = [[self.encode(key, path), self.encode(each, f"{path}/{key}")] for key, each in value.items()]
        if kind == "dict" and all(isinstance(key, str) and key != "$" for key in value):
            return dict(pairs)
        return _tagged(kind, pairs)

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise UnsavableError(f"{path} has no values yet")
        if tensor.is_sparse:
            parts = (tensor._indices(), tensor._values(), tuple(tensor.shape), tensor.is_coalesced())
            return _tagged("sparse", self.encode(parts, path))
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise UnsavableError(f"{path} is a quantized, nested or compressed tensor")
        return _tagged(
            "device tensor" if getattr(tensor, FROM_DEVICE, not tensor.is_cpu) else "tensor",
            self._key(tensor.detach(), path),
        )

    def _key(self, tensor: torch.Tensor, path: str) -> str:
        address = local(tensor).data_ptr()
        place = (tensor.device, address, tensor.dtype, tensor.shape, tensor.stride())
        if not address or place not in self._keys:
            while path in self.tensors:
                path += "'"
            self._keys[place], self.tensors[path] = path, tensor
        return self._keys[place]

    def _rarity(self, value: Any, path: str) -> Any:
        if isinstance(value, bytes | bytearray):
            return _tagged("bytes", value.hex())
        if isinstance(value, complex):
            return _tagged("complex", repr(value))
        if isinstance(value, PurePath):
            return _tagged("path", str(value))
        if isinstance(value, torch.dtype | torch.device):
            return _tagged(type(value).__name__, str(value).removeprefix("torch."))
        hint = " (give its state instead)" if isinstance(value, torch.Generator | random.Random) else ""
        raise UnsavableError(f"{path} is a {type(value).__name__}{hint}")


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {"$": kind, "value": value}


def decode(node: Any, tensor: Callable[[str], torch.Tensor], device: torch.device | None) -> Any:
    """The inverse of `Flattener.encode`. Tensors that were on a device go to `device`.

    Without one they stay on the CPU, and `on_device` can move them later.
    """

    def inner(child: Any) -> Any:
        return decode(child, tensor, device)

    if isinstance(node, list):
        return [inner(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: inner(child) for key, child in node.items()}
    kind, value = node["$"], inner(node["value"])
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](value)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(value))
    if kind == "tensor":
        return tensor(value)
    if kind == "device tensor":
        setattr(tensor(value), FROM_DEVICE, True)
        return tensor(value) if device is None else _moved(tensor(value), device)
    if kind in ("array", "scalar"):
        array = np.frombuffer(tensor(value[2]).numpy().tobytes(), np.dtype(value[0])).reshape(value[1]).copy()
        return array if kind == "array" else array[()]
    return _READERS[kind](value)


def on_device(state: Any, device: torch.device) -> Any:
    """Decoded state, with the tensors that were saved from a device on this one."""
    return tree_map_only(torch.Tensor, lambda each: _moved(each, device), state)


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.detach().to(device) if getattr(tensor, FROM_DEVICE, False) else tensor


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


_READERS: dict[str, Callable[[Any], Any]] = {
    "bytes": bytes.fromhex,
    "complex": complex,
    "deque": lambda value: deque(*value),
    "device": torch.device,
    "dtype": dtype_named,
    "float": float,
    "path": Path,
    "sparse": lambda value: torch.sparse_coo_tensor(*value[:3], is_coalesced=value[3], check_invariants=True),
}
