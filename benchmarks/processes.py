"""Whole processes, from their launch to their exit."""

import os
import random
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ONWARD = [str(Path(sys.executable).with_name("onward"))]
PEERS = ("Lightning", "Accelerate", "HF Trainer")
TURN_SEC = 0.25
LEAVING_EARLY = """
import os
from onward.recipes import gpt

config, steps = gpt.make_config(), iter(range(1, 10**9))
config.step = lambda model, batch: os._exit(0) if next(steps) == 2 else gpt.step(model, batch)
"""


def in_turns(commands, folder, **environment):
    """Each command's seconds. They run one at a time, a quarter of a second each, and so meet the same machine."""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", **environment}
    seconds, running = dict.fromkeys(commands, 0.0), dict.fromkeys(commands)
    with tempfile.TemporaryFile("w+") as errors:
        try:
            while running:
                for side in list(running):
                    began = time.perf_counter()
                    process = running[side] = running[side] or subprocess.Popen(
                        commands[side], cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=errors
                    )
                    _take_turn(process)
                    seconds[side] += time.perf_counter() - began
                    if process.poll() is not None and running.pop(side).returncode:
                        errors.seek(0)
                        sys.exit(f"{errors.read()[-4000:]}\n{side} failed")
        finally:
            for process in filter(None, running.values()):
                process.kill()
    return seconds


def _take_turn(process):
    process.send_signal(signal.SIGCONT)
    if process.returncode is None:
        descriptor = os.pidfd_open(process.pid)
        select.select([descriptor], [], [], TURN_SEC)
        os.close(descriptor)
        process.send_signal(signal.SIGSTOP)


def _rounds(count, one_round):
    times = [one_round(random.Random(number)) for number in range(count)]
    return {side: [each[side] for each in times] for side in times[0]}


def _shuffled(commands, generator):
    return dict(generator.sample(list(commands.items()), len(commands)))


def _gpt_commands(sides, length, config="gpt"):
    commands = {side: [sys.executable, str(HERE / "gpt_scripts.py"), side, side, str(length)] for side in sides}
    return commands | {"Onward": [*ONWARD, "run", config, "job.run_dir=Onward", f"trainer.max_iter={length}"]}


def whole_gpt(rounds, sides=("by hand", "by hand, not fused", *PEERS), length=2000):
    def one_round(generator):
        with tempfile.TemporaryDirectory() as folder:
            return in_turns(_shuffled(_gpt_commands(sides, length), generator), folder)

    return _rounds(rounds, one_round)


def resumed_gpt(rounds, sides=("by hand", *PEERS)):
    """To the end of the first iteration."""
    with tempfile.TemporaryDirectory() as folder:
        saved, copy = Path(folder, "saved"), Path(folder, "copy")
        saved.mkdir()
        in_turns(_gpt_commands(sides, 10), saved)
        (saved / "job.py").write_text(LEAVING_EARLY)

        def one_round(generator):
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(saved, copy)
            return in_turns(_shuffled(_gpt_commands(sides, 2000, "job.py"), generator), copy, LEAVE_EARLY="1")

        return _rounds(rounds, one_round)


def quick_commands(rounds):
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "help": [*ONWARD, "--help"],
        "report": [*ONWARD, "report", "runs/demo"],
    }
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, HERE.parent / "examples/demo.py"], cwd=folder, check=True, capture_output=True)
        return _rounds(rounds, lambda generator: in_turns(_shuffled(commands, generator), folder))
