"""A process's place among the ranks, as the variables of its launcher give it."""

import os
import subprocess

from onward.errors import ConfigError

STORE_FILE = "ONWARD_STORE_FILE"  # From `onward run --nproc`, on one machine.
SHARE_OF_CORES = "ONWARD_SHARE_OF_CORES"  # From it too: the `OMP_NUM_THREADS` that it has given each rank.
LOOPBACK = ("127.0.0.1", "localhost")

_DEFAULT_PORT = 29_500


def given_place() -> tuple[int, int | None]:
    """The rank, and how many there are if that is given too."""
    rank_alone = None
    for names in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
        rank_alone = rank_alone or (int(rank) if rank.isdecimal() else None)
    return rank_alone or 0, None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def first_slurm_host() -> str:
    if os.environ.get("SLURM_STEP_NUM_NODES") == "1":
        return LOOPBACK[0]
    try:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (KeyError, IndexError, OSError, subprocess.SubprocessError):
        raise ConfigError("this is one of several ranks, but cannot find rank 0; set MASTER_ADDR") from None


def default_port() -> int:
    """Jobs that share a Slurm node get different ones."""
    job, step = (int(os.environ.get(name, "0")) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return 20_000 + (job * 31 + step) % 10_000 if job else _DEFAULT_PORT
