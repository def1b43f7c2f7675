"""Python processes that are forked from the test's, which saves each the three seconds that torch takes to load.

They have their own signals, files, environment and exit code. They share the test's modules and hash seed, and skip
the interpreter's start and its exit handlers, so a test about any of those starts a fresh Python.
"""

import functools
import gc
import io
import logging
import os
import runpy
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torch

from onward.cli import execute
from onward.secrets import redaction

_set_handler = signal.signal  # `helpers.command` puts another in its place for a while.


class ForkingPopen(subprocess.Popen):
    """Forks for `python -m onward`, `python -c` and `python FILE.py`. Anything else it starts as usual."""

    def __init__(self, args, *more, **options):
        if arguments := _forkable(args):
            environment = dict(options.get("env") or os.environ)
            # It runs in the child, with the pipes and the session in place, and never gets to the `exec`.
            options["preexec_fn"] = functools.partial(_be_python, arguments, environment, options.get("pass_fds", ()))
        super().__init__(args, *more, **options)


def start_autograd():
    """Call it before anything is compiled.

    In a CUDA build without a GPU, compiling registers a make-believe device. Autograd would start a thread for that at
    its first use, and then refuse to work in any fork.
    """
    torch.ones((), requires_grad=True).backward()


def _forkable(command):
    """Python's arguments, or None."""
    if not isinstance(command, list) or command[0] != sys.executable:
        return None
    arguments = command[2:] if command[1] == "-P" else command[1:]  # The server that ranks come from has that flag.
    return arguments if arguments[:2] == ["-m", "onward"] or arguments[0].endswith(("-c", ".py")) else None


def _be_python(arguments, environment, kept_files):
    code = 1
    try:
        _forget_the_test(environment, kept_files)
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            execute(arguments[2:], started=time.perf_counter_ns())
        elif arguments[0] == "-c":
            sys.argv = ["-c", *arguments[2:]]
            exec(arguments[1], {"__name__": "__main__"})
        else:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
        code = 0
    except SystemExit as leaving:
        code = leaving.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _forget_the_test(environment, kept_files):
    """What an `exec` would do. Files are replaced and not closed, since the test's objects still have their numbers."""
    gc.freeze()
    gc.enable()
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(each.name) for each in Path("/proc/self/fd").iterdir()} - {0, 1, 2, nothing, *kept_files}:
        os.dup2(nothing, descriptor, inheritable=False)
    sys.stdout, sys.stderr = (_unbuffered(each) for each in (1, 2))
    os.environ.clear()
    os.environ.update(environment)
    logging.root.handlers.clear()
    torch.seed()  # A script would take a test's `manual_seed` for its own.
    redaction._seen.clear()
    signal.signal = _set_handler
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)  # As Python does at its start.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's loaders leave a handler.


def _unbuffered(descriptor):
    return io.TextIOWrapper(io.FileIO(descriptor, "w", closefd=False), errors="backslashreplace", write_through=True)
