"""Fingerprints of what a config's text does not show: the code of the step, and ready-made models and optimizers."""

import contextlib
import dis
import functools
import inspect
import platform
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn

from onward.data.fingerprints import fingerprint
from onward.train.users_code import functions_of, is_users, with_inner

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_LEAST_TIME = 1e9  # A number as large is a reading of the clock, and no setting.


def model_print(model: nn.Module) -> str:
    """Of the whole model, as it was built."""
    modules = dict(model.named_modules())
    shown = [f"{name} {type(each).__name__} {_ADDRESS.sub('', each.extra_repr())}" for name, each in modules.items()]
    forwards = dict.fromkeys(type(each).forward for each in modules.values())
    return fingerprint([shown, _code_of(forwards)])


def code_prints(model: str, step: Any, optimizers: Mapping[str, Any]) -> dict[str, str]:
    """They can be compared only among the same `versions`. `optimizers` are the config's."""
    settings = [[name, type(each).__name__, _numbers(*_settings_of(each))] for name, each in optimizers.items()]
    given = [*step.args, *step.keywords.values()] if isinstance(step, functools.partial) else []
    return {
        "versions": f"{platform.python_version()} {torch.__version__}",
        "model": model,
        "step": fingerprint([_code_of([step]), _numbers(*given)]),
        "optimizer": fingerprint(settings),
    }


def _settings_of(optimizer: Any) -> list[Any]:
    """Without its switches, to which torch adds when it loads state."""
    return [each for each in getattr(optimizer, "defaults", {}).values() if not isinstance(each, bool)]


def changed_code(before: Any, now: dict[str, str]) -> list[str]:
    if not isinstance(before, dict) or before.get("versions") != now["versions"]:
        return []
    return [part for part in now if before.get(part) != now[part]]


def _code_of(values: Iterable[Any]) -> list[str]:
    """With that of the user's functions which they name. Line numbers and comments do not count."""
    functions = [each for value in values for each in functions_of(value) if is_users(each.__code__)]
    described = []
    for function in functions:
        codes, named = list(with_inner(function.__code__)), list(_values_named_by(function))
        described += [*map(_text_of, codes), _numbers(*named, *function.__defaults__ or ())]
        called = dict.fromkeys(each for each in named if inspect.isfunction(each) and is_users(each.__code__))
        functions += [each for each in called if each not in functions]
    return described


def _text_of(code: CodeType) -> str:
    constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in code.co_consts]
    return repr([code.co_code, code.co_names, [each for each in constants if not isinstance(each, CodeType)]])


def _values_named_by(function: FunctionType) -> Iterator[Any]:
    """Its globals and its closure, but not the variables that it sets itself."""
    steps = [step for code in with_inner(function.__code__) for step in dis.get_instructions(code)]
    stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    values = {step.argval: function.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return (value for name, value in values.items() if name not in stored)


def _numbers(*values: Any) -> str:
    flat = [each for value in values for each in (value if type(value) is tuple else [value])]
    return repr([each for each in flat if type(each) in (bool, int, float) and abs(each) < _LEAST_TIME])
