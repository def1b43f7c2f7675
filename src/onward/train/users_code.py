"""What can be read from the user's code without running it."""

import dis
import functools
import inspect
import itertools
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts")),
    str(Path(__file__).parents[1]),
    "<frozen",
    "<string>",
)


def is_users(code: CodeType) -> bool:
    return not code.co_filename.startswith(_LIBRARIES)


def running_script() -> FrameType | None:
    """The top level of the user's script, or the notebook's cell, that has called Onward. None under a command."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    tops = (each for each in frames if each.f_globals.get("__name__") == "__main__" and is_users(each.f_code))
    return next((each for each in tops if each.f_code.co_name == "<module>"), None)


def functions_of(value: Any) -> Iterator[FunctionType]:
    """The function itself, or the methods of an object."""
    while isinstance(value, functools.partial):
        value = value.func
    members = (
        [value] if inspect.isroutine(value) else [each for cls in type(value).__mro__ for each in vars(cls).values()]
    )
    for member in members:
        function = (
            member.__func__ if isinstance(member, staticmethod | classmethod) or inspect.ismethod(member) else member
        )
        if inspect.isfunction(function) and inspect.isfunction(function := inspect.unwrap(function)):
            yield function


def with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner(constant)


def words_in(values: Iterable[Any]) -> set[str]:
    """The names and texts that the code of these functions and objects has."""
    functions = {function for value in values for function in functions_of(value)}
    codes = (code for function in functions for code in with_inner(function.__code__))
    return {word for code in codes for word in (*code.co_names, *code.co_consts) if isinstance(word, str)}


def can_return_a_value(function: Any) -> bool:
    """False if it has no `return` but a bare one."""
    if (code := getattr(inspect.unwrap(function), "__code__", None)) is None:
        return True
    for before, step in itertools.pairwise(dis.get_instructions(code)):
        loads_none = before.opname == "LOAD_CONST" and before.argval is None and not step.is_jump_target
        if (step.opname == "RETURN_VALUE" and not loads_none) or (
            step.opname == "RETURN_CONST" and step.argval is not None
        ):
            return True
    return False
