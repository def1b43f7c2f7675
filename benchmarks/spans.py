"""What a span costs: CPU time beside the cheapest timed block and an OpenTelemetry span, disk, and memory."""

import os
import statistics
import struct
import tempfile
import time
from pathlib import Path

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from onward import telemetry

ROUNDS, SPANS, LONG_RUN = 9, 500_000, 10_000_000
clock = time.perf_counter_ns


class Floor:
    """One reused object, two clock reads, a flat list, and a binary write after every 4,096 spans."""

    __slots__ = ("file", "start", "values")

    def __init__(self, file):
        self.file, self.values = file, []

    def __enter__(self):
        self.start = clock()

    def __exit__(self, kind, error, traceback):
        values = self.values
        values.extend((0, self.start, clock()))
        if len(values) >= 3 * 4096:
            self.file.write(struct.pack(f"<{len(values)}q", *values))
            values.clear()


def floor(folder, count):
    with (folder / "floor").open("wb") as file:
        block = Floor(file)
        for _ in range(count):
            with block:
                pass


def onward(folder, count):
    telemetry.configure(folder / "run")
    with telemetry.application():
        for _ in range(count):
            with telemetry.timed_span("phase"):
                pass


class Nowhere(SpanExporter):
    def export(self, spans):
        return SpanExportResult.SUCCESS


def opentelemetry(folder, count):
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Nowhere(), max_queue_size=count))
    tracer = provider.get_tracer("benchmark")
    for _ in range(count):
        with tracer.start_as_current_span("phase"):
            pass
    provider.shutdown()


def cpu_microseconds(case, count):
    """Of the whole process, so with the writer's thread."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        case(Path(folder), count)
        return (time.process_time() - began) / count * 1e6


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def long_run():
    with tempfile.TemporaryDirectory() as folder:
        telemetry.configure(folder)
        peaks = []
        with telemetry.application():
            for _ in range(5):
                peak = 0
                for _ in range(LONG_RUN // 5 // 10_000):
                    for _ in range(10_000):
                        with telemetry.timed_span("phase"):
                            pass
                    peak = max(peak, resident_megabytes())
                peaks.append(peak)
        size = sum(path.stat().st_size for path in Path(folder).rglob("*.journal"))
    print(f"on disk: {size / LONG_RUN:.2f} bytes a span (target: at most 32)")
    print(f"peak memory in each fifth of {LONG_RUN:,} spans: {', '.join(f'{each:.0f}' for each in peaks)} MB")


if __name__ == "__main__":
    long_run()
    cases = {floor: SPANS, onward: SPANS, opentelemetry: SPANS // 25}
    rounds = [{case: cpu_microseconds(case, count) for case, count in cases.items()} for _ in range(ROUNDS)]
    for case in cases:
        print(f"{case.__name__}: {statistics.median(each[case] for each in rounds):.2f} us")
    for case, target in ((floor, 3), (opentelemetry, 0.1)):
        ratio = statistics.median(each[onward] / each[case] for each in rounds)
        print(f"onward / {case.__name__}: {ratio:.3g} (target: at most {target})")
