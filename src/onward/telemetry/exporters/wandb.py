"""Weights & Biases."""

import html
from pathlib import Path
from typing import Any

from onward.telemetry.exporters.base import Exporter, library


class WandbExporter(Exporter):
    """Every attempt logs to the same W&B run. The arguments go to `wandb.init`."""

    every_rank = False
    close_timeout_sec = 60.0

    def __init__(self, **init_arguments: Any) -> None:
        self._wandb = library("wandb", "wandb")
        self._arguments = init_arguments

    def initialize(self) -> None:
        run = self.run
        defaults = {"id": run.id, "name": run.name, "dir": run.directory, "resume": "allow", "reinit": "create_new"}
        job = run.config.get("job", {})
        defaults |= {key: job[key] for key in ("project", "group") if job.get(key, "default") != "default"}
        # Capturing the console would replace the program's streams from this thread.
        self._tracked = self._wandb.init(**{**defaults, "settings": {"console": "off"}, **self._arguments})
        self._tracked.config.update(run.config, allow_val_change=True)
        # W&B refuses a step that goes back, as iterations do after a crash. An axis of one's own may.
        self._tracked.define_metric("*", step_metric="iteration")

    def export_metrics(self, iteration: int, values: dict[str, float]) -> None:
        self._tracked.log({**values, "iteration": iteration})

    def export_image(self, iteration: int, key: str, path: Path) -> None:
        self._tracked.log({key: self._wandb.Image(str(path)), "iteration": iteration})

    def export_text(self, iteration: int, key: str, path: Path) -> None:
        page = f"<pre>{html.escape(path.read_text(encoding='utf-8'))}</pre>"
        self._tracked.log({key: self._wandb.Html(page), "iteration": iteration})

    def close(self) -> None:
        self._tracked.finish(exit_code=int(self.run.end_reason == "error"))
