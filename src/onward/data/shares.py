"""Giving each data-parallel rank its share of an iterable dataset.

One that gives all ranks the same is one stream, of which each keeps its turns. One that cuts itself by
rank is read as it is. The first batch tells which it is.
"""

import itertools
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np
import torch
import xxhash

from onward.data.batches import MicroBatch
from onward.data.feed import Batches, Feed, Share
from onward.data.streamed import StreamedFeed
from onward.errors import ConfigError, RefusedError


def shared(feed: StreamedFeed, share: Share, name: str) -> Feed:
    first = feed.probe()
    seen = share.gather((share.rank, None if first is None else _fingerprint(first.data)))
    if len(set(seen)) > share.size:
        raise ConfigError(
            f"{name} gives other batches to ranks that hold parts of one model; "
            "let it give all ranks the same, and Onward shares it out"
        )
    if all(mark is None for _, mark in seen):
        raise RefusedError(f"{name} is empty: it gave no batch; check its dataset and drop_last")
    if share.size == 1:
        return feed
    if len({mark for _, mark in seen}) == 1:
        return _OneStream(feed, share, name)
    spare = next(each for each in share.gather(first) if each is not None)
    return _OwnStreams(feed, share, name, spare._replace(counts=False), empty=first is None)


def _fingerprint(value: Any) -> str:
    if isinstance(value, Mapping | list | tuple):
        text = repr([_fingerprint(each) for each in (value.values() if isinstance(value, Mapping) else value)])
    elif isinstance(value, torch.Tensor):
        return xxhash.xxh3_64_hexdigest(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray) and value.dtype != object:
        return xxhash.xxh3_64_hexdigest(value.tobytes())
    else:
        return _fingerprint(vars(value)) if hasattr(value, "__dict__") else repr(value)
    return xxhash.xxh3_64_hexdigest(text.encode())


class _Wrapper(Feed):
    def __init__(self, inner: StreamedFeed, share: Share, name: str) -> None:
        self._inner, self._share, self._name = inner, share, name
        self.batch_size, self.length = inner.batch_size, inner.length

    def identity(self) -> dict[str, Any]:
        return self._inner.identity()

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._inner.load_state_dict(state)
        self.epoch = state.get("agreed_epoch", self._inner.epoch)

    def caveat(self) -> str | None:
        return self._inner.caveat()

    def close(self) -> None:
        self._inner.close()


class _OneStream(_Wrapper):
    @property
    def epoch_size(self) -> int | None:
        return self._inner.epoch_size

    def caveat(self) -> str | None:
        note = f"every rank reads all of {self._name} to keep its share; one that cuts itself by rank reads less"
        return "; ".join(filter(None, (super().caveat(), note)))

    def check(self) -> None:
        self._inner.check()

    def settle(self) -> None:
        self.epoch = self._inner.epoch

    def training_batches(self, first_number: int) -> Batches:
        with closing(self._inner.training_batches(first_number)) as batches:
            while True:
                yield list(itertools.islice(batches, self._share.size))[self._share.rank]

    def validation_batches(self, limit: int | None) -> Batches:
        with closing(self._inner.validation_batches(limit)) as batches:
            while turn := list(itertools.islice(batches, self._share.size)):
                yield turn[self._share.rank] if self._share.rank < len(turn) else turn[0]._replace(counts=False)


class _OwnStreams(_Wrapper):
    """Each rank begins its stream anew when it ends. An epoch is over when all have got through theirs."""

    def __init__(self, inner: StreamedFeed, share: Share, name: str, spare: MicroBatch, empty: bool) -> None:
        super().__init__(inner, share, name)
        self.length, self._spare, self._empty = None, spare, empty
        inner.salt = share.rank

    def identity(self) -> dict[str, Any]:
        return {"order": f"streamed by each of {self._share.layout}", "batch size": self.batch_size}

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "agreed_epoch": self.epoch}

    def settle(self) -> None:
        self.epoch = -self._share.most(-(2**62 if self._empty else self._inner.epoch))[0]

    def training_batches(self, first_number: int) -> Batches:
        yield from itertools.repeat(self._spare) if self._empty else self._inner.training_batches(first_number)

    def validation_batches(self, limit: int | None) -> Batches:
        own = None if limit is None else len(range(self._share.rank, limit, self._share.size))
        with closing(self._inner.validation_batches(own)) as batches:
            while self._share.most((batch := next(batches, None)) is not None)[0]:
                yield batch or self._spare
