"""`onward submit`"""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onward.cli.loading import check_config
from onward.cli.shared import ScriptOption, option
from onward.errors import RefusedError
from onward.launch.nodes import Flags
from onward.launch.rank import explain
from onward.launch.script import find_script
from onward.launch.slurm import Request, job_script, send

if TYPE_CHECKING:
    from onward.config.sections import Config

# sbatch's `-pshort` would otherwise be read as having an -h in it.
SETTINGS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


def submit(
    context: typer.Context,
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="CONFIG [KEY=VALUE]... [SBATCH OPTION]...", help="Such as: job.py --time=4:00:00 --gpus-per-node=8"
        ),
    ],
    nproc: Annotated[
        str, option("nproc", "N", "Ranks on each node; by default its GPUs, or 1.", "nproc-per-node")
    ] = "auto",
    max_restarts: Annotated[int, option("max-restarts", "N", "In each allocation; by default 3.", min=0)] = 3,
    script: ScriptOption = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the job script.")] = False,
) -> None:
    """Send a run to Slurm, and requeue it until it is finished."""
    if "-h" in (words[: words.index("--script")] if script else words):
        return print(context.get_help())
    request = Request.parse(words)
    if nproc not in ("auto", "gpu"):
        Flags(nproc).local_ranks()
    if script:
        if "--dry-run" in request.overrides and not dry_run:  # Whoever means Onward's must not get a real job.
            raise RefusedError(
                f"all that follows {request.config} goes to it; put --dry-run before --script. "
                "To submit a script with a --dry-run of its own, give sbatch the job script that this prints"
            )
        name, workers = find_script(request.config).stem, 0
    else:
        config = _checked(request)
        name, workers = Path(config.job.run_dir).name if config.job.run_dir else config.job.name or "", _workers(config)
    batch = job_script(request, name, nproc, max_restarts, workers)
    if dry_run:
        return print(batch.text, end="")
    sent = send(batch)
    job = sent.stdout.strip().partition(";")[0]
    if sent.returncode and not job:
        hint = ""
        if batch.cpus and batch.cpus.value != "1":
            hint = f". If no node fits it, give a smaller {batch.cpus.name} than the default of {batch.cpus.value}"
        raise RefusedError(f"sbatch did not take the job; correct what it says above{hint}")
    if job.isdecimal():
        with contextlib.suppress(OSError):
            Path(f"slurm-{job}.sh").write_text(batch.text, errors="surrogateescape")
        print(f"submitted job {job}; its script is slurm-{job}.sh, and `scancel {job}` ends it", file=sys.stderr)
        print(job)
    raise typer.Exit(sent.returncode)


def _checked(request: Request) -> "Config":
    try:
        return check_config(request.config, request.overrides, ranks=None)
    except Exception as error:
        raise typer.Exit(explain(error)) from None


def _workers(config: "Config") -> int:
    """The most workers that a loader has, lazy or ready-made. Loaders take turns, so they can share CPUs."""
    counts = [getattr(loader, "num_workers", 0) for loader in (config.dataloader_train, config.dataloader_val)]
    return max((count for count in counts if isinstance(count, int)), default=0)
