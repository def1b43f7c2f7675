"""Fingerprints of what a config's text does not show: the user's code, the values that it reads, ready-made objects."""

import contextlib
import dis
import functools
import inspect
import platform
import re
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from onward.data.fingerprints import fingerprint
from onward.optim.stepper import Stepper
from onward.runs.attempts import CODE_VERSIONS
from onward.train.users_code import functions_of, is_users, with_inner, words_in

Prints = dict[str, str]  # By what a message calls each.

_ADDRESS = re.compile(r"0x[0-9a-f]+")
_CHOICE = re.compile(r"(?!cpu$|cuda$|mps$)[A-Za-z][\w-]{0,23}")  # As "relu". A path, a device or an id is no setting.
_LEAST_TIME = 1e9
_MOST_DIGITS = 12


def prints_of_model(model: nn.Module) -> Prints:
    modules = dict(model.named_modules())
    shown = [f"{name} {type(each).__name__} {_ADDRESS.sub('', each.extra_repr())}" for name, each in modules.items()]
    attributes = [
        (key, _setting(value))
        for each in modules.values()
        for key, value in vars(each).items()
        if key != "training" and not key.startswith("_")
    ]
    code, values = _read(
        dict.fromkeys(type(each).forward for each in modules.values() if not isinstance(each, torch.jit.ScriptModule))
    )
    frozen = [name for name, each in model.named_parameters() if not each.requires_grad]
    settings = [(key, value) for key, value in attributes if value is not None]
    return {"the model": fingerprint(repr([shown, code, settings, frozen])), **_prints_of(values, "the model")}


def prints_of_step(step: Any, updates: Any = None) -> Prints:
    code, values = _read([step, updates])
    if isinstance(step, functools.partial):
        values |= {"arguments": step.args, **step.keywords}
    elif not inspect.isroutine(step):
        values |= _parts_named("self", step, words_in([step]))
    versions = f"{platform.python_version()} {torch.__version__}"
    return {CODE_VERSIONS: versions, "the step's code": fingerprint(code), **_prints_of(values, "the step")}


def prints_of_updates(steppers: list[Stepper], schedulers: Collection[Any]) -> Prints:
    """`schedulers` are the config's. Switches do not count, as torch adds some when it loads state."""
    numbers = [
        sorted((key, each) for key, each in group.items() if type(each) in (float, tuple))
        for stepper in steppers
        for group in stepper.settings_as_built
    ]
    schedules = [each.schedule for each in steppers if each.schedule]
    ready_made = [list(each.built) for each in schedules if any(each.scheduler is given for given in schedulers)]
    kinds = [type(each.optimizer).__name__ for each in steppers]
    return {"the optimizer": fingerprint(repr([kinds, numbers])), "the scheduler": fingerprint(ready_made)}


def _prints_of(values: dict[str, Any], reader: str) -> Prints:
    settings = {name: _setting(value, whole=True) for name, value in values.items()}
    return {f"{name}, which {reader} reads,": fingerprint(each) for name, each in settings.items() if each is not None}


def _read(holders: Iterable[Any]) -> tuple[list[str], dict[str, Any]]:
    """Their code, with that of the user's functions which they name; and the other values that they name."""
    functions = [each for holder in holders for each in functions_of(holder) if is_users(each.__code__)]
    code: list[str] = []
    values: dict[str, Any] = {}
    for function in functions:
        code += [*map(_text_of, with_inner(function.__code__)), repr(_setting(function.__defaults__))]
        words = words_in([function])
        for name, value in _values_named_by(function):
            if inspect.isfunction(value) and is_users(value.__code__):
                functions += [] if value in functions else [value]
            else:
                values |= _parts_named(name, value, words)
    return code, values


def _parts_named(name: str, value: Any, words: set[str]) -> dict[str, Any]:
    """The parts of a value that the code reads, such as some of a script's arguments."""
    if inspect.isroutine(value) or isinstance(value, ModuleType | type | nn.Module):
        return {name: value}
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return {name: value} if parts is None else {f"{name}.{key}": parts[key] for key in sorted(words) if key in parts}


def _text_of(code: CodeType) -> str:
    """The code as text, without line numbers and comments."""
    constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in code.co_consts]
    return repr([code.co_code, code.co_names, [each for each in constants if not isinstance(each, CodeType)]])


def _values_named_by(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its globals and its closure, but not the variables that it sets itself."""
    steps = [step for code in with_inner(function.__code__) for step in dis.get_instructions(code)]
    stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    values = {step.argval: function.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return ((name, value) for name, value in values.items() if name not in stored)


def _setting(value: Any, whole: bool = False) -> str | None:
    """A value as text, if it is what people choose. With `whole`, a criterion or a library's function is too."""
    if type(value) in (bool, int, float):
        is_clock = abs(value) >= _LEAST_TIME or (abs(value) > 1 and len(repr(value)) > _MOST_DIGITS)
        return None if is_clock else repr(value)
    if type(value) is str:
        return value if _CHOICE.fullmatch(value) else None
    if type(value) in (tuple, dict) and value:
        parts = list(value.values() if isinstance(value, dict) else value)[:100]
        return repr([_setting(each, whole) for each in parts if not isinstance(each, dict)])
    if whole and isinstance(value, nn.Module):
        public = {key: each for key, each in vars(value).items() if key != "training" and not key.startswith("_")}
        return f"{type(value).__name__} {_setting(public)}"
    return getattr(value, "__name__", None) if whole and inspect.isroutine(value) else None
