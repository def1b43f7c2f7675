"""From a command line's CONFIG and overrides to a checked trainer."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from onward.launch.importing import expect_users_objects, importing_libraries
from onward.telemetry.recorder import clock
from onward.train.launch import Launch

if TYPE_CHECKING:
    from onward.config.sections import Config
    from onward.train.trainer import Trainer


def load_trainer(name: str, overrides: list[str], launch: Launch, trains: bool = True) -> "Trainer":
    imports = [(launch.started, clock())]
    config, code_dir = _load(name, overrides, imports)
    with _importing(imports):
        from onward.train.trainer import Trainer

        if trains:
            import_module("torch._dynamo")  # As each optimizer does.
    trainer = Trainer(config)
    trainer._launch = replace(launch, code_dir=code_dir, imports=tuple(imports))
    return trainer


def check_config(name: str, overrides: list[str], ranks: int | None) -> "Config":
    """As far as that can be done without building anything."""
    with contextlib.redirect_stdout(sys.stderr):
        config = load_trainer(name, overrides, Launch(clock()), trains=False).config
    if ranks is not None:
        from onward.parallel.shape import Shape

        Shape.of(config, ranks)
    return config


@contextlib.contextmanager
def _importing(stretches: list[tuple[int, int]]) -> Iterator[None]:
    began = clock()
    with importing_libraries():
        yield
    stretches.append((began, clock()))


def _load(name: str, overrides: list[str], imports: list[tuple[int, int]]) -> tuple["Config", Path]:
    """The config, and the directory whose git commit describes the code."""
    from onward import recipes
    from onward.config.files import finish, load_config

    path = Path(name).expanduser()
    if not path.suffix and not path.is_file():
        with _importing(imports):
            config = recipes.make_config(name)
        return finish(config, name, overrides), Path.cwd()
    if "" not in sys.path:  # As under `python -m`, a config can import the project that it is run from.
        sys.path.append(str(Path.cwd()))
    if path.is_file():
        with _importing(imports):
            from onward.data.seeds import seed_plainly
        seed_plainly(_seed_in(overrides))  # The file may build ready-made objects.
    expect_users_objects()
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
