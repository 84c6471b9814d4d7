"""Helpers on arrays and on sizes."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import ArrayLike

from tilax.errors import SpecError
from tilax.language.tpu.interpret import checks_promises

T = TypeVar("T")


def dot(
    a: jax.Array,
    b: jax.Array,
    trans_a: bool = False,
    trans_b: bool = False,
    allow_tf32: bool | None = None,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """The product of two matrices: int32 for integers, float64 for float64, and otherwise float32."""
    if a.ndim != 2 or b.ndim != 2:
        raise SpecError.here(
            "dot takes two matrices.",
            cause=f"Its operands have shapes {a.shape} and {b.shape}.",
            fix="Use jnp.dot or jnp.einsum, which take any rank.",
        )
    if allow_tf32 is not None:
        if precision is not None:
            raise SpecError.here(
                "dot takes only one of allow_tf32 and precision.",
                cause="allow_tf32 is another way to set the precision.",
                fix="Remove allow_tf32.",
            )
        precision = lax.Precision.HIGH if allow_tf32 else lax.Precision.HIGHEST
    dtype: Any = np.float64 if np.float64 in (a.dtype, b.dtype) else np.float32
    if jnp.issubdtype(a.dtype, jnp.integer) and jnp.issubdtype(b.dtype, jnp.integer):
        dtype = np.int32
    contracted = ((0 if trans_a else 1,), (1 if trans_b else 0,))
    return lax.dot_general(a, b, (contracted, ((), ())), precision=precision, preferred_element_type=dtype)


def reciprocal(x: ArrayLike, *, approx: bool = False, full_range: bool = True) -> jax.Array:
    """`1 / x`. The flags are hints."""
    return jnp.reciprocal(x)


def broadcast_to(a: ArrayLike, shape: Sequence[int]) -> jax.Array:
    """The same as `jnp.broadcast_to`."""
    return jnp.broadcast_to(a, shape)


multiple_of_p = Primitive("tilax_multiple_of")
multiple_of_p.def_impl(lambda x, *, factors: x)
multiple_of_p.def_abstract_eval(lambda x, *, factors: x)
batching.defvectorized(multiple_of_p)
mlir.register_lowering(multiple_of_p, lambda ctx, x, *, factors: [x])


def multiple_of(x: T, values: int | Sequence[int]) -> T:
    """Return `x`. That it is a multiple of `values` is a hint, which the checker tests."""
    if not checks_promises.value or not isinstance(x, jax.Array) or not jnp.issubdtype(x.dtype, jnp.integer):
        return x
    promised: T = multiple_of_p.bind(x, factors=tuple(map(int, np.atleast_1d(values))))
    return promised


def max_contiguous(x: T, values: int | Sequence[int]) -> T:
    """Return `x`. That it holds runs of consecutive integers is a hint."""
    return x


def cdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for `a >= 0` and `b > 0`. Ints give an int."""
    if isinstance(a, jax.Array) or isinstance(b, jax.Array):
        dtype = jnp.result_type(a, b)
        if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:  # The sum below would wrap.
            return cdiv(jnp.asarray(a, np.int32), jnp.asarray(b, np.int32)).astype(dtype)
        total = a + (b - 1)
        return lax.div(total, jnp.asarray(b, total.dtype))
    return (a + b - 1) // b


def align_to(a: Any, alignment: Any) -> Any:
    """`a` rounded up to a multiple of `alignment`."""
    return cdiv(a, alignment) * alignment


def next_power_of_2(x: int) -> int:
    """The least power of two that is at least `x`."""
    if x < 0:
        raise SpecError.here("next_power_of_2 takes a size.", cause=f"It was given {x}.", fix="Pass 0 or more.")
    return 1 << max(int(x) - 1, 0).bit_length()


def strides_from_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Row-major strides, in elements."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
