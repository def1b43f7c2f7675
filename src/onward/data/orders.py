"""The order in which a map-style dataset is read: Onward's own, or that of the user's sampler."""

import itertools
import logging
import random
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
import xxhash

from onward.data.permutation import block_size, permuted
from onward.data.seeds import Purpose, plant

logger = logging.getLogger(__name__)

_CHUNK = 256
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Order(Protocol):
    name: str
    length: int | None  # Of an epoch, in items: indices, or a batch sampler's lists of them.

    def items(self, epoch: int, offset: int) -> Iterator[Any]:
        """The rest of one epoch."""

    def prepare(self, epoch: int, mark: str | None) -> None:
        """Get ready to go on in `epoch`, whose order had this mark."""

    def mark(self, epoch: int) -> str | None:
        """Something by which to recognise the order of an epoch that has been begun."""


class OwnOrder:
    def __init__(self, length: int, shuffle: bool, seed: int) -> None:
        self.name = "shuffled" if shuffle else "sequential"
        self.length: int | None = length
        self._count, self._shuffle, self._seed = length, shuffle, seed

    def items(self, epoch: int, offset: int) -> Iterator[int]:
        if not self._shuffle:
            yield from range(offset, self._count)
            return
        block = block_size(self._count)
        for start in range(offset, self._count, block):
            yield from permuted(self._seed, epoch, self._count, start, min(start + block, self._count))

    def prepare(self, epoch: int, mark: str | None) -> None:
        pass

    def mark(self, epoch: int) -> None:
        return None


class SamplerOrder:
    """Draws from a sampler in seeded chunks, so that it does not matter when the workers ask."""

    def __init__(self, sampler: Any, seed: int) -> None:
        self.name = type(sampler).__name__
        self.length = length_of(sampler)
        self._sampler, self._seed = sampler, seed
        self._parts = [each for each in (sampler, getattr(sampler, "sampler", None)) if each is not None]
        self._marks: dict[int, str] = {}
        self._expected: dict[int, str | None] = {}

    def items(self, epoch: int, offset: int) -> Iterator[Any]:
        return itertools.islice(self._whole_epoch(epoch), offset, None)

    def _whole_epoch(self, epoch: int) -> Iterator[Any]:
        plant(self._seed, Purpose.SAMPLER, 0, epoch)
        for part in self._parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        source = iter(self._sampler)
        for number in itertools.count(1):
            # A batch sampler may yield one list again and again, refilled.
            chunk = [each[:] if type(each) is list else each for each in itertools.islice(source, _CHUNK)]
            if number == 1:
                self._recognise(epoch, chunk)
            yield from chunk
            if len(chunk) < _CHUNK:
                return
            plant(self._seed, Purpose.SAMPLER, number, epoch)

    def _recognise(self, epoch: int, head: list[Any]) -> None:
        mark = self._marks[epoch] = xxhash.xxh3_64_hexdigest(repr(head).encode())
        if self._expected.pop(epoch, None) not in (None, mark):
            logger.warning(
                "%s gives another order than before the restart, so this resume is not exact; "
                "let its order depend only on set_epoch and the global generators",
                self.name,
            )

    def prepare(self, epoch: int, mark: str | None) -> None:
        values = [value for part in self._parts for value in getattr(part, "__dict__", {}).values()]
        generators = [value for value in values if isinstance(value, _GENERATORS)]
        for generator in generators:
            if isinstance(generator, torch.Generator):  # A ready-made one may have been used already.
                generator.manual_seed(generator.initial_seed())
        told_epoch = any(hasattr(part, "set_epoch") for part in self._parts)
        stock = all(type(part).__module__.startswith("torch.") for part in self._parts)
        if generators or not (told_epoch or stock):  # It may carry state from one epoch to the next.
            for earlier in range(epoch):
                for _ in self._whole_epoch(earlier):
                    pass
        self._expected[epoch] = mark

    def mark(self, epoch: int) -> str | None:
        return self._marks.get(epoch) or self._expected.get(epoch)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None
