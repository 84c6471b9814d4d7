"""Complex arithmetic, in terms of real and imaginary parts. `bundles.py` has what treats the parts alike."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.frontend.converter import Converter, Equation, F, Item, expansion, rule
from tilax.frontend.rules.ordered import has_order, in_order
from tilax.frontend.rules.reductions import reduce_with
from tilax.frontend.values import Array, Bundle, kind_of, part_types, parts
from tilax.ir import Value


@rule("complex", kinds=["complex"], compact=True)
def _complex(cx: Converter, eq: Equation, real: Value, imaginary: Value) -> Bundle:
    return Bundle((real, imaginary))


@rule("real imag", kinds=["complex"], compact=True)
def _part(cx: Converter, eq: Equation, z: Bundle) -> Value:
    return z.parts[eq.name == "imag"]


@rule("conj", kinds=["complex"], compact=True)
def _conjugate(cx: Converter, eq: Equation, z: Array) -> Bundle:
    real, imaginary = _both_parts(cx, z)
    return Bundle((real, cx.apply("neg", imaginary)))


def _both_parts(cx: Converter, z: Array) -> tuple[Value, ...]:
    return parts(z) if isinstance(z, Bundle) else (z, cx.constant(0, z.dtype))


@rule("convert_element_type", kinds=["complex"], compact=True)
def _convert(cx: Converter, eq: Equation, z: Array) -> Array:
    dtype = part_types(eq.output)[0][1]
    real, imaginary = (cx.convert(part, dtype) for part in _both_parts(cx, z))
    # Even a bool looks at the real part alone. `astype(bool)` is a comparison, and does not come here.
    return Bundle((real, imaginary)) if kind_of(eq.output) == "complex" else real


@expansion("iota", kinds=["complex"])
def _iota(*, shape: Sequence[int], dtype: Any, dimension: int, **_: Any) -> jax.Array:
    return lax.broadcasted_iota(np.int32, shape, dimension).astype(dtype)


def _function(name: str) -> Callable[[F], F]:
    """Register a function that takes no parameters."""

    def register(function: F) -> F:
        expansion(name, kinds=["complex"])(lambda *operands, **_: function(*operands))
        return function

    return register


def _scaled(z: jax.Array, factor: Any) -> jax.Array:
    return lax.complex(z.real * factor, z.imag * factor)


def _times_i(z: jax.Array) -> jax.Array:
    return lax.complex(-z.imag, z.real)


def _over_i(z: jax.Array) -> jax.Array:
    return lax.complex(z.imag, -z.real)


def _product(multiply: Callable[..., jax.Array], z: jax.Array, w: jax.Array) -> jax.Array:
    (a, b), (c, d) = (z.real, z.imag), (w.real, w.imag)
    return lax.complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


@expansion("mul", kinds=["complex"])
def _multiply(z: jax.Array, w: jax.Array, *, out_dtype: Any = None, **_: Any) -> jax.Array:
    """`out_dtype` converts the factors."""
    if out_dtype is not None:
        z, w = (x if np.dtype(out_dtype).kind == "c" else x.real for x in (z, w))
        return z.astype(out_dtype) * w.astype(out_dtype)
    return _product(lax.mul, z, w)


_function("square")(lambda z: lax.complex((z.real - z.imag) * (z.real + z.imag), 2 * z.real * z.imag))


@rule("dot_general", kinds=["complex"], compact=True)
def _dot(cx: Converter, eq: Equation, *operands: Array) -> list[Item]:
    if has_order(eq):
        return in_order(cx, eq, operands)
    params = {name: eq.params[name] for name in ("dimension_numbers", "precision")}
    return cx.expand(_four_dots, eq.inputs, operands, dtype=eq.output.dtype, **params)


def _four_dots(z: jax.Array, w: jax.Array, *, dtype: Any, **params: Any) -> jax.Array:
    wide = np.result_type(dtype, np.complex64)
    product = _product(functools.partial(lax.dot_general, **params), z.astype(wide), w.astype(wide))
    return product if dtype == wide else product.real.astype(dtype)


@_function("div")
def _divide(z: jax.Array, w: jax.Array) -> jax.Array:
    """Scaling the divisor first keeps its square in range."""
    scale = jnp.maximum(abs(w.real), abs(w.imag))
    c, d = (jnp.where(jnp.isinf(x), jnp.sign(x), x / scale) for x in (w.real, w.imag))
    c, norm = jnp.where(scale == 0, jnp.copysign(1, w.real), c), jnp.where(scale == 0, 1, c * c + d * d)
    d = jnp.where(scale == 0, 0, d)
    c, d = c / norm, d / norm
    return lax.complex((z.real * c + z.imag * d) / scale, (z.imag * c - z.real * d) / scale)


@_function("abs")
def _modulus(z: jax.Array) -> jax.Array:
    return jnp.hypot(z.real, z.imag)


@_function("sign")
def _direction(z: jax.Array) -> jax.Array:
    size = jnp.where(z == 0, 1, abs(z))
    return lax.complex(z.real / size, z.imag / size)


def _is_before(z: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.where(z.real == w.real, z.imag < w.imag, z.real < w.real)


_function("max")(lambda z, w: jnp.where(_is_before(z, w), w, z))
_function("min")(lambda z, w: jnp.where(_is_before(w, z), w, z))


def _times_sine(size: jax.Array, angle: jax.Array) -> jax.Array:
    """A real argument gives a real result, even where `size` overflows."""
    return jnp.where(angle == 0, angle * jnp.copysign(1, size), size * lax.sin(angle))


@_function("exp")
def _exp(z: jax.Array) -> jax.Array:
    size = lax.exp(z.real)
    return lax.complex(size * lax.cos(z.imag), _times_sine(size, z.imag))


@_function("expm1")
def _expm1(z: jax.Array) -> jax.Array:
    return lax.complex(lax.expm1(z.real) * lax.cos(z.imag) - 2 * lax.sin(z.imag / 2) ** 2, _exp(z).imag)


@_function("log")
def _log(z: jax.Array) -> jax.Array:
    size, large, small = abs(z), jnp.maximum(abs(z.real), abs(z.imag)), jnp.minimum(abs(z.real), abs(z.imag))
    near_one = lax.log1p((large - 1) * (large + 1) + small * small) / 2
    return lax.complex(jnp.where(abs(size - 1) < 0.25, near_one, lax.log(size)), lax.atan2(z.imag, z.real))


@_function("log1p")
def _log1p(z: jax.Array) -> jax.Array:
    x, y = z.real, z.imag
    far = _log(lax.complex(1 + x, y))
    return lax.complex(jnp.where(abs(z) < 0.5, lax.log1p(x * (2 + x) + y * y) / 2, far.real), far.imag)


@_function("sqrt")
def _sqrt(z: jax.Array) -> jax.Array:
    large = lax.sqrt(abs(z.real) / 2 + abs(z) / 2)
    small = jnp.where(large == 0, 0, jnp.where(jnp.isinf(z.imag), jnp.inf, abs(z.imag) / (2 * large)))
    is_left = z.real < 0
    return lax.complex(jnp.where(is_left, small, large), jnp.copysign(jnp.where(is_left, large, small), z.imag))


@_function("sinh")
def _sinh(z: jax.Array) -> jax.Array:
    return lax.complex(lax.sinh(z.real) * lax.cos(z.imag), _times_sine(lax.cosh(z.real), z.imag))


@_function("cosh")
def _cosh(z: jax.Array) -> jax.Array:
    return lax.complex(lax.cosh(z.real) * lax.cos(z.imag), _times_sine(lax.sinh(z.real), z.imag))


@_function("tanh")
def _tanh(z: jax.Array) -> jax.Array:
    t, cosine, sech_squared = lax.tanh(z.real), lax.cos(z.imag), 1 / lax.cosh(z.real) ** 2
    norm = t * t + cosine * cosine * sech_squared
    return lax.complex(t / norm, lax.sin(z.imag) * cosine * sech_squared / norm)


def _roots(z: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The square roots of 1 - z and 1 + z. The signs of zeros choose the side of each cut, as in Kahan's formulas."""
    return _sqrt(lax.complex(1 - z.real, -z.imag)), _sqrt(lax.complex(1 + z.real, z.imag))


@_function("asin")
def _asin(z: jax.Array) -> jax.Array:
    a, b = _roots(z)
    return lax.complex(lax.atan2(z.real, (a * b).real), lax.asinh((a.conj() * b).imag))


@_function("acos")
def _acos(z: jax.Array) -> jax.Array:
    a, b = _roots(z)
    return lax.complex(2 * lax.atan2(a.real, b.real), lax.asinh((b.conj() * a).imag))


@_function("acosh")
def _acosh(z: jax.Array) -> jax.Array:
    angle = _acos(z)
    return lax.complex(abs(angle.imag), jnp.copysign(angle.real, z.imag))


_function("atanh")(lambda z: _scaled(_log1p(z) - _log1p(-z), 0.5))
_function("atan")(lambda z: _over_i(lax.atanh(_times_i(z))))
_function("asinh")(lambda z: _over_i(_asin(_times_i(z))))
_function("sin")(lambda z: _over_i(_sinh(_times_i(z))))
_function("cos")(lambda z: _cosh(_times_i(z)))
_function("tan")(lambda z: _over_i(_tanh(_times_i(z))))
_function("exp2")(lambda z: _exp(_scaled(z, math.log(2))))
_function("log2")(lambda z: _scaled(_log(z), math.log2(math.e)))
_function("rsqrt")(lambda z: 1 / _sqrt(z))
_function("logistic")(lambda z: 1 / (1 + _exp(-z)))
_function("one_minus_square")(lambda z: (1 + z) * (1 - z))


@_function("pow")
def _power(z: jax.Array, w: jax.Array) -> jax.Array:
    w = w.astype(z.dtype)
    return jnp.where(w == 0, 1, jnp.where((z == 0) & (w.real > 0), 0, _exp(w * _log(z))))


@expansion("integer_pow", kinds=["complex"])
def _integer_power(z: jax.Array, *, y: int, **_: Any) -> jax.Array:
    result = z if y else jnp.ones_like(z)
    for bit in f"{abs(y):b}"[1:]:
        result = result * result * z if bit == "1" else result * result
    return result if y >= 0 else 1 / result


def _reduction(combine: Callable[..., jax.Array], init: complex, z: jax.Array, *, axes: Any, **_: Any) -> jax.Array:
    start = jnp.array(init, z.dtype)
    return reduce_with(z, start, jaxpr=jax.make_jaxpr(combine)(start, start), dimensions=axes)[0]


def _scan(combine: Callable[..., jax.Array], z: jax.Array, *, axis: int, reverse: bool, **_: Any) -> jax.Array:
    return lax.associative_scan(combine, z, reverse, axis)


for _name, _combine, _init in (
    ("prod", lax.mul, 1),
    ("max", lax.max, complex(-math.inf, -math.inf)),
    ("min", lax.min, complex(math.inf, math.inf)),
):
    expansion(f"reduce_{_name}", kinds=["complex"])(functools.partial(_reduction, _combine, _init))
    expansion(f"cum{_name}", kinds=["complex"])(functools.partial(_scan, _combine))
