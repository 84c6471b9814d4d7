"""Functions of single elements. Their operands stay compact, because the IR stretches them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.frontend.converter import EVERY_KIND, Converter, Equation, Item, expansion, rule
from tilax.frontend.values import assemble, part_types, parts
from tilax.ir import Affine, Value, Window, dtypes, ops

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


@rule("neg not floor ceil sqrt rsqrt cbrt exp exp2 expm1 log log1p logistic erf erfc", compact=True)
@rule("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh atan2", compact=True)
@rule("sub div rem and or xor eq ne", compact=True)
def _same_name(cx: Converter, eq: Equation, *operands: Value) -> Value:
    return cx.apply(eq.name, *operands)


@rule("add add_any mul max min", compact=True)
def _commutative(cx: Converter, eq: Equation, x: Value, y: Value) -> Value:
    function, dtype = eq.name.removesuffix("_any"), eq.output.dtype  # A product may be wider than its factors.
    function = _ON_BOOLS[function] if dtype == dtypes.BOOL else function
    return cx.apply(function, cx.convert(x, dtype), cx.convert(y, dtype))


@rule("lt le gt ge", compact=True)
def _compare(cx: Converter, eq: Equation, x: Value, y: Value) -> Value:
    if x.dtype == dtypes.BOOL:
        x, y = cx.convert(x, dtypes.INT32), cx.convert(y, dtypes.INT32)
    return cx.apply(eq.name, x, y) if eq.name[0] == "l" else cx.apply("l" + eq.name[1], y, x)


@rule("abs", compact=True)
def _abs(cx: Converter, eq: Equation, x: Value) -> Value:
    return cx.apply("abs", x) if dtypes.is_float(x.dtype) or dtypes.is_signed(x.dtype) else x


@rule("pow", compact=True)
def _pow(cx: Converter, eq: Equation, x: Value, y: Value) -> Value:
    wide = dtypes.widened(x.dtype)
    return cx.convert(cx.apply("pow", cx.convert(x, wide), cx.convert(y, wide)), x.dtype)


@rule("integer_pow square", compact=True)
def _integer_pow(cx: Converter, eq: Equation, x: Value) -> Value:
    exponent = 2 if eq.name == "square" else eq.params["y"]
    if exponent == 0:
        return cx.constant(1, x.dtype)
    result = x
    for bit in f"{abs(exponent):b}"[1:]:
        result = cx.apply("mul", result, result)
        if bit == "1":
            result = cx.apply("mul", result, x)
    return result if exponent > 0 else cx.apply("div", 1, result)


@rule("sign", compact=True)
def _sign(cx: Converter, eq: Equation, x: Value) -> Value:
    if dtypes.is_integer(x.dtype):
        capped = cx.apply("min", x, 1)
        return cx.apply("max", capped, -1) if dtypes.is_signed(x.dtype) else capped
    # Zeros and NaN are their own sign.
    unless_positive = cx.select(cx.apply("lt", x, 0), cx.constant(-1, x.dtype), x)
    return cx.select(cx.apply("lt", 0, x), cx.constant(1, x.dtype), unless_positive)


@rule("is_finite", compact=True)
def _is_finite(cx: Converter, eq: Equation, x: Value) -> Value:
    return cx.apply("lt", cx.apply("abs", cx.convert(x, dtypes.widened(x.dtype))), np.inf)


@rule("round", compact=True)
def _round(cx: Converter, eq: Equation, x: Value) -> Item:
    if eq.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return cx.apply("round_even", x)
    return cx.expand(_round_half_away, eq.inputs, [x])


def _round_half_away(x: jax.Array) -> jax.Array:
    even = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(abs(x - even) == 0.5, x + 0.5 * jnp.sign(x), even)


@expansion("fmuladd")
def _multiply_add(a: jax.Array, b: jax.Array, c: jax.Array, **_: Any) -> jax.Array:
    wide = dtypes.widened(a.dtype)
    return (a.astype(wide) * b.astype(wide) + c.astype(wide)).astype(a.dtype)


@expansion("polynomial")
def _polynomial(x: jax.Array, *coefficients: jax.Array, **_: Any) -> jax.Array:
    wide = dtypes.widened(x.dtype)
    total = coefficients[-1].astype(wide) + jnp.zeros(x.shape, wide)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x.astype(wide) + coefficient.astype(wide)
    return total.astype(x.dtype)


@expansion("clamp")
def _clamp(lowest: jax.Array, x: jax.Array, highest: jax.Array, **_: Any) -> jax.Array:
    return lax.min(lax.max(x, lowest), highest)


def _extended(cx: Converter, x: Value, *, signed: bool) -> Value:
    """The bits of an integer in a compute type, with zeros or copies of the top bit above them."""
    if x.dtype in dtypes.COMPUTE:
        return x
    narrow = dtypes.integer(dtypes.bits(x.dtype), signed=signed)
    return cx.convert(cx.convert(x, narrow), dtypes.widened(narrow))


@rule("shift_left shift_right_logical shift_right_arithmetic", compact=True)
def _shift(cx: Converter, eq: Equation, x: Value, count: Value) -> Value:
    function = {"shift_left": "shl", "shift_right_logical": "shr", "shift_right_arithmetic": "sar"}[eq.name]
    wide = _extended(cx, x, signed=function == "sar")
    return cx.convert(cx.apply(function, wide, cx.convert(count, wide.dtype)), x.dtype)


@rule("population_count", compact=True)
def _population_count(cx: Converter, eq: Equation, x: Value) -> Value:
    return cx.convert(cx.apply("popcount", _extended(cx, x, signed=False)), x.dtype)


@rule("clz", compact=True)
def _leading_zeros(cx: Converter, eq: Equation, x: Value) -> Value:
    wide = _extended(cx, x, signed=False)
    return cx.convert(cx.apply("sub", cx.apply("clz", wide), dtypes.bits(wide.dtype) - dtypes.bits(x.dtype)), x.dtype)


@rule("select_n", compact=True)
def _select(cx: Converter, eq: Equation, which: Value, *cases: Value) -> Value:
    if which.dtype == dtypes.BOOL:
        return cx.select(which, cases[-1], cases[0])
    result = cases[-1]
    for n in reversed(range(len(cases) - 1)):
        result = cx.select(cx.apply("le", which, n), cases[n], result)
    return result


@rule("convert_element_type", compact=True)
def _convert(cx: Converter, eq: Equation, x: Value) -> Value:
    known, dtype = cx.known(x), eq.output.dtype
    if known is not None and dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype):
        return cx.constant(known, dtype)  # A constant index must stay recognisable.
    return cx.convert(x, dtype)


@rule("bitcast_convert_type", compact=True)
def _bitcast(cx: Converter, eq: Equation, x: Value) -> Item:
    if dtypes.bits(x.dtype) == dtypes.bits(eq.output.dtype):
        return cx.bitcast(x, eq.output.dtype)
    return cx.expand(_bitcast_to_other_width, eq.inputs, [x], dtype=eq.output.dtype)


def _bitcast_to_other_width(x: jax.Array, dtype: np.dtype[Any]) -> jax.Array:
    """The narrower type has one more axis, which runs from the low bits of the wider to its high bits."""
    old, new = dtypes.bits(x.dtype), dtypes.bits(dtype)
    word = dtypes.integer(max(old, new, 32), signed=False)
    shifts = lax.iota(word, max(old, new) // min(old, new)) * min(old, new)
    bits = lax.bitcast_convert_type(x, dtypes.integer(old, signed=False)).astype(word)
    bits = bits[..., None] >> shifts if new < old else jnp.sum(bits << shifts, axis=-1, dtype=word)
    return lax.bitcast_convert_type(bits.astype(dtypes.integer(new, signed=False)), dtype)


@rule("tilax_assembly")
def _assembly(cx: Converter, eq: Equation, *operands: Value) -> list[Value]:
    results = [Value(aval.shape, aval.dtype) for aval in eq.outputs]
    types = tuple(result.dtype for result in results)
    code, constraints, pack = eq.params["code"], eq.params["constraints"], eq.params["pack"]
    for output, result in enumerate(results):
        cx.emit(ops.Assembly(result, operands, code, constraints, pack, types, output))
    return results


@rule("copy stop_gradient name optimization_barrier", kinds=EVERY_KIND, compact=True)
@rule("pvary reshard sharding_constraint layout_constraint relayout", kinds=EVERY_KIND, compact=True)
@rule("device_put random_clone stage dce_sink free_ref", kinds=EVERY_KIND, compact=True)
def _identity(cx: Converter, eq: Equation, *operands: Item) -> tuple[Item, ...]:
    return operands


@rule("tie", kinds=EVERY_KIND, compact=True)
def _tie(cx: Converter, eq: Equation, first: Item, second: Item) -> Item:
    return second


@rule("zeros_like", kinds=EVERY_KIND, compact=True)
def _zeros(cx: Converter, eq: Equation, *_: Item) -> Item:
    return assemble(eq.outputs, (cx.full(shape, 0, dtype) for shape, dtype in part_types(eq.output)))


@rule("empty empty2", kinds=EVERY_KIND, compact=True)
def _empty(cx: Converter, eq: Equation, *_: Item) -> Item:
    """Zeros, which the checker follows as undefined."""
    everywhere, nowhere = Window((), ()), Window((), (), (Affine.of(-1),))
    scalars = [cx.constant(0, dtype) for _, dtype in part_types(eq.output)]
    marked = [cx.undefined(scalar, everywhere, nowhere, "empty", "an array") for scalar in scalars]
    return assemble(eq.outputs, (part for each in marked for part in parts(each)))
