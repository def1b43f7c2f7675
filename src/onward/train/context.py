"""What a step and a callback see of the run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from onward.config.sections import Config
from onward.train.logbook import Logbook
from onward.train.stopping import Stopper


@dataclass(kw_only=True, eq=False, repr=False)
class Context:
    """The trainer makes it. Treat its attributes as read-only."""

    config: Config  # Resolved and frozen.
    run_dir: Path
    device: torch.device
    rank: int
    model: torch.nn.Module
    frozen_models: dict[str, Any]
    optimizers: dict[str, torch.optim.Optimizer]  # A single optimizer's name is "default".
    max_iter: int | None  # None only if the run counts epochs of a dataset that has no length.
    iteration: int = 0  # Completed iterations. It goes up just before `on_iteration_end`.
    epoch: int = 0  # Completed epochs.
    training: bool = True  # False during validation.
    last_checkpoint: Path | None = None  # The latest that this attempt has saved.
    _logbook: Logbook
    _stopper: Stopper
    _save_requested: bool = field(default=False, init=False)

    @property
    def metrics(self) -> dict[str, float]:
        """The latest value of each key. On a GPU, reading this waits for the device."""
        return self._logbook.latest()

    def log(self, values: Mapping[str, Any] | str = "", value: Any = None, /, **more: Any) -> None:
        """Log numbers: `log(a=1)`, `log({"a": 1})` or `log("a", 1)`.

        From a step they count as if the step had returned them. From a callback they make this
        iteration a logged one.
        """
        given = values if isinstance(values, Mapping) else {values: value} if values else {}
        self._logbook.add({**given, **more})

    def request_save(self) -> None:
        """Save at the end of this iteration."""
        self._save_requested = True

    def request_stop(self) -> None:
        """Save and end this attempt at the end of this iteration."""
        self._stopper.requested = True
