"""`onward run`"""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import onward
from onward.errors import OnwardError
from onward.telemetry.recorder import clock
from onward.train.signals import StopSignals

if TYPE_CHECKING:
    from onward.config.sections import Config

EXIT_STOPPED = 75  # EX_TEMPFAIL
EXIT_INTERRUPTED = 130

_INTERPRETER_SEC = 1.0
_EXIT_SEC = 1.5  # What Python takes to unload torch, with some to spare.


def run(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A .py or .yaml file, or a recipe: gpt.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="a.b=v sets, +a.b=v adds, ~a.b deletes.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and print the resolved config.")] = False,
) -> None:
    """Start a run, or go on with it."""
    started = clock() - _age_of_process()
    if not dry_run:
        StopSignals().install()
    try:
        finished = _run(config, overrides or [], dry_run, started)
    except KeyboardInterrupt:
        print("onward: left without saving; the same command goes on from the last checkpoint", file=sys.stderr)
        raise typer.Exit(EXIT_INTERRUPTED) from None
    except OnwardError:
        raise
    except Exception:  # Printed here, since the command-line library takes some errors for its own.
        traceback.print_exc()
        raise typer.Exit(1) from None
    finally:
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):  # A late one must not change the exit code.
            signal.signal(number, signal.SIG_IGN)
    raise typer.Exit(0 if finished else EXIT_STOPPED)


def _run(name: str, overrides: list[str], dry_run: bool, started: int) -> bool:
    from onward.config.describe import describe
    from onward.config.yaml_text import dump_yaml

    imports = [(started, clock())]
    with contextlib.redirect_stdout(sys.stderr) if dry_run else contextlib.nullcontext():
        config, code_dir = _load(name, overrides, imports)
    with _timing(imports):
        from onward.train.attempt import Launch
        from onward.train.trainer import Trainer

    trainer = Trainer(config)
    if dry_run:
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
