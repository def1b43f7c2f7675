"""A layer's output on its way to another stage: its tensors, and a header by which the receiver allocates them."""

from typing import Any

import torch
from torch import Tensor

from onward.errors import ConfigError

HEADER_LENGTH = 64
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32, torch.bool)


def tensors_of(output: Any) -> list[Tensor]:
    return [each for each in (output if isinstance(output, tuple | list) else [output]) if each is not None]


def shaped(output: Any, tensors: list[Tensor]) -> Any:
    """The tensors in the places of the output's own."""
    if not isinstance(output, tuple | list):
        return tensors[0]
    rest = iter(tensors)
    return tuple(None if each is None else next(rest) for each in output)


def describe(output: Any) -> list[int]:
    """The number of items, or -1 for a bare tensor; then each one's dtype, `requires_grad` and shape."""
    several = isinstance(output, tuple | list)
    numbers = [len(output) if several else -1]
    for each in output if several else [output]:
        if each is not None and not (type(each) is Tensor and each.dtype in _DTYPES):
            raise ConfigError(
                f"in a pipeline a layer must give a tensor or a tuple of them, not a {type(each).__name__}"
            )
        numbers += [-1] if each is None else [_DTYPES.index(each.dtype), each.requires_grad, each.ndim, *each.shape]
    if len(numbers) > HEADER_LENGTH:
        raise ConfigError("in a pipeline a layer may give only a few tensors; let it give what the next one needs")
    return numbers + [0] * (HEADER_LENGTH - len(numbers))


def allocate(header: list[int], device: torch.device) -> Any:
    numbers, items = iter(header[1:]), list[Tensor | None]()
    for _ in range(abs(header[0])):
        if (code := next(numbers)) < 0:
            items.append(None)
        else:
            wants_gradient, ndim = bool(next(numbers)), next(numbers)
            shape = [next(numbers) for _ in range(ndim)]
            items.append(torch.empty(shape, dtype=_DTYPES[code], device=device, requires_grad=wants_gradient))
    return items[0] if header[0] < 0 else tuple(items)
