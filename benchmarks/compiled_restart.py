"""A compiled `gpt`, launched and then restarted as on a new node: with the same home, and an empty `TMPDIR`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB = """
from onward import Callback, recipes

class Announce(Callback):
    def on_iteration_end(self, ctx):
        print("trained to a loss of", ctx.metrics["loss"], flush=True)
        ctx.request_stop()

config = recipes.make_config("gpt")
config.trainer.compile, config.trainer.callbacks = True, {"announce": Announce()}
"""


def seconds_to_first_iteration(home):
    with tempfile.TemporaryDirectory() as node:
        environment = {**os.environ, "XDG_CACHE_HOME": f"{home}/.cache", "TMPDIR": node}
        environment.pop("TORCHINDUCTOR_CACHE_DIR", None)
        command, began = [sys.executable, "-m", "onward", "run", "job.py"], time.perf_counter()
        with subprocess.Popen(command, cwd=home, env=environment, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline().startswith("trained")
            return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        first, again = seconds_to_first_iteration(folder), seconds_to_first_iteration(folder)
        size = sum(each.stat().st_size for each in Path(folder, ".cache").rglob("*"))
    print(f"first launch {first:.1f} s, restart {again:.1f} s, ratio {again / first:.2f} (target: at most 0.3)")
    print(f"the cache holds {size / 1e6:.0f} MB")
