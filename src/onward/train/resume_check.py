"""A run's check of its own resumes.

After each save the journal gets a fingerprint of the next few batches and losses, and after a stop of the next batch.
An attempt that resumes from that save compares what it gets with those.
"""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from onward.data.feed import Batches
from onward.data.fingerprints import fingerprint
from onward.parallel.layout import Layout, Scalar
from onward.runs.files import is_text, is_whole, optional, with_fields
from onward.telemetry.journal import read_journal
from onward.telemetry.session import active

logger = logging.getLogger(__name__)

_ITERATIONS = 3  # After each save.
_FIRST_BATCHES = 16  # By which a run knows its data.
_RECORD = "fingerprint"
_is_record = with_fields({"number": is_whole, "batch": is_text, "loss": optional(is_text)})


class Expected(NamedTuple):
    """What an earlier attempt saw of a micro-batch. Without a loss, it was fetched after a stop and not trained on."""

    batch: str
    loss: str | None


def read_expected(journal: Path, first_number: int, micro_batches: int) -> dict[int, Expected]:
    """For the iterations that followed a save, by the micro-batch's number."""
    records = filter(_is_record, read_journal(journal).records[_RECORD])
    wanted = range(first_number, first_number + _ITERATIONS * micro_batches)
    return {each["number"]: Expected(each["batch"], each.get("loss")) for each in records if each["number"] in wanted}


class ResumeCheck:
    def __init__(self, layout: Layout, micro_batches: int) -> None:
        self.first_batches: dict[str, str] = {}  # Of the run, by their numbers. A checkpoint holds rank 0's.
        self.on_verdict: Callable[[str, str | None], None] = lambda verdict, difference: None
        self._layout, self._micro_batches = layout, micro_batches
        self._record_from = self._record_until = 0  # Numbers of micro-batches.
        self._compare_until = 0
        self._expected: dict[int, Expected] = {}
        self._attempt, self._compares_loss, self._hooks_come_first = 0, False, False
        self._compared = False
        self._difference: tuple[int, str] | None = None  # The micro-batch's number, and `batch` or `loss`.

    def expect(self, expected: dict[int, Expected], attempt: int, *, compares_loss: bool, hooks_first: bool) -> bool:
        """Returns whether there is anything to compare with. A collective.

        With `hooks_first`, a callback may change the data before a fetch, which one after a stop went without.
        """
        self._expected, self._attempt = expected, attempt
        self._compares_loss, self._hooks_come_first = compares_loss and self._layout.speaks, hooks_first
        (self._compare_until,) = self._layout.world.most(max(expected, default=-1) + 1)
        return self._compare_until > 0

    def note_save(self, iteration: int) -> None:
        self._record_from = iteration * self._micro_batches
        self._record_until = (iteration + _ITERATIONS) * self._micro_batches

    def fingerprint_if_wanted(self, number: int, batch: Any) -> str | None:
        """Before the step, which may change the batch."""
        if number < self._record_until or number < self._compare_until or number < _FIRST_BATCHES:
            return fingerprint(batch)
        return None

    def note(self, number: int, batch: str, loss: Scalar) -> None:
        """After the step, for a batch whose fingerprint was wanted."""
        if number < _FIRST_BATCHES and (self.first_batches or not number):
            self.first_batches[str(number)] = batch
        if number < self._record_until:
            active.session.recorder.record(_RECORD, number=number, batch=batch, loss=float(loss).hex())
        if (expected := self._expected.pop(number, None)) is None or self._difference is not None:
            return
        if batch != expected.batch and expected.loss is None and self._hooks_come_first:
            return
        self._compared = True
        if batch != expected.batch:
            self._difference = number, "batch"
        elif self._compares_loss and expected.loss not in (None, float(loss).hex()):
            self._difference = number, "loss"

    def note_next(self, batches: Batches, iteration: int) -> None:
        """After the save of a stop."""
        number = iteration * self._micro_batches
        if number and number == self._record_from:
            with contextlib.suppress(Exception):  # The next attempt meets the same error, and reports it.
                batch = fingerprint(next(batches).data)
                active.session.recorder.record(_RECORD, number=number + self._layout.data_rank, batch=batch)

    def end_passes(self, iteration: int) -> None:
        """Before the update of an iteration, which counts from 0. A collective."""
        first = iteration * self._micro_batches
        if first < self._record_until:
            active.session.recorder.hurry()  # A kill must find them written.
        if first >= self._compare_until:
            return
        found = self._layout.world.gather((self._compared, self._difference))
        if differences := sorted(difference for _, difference in found if difference):
            self._compare_until = 0
            self._report(iteration + 1, differences[0][1])
        elif any(compared for compared, _ in found):
            self.on_verdict("same", None)
            if first + self._micro_batches >= self._compare_until:
                logger.info("resume check: the same as in attempt %d, up to iteration %d", self._attempt, iteration + 1)

    def _report(self, iteration: int, what: str) -> None:
        difference = f"iteration {iteration} has another {what} than in attempt {self._attempt}; {_CAUSES[what]}"
        logger.warning("resume check: %s", difference)
        self.on_verdict("differs", difference)


_CAUSES = {
    "batch": "look for data that has changed, an unseeded generator, or state that the dataset or sampler keeps",
    "loss": "look for code that has changed, an unseeded generator, or state in plain attributes; `onward drill` helps",
}
