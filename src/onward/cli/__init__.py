"""The `onward` command. Each command imports what it needs when it runs, so that the others start quickly."""

import functools
import os
import sys
from typing import Annotated, NoReturn

import typer

from onward.cli import (
    checkpoints,
    compare,
    drill,
    export,
    ls,
    metrics,
    predict,
    prune,
    replay,
    report,
    rewind,
    run,
    submit,
    trace,
)
from onward.errors import OnwardError, RefusedError, printable
from onward.launch.nodes import flags_in_environment
from onward.version import __version__

app = typer.Typer(
    help="Train PyTorch models on machines that time out, get preempted and crash.",
    epilog="Exit codes: 0 finished; 75 stopped and saved, run again; 2 refused before training; 1 failed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    report.report,
    metrics.metrics,
    checkpoints.checkpoints,
    export.export,
    predict.predict,
    prune.prune,
    trace.trace,
    ls.ls,
    compare.compare,
    replay.samples,
    replay.replay,
    rewind.rewind,
    drill.drill,
):
    app.command()(command)
app.command(context_settings=submit.SETTINGS)(submit.submit)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


_parser = functools.cache(lambda: typer.main.get_command(app))


def load_parser() -> None:
    """typer builds the parser, and loads libraries as it first parses. That would take a fifth of each restart."""
    _parser().make_context("onward", ["ls"])


def main() -> None:
    execute(sys.argv[1:])


def execute(arguments: list[str], started: int | None = None) -> None:
    """`started` is on the telemetry's clock. By default the command is taken to be as old as its process."""
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(errors="backslashreplace")
    try:
        try:
            _parser()(
                _with_script_apart(arguments),
                prog_name="onward",
                obj=started,
                default_map={"run": flags_in_environment()},
            )
        finally:
            sys.stdout.flush()
    except OnwardError as error:
        _fail(error)
    except BrokenPipeError:  # As from `onward metrics RUN | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except OSError as error:
        if error.filename is None:
            raise
        _fail(OnwardError(f"cannot use {error.filename}: {error.strerror}; check that path"))


def _with_script_apart(arguments: list[str]) -> list[str]:
    """All that follows `--script` is the script's, whatever it looks like."""
    end = arguments.index("--") if "--" in arguments else len(arguments)
    for at, word in enumerate(arguments[:end]):
        flag, _, file = word.partition("=")
        if flag == "--script":
            words = [file, *arguments[at + 1 :]] if file else arguments[at + 1 :]
            return [*arguments[:at], flag, "--", *([flag] if arguments[0] == "submit" else []), *words]
    return arguments


def _fail(error: OnwardError) -> NoReturn:
    print(f"onward: {printable(error)}", file=sys.stderr)
    sys.exit(2 if isinstance(error, RefusedError) else 1)
