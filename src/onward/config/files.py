"""Loading a config from a Python or YAML file."""

import sys
import sysconfig
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onward.config.modules import new_module
from onward.config.nodes import from_omegaconf
from onward.config.overrides import apply_override
from onward.config.secrets import refuse_hidden
from onward.config.sections import Config, resolve
from onward.config.yaml_text import MAX_BYTES, parse_yaml
from onward.errors import ConfigError, OnwardError, one_line
from onward.secrets.redaction import remember_surroundings

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    "<",
)
_HYDRAS_KEYS = {
    "defaults": "let Hydra compose the config, and give it to Onward: Trainer(hydra.compose(...)).train()",
    "hydra": "remove it and set job.run_dir for the run's directory, or use Trainer(hydra.compose(...))",
}


def load_config(path: Path, overrides: Iterable[str] = ()) -> Config:
    """Read a config file, apply overrides and resolve it. Files beside it become importable."""
    if path.suffix.lower() not in (".py", ".yaml", ".yml"):
        raise ConfigError(f"{path} is not a config file; give a .py or .yaml file")
    folder = str(path.resolve().parent)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    remember_surroundings()  # The file may take them out of the environment.
    if path.suffix.lower() == ".py":
        return finish(_run_python(path), path.stem, overrides)
    config = finish(_read_yaml(path), path.stem, overrides)
    refuse_hidden(config._tree())
    return config


def finish(config: Config, name: str, overrides: Iterable[str]) -> Config:
    """Apply overrides to a copy of the config, and name the job unless it has a name."""
    config = type(config)(**config.to_dict())._as_given_in(config)
    overrides, monitor = list(overrides), getattr(config.checkpoint, "monitor", None)
    for override in overrides:
        apply_override(config, override)
    names_mode = any(each.lstrip("+").startswith(("checkpoint.mode=", "checkpoint=")) for each in overrides)
    if getattr(config.checkpoint, "monitor", monitor) != monitor and not names_mode:
        config.checkpoint.mode = None  # The file's is that of its own monitor.
    if isinstance(config.job, str):  # The whole section is a `${...}`.
        config = resolve(config)
    if config.job.name is None:
        config.job.name = name
    return resolve(config)


def as_config(value: Any, source: str = "the config") -> Config:
    value = from_omegaconf(value)
    if isinstance(value, Config):
        return value
    if not isinstance(value, Mapping):
        found = "empty" if value is None else f"a {'text' if isinstance(value, str) else type(value).__name__}"
        raise ConfigError(f"{source} is {found}; it must be a Config, or a mapping with keys such as model")
    for key, remedy in _HYDRAS_KEYS.items():
        if key in value:
            raise ConfigError(f"{source} has Hydra's key {key}; {remedy}")
    return Config(**{str(key): each for key, each in value.items()})


def _read(path: Path, limit: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(limit)
    except OSError as error:
        raise ConfigError(f"cannot read the config file {path}: {error.strerror}; check the path") from None


def _read_yaml(path: Path) -> Config:
    data = _read(path, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_BYTES >> 20} MiB; keep data in a file of its own")
    return as_config(parse_yaml(data, str(path)), str(path))


def _run_python(path: Path) -> Config:
    source, filename = _read(path), str(path.resolve())
    module = new_module(path)
    try:
        exec(compile(source, filename, "exec", dont_inherit=True), vars(module))
        found = vars(module).get("config")
        if found is None and callable(make_config := vars(module).get("make_config")):
            found = make_config()
    except Exception as error:
        if complaint := _complaint(error, path, filename):
            raise ConfigError(complaint) from None
        raise
    if found is None:
        raise ConfigError(f"{path} gives no config; define `config = Config(...)` or `make_config()` in it")
    return as_config(found, f"the config of {path}")


def _complaint(error: Exception, path: Path, filename: str) -> str | None:
    """A slip in the config file's own lines gets one line. An error in code that it calls gets none."""
    if isinstance(error, SyntaxError):
        return f"{error.filename or path}, line {error.lineno or 1}: {error.msg}; fix the syntax"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename == filename or not frame.filename.startswith(_LIBRARIES)
    ]
    own = [frame for frame in frames if frame.filename == filename]
    where = f"{path}, line {own[-1].lineno}" if own else str(path)
    if isinstance(error, OnwardError):
        return f"{where}: {error}"
    if isinstance(error, ModuleNotFoundError) and frames and frames[-1].filename == filename:
        return f"{where}: {one_line(error)}; install it with pip, or put it beside the config file"
    if frames and not (frames[-1].filename == filename and frames[-1].name in ("<module>", "make_config")):
        return None
    return f"{where}: {one_line(error)}; fix that line"
