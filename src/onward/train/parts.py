"""Building a job's parts from their lazy calls, with the arguments that the trainer supplies."""

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from onward.config.lazy import Call, build, check_calls
from onward.config.nodes import children, is_lazy, is_mapping
from onward.config.sections import Config
from onward.data.loaders import empty
from onward.data.seeds import Purpose, plant
from onward.errors import ConfigError, OnwardError, one_line

SINGLE = "default"  # The name of an optimizer or a loader that the config gives none.

_SUPPLIED = ("model", "params", "optimizer", "max_iter")  # To optimizers and schedulers.
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
_EXAMPLES = {
    "model": "LazyCall(Net)(...)",
    "optimizer": "LazyCall(torch.optim.AdamW)(lr=1e-3)",
    "dataloader_train": "LazyCall(DataLoader)(dataset=..., batch_size=32)",
}


def by_name(value: Any) -> dict[str, Any]:
    """One optimizer, scheduler or loader, or a mapping of them, as a mapping."""
    if isinstance(value, dict) and "_target_" not in value:
        return {str(name): each for name, each in value.items() if each is not None}
    return {} if value is None else {SINGLE: value}


def path_of(field: str, name: str) -> str:
    return field if name == SINGLE else f"{field}.{name}"


def check_part(config: Config, field: str) -> None:
    """Refuse a part that is missing or lacks an argument, before anything is built."""
    value = getattr(config, field)
    if value is None and field in _EXAMPLES:
        raise ConfigError(f"the config has no {field}; set it to {_EXAMPLES[field]}")
    several = field in ("optimizer", "scheduler")
    named = several or field in ("dataloader_val", "dataloader_test")
    for name, node in by_name(value).items() if named else [(SINGLE, value)]:
        path = path_of(field, name)
        if isinstance(node, type | str) or (is_mapping(node) and not is_lazy(node)):
            raise ConfigError(f"{path} is {node!r}; give a LazyCall (in YAML, a mapping with _target_) or an object")
        injected: dict[str, Any] = {}
        if several and is_lazy(node):
            first = Call(node, path).positional[:1]
            injected = {path: [*_SUPPLIED, *first], f"{path}.params": ["model"]}
            injected = dict.fromkeys(_paths_under(node, path), _SUPPLIED) | injected
        check_calls(node, path, injected)


def _paths_under(node: Any, path: str) -> Iterator[str]:
    """An optimizer may wrap another, and a scheduler hold others."""
    for key, child in children(node):
        yield f"{path}.{key}"
        yield from _paths_under(child, f"{path}.{key}")


def build_part(node: Any, path: str, /, *args: Any, **kwargs: Any) -> Any:
    if not is_lazy(node):
        return node
    with _blaming_config(path):
        return build(node, path, *args, **kwargs)


def build_loaders(config: Config, field: str) -> Any:
    """None, one, or a mapping of them."""
    built = {}
    for name, node in by_name(getattr(config, field)).items():
        plant(config.trainer.seed, Purpose.BUILD, 0)
        built[name] = build_part(node, path_of(field, name))
    return built[SINGLE] if list(built) == [SINGLE] else built or None


@contextlib.contextmanager
def _blaming_config(path: str) -> Iterator[None]:
    """When torch rejects a value and none of the user's code is involved, a traceback helps nobody."""
    try:
        yield
    except (ValueError, TypeError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, OnwardError):
            raise
        if "but got num_samples=0" in str(error):
            raise empty(path) from None
        if all(frame.filename.startswith(_LIBRARIES) for frame in frames):
            raise ConfigError(f"cannot build {path}: {one_line(error)}; correct its arguments") from None
        raise
