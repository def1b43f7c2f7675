"""A config file that is run as a script."""

import os
import sys
from pathlib import Path
from typing import NoReturn

from onward import cli
from onward.launch.importing import expect_users_objects


def main(config_file: str | os.PathLike[str]) -> NoReturn:
    """`onward run CONFIG_FILE`, with the flags and overrides of this program's command line. Give it `__file__`."""
    expect_users_objects()
    cli.execute(["run", str(Path(config_file).absolute()), *sys.argv[1:]])
    sys.exit(0)
