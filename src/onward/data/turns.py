"""Dealing out validation batches among the ranks."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


def even_turns(batches: Iterable[_T], ranks: int, size_of: Callable[[_T, bool], object]) -> Iterator[list[_T | None]]:
    """One batch for each rank at a time, or None. `size_of` is also told whether its batch is the last."""
    batches = iter(batches)
    if ranks == 1:
        for batch in batches:
            yield [batch]
        return
    turn = list(itertools.islice(batches, ranks))
    while turn:
        following = list(itertools.islice(batches, ranks))
        sizes = [size_of(each, not following and each is turn[-1]) for each in turn]
        yield from by_size([*turn, *[None] * (ranks - len(turn))], sizes)
        turn = following


def by_size(turn: list[_T | None], sizes: list[object]) -> Iterator[list[_T | None]]:
    """A step may gather tensors from all ranks, so a short batch does not go beside a full one."""
    for size in dict.fromkeys(own for each, own in zip(turn, sizes, strict=False) if each is not None):
        yield [each if each is not None and sizes[rank] == size else None for rank, each in enumerate(turn)]
