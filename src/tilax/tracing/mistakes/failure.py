"""The evidence that an error leaves: the user's expression that failed, and the frames of the calls under it."""

import ast
import functools
import traceback
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import jax

from tilax import _jax
from tilax.errors import is_user_code
from tilax.tracing.mistakes.source import items, nodes_at, operation_at, quoted, value_of

# How Python and NumPy ask an array for its contents.
_CONVERSIONS = ("__bool__", "__index__", "__int__", "__float__", "__complex__", "__array__", "item", "tolist")
_DEEPEST_NESTING = 6


@dataclass(frozen=True, eq=False)
class Failure:
    error: Exception
    above: tuple[FrameType, ...]  # From the start of the trace to the caller of `frame`.
    frame: FrameType  # The user's innermost.
    offset: int  # Of the instruction that failed there.
    below: tuple[FrameType, ...]  # JAX's, NumPy's and Tilax's, outermost first.

    @staticmethod
    def of(error: Exception) -> "Failure | None":
        """None if no code of the user's ran, or if that code raised the error itself."""
        frames = tuple(frame for frame, _ in traceback.walk_tb(error.__traceback__))
        found, entry = None, error.__traceback__
        for n, frame in enumerate(frames):
            assert entry is not None
            if is_user_code(frame.f_code):
                found = Failure(error, frames[:n], frame, entry.tb_lasti, frames[n + 1 :])
            entry = entry.tb_next
        return None if found is None or found.operation in ("RAISE_VARARGS", "RERAISE") else found

    @functools.cached_property
    def text(self) -> str:
        return str(self.error).partition("\n")[0]

    @functools.cached_property
    def operation(self) -> str:
        return operation_at((self.frame.f_code, self.offset))

    @functools.cached_property
    def path(self) -> tuple[ast.AST, ...]:
        """The expression that failed, then each node around it. Empty if there is no source."""
        return nodes_at((self.frame.f_code, self.offset))

    @property
    def node(self) -> ast.AST | None:
        return self.path[0] if self.path else None

    @property
    def call(self) -> ast.Call | None:
        """The call that failed. A call whose result failed a test has the same span, and is not it."""
        return self.node if isinstance(self.node, ast.Call) and "CALL" in self.operation else None

    @property
    def callee(self) -> Any:
        return self.value(self.call.func) if self.call else None

    @property
    def callee_name(self) -> str:
        return quoted(self.call and self.call.func, "this function")

    @property
    def subscript(self) -> ast.Subscript | None:
        """The indexing that failed."""
        is_test = "JUMP" in self.operation or self.operation == "TO_BOOL"
        return self.node if isinstance(self.node, ast.Subscript) and not is_test else None

    def value(self, node: ast.AST | None) -> Any:
        """What a name, or an item or attribute of one, held when the error was raised. None if that is unknown."""
        return value_of(node, ChainMap(dict(self.frame.f_locals), self.frame.f_globals, self.frame.f_builtins))

    @functools.cached_property
    def operands(self) -> list[ast.AST]:
        """The expressions whose values the failed operation took. For indexing, the Ref or array is not among them."""
        found: list[ast.AST]
        match self.path:
            case (ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right), *_):
                found = [left, right]
            case (ast.Compare(left=left, comparators=others), *_):
                found = [left, *others]
            case (ast.UnaryOp(operand=only) | ast.Attribute(value=only) | ast.For(iter=only), *_):
                found = [only]
            case (ast.If(test=only) | ast.IfExp(test=only) | ast.While(test=only) | ast.Assert(test=only), *_):
                found = [only]
            case (ast.BoolOp(values=values), *_):
                found = list(values)
            case (ast.Call(args=args, keywords=keywords), *_) if self.call:
                found = [*args, *(keyword.value for keyword in keywords)]
            case (ast.Subscript(slice=index, ctx=ast.Store()), ast.Assign(value=stored), *_):
                found = [index, stored]
            case (ast.Subscript(slice=index), *_) if self.subscript:
                found = [index]
            case _:
                found = list(self.path[:1])
        return [item for node in found for item in items(node)]

    @functools.cached_property
    def conversion(self) -> FrameType | None:
        """The frame in which a traced value was asked for its contents, if that is what failed."""
        asked = (frame for frame in self.below if frame.f_code.co_name in _CONVERSIONS)
        return next((frame for frame in asked if isinstance(frame.f_locals.get("self"), jax.core.Tracer)), None)

    @property
    def converted(self) -> Any:
        """That value."""
        return self.conversion and self.conversion.f_locals["self"]

    @property
    def converts_directly(self) -> bool:
        """Whether Python or NumPy asked for it, and not a function of JAX or Tilax that it was passed to."""
        packages = ((frame, frame.f_globals.get("__name__", "").partition(".")[0]) for frame in self.below)
        first = next((frame for frame, package in packages if package in ("jax", "tilax")), None)
        return self.conversion is not None and first is self.conversion

    def passed(self) -> Iterator[Any]:
        """What the calls under the user's expression hold, with indices and views taken apart."""
        for frame in self.below:
            for value in frame.f_locals.values():
                yield from _parts(value, _DEEPEST_NESTING)


def _parts(value: Any, depth: int) -> Iterator[Any]:
    yield value
    inner: Any = ()
    if isinstance(value, list | tuple):
        inner = value
    elif isinstance(value, _jax.NDIndexer):
        inner = value.indices
    elif isinstance(value, _jax.TransformedRef):
        inner = value.transforms
    for part in inner if depth else ():
        yield from _parts(part, depth - 1)


def is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and not _jax.is_ref(x)
