"""`onward run`"""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onward
from onward.errors import ConfigError, OnwardError, RefusedError, peer_is_gone
from onward.launch import ranks
from onward.launch.nodes import Flags, find_node
from onward.report.wording import printable
from onward.telemetry.devices import rank_and_world_size
from onward.telemetry.recorder import clock
from onward.train.signals import StopSignals

if TYPE_CHECKING:
    from onward.config.sections import Config

EXIT_STOPPED = 75  # EX_TEMPFAIL
EXIT_INTERRUPTED = 130

_INTERPRETER_SEC = 1.0
_EXIT_SEC = 1.5  # What Python takes to unload torch, with some to spare.


def _option(name: str, metavar: str, text: str, *others: str) -> Any:
    spellings = dict.fromkeys(f"--{each}" for one in (name, *others) for each in (one, one.replace("-", "_")))
    return typer.Option(*spellings, metavar=metavar, help=text, show_default=False)


def run(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A .py or .yaml file, or a recipe: gpt.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="a.b=v sets, +a.b=v adds, ~a.b deletes.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and print the resolved config.")] = False,
    nproc: Annotated[str, _option("nproc", "N", "Ranks on this machine: a number, or gpu.", "nproc-per-node")] = "1",
    nnodes: Annotated[str, _option("nnodes", "N", "Machines. This and the rest are torchrun's.")] = "1",
    node_rank: Annotated[int | None, _option("node-rank", "N", "This machine's number, from 0.")] = None,
    master_addr: Annotated[str | None, _option("master-addr", "HOST", "Machine 0.")] = None,
    master_port: Annotated[int | None, _option("master-port", "PORT", "A free port on it; by default 29500.")] = None,
    rdzv_backend: Annotated[str | None, _option("rdzv-backend", "NAME", "c10d numbers the machines itself.")] = None,
    rdzv_endpoint: Annotated[str | None, _option("rdzv-endpoint", "HOST:PORT", "Where they meet.")] = None,
    rdzv_id: Annotated[str, _option("rdzv-id", "ID", "The same on all of a job's machines.")] = "none",
    rdzv_conf: Annotated[str, _option("rdzv-conf", "KEY=VALUE,...", "For the backend.")] = "",
    local_addr: Annotated[str | None, _option("local-addr", "HOST", "How the others reach this machine.")] = None,
) -> None:
    """Start a run, or go on with it."""
    started = int(os.environ.get(ranks.STARTED, "0")) or clock() - _age_of_process()
    flags = Flags(
        nproc, nnodes, node_rank, master_addr, master_port, rdzv_backend, rdzv_endpoint, rdzv_id, rdzv_conf, local_addr
    )
    size = flags.local_ranks() * flags.node_range()[1]
    if size > 1 and not dry_run:
        if rank_and_world_size()[1] > 1 and flags.node_range()[1] == 1:
            raise ConfigError("this process is one of several ranks already; leave out --nproc, or give --nnodes too")
        raise typer.Exit(ranks.run_ranks(["run", "--", config, *(overrides or [])], find_node(flags), started))
    if not dry_run:
        StopSignals().install()
    try:
        code = 0 if _run(config, overrides or [], size if dry_run else None, started) else EXIT_STOPPED
    except (Exception, KeyboardInterrupt) as error:  # The command-line library would take some for its own.
        code = _explain(error)
    finally:
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):  # A late one must not change the exit code.
            signal.signal(number, signal.SIG_IGN)
    if code not in (0, EXIT_STOPPED) and rank_and_world_size()[1] > 1:
        sys.stdout.flush()
        os._exit(code)  # The others learn of it when its connections close, and an orderly end could wait for them.
    raise typer.Exit(code)


def _explain(error: BaseException) -> int:
    """Returns the exit code."""
    rank, size = rank_and_world_size()
    if isinstance(error, KeyboardInterrupt):
        code, text = EXIT_INTERRUPTED, "onward: left without saving; the same command goes on from the last checkpoint"
    elif isinstance(error, OnwardError):
        code, text = 2 if isinstance(error, RefusedError) else 1, f"onward: {printable(error)}"
    else:
        code, text = 1, "".join(traceback.format_exception(error)).rstrip()
        text = f"onward: rank {rank} failed:\n{text}" if size > 1 else text
    ranks.leave_last_words(text, first_hand=not peer_is_gone(error))
    return code


def _run(name: str, overrides: list[str], dry_ranks: int | None, started: int) -> bool:
    """With `dry_ranks` it only checks the config, for that many ranks. Returns whether the run is finished."""
    from onward.config.describe import describe
    from onward.config.yaml_text import dump_yaml

    imports = [(started, clock())]
    with contextlib.redirect_stdout(sys.stderr) if dry_ranks else contextlib.nullcontext():
        config, code_dir = _load(name, overrides, imports)
    with _timing(imports):
        from onward.train.attempt import Launch
        from onward.train.trainer import Trainer

    trainer = Trainer(config)
    if dry_ranks:
        from onward.parallel.shape import Shape

        Shape.of(trainer.config, dry_ranks)
        print(dump_yaml(describe(trainer.config._tree())), end="")
        return True
    trainer._launch = Launch(started, _EXIT_SEC, code_dir, tuple(imports))
    return trainer.train().status == "finished"


@contextlib.contextmanager
def _timing(stretches: list[tuple[int, int]]) -> Iterator[None]:
    began = clock()
    yield
    stretches.append((began, clock()))


def _load(name: str, overrides: list[str], imports: list[tuple[int, int]]) -> tuple["Config", Path]:
    """The config, and the directory whose git commit describes the code."""
    from onward import recipes
    from onward.config.files import finish, load_config

    path = Path(name).expanduser()
    if not path.suffix and not path.is_file():
        with _timing(imports):
            return finish(recipes.make_config(name), name, overrides), Path.cwd()
    if "" not in sys.path:  # As under `python -m`, a config can import the project that it is run from.
        sys.path.append(str(Path.cwd()))
    if path.is_file():
        with _timing(imports):
            from onward.data.seeds import seed_plainly
        seed_plainly(_seed_in(overrides))  # The file may build ready-made objects.
    config = load_config(path, overrides)
    if hasattr(config.model, "parameters") and config.trainer.seed != _seed_in(overrides):
        print(
            f"warning: the ready-made model was built before trainer.seed={config.trainer.seed} was known, so its "
            "first weights ignore it; make it a LazyCall, or give the seed on the command line",
            file=sys.stderr,
        )
    return config, path.absolute().parent


def _seed_in(overrides: list[str]) -> int:
    seeds = [each.partition("=")[2] for each in overrides if each.startswith("trainer.seed=")]
    return int(seeds[-1]) if seeds and seeds[-1].isdecimal() and len(seeds[-1]) < 100 else 0


def _age_of_process() -> int:
    """In nanoseconds, with the interpreter's own start where the system tells it."""
    least = time.perf_counter() - onward._LOADED_AT
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError, AttributeError, IndexError):
        age = least
    # A process that a shell became through `exec` is as old as that shell.
    return int((age if least < age < least + _INTERPRETER_SEC else least) * 1e9)
