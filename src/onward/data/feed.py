"""What the trainer asks of its data, whatever kind of dataset is behind it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple

from onward.data.batches import MicroBatch

Batches = Generator[MicroBatch, None, None]


class Share(NamedTuple):
    """A rank's place among the data-parallel ranks, which take the micro-batches in turns."""

    rank: int = 0
    size: int = 1
    layout: str = ""  # Empty on one process.
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # These two are collectives of all ranks.
    most: Callable[[int], list[int]] = lambda number: [number]


class Feed(ABC):
    batch_size: int | None  # None where the dataset or a batch sampler makes the batches.
    length: int | None  # Of an epoch, if known: in samples, or without a batch size in micro-batches.
    dataset: Any = None
    epoch = 0  # Whole epochs in the micro-batches that have been handed out.

    @property
    def epoch_size(self) -> int | None:
        """How much of the run's length one epoch takes up, in the units of `length`."""
        return self.length

    @abstractmethod
    def identity(self) -> dict[str, Any]:
        """All that decides the order. A saved position means nothing under another identity."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """The position after the last micro-batch that was handed out."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @abstractmethod
    def training_batches(self, first_number: int) -> Batches:
        """Epoch after epoch, from the position. `first_number` counts all ranks'. Close it to end the workers."""

    @abstractmethod
    def validation_batches(self, limit: int | None) -> Batches:
        """One epoch or its first `limit` batches, the same each time. All ranks get equally many."""

    def settle(self) -> None:  # noqa: B027
        """Bring `epoch` up to date, after an iteration's last micro-batch. It may be a collective."""

    def expect(self, fingerprints: Sequence[str]) -> None:  # noqa: B027
        """After `load_state_dict`: those of this rank's next micro-batches, as far as an earlier attempt saw them."""

    def check(self) -> None:  # noqa: B027
        """Refuse a dataset that can be seen to be empty only by reading it."""

    def close(self) -> None:  # noqa: B027
        """End persistent workers, and those that `check` started if training never took them over."""

    def caveat(self) -> str | None:
        """What exactness depends on, where Onward cannot see to it."""
        return None
