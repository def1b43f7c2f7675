"""What the callbacks here need to know of a trainer's other callbacks."""

from typing import Any

import lightning.pytorch as pl

from onward.runs.attempts import EndReason


def callbacks_of(trainer: pl.Trainer, kind: type = object) -> list[Any]:
    return [each for each in getattr(trainer, "callbacks", []) if isinstance(each, kind)]


class Stopping(pl.Callback):
    """One that may end a `fit` before its length."""

    _stopped_for: EndReason | None = None  # Once it has stopped this fit.


def stop_reason(trainer: pl.Trainer) -> EndReason | None:
    """None unless a time limit or a signal is ending this fit."""
    return next((each._stopped_for for each in callbacks_of(trainer, Stopping) if each._stopped_for), None)
