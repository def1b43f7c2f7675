"""Finding activations that a stage leaves where later layers can get at them: in attributes, classes and globals."""

import gc
import sys
import weakref
from collections import deque
from collections.abc import Collection, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn

from onward.parallel.layers import TORCHS_OWN

_MACHINERY = frozenset({"numpy", "onward", "torch"})
_LIBRARIES = sys.stdlib_module_names | _MACHINERY  # Their code keeps no activations.
_MOST_OBJECTS, _MOST_ITEMS = 100_000, 1000


class ReachWatch:
    """Compares what later layers can reach before and after a stage's pass. That takes long, so it is done rarely.

    A tensor that may be a cache, such as one of rotary embeddings, counts only if it is written again for the next
    input of the same shape.
    """

    def __init__(self, layers: list[nn.Module], first_later: int) -> None:
        """Make it before stand-ins take the place of the modules that layers share."""
        self._later = {module for layer in layers[first_later:] for module in layer.modules()}
        # What these keep in attributes of their own travels to the later stages.
        self._shut = {module for layer in layers[:first_later] for module in layer.modules()} - self._later
        self._before: dict[int, tuple[Tensor, int]] | None = None
        self._shapes: list[Any] = []  # Of the latest pass's inputs.
        self._is_in_doubt = self._repeats = False

    def begin(self, inputs: list[Tensor], is_checked: bool) -> None:
        shapes = [each.shape for each in inputs]
        self._repeats, self._shapes = self._is_in_doubt and shapes == self._shapes, shapes
        self._before = self._versions() if is_checked or self._repeats else None

    def finds_activation(self, output: Any) -> bool:
        before, self._before = self._before, None
        if before is None or not isinstance(output, Tensor):
            return False
        now = self._versions().items()
        written = [each for key, (each, version) in now if key not in before or before[key][1] != version]
        alike = [each for each in written if each.shape[:2] == output.shape[:2]]
        self._is_in_doubt = bool(alike)
        is_of_samples = any(each.ndim == output.ndim > 2 and 1 not in each.shape[:2] for each in alike)
        return any(each.requires_grad for each in written) or is_of_samples or (self._repeats and bool(alike))

    def _versions(self) -> dict[int, tuple[Tensor, int]]:
        found = tensors_in_reach(self._later, self._shut)
        return {id(each): (each, 0 if each.is_inference() else each._version) for each in found}


def tensors_in_reach(modules: Iterable[nn.Module], shut: Collection[nn.Module]) -> list[Tensor]:
    """Without parameters. It looks into no module that is `shut`, and runs none of the user's code."""
    seen: dict[int, Any] = {id(each): each for each in shut}
    todo = deque[Any](modules)
    while todo and len(seen) < _MOST_OBJECTS:
        if id(value := todo.popleft()) not in seen:
            seen[id(value)] = value
            todo.extend(_held_by(value))
    return [each for each in seen.values() if issubclass(type(each), Tensor) and not isinstance(each, nn.Parameter)]


def _held_by(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, nn.Module):
        return [kind, *(each for key, each in vars(value).items() if key not in TORCHS_OWN)]
    if kind is FunctionType:
        return [vars(value), *([] if _package_of(value) in _LIBRARIES else _used_by(value))]
    if kind is weakref.ref:
        return [value()]
    if issubclass(kind, type):
        return [] if _package_of(value) in _LIBRARIES else [*value.__bases__, *vars(value).values()]
    if issubclass(kind, Tensor | ModuleType) or _package_of(kind) in _MACHINERY:
        return []
    return gc.get_referents(value)[-_MOST_ITEMS:]


def _used_by(function: FunctionType) -> list[Any]:
    """Its closure and defaults, the globals that it names, and what it names in Python modules among those."""
    names = _names_in(function.__code__)
    named = [function.__globals__.get(name) for name in names]
    imported = [vars(each).get(name) for each in named if type(each) is ModuleType for name in names]
    return [function.__closure__, function.__defaults__, function.__kwdefaults__, *named, *imported]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _package_of(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]
