"""Writes config-reference.md from the config's sections. `make docs` runs it.

A field's meaning is the string under it in the source, and a section's is its docstring.
In either, `docs/PAGE.md` or `docs/PAGE.md#anchor` becomes a link.
"""

import ast
import inspect
import itertools
import re
import types
import typing
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path

import attrs

from onward.config import checks
from onward.config.section import Section
from onward.config.sections import Config

PAGE = Path(__file__).with_name("config-reference.md")

HEAD = """\
<!-- `make docs` writes this page from the sections in src/onward/config/. Edit the text there. -->

# Config reference

These are all the fields of `onward.Config`. [Config](config.md) explains files, overrides, and the types
[period and duration](config.md#periods-and-durations). An *object* is a lazy call, or the thing itself. A field without
a default is unset, which is `None` in Python and `null` in YAML and on the command line.
"""

_TYPE_NAMES = {typing.Any: "object", str: "text", dict: "mapping", timedelta: "duration"}


def reference() -> str:
    return "\n".join([HEAD, *_sections(Config)])


def meanings(section: type[Section]) -> dict[str, str]:
    """By field. Python drops a string that follows an assignment, so they are read from the source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    found = {
        field.target.id: below.value.value
        for field, below in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(below, ast.Expr) and isinstance(below.value, ast.Constant)
    }
    for name in attrs.fields_dict(section):
        if not found.get(name, "").strip():
            raise ValueError(f"{section.__name__}.{name} has no meaning; write it as a string under the field")
    return found


def _sections(section: type[Section]) -> Iterator[str]:
    path, texts, inner = section._path, meanings(section), []
    yield f"{'#' * (2 + path.count('.'))} {f'`{path}`' if path else 'Top level'}\n"
    yield f"{_markdown(section.__doc__)}\n"
    yield "| Field | Type | Default | Meaning |\n|---|---|---|---|"
    for field in attrs.fields(section):
        key = f"{path}.{field.name}".lstrip(".")
        if inspect.isclass(field.type) and issubclass(field.type, Section):
            inner.append(field.type)
            kind = f"[section](#{key.replace('.', '')})"
        else:
            kind = "period" if field.metadata["check"] is checks.period else _type(field.type)
        yield f"| `{key}` | {kind} | {_default(field.default)} | {_markdown(texts[field.name])} |"
    yield ""
    for each in inner:
        yield from _sections(each)


def _type(annotation: typing.Any) -> str:
    origin = typing.get_origin(annotation)
    arguments = [each for each in typing.get_args(annotation) if each not in (None, types.NoneType)]
    if origin is typing.Literal:
        return ", ".join(f"`{each}`" for each in arguments)
    if origin in (types.UnionType, typing.Union):
        # A duration's text is how it is written, and no type of its own.
        return " or ".join(_type(each) for each in arguments if each is not str or timedelta not in arguments)
    if origin is list:
        return f"list of {_type(arguments[0])}"
    return _TYPE_NAMES.get(origin or annotation) or annotation.__name__


def _default(value: object) -> str:
    if value is None or isinstance(value, attrs.Factory):
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _markdown(text: str) -> str:
    line = " ".join(text.split()).replace("|", r"\|")
    return re.sub(r"docs/([\w-]+\.md(?:#[\w-]+)?)", r"[\1](\1)", line)


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
