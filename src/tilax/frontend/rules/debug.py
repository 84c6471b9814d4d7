"""Prints and checks."""

import math
from typing import Any

import jax

from tilax.formats import Spec
from tilax.frontend.converter import EVERY_KIND, Converter, Equation, Item, rule
from tilax.frontend.values import kind_of, parts
from tilax.frontend.views import View
from tilax.ir import Value, ops
from tilax.language.lines import Field, split_line


@rule("debug_print", kinds=EVERY_KIND)
def _print(cx: Converter, eq: Equation, *operands: Item) -> None:
    constants = [cx.known(x) if isinstance(x, Value) else None for x in operands]
    fields = {n: Field(n, aval.dtype, constants[n]) for n, aval in enumerate(eq.inputs)}
    leaves: list[Any] = list(fields.values())
    for position, constant in sorted(eq.params["static_args"], key=lambda entry: entry[0]):
        leaves.insert(position, constant)
    args, kwargs = jax.tree.unflatten(eq.params["in_tree"], leaves)
    text: list[str | Value] = []
    for piece in split_line(eq.params["fmt"], args, kwargs, fields, cx.loc):
        if isinstance(piece, str):
            text.append(piece)
        else:
            position, spec = piece
            text += _shown(cx, operands[position], eq.inputs[position], spec)
    cx.emit(ops.Print(tuple(text)))


def _shown(cx: Converter, item: Item, aval: Any, spec: str) -> list[str | Value]:
    if kind_of(aval) == "empty":
        return ["[]"]
    if isinstance(item, View):
        item = item.read(cx, item.whole())
    if kind_of(aval) == "complex":
        return [parts(item)[0], " + ", parts(item)[1], "j"]
    return [Spec(spec), *parts(item)] if spec else list(parts(item))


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
