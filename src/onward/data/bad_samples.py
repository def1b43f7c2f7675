"""Samples that cannot be read: naming them in errors, and counting those that a run leaves out."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from onward.errors import LastingError, OnwardError

logger = logging.getLogger(__name__)


def naming(error: Exception, place: str, remedy: str = "") -> Exception:
    """An error of the same type if it can be, whose message also says where it arose."""
    if isinstance(error, OnwardError):  # It has a remedy of its own.
        return type(error)(f"{place}: {error}")
    message = f"{place}: {error}" + (f"; {remedy}" if remedy else "")
    with suppress(Exception):
        if not isinstance(error, StopIteration) and place in str(named := type(error)(message)):
            return named
    return RuntimeError(message.replace(": ", f": {type(error).__name__}: ", 1))


class BadSamples:
    """The samples that a run has left out, in all its loaders, ranks and attempts. Each counts once."""

    def __init__(self, most: int, gather: Callable[[Any], list[Any]], any_rank: Callable[[int], list[int]]) -> None:
        self.most, self._gather, self._any_rank = most, gather, any_rank
        self._known: set[str] = set()
        self._new: dict[str, str] = {}  # Their errors, until the other ranks have heard of them.

    def note(self, left_out: Iterable[tuple[str, str]]) -> None:
        self._new = self._new | {sample: error for sample, error in left_out if sample not in self._known}

    def count(self) -> None:
        """Logs the new ones, and ends the run if there are too many. A collective."""
        if not self.most or not self._any_rank(bool(self._new))[0]:
            return
        new = {sample: error for of_rank in self._gather(self._new) for sample, error in of_rank.items()}
        self._new = {}
        for sample, error in new.items():
            if len(self._known) >= self.most:
                raise LastingError(
                    f"cannot read {sample} ({error}), and {len(self._known)} unreadable samples have been left out "
                    "already; mend them, or raise trainer.max_bad_samples"
                )
            self._known.add(sample)
            logger.warning("left out %s (%d of at most %d): %s", sample, len(self._known), self.most, error)

    def state_dict(self) -> list[str]:
        return sorted(self._known)

    def load_state_dict(self, state: list[str]) -> None:
        self._known = set(state)
