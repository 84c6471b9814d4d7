"""Closure conversion for a body that is not traced, by looking at its variables.

The body may run after `vmap` or `grad` has unwrapped its operands, or long after the call, as under `jax.checkpoint`.
So the tracers and Refs that it closes over become operands, and its other variables get their old values back.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import jax

from tilax import _jax
from tilax.errors import JAX_FOLDER, is_user_code
from tilax.language.names import Named


@dataclass(frozen=True, eq=False)
class _Variable:
    read: Callable[[], Any]
    write: Callable[[Any], None]


class Closure:
    """What a function, and the functions that it names, close over now."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._plain: list[tuple[_Variable, Any]] = []
        self._passed: list[_Variable] = []
        self._seen: set[Any] = set()
        self._visit(function)

    def operands(self) -> list[Any]:
        """The pytrees that hold a tracer or a Ref."""
        return [variable.read() for variable in self._passed]

    @contextmanager
    def as_it_was(self) -> Iterator[None]:
        with _assigned(self._plain):
            yield

    @contextmanager
    def given(self, operands: Sequence[Any]) -> Iterator[None]:
        with _assigned(list(zip(self._passed, operands, strict=True))):
            yield

    def _visit(self, function: Any) -> None:
        for key, variable in _variables(function):
            if key in self._seen:
                continue
            self._seen.add(key)
            try:
                value = variable.read()
                leaves = jax.tree.leaves(value, is_leaf=lambda x: _jax.is_ref(x) or isinstance(x, Iterator))
            except (TypeError, ValueError):  # It has no value yet, or is a dict whose keys have no order.
                continue
            # A `Named` Ref is one that the user has kept from an earlier run, to look at.
            if any(is_operand(x) and not isinstance(x, Named) for x in leaves):
                self._passed.append(variable)
            else:
                self._plain.append((variable, value))
            for leaf in leaves:
                self._visit(leaf)


def is_operand(x: Any) -> bool:
    return _jax.is_live(x) if isinstance(x, jax.core.Tracer) else _jax.is_ref(x)


@contextmanager
def _assigned(values: Sequence[tuple[_Variable, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for variable, value in values:
            with suppress(KeyError, ValueError):  # The variable has been deleted.
                if (present := variable.read()) is not value:
                    stack.callback(variable.write, present)
                    variable.write(value)
        yield


def _variables(function: Any) -> Iterator[tuple[Any, _Variable]]:
    """Each with a key that is the same however it is reached."""
    if isinstance(function, functools.partial):
        yield id(function), _arguments(function)
    if not isinstance(function, FunctionType):
        return
    code = function.__code__
    if code.co_filename.startswith(JAX_FOLDER) and not is_user_code(code):
        return
    for cell in function.__closure__ or ():
        yield id(cell), _attribute(cell, "cell_contents")
    for name in ("__defaults__", "__kwdefaults__"):
        yield (id(function), name), _attribute(function, name)
    scope = function.__globals__
    for name in sorted(_names(code) & scope.keys()) if is_user_code(code) else ():
        yield (
            (id(scope), name),
            _global(scope, name),
        )


def _attribute(owner: Any, name: str) -> _Variable:
    return _Variable(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))


def _global(scope: dict[str, Any], name: str) -> _Variable:
    return _Variable(functools.partial(scope.__getitem__, name), functools.partial(scope.__setitem__, name))


def _arguments(partial: Any) -> _Variable:
    def write(value: Any) -> None:
        partial.__setstate__((*value, vars(partial)))

    return _Variable(lambda: (partial.func, partial.args, partial.keywords), write)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
