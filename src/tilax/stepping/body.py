"""The stand-in for a body: one primitive that takes its Refs, and holds its Python for later."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive

from tilax import _jax
from tilax.compat.patches import allowing_overruns
from tilax.errors import SpecError, function_location
from tilax.language.debug import enable_debug_checks, enable_poison_buffers
from tilax.language.grid import present_grid
from tilax.language.names import name_refs, signature_of
from tilax.language.tpu.peers import current_cores
from tilax.language.views import Choice
from tilax.stepping.closures import Closure, is_operand
from tilax.stepping.silence import silently

is_stepping: ContextVar[bool] = ContextVar("is_stepping", default=False)  # Whether a body is running on real arrays.

body_p = Primitive("tilax_body")
body_p.multiple_results = True


@body_p.def_effectful_abstract_eval
def _effects(*avals: _jax.Aval, body: "Body") -> tuple[list[Any], set[Any]]:
    refs = [n for n, aval in enumerate(avals) if isinstance(aval, jax.ref.AbstractRef)]
    return [], {*map(_jax.ReadEffect, refs), *map(_jax.WriteEffect, refs)}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _View:
    ref: Any
    transforms: tuple[Any, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Chosen:
    index: Any
    refs: tuple[Any, ...]


def _opened(tree: Any) -> Any:
    """The same pytree, with the Refs and the indices in its views as leaves."""

    def opened(x: Any) -> Any:
        if isinstance(x, Choice):
            return _Chosen(x.index, _opened(x.refs))
        return _View(*_opened(_jax.split_view(x))) if isinstance(x, _jax.TransformedRef) else x

    return jax.tree.map(opened, tree, is_leaf=_jax.is_ref)


def _closed(tree: Any) -> Any:
    def closed(x: Any) -> Any:
        if isinstance(x, _Chosen):
            return Choice(x.index, _closed(x.refs))
        return _jax.TransformedRef(x.ref, _closed(x.transforms)) if isinstance(x, _View) else x

    return jax.tree.map(closed, tree, is_leaf=lambda x: isinstance(x, _View | _Chosen))


class Body:
    """A call of the user's function that has been put off. Make it where the call would have been traced."""

    def __init__(self, function: Callable[..., Any], closure: Closure | None, /, *args: Any, **kwargs: Any) -> None:
        self.function, self.closure = function, closure
        self.snapshots: Sequence[int] = ()  # The aliased inputs that keep their old values, unless they are written.
        self.reads_past_bounds = False
        leaves, self._tree = jax.tree.flatten(_opened((args, kwargs, closure.operands() if closure else [])))
        self._is_passed = list(map(is_operand, leaves))
        self._others = [x for x, is_passed in zip(leaves, self._is_passed, strict=True) if not is_passed]
        operands = [x for x, is_passed in zip(leaves, self._is_passed, strict=True) if is_passed]
        self.types = list(map(jax.typeof, operands))
        self._settings, self._axes, self._grid = _jax.current_settings(), _jax.named_axes(), present_grid()
        self._flags = [(x, x.value) for x in (current_cores, enable_debug_checks, enable_poison_buffers)]
        body_p.bind(*operands, body=self)

    @property
    def is_kernel(self) -> bool:
        """Whether it is the body of a call, and not that of a pipeline."""
        return self.closure is not None

    def __repr__(self) -> str:
        return repr(self.function)

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_jax.as_in_kernel(self._settings, self._axes))
            stack.enter_context(self._grid())
            for flag, value in self._flags:
                stack.enter_context(flag(value))
            yield

    def call(self, operands: Sequence[Any]) -> None:
        passed, others = iter(operands), iter(self._others)
        leaves = [next(passed if is_passed else others) for is_passed in self._is_passed]
        args, kwargs, captured = _closed(jax.tree.unflatten(self._tree, leaves))
        with ExitStack() as stack:
            if self.closure:
                stack.enter_context(self.closure.given(captured))
            else:
                name_refs(self.function, args, kwargs)
            result = self.function(*args, **kwargs)
        if result is not None:
            raise SpecError(
                f"{'A kernel' if self.is_kernel else 'The body of a pipeline'} must return None.",
                function_location(self.function),
                cause=f"This one returns a value of type {type(result).__name__}.",
                fix="Write results to the output Refs, as in out_ref[...] = value.",
            )

    @functools.cached_property
    def traced(self) -> _jax.ClosedJaxpr | Exception:
        """Its jaxpr, made in silence. A body that is being debugged may well have none, as it may test a value."""
        token = is_stepping.set(False)
        try:
            with silently(), self.surroundings(), allowing_overruns() if self.reads_past_bounds else nullcontext():
                return _jax.trace(lambda *operands: self.call(operands), self.types)
        except Exception as error:
            return error
        finally:
            is_stepping.reset(token)


class StandIn:
    """Passes for a kernel while the call is traced."""

    def __init__(self, kernel: Callable[..., None]) -> None:
        self.func = kernel  # As in a `functools.partial`, which gives it the kernel's name and line.
        self.__signature__ = signature_of(kernel, follow_wrapped=True)
        self._outer_axes = list(_jax.named_axes())
        self.body: Body

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        for name in self._outer_axes:  # The call is then given its index along those of an enclosing `vmap`.
            lax.axis_index(name)
        self.body = Body(self.func, Closure(self.func), *args, **kwargs)
