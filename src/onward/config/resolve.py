"""Filling in `${...}`, and reading typed text now that its destination is known."""

import re
from typing import Any

from onward.config.lazy import Call
from onward.config.mandatory import require_values
from onward.config.nodes import Items, Node, holds, is_lazy, is_mapping, is_sequence, join, rebuild
from onward.config.references import check_references
from onward.config.scalars import Text, is_needlessly_quoted, read_argument
from onward.config.secrets import remember_secrets
from onward.config.section import SECTIONS, interpolates
from onward.errors import ConfigError

# Where the length is given in epochs, a scheduler keeps this until the data tells how many iterations those are.
LENGTH = "${trainer.max_iter}"

# By what OmegaConf says.
_REMEDIES = {
    r"type now\b": "a name with the time in it would never resume, so date the run with job.append_datetime=true",
    r"type hydra\b|HydraConfig": "that needs @hydra.main; the run's directory is job.run_dir, or ctx.run_dir in code",
    "interpolation type": "register it with OmegaConf.register_new_resolver, in a Python config",
    "Environment variable": "set it, or give a default as in ${oc.env:NAME,default}",
    "": "point ${...} at an existing key, or write \\${ for the characters themselves",
}


def resolve_tree(tree: dict[str, Any], *, interpolate: bool) -> dict[str, Any]:
    remember_secrets(tree)
    tree = {key: require_values(value, key) for key, value in tree.items()}
    if interpolate and holds(tree, interpolates):
        tree = _interpolate(tree)
        remember_secrets(tree)
    return {key: _read_below(value, key) for key, value in tree.items()}


def load_interpolation() -> None:
    """OmegaConf builds its parser when it first meets a `${...}`, which a restart need not wait for."""
    _interpolate({"vars": {"name": 0}, "value": "${vars.name}"})


def _read_below(value: Any, path: str) -> Any:
    """Read the text inside a field. A field that is itself text is read by its section."""
    if path in SECTIONS and is_mapping(value):
        return {key: _read_below(child, join(path, key)) for key, child in value.items()}
    return value if isinstance(value, Text) else _read(value, path)


def _read(value: Any, path: str, annotation: object = None, default: object = None) -> Any:
    if isinstance(value, Text):
        try:
            return read_argument(value, annotation, default)
        except ValueError as error:
            raise ConfigError(f"{path} {error}") from None
    if is_needlessly_quoted(value, annotation, default):
        return _read(Text(value), path, annotation, default)
    if not (is_lazy(value) and any(isinstance(child, str) for key, child in value.items() if key != "_target_")):
        return rebuild(value, lambda key, child: _read(child, join(path, key)))
    named = Call(value, path).named

    def argument(key: str, child: Any) -> Any:
        if key in ("_partial_", "_recursive_"):
            return _read(child, join(path, key), bool)
        if key in named:
            return _read(child, join(path, key), named[key].annotation, named[key].default)
        return _read(child, join(path, key))

    return rebuild(value, argument)


class _Box:
    """Carries an object through OmegaConf, which would turn a dataclass into a dict of its defaults."""

    def __init__(self, content: object) -> None:
        self.content = content

    def __str__(self) -> str:
        return str(self.content)

    def __deepcopy__(self, memo: object) -> "_Box":
        return self


def _box(_: object, value: Any) -> Any:
    if is_sequence(value) or (is_mapping(value) and all(isinstance(key, str | int) for key in value)):
        return rebuild(value, _box, plain=True)
    return value if value is None or type(value) in (bool, int, float, str, Text) else _Box(value)


def _unbox(_: object, value: Any) -> Any:
    if isinstance(value, _Box):
        return value.content
    return rebuild(Items(value) if type(value) is list else Node(value) if type(value) is dict else value, _unbox)


def _interpolate(tree: dict[str, Any]) -> dict[str, Any]:
    from omegaconf import OmegaConf  # Slow to import, and most configs do without.
    from omegaconf.errors import OmegaConfBaseException

    def fill(value: Any, parent: Any, key: Any, in_scheduler: bool) -> Any:
        if not holds(value, interpolates):
            return value
        found = parent[key]
        if found is None and value == LENGTH and in_scheduler:
            return LENGTH
        if not interpolates(value):
            return rebuild(value, lambda inner, child: fill(child, found, inner, in_scheduler))
        if OmegaConf.is_config(found):
            found = OmegaConf.to_container(found, resolve=True)
        from_environment = value.startswith("${oc.env:") and isinstance(found, str)
        return Text(found) if from_environment else _unbox(None, found)

    try:
        check_references(tree)
        root = OmegaConf.create(_box(None, tree), flags={"allow_objects": True})
        return {key: fill(value, root, key, key == "scheduler") for key, value in tree.items()}
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0]
        remedy = next(remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, cause))
        raise ConfigError(f"cannot fill in {error.full_key}: {cause}; {remedy}") from None
    except RecursionError:
        raise ConfigError("the config's ${...} form a circle or go too deep; remove some of them") from None
