"""`make soak`: 200,000 iterations with saves, validation, exporters and 20 restarts, in which nothing may grow.

One supervised command runs it all. Ten failures come early and ten late, so that a single attempt lives through the
middle half. It exits 1 if a measure is not flat. This file is also the run's config.
"""

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

LENGTH, EVERY = 200_000, 500
FAILURES = [*range(4_750, 50_000, 5_000), *range(150_250, 200_000, 5_000)]
# How much each may rise. Threads and files come and go with a save, so each figure is a median of many readings.
MOST_GROWTH = {"memory (MB)": 1.02, "threads": 1.0, "open files": 1.0, "iteration ÷ yardstick": 1.15}
FILES = {"journals": ".journal", "logs": ".log", "checkpoints": "/checkpoints/", "exporters": "/exported/"}


def usage(process="self"):
    pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
    threads, files = (len(list(Path(f"/proc/{process}/{each}").iterdir())) for each in ("task", "fd"))
    return {"memory (MB)": pages * os.sysconf("SC_PAGE_SIZE") / 1e6, "threads": threads, "open files": files}


def make_config():
    import iterations
    import torch
    from torch.utils.data import DataLoader

    import onward
    from onward import LazyCall as L
    from onward.optim import WarmupCosineLR

    class Gauge(onward.Callback):
        """Between readings it times a bare loop, as a yardstick for the machine's changing speed."""

        def on_attempt_start(self, ctx):
            self.model, self.batch, self.since = iterations.mlp(), torch.randn(32, 10), None

        def on_iteration_end(self, ctx):
            if ctx.iteration in FAILURES and not (mark := Path(f"failed-at-{ctx.iteration}")).exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL) if FAILURES.index(ctx.iteration) % 2 else 1 / 0
            if ctx.iteration % EVERY == 100:
                began = time.perf_counter()
                for _ in range(100):
                    self.model(self.batch).sum().backward()
                ended = time.perf_counter()
                if self.since is not None:
                    pace = (began - self.since) / EVERY / ((ended - began) / 100)
                    row = {"iteration": ctx.iteration, **usage(), "iteration ÷ yardstick": pace}
                    with Path("readings").open("a") as file:
                        print(json.dumps(row), file=file)
                self.since = time.perf_counter()

    exporters = {
        "jsonl": {"path": "exported/rows.jsonl"},
        "tensorboard": {"log_dir": "exported/tensorboard"},
        "otlp": {"endpoint": os.environ["SOAK_COLLECTOR"]},
    }
    return onward.Config(
        model=L(iterations.mlp)(),
        step=lambda model, batch: torch.nn.functional.mse_loss(model(batch[0]), batch[1]),
        optimizer=L(torch.optim.AdamW)(lr=1e-3),
        scheduler=L(WarmupCosineLR)(warmup_iter=100),
        dataloader_train=L(DataLoader)(L(iterations.samples)(), 32, shuffle=True),
        dataloader_val=L(DataLoader)(L(iterations.samples)(), 256, num_workers=1),
        job={"run_dir": "run"},
        trainer={"max_iter": LENGTH, "validation_iter": EVERY, "ema": True, "callbacks": {"gauge": Gauge()}},
        checkpoint={"save_iter": EVERY},
        telemetry={"exporters": exporters},
    )


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        with contextlib.suppress(OSError):  # The sender may have been killed.
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *_):
        pass


def soak(folder):
    """Returns the supervisor's usage, second by second."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server, (folder / "output").open("w") as output:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        given = {"SOAK_COLLECTOR": f"http://127.0.0.1:{server.server_port}", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "onward", "run", Path(__file__).resolve(), "--max-restarts", "20"]
        process = subprocess.Popen(command, cwd=folder, env=os.environ | given, stdout=output, stderr=output)
        readings = []
        while process.poll() is None:
            with contextlib.suppress(OSError):
                readings.append(usage(process.pid))
            time.sleep(1)
        server.shutdown()
    if process.returncode:
        sys.exit((folder / "output").read_text()[-4000:])
    return readings


def is_flat(title, early, late):
    print(title)
    flat = True
    for name in (name for name in MOST_GROWTH if name in early[0]):
        before, after = (statistics.median_low(row[name] for row in rows) for rows in (early, late))
        grew = after > before * MOST_GROWTH[name]
        print(f"  {name:24}{before:8.4g} → {after:.4g}{'  GREW' * grew}")
        flat &= not grew
    return flat


def print_disk(folder):
    sizes = Counter()
    for path in (each for top in ("run", "exported") for each in (folder / top).rglob("*") if each.is_file()):
        sizes[next((kind for kind, sign in FILES.items() if sign in str(path)), "the rest")] += path.stat().st_size
    print("On disk")
    for kind, size in sizes.most_common():
        print(f"  {kind:24}{size / 1e6:8.3f} MB, {size / LENGTH:.1f} bytes an iteration")


def main(folder):
    supervisor = soak(folder)
    rows = [json.loads(line) for line in (folder / "readings").read_text().splitlines()]
    report = subprocess.check_output([sys.executable, "-m", "onward", "report", folder / "run", "--json"])
    report, kept = json.loads(report), len(list((folder / "run/checkpoints").iterdir()))
    print(f"{report['iteration']:,} iterations in {len(report['attempts'])} attempts; {kept} checkpoints are kept")

    def within(start, stop):
        return [row for row in rows if start <= row["iteration"] < stop]

    fifth = len(supervisor) // 5
    verdicts = [
        is_flat("The long attempt's first fifth, and its last", within(50_000, 70_000), within(130_000, 150_000)),
        is_flat("The first five attempts, and the last five", within(0, 25_000), within(175_000, LENGTH)),
        is_flat("The supervisor's first fifth, and its last", supervisor[:fifth], supervisor[-fifth:]),
    ]
    print_disk(folder)
    return all(verdicts) and len(report["attempts"]) == len(FAILURES) + 1 and kept <= 3


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
