"""Prints and checks."""

import math
import re
import string
from typing import Any

import jax

from tilax.frontend.converter import EVERY_KIND, Converter, Equation, Item, rule
from tilax.frontend.values import kind_of, parts
from tilax.frontend.views import View
from tilax.ir import Value, ops


class _Field:
    """Formats as a mark that `_print` finds again, whatever the format's spec says."""

    def __init__(self, position: int) -> None:
        self.position = position

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"\ud800{self.position}\ud800"  # No encodable text holds a lone surrogate.


@rule("debug_print", kinds=EVERY_KIND)
def _print(cx: Converter, eq: Equation, *operands: Item) -> None:
    leaves: list[Any] = list(map(_Field, range(len(operands))))
    for position, constant in sorted(eq.params["static_args"], key=lambda entry: entry[0]):
        leaves.insert(position, constant)
    args, kwargs = jax.tree.unflatten(eq.params["in_tree"], leaves)
    fmt = eq.params["fmt"]
    if all(field is None for _, field, _, _ in string.Formatter().parse(fmt)):
        fmt += " {}" * len(args)
    try:
        line = fmt.format(*args, **kwargs)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise cx.unsupported(f"The format {fmt!r}", "Write one plain {} for each value.") from None
    text: list[str | Value] = []
    for n, piece in enumerate(re.split("\ud800", line)):
        text += _shown(cx, operands[int(piece)], eq.inputs[int(piece)]) if n % 2 else [piece]
    cx.emit(ops.Print(tuple(piece for piece in text if piece != "")))


def _shown(cx: Converter, item: Item, aval: Any) -> list[str | Value]:
    if kind_of(aval) == "empty":
        return ["[]"]
    if isinstance(item, View):
        item = item.read(cx, item.whole())
    return [parts(item)[0], " + ", parts(item)[1], "j"] if kind_of(aval) == "complex" else list(parts(item))


@rule("tilax_check", kinds=("plain", "empty"), compact=True)
def _check(cx: Converter, eq: Equation, condition: Item) -> None:
    if isinstance(condition, Value):
        cx.emit(ops.Assert(condition, None, f"debug_check failed: {eq.params['message']}", kind="check"))


@rule("tilax_multiple_of")
def _multiple_of(cx: Converter, eq: Equation, x: Value) -> Value:
    factors = eq.params["factors"]
    if len(factors) in (1, len(x.shape)):
        cx.emit(ops.Promise(x, max(1, math.gcd(*factors))))
    return x
