"""Operations that treat the parts of complex numbers, or the words of keys, alike and apart."""

import functools
import math
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax import lax

from tilax import _jax
from tilax._jax import Aval
from tilax.frontend.converter import Converter, Equation, Item, rule
from tilax.frontend.values import Bundle, kind_of, part_types
from tilax.ir import Value, dtypes


@rule("broadcast_in_dim broadcast_to transpose reshape squeeze slice rev pad", kinds=["complex", "key"], compact=True)
@rule("concatenate split stack unstack tile select_n", kinds=["complex", "key"], compact=True)
@rule(
    "dynamic_slice dynamic_update_slice gather scatter scatter-add scatter-sub", kinds=["complex", "key"], compact=True
)
@rule("add add_any sub neg reduce_sum cumsum reduce_window_sum tilax_patches", kinds=["complex"], compact=True)
def _by_parts(cx: Converter, eq: Equation, *operands: Item) -> list[Item]:
    dtype = eq.output.dtype
    if eq.name == "scatter" and eq.params["update_jaxpr"] is not None:
        return cx.leave_to_host(eq, operands, f"with a function of {dtype}")
    columns = [_columns(cx, x, aval) for x, aval in zip(operands, eq.inputs, strict=True)]
    count = 2 if isinstance(dtype, np.dtype) else math.prod(_jax.key_impl(dtype).key_shape)
    plain = replace(eq, inputs=tuple(map(_column_type, eq.inputs)), outputs=tuple(map(_column_type, eq.outputs)))
    results = [
        cx.dispatch(replace(plain, params=_params(eq, n)), [column[n % len(column)] for column in columns])
        for n in range(count)
    ]
    return [_bundle(cx, parts, aval) for *parts, aval in zip(*results, eq.outputs, strict=True)]


def _params(eq: Equation, n: int) -> dict[str, Any]:
    """The equation's parameters for part `n`."""
    if eq.params.get("update_jaxpr") is not None:
        scalar = jax.core.ShapedArray((), _column_type(eq.output).dtype)
        return eq.params | {"update_jaxpr": _jax.trace(getattr(lax, eq.name.removeprefix("scatter-")), [scalar] * 2)}
    if (fill := eq.params.get("fill_value")) is None:
        return eq.params
    if kind_of(eq.output) == "key":
        return eq.params | {"fill_value": dtypes.limits(dtypes.UINT32)[1]}
    return eq.params | {"fill_value": (np.real, np.imag)[n](fill)}


def _column_type(aval: Aval) -> Aval:
    if not isinstance(aval.dtype, np.dtype):
        return jax.core.ShapedArray(aval.shape, dtypes.UINT32)
    return jax.core.ShapedArray(aval.shape, np.finfo(aval.dtype).dtype) if aval.dtype.kind == "c" else aval


def _columns(cx: Converter, x: Item, aval: Aval) -> list[Item]:
    """Plain arrays of the shape of `x` that hold all of it."""
    if kind_of(aval) != "key":
        return list(x.parts) if kind_of(aval) == "complex" else [x]
    count = math.prod(_jax.key_impl(aval.dtype).key_shape)
    data = cx.reshape(cx.flatten([x], [aval])[0], (*aval.shape, count))
    return [cx.reshape(cx.slice(data, [0] * aval.ndim + [n], (*aval.shape, 1)), aval.shape) for n in range(count)]


def _bundle(cx: Converter, columns: list[Value], aval: Aval) -> Bundle:
    if kind_of(aval) != "key":
        return Bundle(tuple(columns) if kind_of(aval) == "complex" else ())
    words = [cx.reshape(cx.broadcast(x, aval.shape), (*aval.shape, 1)) for x in columns]
    return Bundle((cx.reshape(cx.concatenate(words, aval.ndim), part_types(aval)[0][0]),))


@rule("eq ne", kinds=["complex", "key"], compact=True)
def _compare(cx: Converter, eq: Equation, *operands: Bundle) -> Value:
    xs, ys = (_columns(cx, x, aval) for x, aval in zip(operands, eq.inputs, strict=True))
    tests = [cx.apply(eq.name, x, y) for x, y in zip(xs, ys, strict=True)]
    return functools.reduce(functools.partial(cx.apply, "and" if eq.name == "eq" else "or"), tests)
