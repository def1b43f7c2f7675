"""Python's logging."""

import logging

from onward.telemetry.exporters.records import RecordExporter

_DEFAULT = "onward.telemetry.records"


class LoggingExporter(RecordExporter):
    """Logs each record as JSON, errors at the level ERROR and the rest at `level`.

    The default logger is `onward.telemetry.records`. It prints to stderr unless logging has been set up.
    """

    def __init__(self, logger: logging.Logger | str | None = None, level: int = logging.INFO) -> None:
        self._own = logger is None
        self._logger = logger if isinstance(logger, logging.Logger) else logging.getLogger(logger or _DEFAULT)
        self._level = level
        self._handler = logging.StreamHandler()

    def initialize(self) -> None:
        if self._own:
            self._logger.setLevel(self._logger.level or self._level)
            if not self._logger.hasHandlers():
                self._logger.addHandler(self._handler)

    def _write(self, line: str, kind: str) -> None:
        self._logger.log(logging.ERROR if kind.endswith("error") else self._level, "%s", line)

    def close(self) -> None:
        self._logger.removeHandler(self._handler)
