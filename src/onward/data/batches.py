"""Micro-batches: counting their samples, and moving them to a device."""

import copy
from collections.abc import Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

import torch


class MicroBatch(NamedTuple):
    data: Any
    samples: int
    counts: bool = True  # A rank without a batch of its own gets a spare one, to keep step with the others.


def count_samples(batch: Any) -> int:
    """For a batch that the loader did not put together: the length of its first tensor, or 1."""
    return _first_length(batch) or 1


def _first_length(value: Any) -> int | None:
    if isinstance(value, (list, tuple)):
        parts = value
    elif shape := getattr(value, "shape", None):
        return int(shape[0])
    else:
        parts = list(value.values()) if isinstance(value, Mapping) else ()
    for part in parts:
        if length := _first_length(part):
            return length
    return None


def to_device(batch: Any, device: torch.device) -> Any:
    """The same structure with its tensors on the device."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, MutableMapping):
        mapping = copy.copy(batch)
        mapping.update({key: to_device(value, device) for key, value in batch.items()})
        return mapping
    if is_dataclass(batch) and not isinstance(batch, type):
        moved = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(moved, field.name, to_device(getattr(batch, field.name), device))
        return moved
    return batch
