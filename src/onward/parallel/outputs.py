"""What layers have computed, on its way to another stage: tensors, and a header by which the receiver places them.

The output of a stage's last layer travels whole. So does whatever a loss may want of the earlier ones, such as the
balancing term of a mixture of experts: the small tensors that they return beside their output or leave in attributes.
Masks and indices travel whatever their size, since no stand-in for them could be told from real numbers.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onward.errors import ConfigError
from onward.parallel.activations import Share
from onward.parallel.layers import TORCHS_OWN
from onward.parallel.parcels import Message
from onward.shards import is_sharded

_MADE_UP = "_onward_made_up"
_ALWAYS_SMALL = 4096  # Elements. A larger tensor is small if it is smaller than its layer's output.
_MOST_DEPTH = 3
_ATOMS = (bool, int, float, str, type(None))


class Result(NamedTuple):
    """What one call of a layer has produced."""

    output: Any
    attributes: dict[tuple[str, str], Any]  # Those that it has set, by the module's name in the layer and their own.


@dataclass(frozen=True)
class _Form:
    """A tensor in a header. One that stays behind has no number."""

    number: int | None
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    is_share: bool


def main_tensor(output: Any) -> Any:
    """What the next layer must be given."""
    if isinstance(output, tuple | list):
        return next((each for each in output if each is not None), None)
    return output


def is_made_up(tensor: Any) -> bool:
    return hasattr(tensor, _MADE_UP)


def _has_nan(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _made_up(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A stand-in for a tensor that stayed behind. A loss that uses it is found out, and it has no plausible numbers."""
    is_float = _has_nan(dtype)
    tensor = torch.full((), torch.nan if is_float else 0, dtype=dtype, device=device).expand(shape)
    setattr(tensor, _MADE_UP, True)
    return tensor.requires_grad_(is_float)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(_map(function, each) for each in value)
    if type(value) is dict:
        return {key: _map(function, each) for key, each in value.items()}
    return value if type(value) in _ATOMS else function(value)


def tensors_in(value: Any, depth: int = 0) -> list[Tensor]:
    """The tensors in nested tuples, lists and dicts, and in objects' attributes. It lies within `depth` objects.

    An object in another's list or dict stays shut. That is where a cache of keys and values has each layer's own.
    """
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list | dict):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for each in parts for tensor in tensors_in(each, depth and _MOST_DEPTH)]
    if depth == _MOST_DEPTH or isinstance(value, nn.Module):
        return []
    return [tensor for each in getattr(value, "__dict__", {}).values() for tensor in tensors_in(each, depth + 1)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list) or type(value) is dict:
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in _ATOMS or isinstance(value, Tensor)


class Attributes:
    """Finds the attributes that a call of a layer sets."""

    def __init__(self, layer: nn.Module) -> None:
        self._modules = dict(layer.named_modules())
        self._before: dict[tuple[str, str], tuple[Any, Any]] = {}

    def _all(self) -> dict[tuple[str, str], Any]:
        return {
            (name, key): value
            for name, module in self._modules.items()
            for key, value in vars(module).items()
            if key not in TORCHS_OWN
        }

    def before_call(self) -> None:
        self._before = {place: (value, _contents(value)) for place, value in self._all().items()}

    def after_call(self, device: torch.device) -> dict[tuple[str, str], Any]:
        before, self._before, found = self._before, {}, {}
        for place, value in self._all().items():
            old, (old_length, old_items) = before.get(place, (self, (0, [])))
            length, items = _contents(value)
            if value is old and length == old_length and all(map(operator.is_, items, old_items)):
                continue
            if value is old and isinstance(value, list) and old_length:  # It has results of other micro-batches too.
                found[place] = [_made_up((), torch.float32, device)]
            elif _is_plain(value) and not self._is_derived_weight(*place):
                found[place] = _map(lambda each: each, value)
        return found

    def _is_derived_weight(self, name: str, key: str) -> bool:
        """Whether it is computed from a parameter, as `weight` is from `weight_orig` under spectral norm."""
        return any(each.startswith(f"{key}_") for each in self._modules[name]._parameters.keys())  # noqa: SIM118

    def count_hooks(self) -> int:
        return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in self._modules.values())


def _contents(value: Any) -> tuple[int, list[Any]]:
    """What shows that a container has been written to: its length, and its last item or a dict's values."""
    if isinstance(value, list):
        return len(value), value[-1:]
    return (len(value), list(value.values())) if type(value) is dict else (0, [])


def pack(results: list[Result]) -> Message:
    """The tensors that travel, and a header. Each is there once, and the last layer's main tensor is the first."""
    tensors: dict[int, tuple[int, Tensor]] = {}  # By `id`, with their numbers.

    def form(value: Any, travels: Callable[[Tensor], bool]) -> _Form | None:
        if not isinstance(value, Tensor):
            return None
        if _can_travel(value) and travels(value):
            tensors.setdefault(id(value), (len(tensors), value))
        number = tensors[id(value)][0] if id(value) in tensors else None
        return _Form(number, tuple(value.shape), value.dtype, value.requires_grad, isinstance(value, Share))

    def of_last_output(value: Any) -> _Form | None:
        if not isinstance(value, Tensor) or not _can_travel(value):
            raise ConfigError(
                f"in a pipeline a layer must give a tensor or a tuple of them, not a {type(value).__name__}"
            )
        return form(value, lambda _: True)

    def of_result(result: Result) -> Any:
        main = main_tensor(result.output)
        limit = max(main.numel() - 1 if isinstance(main, Tensor) else 0, _ALWAYS_SMALL)

        def travels(tensor: Tensor) -> bool:
            return not _has_nan(tensor.dtype) or (tensor is not main and tensor.numel() <= limit)

        return _map(lambda value: form(value, travels), result)

    of_last_output(main_tensor(results[-1].output))
    _map(of_last_output, results[-1].output)
    header = [of_result(each) for each in results]
    return Message([tensor for _, tensor in tensors.values()], header)


def _can_travel(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (is_sharded(tensor) or is_made_up(tensor) or tensor.is_meta)


def unpack(message: Message, device: torch.device, share: type[Tensor]) -> tuple[list[Result], list[Tensor]]:
    """The results, and the leaves that get their gradients. `share` is the type for a tensor-parallel share."""
    forms: dict[int | None, _Form] = {}
    _map(lambda form: forms.setdefault(form.number, form), message.header)
    leaves: list[Any] = list(message.tensors)
    for number, tensor in enumerate(leaves):
        form = forms[number]
        leaves[number] = (tensor.as_subclass(share) if form.is_share else tensor).requires_grad_(form.requires_grad)
    copies = [each.clone() if each.requires_grad else each for each in leaves]  # What comes next may work in place.

    def tensor_of(form: _Form) -> Tensor:
        return _made_up(form.shape, form.dtype, device) if form.number is None else copies[form.number]

    return [Result(*each) for each in _map(tensor_of, message.header)], leaves
