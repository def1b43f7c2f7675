"""Map-style datasets. The position is one cursor, and resuming loads nothing that it skips."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any

from torch.utils.data import DataLoader, Dataset

from onward.data.batches import MicroBatch, count_samples, pinned
from onward.data.feed import Batches, Feed, Share
from onward.data.orders import Order, OwnOrder, length_of
from onward.data.seeds import Purpose, plant
from onward.data.threads import like_a_worker
from onward.data.workers import Workers, unchanged
from onward.errors import OnwardError

_Ticket = tuple[int, Any]  # A micro-batch's number and its indices.
_END = object()


class _Fetcher(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any], seed: int, purpose: Purpose) -> None:
        self.dataset: Any = loader.dataset
        self._collate: Callable[[Any], Any] = loader.collate_fn
        self._collates = loader.batch_sampler is not None
        self._seed, self._purpose = seed, purpose

    def __getitem__(self, ticket: _Ticket) -> MicroBatch | OnwardError:
        """torch would turn an error's one line into a worker's whole traceback."""
        try:
            return self.fetch(ticket)
        except OnwardError as error:
            return error

    def fetch(self, ticket: _Ticket) -> MicroBatch:
        number, indices = ticket
        plant(self._seed, self._purpose, number)
        if not self._collates:
            batch = self._collate(self.dataset[indices])
            return MicroBatch(batch, count_samples(batch))
        many = getattr(self.dataset, "__getitems__", None)
        samples = many(indices) if many else [self.dataset[index] for index in indices]
        return MicroBatch(self._collate(samples), len(indices))


class IndexedFeed(Feed):
    def __init__(self, loader: DataLoader[Any], order: Order, batch_size: int | None, seed: int, share: Share) -> None:
        self.batch_size, self.length = batch_size, order.length
        self._loader, self._order, self._seed = loader, order, seed
        self._share = share
        self._offset = 0  # Items taken from the current epoch.
        self._mark: str | None = None
        self._first_pass: Iterator[Any] | None = None
        self._workers: Workers | None = None

    def identity(self) -> dict[str, Any]:
        dataset = self._loader.dataset
        return {"order": self._order.name, "dataset length": length_of(dataset), "sampler's length": self.length}

    def state_dict(self) -> dict[str, Any]:
        mark = self._order.mark(self.epoch) or self._mark
        return {"epoch": self.epoch, "offset": self._offset, "mark": mark if self._offset else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._offset, self._mark = state["epoch"], state["offset"], state["mark"]

    def training_batches(self, first_number: int) -> Batches:
        self._order.prepare(self.epoch, self._mark)
        cursors: deque[tuple[int, int]] = deque()  # Of the tickets that are with the workers.
        every = enumerate(self._training_indices(), first_number)

        def tickets() -> Iterator[_Ticket]:
            for turn in zip(*[every] * self._share.size, strict=False):  # One micro-batch for each rank.
                number, (indices, _) = turn[self._share.rank]
                cursors.append(turn[-1][1][1])  # After all ranks' micro-batches, so that it is the same on each.
                yield number, indices

        with closing(self._fetch(tickets(), Purpose.FETCH)) as batches:
            for batch in batches:
                self.epoch, self._offset = cursors.popleft()
                yield batch

    def _training_indices(self) -> Iterator[tuple[Any, tuple[int, int]]]:
        """Batches run across epoch ends. Looking one item ahead shows an epoch's end as it is reached."""
        epoch, offset, wanted = self.epoch, self._offset, self.batch_size or 1
        items = self._order.items(epoch, offset)
        ahead = next(items, _END)
        while True:
            taken: list[Any] = []
            while len(taken) < wanted:
                if ahead is _END:
                    raise OnwardError(
                        f"{self._order.name} gives no indices for epoch {epoch}; "
                        "a sampler must start anew each time that it is iterated"
                    )
                more = [ahead, *itertools.islice(items, wanted - len(taken) - 1)]
                taken += more
                offset += len(more)
                if (ahead := next(items, _END)) is _END:
                    epoch, offset = epoch + 1, 0
                    items = self._order.items(epoch, 0)
                    ahead = next(items, _END)
            yield taken if self.batch_size else taken[0], (epoch, offset)

    def validation_batches(self, limit: int | None) -> Batches:
        items = self._validation_items()
        indices = iter(lambda: list(itertools.islice(items, self.batch_size)), []) if self.batch_size else items
        every, own = itertools.islice(enumerate(indices), limit), deque[bool]()

        def tickets() -> Iterator[_Ticket]:
            while turn := list(itertools.islice(every, self._share.size)):
                own.append(self._share.rank < len(turn))
                yield turn[self._share.rank if own[-1] else 0]

        with closing(self._fetch(tickets(), Purpose.VALIDATION_FETCH)) as batches:
            yield from (batch._replace(counts=own.popleft()) for batch in batches)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def _validation_items(self) -> Iterator[Any]:
        """A sampler is asked only once, since it may answer differently each time."""
        if isinstance(self._order, OwnOrder):
            return self._order.items(0, 0)
        if self._first_pass is None:
            self._order.prepare(0, None)
            self._first_pass = self._order.items(0, 0)
        self._first_pass, items = itertools.tee(self._first_pass)
        return items

    def _fetch(self, tickets: Iterable[_Ticket], purpose: Purpose) -> Batches:
        fetcher = _Fetcher(self._loader, self._seed, purpose)
        if count := self._loader.num_workers:
            stay = self._loader.persistent_workers and purpose is Purpose.VALIDATION_FETCH  # Training's never end.
            self._workers = self._workers or Workers(fetcher, self._loader, count, self._seed & 0xFFFFFFFF, stay)
            yield from self._workers.read(tickets)
            return
        dataset = fetcher.dataset
        if type(dataset) in (list, tuple) and self._loader.collate_fn is unchanged:  # No code of the user's runs.
            for _, index in tickets:
                yield MicroBatch(dataset[index], count_samples(dataset[index]))
            return
        for ticket in tickets:
            yield pinned(like_a_worker(fetcher.fetch, ticket), self._loader.pin_memory)
