"""Train the gpt recipe for about a minute, stop it, kill it, finish it, and show where the time went."""

import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

RUN = Path("runs/demo")
TRAIN = ["run", "gpt", f"job.run_dir={RUN}", "trainer.max_iter=900", "checkpoint.save_iter=150"]


def start(*arguments, remark):
    print(f"\n$ onward {shlex.join(arguments)}\n# {remark}", flush=True)
    return subprocess.Popen([sys.executable, "-m", "onward", *arguments])


def interrupt_after(checkpoint_iteration, number, remark):
    process = start(*TRAIN, remark=remark)
    while process.poll() is None and not (RUN / "checkpoints" / f"iter_{checkpoint_iteration:09d}").exists():
        time.sleep(0.1)
    time.sleep(1.5)
    process.send_signal(number)
    return process


def expect(process, *codes):
    print(f"# exit code {process.wait()}", flush=True)
    if process.returncode not in codes:
        sys.exit("the demo did not go as planned")


if __name__ == "__main__":
    if (RUN / "onward.json").exists():
        shutil.rmtree(RUN)
    # A very quick machine may finish before a signal comes.
    expect(interrupt_after(150, signal.SIGTERM, "This one gets SIGTERM, as from a scheduler."), 75, 0)
    expect(interrupt_after(450, signal.SIGKILL, "The same command goes on. This one gets kill -9."), -9, 0)
    expect(start(*TRAIN, remark="And again, to the end."), 0)
    expect(start("report", str(RUN), remark="Where the time went."), 0)
