"""What the exporters of text share: each call as one JSON object, with nv-one-logger's keys."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.runs.files import to_json
from onward.telemetry.attributes import Event
from onward.telemetry.exporters.base import Exporter

if TYPE_CHECKING:
    from onward.telemetry.spans import Span


def span_fields(span: "Span", *, start: bool, stop: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"id": span.id, "parent_id": span.parent_id, "name": span.name}
    fields["attributes"] = dict(span.attributes)
    for key, wanted, event in (("start_event", start, span.start_event), ("stop_event", stop, span.stop_event)):
        if wanted and event is not None:
            fields[key] = event.to_json()
    return fields


class RecordExporter(Exporter):
    _count = 0

    def _write(self, line: str, kind: str) -> None:
        raise NotImplementedError

    def _put(self, kind: str, **fields: Any) -> None:
        self._count += 1
        record = {"type": kind, **fields, "count": self._count, "pid": os.getpid()}
        self._write(to_json(record), kind)

    def export_start(self, span: "Span") -> None:
        self._put("start", **span_fields(span, start=True, stop=False))

    def export_stop(self, span: "Span") -> None:
        self._put("stop", **span_fields(span, start=False, stop=True))

    def export_event(self, event: Event, span: "Span") -> None:
        self._put("event", span_id=span.id, event=event.to_json())

    def export_error(self, event: Event, span: "Span") -> None:
        self._put("application_error", span_id=span.id, event=event.to_json())

    def export_telemetry_data_error(self, error: Event) -> None:
        self._put("telemetry_data_error", error=error.to_json())

    def export_metrics(self, iteration: int, values: dict[str, float]) -> None:
        self._put("metrics", iteration=iteration, values=values)

    def export_image(self, iteration: int, key: str, path: Path) -> None:
        self._put("image", iteration=iteration, key=key, path=str(path))

    def export_text(self, iteration: int, key: str, path: Path) -> None:
        self._put("text", iteration=iteration, key=key, path=str(path))
