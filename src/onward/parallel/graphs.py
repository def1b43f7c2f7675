"""Walking autograd's graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(tensors: Iterable[Tensor], ends: Iterable[Tensor | None] = ()) -> Iterator[Any]:
    """Each node that a backward pass from these would run on its way to `ends`. A parameter's has it as `variable`."""
    seen: set[Any] = {None, *(each.grad_fn for each in ends if each is not None)}
    todo: list[Any] = [each.grad_fn for each in tensors]
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            todo += [each for each, _ in node.next_functions]
            yield node
