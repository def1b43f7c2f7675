"""State as JSON plus named tensors, so that a checkpoint needs no pickle.

What JSON lacks is written as `{"$": kind, "value": ...}`. A tensor that is not contiguous also has `"strides"`.
A tensor's name is its path with dots, as `torch.distributed.checkpoint` would flatten it.
"""

import enum
import functools
import math
import random
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from onward.device.strides import with_strides
from onward.shards import is_sharded, local
from onward.torch_private import tree_map_only

FROM_DEVICE = "_onward_from_device"  # Marks a tensor on the CPU that stands for one on a device.

_JSON = frozenset({bool, int, str, type(None)})
_COLLECTIONS: dict[str, type] = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, type] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_FACTORIES: dict[str, type] = {each.__name__: each for each in (int, float, list, set, dict)}  # Of a defaultdict.
# Those that torch has too. An array of another is stored as its bytes.
_ARRAY_DTYPES = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


class UnsavableError(Exception):
    """A value cannot be stored. The message says where it is."""


class Flattener:
    """An encoder of state as JSON, which collects the tensors in it. Tied tensors are stored once."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.tied: dict[str, str] = {}  # For each other name of a tensor, its name in `tensors`.
        self._keys: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: str) -> Any:
        if type(value) in (list, tuple):  # This comes first for speed, as a replay buffer has many.
            items = [
                each if type(each) in _JSON else self.encode(each, f"{path}.{at}") for at, each in enumerate(value)
            ]
            return items if type(value) is list else _tagged("tuple", items)
        if type(value) in _JSON:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcUSMm":
            return self._array(value, path)
        if isinstance(value, enum.Enum):
            return _tagged("enum", [*_class_name(value), self.encode(value.value, path)])
        if isinstance(value, float) and not math.isfinite(value):
            return _tagged("float", str(value))
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self.encode(item, f"{path}.{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return _tagged("deque", [items, value.maxlen])
            if isinstance(value, tuple) and hasattr(value, "_fields"):
                return _tagged("namedtuple", [*_class_name(value), list(value._fields), items])
            kind = next((name for name, cls in _COLLECTIONS.items() if isinstance(value, cls)), "")
            return _tagged(kind, items) if kind else items
        return self._rarity(value, path)

    def _array(self, value: Any, path: str) -> Any:
        dtype = value.dtype.name if value.dtype.isnative and value.dtype.name in _ARRAY_DTYPES else None
        flat = np.frombuffer(value.tobytes(), dtype or np.uint8)
        data = torch.from_numpy((flat.reshape(value.shape) if dtype else flat).copy())
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        order = ["F"] if value.flags.fnc else []
        return _tagged(kind, [value.dtype.str, list(value.shape), self._key(data, path), *order])

    def _mapping(self, value: Mapping[Any, Any], path: str) -> Any:
        if type(value) is dict and all(type(key) is str for key in value) and "$" not in value:  # For speed.
            return {key: self.encode(each, f"{path}.{key}") for key, each in value.items()}
        kind = next((name for name, cls in _MAPPINGS.items() if isinstance(value, cls)), "dict")
        pairs = [[self.encode(key, path), self.encode(each, f"{path}.{key}")] for key, each in value.items()]
        if (factory := getattr(value, "default_factory", object)) in _FACTORIES.values():
            return _tagged("defaultdict", [factory.__name__, pairs])
        if kind == "dict" and all(isinstance(key, str) and key != "$" for key, _ in pairs):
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
        kind = "device tensor" if getattr(tensor, FROM_DEVICE, not tensor.is_cpu) else "tensor"
        node = _tagged(kind, self._key(tensor.detach(), path))
        if not is_sharded(tensor) and tensor.stride() != _usual_strides(tensor.shape):
            node["strides"] = list(tensor.stride())  # Kernels round by the layout.
        return node

    def _key(self, tensor: torch.Tensor, path: str) -> str:
        path = path.encode(errors="backslashreplace").decode()  # safetensors takes no name that is not UTF-8.
        address = local(tensor).data_ptr()
        place = (tensor.device, address, tensor.dtype, tensor.shape, tensor.stride())
        if not address or place not in self._keys:
            while path in self.tensors:
                path += "'"
            self._keys[place], self.tensors[path] = path, tensor
        else:
            self.tied[path] = self._keys[place]
        return self._keys[place]

    def _rarity(self, value: Any, path: str) -> Any:
        if isinstance(value, bytes | bytearray):
            return _tagged("bytes" if isinstance(value, bytes) else "bytearray", value.hex())
        if isinstance(value, complex):
            return _tagged("complex", repr(value))
        if isinstance(value, PurePath):
            return _tagged("path", str(value))
        if isinstance(value, torch.dtype | torch.device):
            return _tagged(type(value).__name__, str(value).removeprefix("torch."))
        hint = " (give its state instead)" if isinstance(value, torch.Generator | random.Random) else ""
        raise UnsavableError(f"{path} is a {type(value).__name__}{hint}")


@functools.lru_cache(maxsize=1024)
def _usual_strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def _tagged(kind: str, value: Any) -> dict[str, Any]:
    return {"$": kind, "value": value}


def decode(node: Any, tensor: Callable[[str], torch.Tensor], device: torch.device | None) -> Any:
    """The inverse of `Flattener.encode`. Tensors that were on a device go to `device`.

    Without one they stay on the CPU, and `on_device` can move them later.
    """
    return _Decoder(tensor, device).decode(node)


class _Decoder:
    """The reader of what a `Flattener` has encoded."""

    def __init__(self, stored: Callable[[str], torch.Tensor], device: torch.device | None) -> None:
        self._stored, self._device = stored, device
        self._tensors: dict[str, torch.Tensor] = {}  # So that tied ones stay tied.

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        if "$" not in node:
            return {key: self.decode(child) for key, child in node.items()}
        kind, value = node["$"], self.decode(node["value"])
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](value)
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(value))
        if kind in ("tensor", "device tensor"):
            if value not in self._tensors:
                self._tensors[value] = self._tensor(node)
            return self._tensors[value]
        if kind in ("array", "scalar"):
            dtype, shape, key, *order = value
            array = np.frombuffer(self._stored(key).numpy().tobytes(), np.dtype(dtype)).reshape(shape).copy(*order)
            return array if kind == "array" else array[()]
        return _READERS[kind](value)

    def _tensor(self, node: dict[str, Any]) -> torch.Tensor:
        tensor = self._stored(node["value"])
        if "strides" in node:
            tensor = with_strides(tensor, node["strides"])
        if node["$"] == "device tensor":
            setattr(tensor, FROM_DEVICE, True)
        return tensor if self._device is None else _moved(tensor, self._device)


def on_device(state: Any, device: torch.device) -> Any:
    """Move the tensors of decoded state that were saved from a device to this one."""
    return tree_map_only(torch.Tensor, lambda each: _moved(each, device), state, _is_size)


def _is_size(value: object) -> bool:
    """Whether it is a `torch.Size`, of which pytree would make a tuple."""
    return isinstance(value, torch.Size)


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return with_strides(tensor.detach(), tensor.stride(), device) if getattr(tensor, FROM_DEVICE, False) else tensor


def _class_name(value: object) -> list[str]:
    return [type(value).__module__, type(value).__qualname__]


def _loaded_class(module: str, name: str, base: type) -> Any:
    """The class, or None unless the program has loaded it: a checkpoint must not make it import anything."""
    found = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) and issubclass(found, base) else None


def _member(module: str, name: str, value: Any) -> Any:
    cls = _loaded_class(module, name, enum.Enum)
    return value if cls is None else cls(value)


def _named_tuple(module: str, name: str, fields: list[str], items: list[Any]) -> Any:
    cls = _loaded_class(module, name, tuple)
    if getattr(cls, "_fields", None) == tuple(fields):
        return tuple.__new__(cls, items)
    return namedtuple(name.rpartition(".")[2], fields, rename=True)(*items)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


_READERS: dict[str, Callable[[Any], Any]] = {
    "bytearray": bytearray.fromhex,
    "bytes": bytes.fromhex,
    "complex": complex,
    "defaultdict": lambda value: defaultdict(_FACTORIES[value[0]], value[1]),
    "deque": lambda value: deque(*value),
    "device": torch.device,
    "dtype": dtype_named,
    "enum": lambda value: _member(*value),
    "float": float,
    "namedtuple": lambda value: _named_tuple(*value),
    "path": Path,
    "sparse": lambda value: torch.sparse_coo_tensor(*value[:3], is_coalesced=value[3], check_invariants=True),
}
