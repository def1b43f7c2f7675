"""Iterable datasets. They resume through their `state_dict`, or by replay.

Each worker reads its own copy of the dataset, a *lane*, and the lanes take turns. So the order
depends on their number, and a run keeps the number that it began with.
"""

import copy
import itertools
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from onward.data.batches import MicroBatch, count_samples, pinned
from onward.data.feed import Batches, Feed
from onward.data.orders import length_of
from onward.data.seeds import Purpose, derive_seed, plant
from onward.data.threads import like_a_worker
from onward.data.workers import Workers
from onward.errors import OnwardError, RefusedError


class _Place(NamedTuple):
    """Where a lane stands: load `state`, which was taken after `anchor` batches, and replay up to `batches`."""

    batches: int = 0
    anchor: int = 0
    state: Any = None


class _Delivery(NamedTuple):
    epoch: int
    lane: int
    place: _Place
    batch: MicroBatch


def _stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class _Epoch(IterableDataset[Any]):
    """Reads the rest of one epoch of one lane, in a worker or without one."""

    def __init__(
        self,
        loader: DataLoader[Any],
        seed: int,
        purpose: Purpose,
        epoch: int,
        places: list[_Place],
        turn: int,
        salt: int = 0,
    ) -> None:
        self.dataset: Any = loader.dataset
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last and purpose is Purpose.FETCH
        self._collate = loader.collate_fn
        self._seed, self._purpose, self._epoch = seed, purpose, epoch
        self._places, self._turn, self._salt = places, turn, salt

    def __iter__(self) -> Iterator[_Delivery | None]:
        lane = info.id if (info := get_worker_info()) else 0
        place = self._places[lane]
        if lane < self._turn:
            yield None  # torch begins with lane 0, but this lane has had its turn.
        source = self._open(lane, place.state)
        for count in itertools.count(place.anchor + 1):
            # Ranks with streams of their own begin an epoch alike, as they may shuffle files before sharing them out.
            scope = self._epoch + (self._salt << 32 if count > 1 else 0)
            plant(self._seed, self._purpose, count * len(self._places) + lane, scope)
            samples = list(itertools.islice(source, self._batch_size or 1))
            short = len(samples) < (self._batch_size or 1)
            if not samples or (short and self._drop_last):
                return
            if count > place.batches:
                # After a short batch the dataset has run out, and may have wound itself back.
                state = None if short or self._purpose is not Purpose.FETCH else self._snapshot(source)
                place = place._replace(batches=count) if state is None else _Place(count, count, state)
                data = self._collate(samples if self._batch_size else samples[0])
                batch = MicroBatch(data, len(samples) if self._batch_size else count_samples(data))
                yield _Delivery(self._epoch, lane, place, batch)
            if short:
                return

    def _open(self, lane: int, state: Any) -> Iterator[Any]:
        plant(self._seed, self._purpose, lane, self._epoch)
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self._epoch)
        state = copy.deepcopy(state or {})
        if "dataset" in state:
            self.dataset.load_state_dict(state["dataset"])
        source: Any = iter(self.dataset)
        if "iterator" in state:
            source.load_state_dict(state["iterator"])
        return source  # type: ignore[no-any-return]

    def _snapshot(self, source: Any) -> Any:
        parts = {"dataset": self.dataset, "iterator": source}
        return copy.deepcopy({name: part.state_dict() for name, part in parts.items() if _stateful(part)}) or None


class StreamedFeed(Feed):
    def __init__(self, loader: DataLoader[Any], seed: int, name: str) -> None:
        self.batch_size, self.length = loader.batch_size, length_of(loader.dataset)
        self._loader, self._seed, self._name = loader, seed, name
        self._workers = loader.num_workers
        self._reading = 0  # The epoch of the last batch handed out.
        self._places = [_Place()] * max(self._workers, 1)
        self._turn = self.salt = 0
        self._peeked: tuple[_Delivery, Generator[_Delivery, None, None]] | None = None
        self._start_state: Any = None

    @property
    def epoch_size(self) -> int | None:
        """No batch runs across an epoch's end, so a short one takes the place of a whole one."""
        if self.length is None or self.batch_size is None:
            return self.length
        batches = self.length // self.batch_size if self._loader.drop_last else -(-self.length // self.batch_size)
        return max(batches, 1) * self.batch_size

    def identity(self) -> dict[str, Any]:
        return {"order": "streamed", "dataset length": self.length, "batch size": self.batch_size}

    def state_dict(self) -> dict[str, Any]:
        state = {"epoch": self.epoch, "reading": self._reading, "workers": self._workers, "turn": self._turn}
        return {**state, "lanes": [list(place) for place in self._places]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch, self._reading = state["epoch"], state["reading"]
        self._workers, self._turn = state["workers"], state["turn"]
        self._places = [_Place(*place) for place in state["lanes"]]

    def caveat(self) -> str | None:
        notes = []
        if self._workers != self._loader.num_workers:
            notes.append(f"keeps the {self._workers} workers that it began with, since they decide its order")
        if not _stateful(self._loader.dataset):
            notes.append(
                "has no state_dict, so a resume replays the current epoch; that is exact only if "
                "its samples depend on nothing but set_epoch, the global generators and what it does as an epoch begins"
            )
        return f"the iterable {self._name} {', and '.join(notes)}" if notes else None

    def check(self) -> None:
        if self._reading == 0 and not any(place.batches for place in self._places):
            deliveries = self._deliveries()
            self._peeked = next(deliveries), deliveries

    def close(self) -> None:
        if self._peeked is not None:
            self._peeked[1].close()

    def training_batches(self, first_number: int) -> Batches:
        ahead, deliveries = self._peeked or (None, self._deliveries())
        self._peeked = None
        with closing(deliveries):
            current = ahead or next(deliveries)
            for ahead in deliveries:  # Looking one batch ahead shows an epoch's end as it is reached.
                if current.epoch != self._reading:
                    self._places = [_Place()] * len(self._places)
                self.epoch, self._reading = ahead.epoch, current.epoch
                self._places[current.lane], self._turn = current.place, (current.lane + 1) % len(self._places)
                yield current.batch
                current = ahead

    def _deliveries(self) -> Generator[_Delivery, None, None]:
        places, turn = self._places[:], self._turn
        if not self._workers and not _stateful(self._loader.dataset):
            self._begin_earlier_epochs()
        for epoch in itertools.count(self._reading):
            empty = not any(place.batches for place in places)
            with closing(self._read(Purpose.FETCH, epoch, places, turn)) as deliveries:
                for delivery in deliveries:
                    empty = False
                    yield delivery
            if empty and epoch == 0:
                raise RefusedError(f"{self._name} is empty: it gave no batch; check its dataset and drop_last")
            if empty:
                raise OnwardError(
                    f"{self._name} gave no batch in epoch {epoch}; it must start anew each time that it is iterated"
                )
            # Without workers one object lives through all epochs, and may carry state from each to the next.
            places, turn = [_Place(state=None if self._workers else self._dataset_state())] * len(places), 0

    def _begin_earlier_epochs(self) -> None:
        """Each may have left a trace in the dataset, such as a list of files that it shuffled in place."""
        for epoch in range(self._reading):
            with closing(self._read(Purpose.FETCH, epoch, [_Place()], 0)) as deliveries:
                next(deliveries, None)

    def _dataset_state(self) -> Any:
        dataset: Any = self._loader.dataset
        return {"dataset": copy.deepcopy(dataset.state_dict())} if _stateful(dataset) else None

    def validation_batches(self, limit: int | None) -> Batches:
        self._start_state = self._start_state or self._dataset_state()
        places = [_Place(state=None if self._workers else self._start_state)] * len(self._places)
        with closing(self._read(Purpose.VALIDATION_FETCH, 0, places, 0)) as deliveries:
            yield from (delivery.batch for delivery in itertools.islice(deliveries, limit))

    def probe(self) -> MicroBatch | None:
        """The first batch, from a copy of the dataset if one can be made."""
        reader = _Epoch(self._loader, self._seed, Purpose.FETCH, 0, [_Place()], 0)
        with suppress(Exception):
            reader.dataset = copy.deepcopy(reader.dataset)
        first = like_a_worker(lambda: next(iter(reader), None))
        return first and first.batch

    def _read(self, purpose: Purpose, epoch: int, places: list[_Place], turn: int) -> Generator[_Delivery, None, None]:
        reader = _Epoch(self._loader, self._seed, purpose, epoch, places, turn, self.salt)
        if self._workers:
            seed = derive_seed(self._seed, Purpose.SAMPLER, epoch)
            with closing(Workers(reader, self._loader, self._workers, seed).read()) as deliveries:
                yield from filter(None, deliveries)
            return
        source = iter(reader)
        while (delivery := like_a_worker(lambda: next(source, None))) is not None:
            yield delivery._replace(batch=pinned(delivery.batch, self._loader.pin_memory))
