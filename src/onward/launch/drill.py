"""Running a job briefly, unbroken and interrupted, with each attempt in new processes."""

import contextlib
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onward.errors import RefusedError
from onward.launch.briefing import Briefing
from onward.launch.diagnosis import Trace, Verdict, diagnose, lacking_kernel, matter
from onward.launch.endings import Ending
from onward.launch.forks import Forks
from onward.launch.nodes import Nodes
from onward.launch.ranks import run_ranks, shared_environment
from onward.telemetry.recorder import clock

LEAST_ITERATIONS = 4

_BRIEF = ("trainer.max_val_iter=2", "trainer.max_test_iter=2", "trainer.skip_first_validation=true")
APART = ("job.resume=auto", "~job.s3_root", "~checkpoint.keep_local", "~checkpoint.jit", "~telemetry.exporters")
_EXACT = ("trainer.deterministic=true", "~trainer.cudnn", "~trainer.max_time_per_run", "~trainer.profiling")


class JobFailedError(Exception):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


@dataclass
class Drill:
    config: str
    overrides: list[str]
    nodes: Nodes
    iterations: int
    scratch: Path
    say: Callable[[str], None]

    def run(self) -> Verdict:
        environment = shared_environment(self.nodes) | {"SLURM_JOB_ID": "", "WANDB_MODE": "disabled"}
        # Two interpreters, since forks of one would agree on the order of a set, and real launches do not.
        with (
            contextlib.closing(Forks(environment, subprocess.DEVNULL)) as one,
            contextlib.closing(Forks(environment, subprocess.DEVNULL)) as other,
        ):
            try:
                return self._compare(one, other)
            except JobFailedError as error:
                if verdict := lacking_kernel(error.ending.text):
                    return verdict
                raise

    def _compare(self, one: Forks, other: Forks) -> Verdict:
        self.say("running it unbroken")
        unbroken = self._trace(one, "unbroken", ["end"])
        if (length := unbroken.length) < LEAST_ITERATIONS:
            raise RefusedError(
                f"the job has {length} iterations, and the drill needs {LEAST_ITERATIONS}; raise trainer.max_iter"
            )
        if length < self.iterations:  # The moments of its save and its validation depend on that.
            self.iterations = length
            unbroken = self._trace(one, "shorter", ["end"])
        self.say("running it with a SIGTERM and a kill -9")
        interrupted = self._trace(other, "interrupted", ["signal", "kill", "end"])
        if not matter(unbroken, interrupted):
            return diagnose(unbroken, interrupted, None)
        self.say("they differ; running it unbroken again, to see why")
        return diagnose(unbroken, interrupted, self._trace(other, "again", ["end"]))

    def _trace(self, forks: Forks, name: str, acts: list[str]) -> Trace:
        (folder := self.scratch / name).mkdir()
        run_dir = self.scratch / "run"
        argv = [
            "onward",
            "run",
            "--",
            self.config,
            *_BRIEF,
            *self.overrides,
            f"job.run_dir={run_dir}",
            *APART,
            *_EXACT,
        ]
        for act in acts:
            plan, ending = {"folder": str(folder), "act": act, "iterations": self.iterations}, None
            while not (folder / act).exists() and (ending is None or ending.code):  # Its own callbacks may stop it too.
                progress = Trace.read(folder).length
                ending = run_ranks(
                    forks, self.nodes.meet(), argv, Briefing(clock(), clock(), restarts=True, drill=plan)
                )
                if ending.failure and not (act == "kill" and (folder / act).exists()):
                    raise JobFailedError(ending)
                if ending.code and not (folder / act).exists() and Trace.read(folder).length == progress:
                    raise RefusedError(
                        "the job stops before it has trained an iteration; look at what calls request_stop"
                    )
        shutil.rmtree(run_dir)
        return Trace.read(folder)
