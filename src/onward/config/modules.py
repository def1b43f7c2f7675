"""A Python config file as a module that other processes can import too."""

import re
import sys
import types
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any


def new_module(path: Path) -> types.ModuleType:
    """An empty module for the file. Spawned workers and a saved config find what it defines under its name."""
    filename = str(path.resolve())
    name = re.sub(r"\W", "_", path.stem)
    taken = name in sys.modules and getattr(sys.modules[name], "__file__", None) != filename
    if taken or name in sys.stdlib_module_names:
        name += "_config"
    if f"{name}.py" != Path(filename).name:
        _make_importable(name, filename)
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = filename
    return module


class _Alias(str):
    """Finds a file under another name than its own, as `my_job` for `my-job.py`.

    It is also an entry of `sys.path`, which `multiprocessing` pickles for each process that it spawns. So it
    arrives there before the dataset that needs it.
    """

    name: str
    filename: str

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.name:
            return None
        return spec_from_file_location(name, self.filename, loader=SourceFileLoader(name, self.filename))

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_importable, (self.name, self.filename)


def _make_importable(name: str, filename: str) -> _Alias:
    alias = _Alias(Path(filename).parent)
    alias.name, alias.filename = name, filename
    places: list[list[Any]] = [sys.path, sys.meta_path]
    for entries in places:
        entries[:] = [each for each in entries if not (isinstance(each, _Alias) and each.name == name)]
    sys.path.append(alias)
    sys.meta_path.insert(0, alias)
    return alias
