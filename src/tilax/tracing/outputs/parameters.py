"""What a kernel's bytecode does with the name of a parameter."""

import dis
import functools
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from tilax.errors import Location, is_user_code, locate


def is_dismissed(kernel: Callable[..., Any], name: str) -> bool:
    """Whether the author marks the parameter as unused in one of Python's ways: `_name`, or `del name`."""
    if name.startswith("_"):
        return True
    code = _code_of(kernel)
    uses = [x.opname for x in dis.get_instructions(code) if _names(x, name)] if code else []
    return any(opname.startswith("DELETE") for opname in uses)


def is_never_read(kernel: Callable[..., Any], name: str) -> bool:
    """Whether no code can get at the value of the parameter."""
    code = _code_of(kernel)
    return code is not None and name in _unread_parameters(code)


@functools.lru_cache(maxsize=256)
def _unread_parameters(code: CodeType) -> set[str]:
    if {"locals", "vars"}.intersection(code.co_names):
        return set()
    unread = set(code.co_varnames[: code.co_argcount]).difference(code.co_cellvars)
    for instruction in dis.get_instructions(code):
        if "LOAD_FAST" in instruction.opname:
            names = instruction.argval
            unread.difference_update(names if isinstance(names, tuple) else [names])
    return unread


def rebinding(kernel: Callable[..., Any], name: str) -> Location | None:
    """The first `name = ...` in the kernel, or in a function within it."""
    for code in _with_inner(_code_of(kernel)):
        for instruction in dis.get_instructions(code):
            if instruction.opname.startswith(("STORE_FAST", "STORE_DEREF")) and _names(instruction, name):
                return locate((code, instruction.offset))
    return None


def _names(instruction: dis.Instruction, name: str) -> bool:
    """From Python 3.13, one instruction may stand for two, and the first name is that of the first."""
    argument = instruction.argval
    return name == (argument[0] if isinstance(argument, tuple) and argument else argument)


def _code_of(function: Any) -> CodeType | None:
    """That of the user's function, under any partial application and any wrapper that is not the user's."""
    while function is not None:
        for candidate in (function, type(function).__call__):
            if isinstance(code := getattr(candidate, "__code__", None), CodeType) and is_user_code(code):
                return code
        function = getattr(function, "func", None) or getattr(function, "__wrapped__", None)
    return None


def _with_inner(code: CodeType | None) -> Iterator[CodeType]:
    if code is not None:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _with_inner(constant)
