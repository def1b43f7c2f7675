"""Giving a user's own attrs class the `freeze` of a config."""

from typing import Any, TypeVar

import attrs

from onward.config import nodes
from onward.errors import ConfigError

_C = TypeVar("_C", bound=type)


def make_freezable(cls: _C) -> _C:
    """Adds `freeze()`, after which nothing in an object can be changed: nor its lists, dicts and freezable parts."""
    if not hasattr(cls, "__attrs_attrs__") or not cls.__dictoffset__:
        raise ConfigError("make_freezable needs an attrs class without slots; put @attrs.define(slots=False) under it")

    def guarded(method: Any) -> Any:
        def change(self: Any, name: str, *value: Any) -> None:
            if vars(self).get("_frozen"):
                nodes.refuse_change(f"{type(self).__name__}.{name}")
            method(self, name, *value)

        return change

    def freeze(self: Any) -> None:
        for field in attrs.fields(type(self)):
            value = vars(self)[field.name] = nodes.adopt(getattr(self, field.name))
            nodes.freeze(value)
        vars(self)["_frozen"] = True

    for name, member in {
        "__setattr__": guarded(cls.__setattr__),
        "__delattr__": guarded(cls.__delattr__),
        "_frozen": False,
        "freeze": freeze,
    }.items():
        setattr(cls, name, member)
    return cls
