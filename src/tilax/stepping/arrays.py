"""Between JAX's arrays and the NumPy parts that the interpreter holds. Nothing here compiles with XLA."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from tilax import _jax
from tilax.frontend.values import kind_of
from tilax.ir.numerics import Array


def to_parts(x: Any, aval: _jax.Aval) -> list[Array]:
    """Those that `part_types` lists."""
    match kind_of(aval):
        case "empty":
            return []
        case "key":
            return [np.asarray(jax.random.key_data(x))]
        case "complex":
            whole = np.asarray(x, aval.dtype)
            return [np.array(whole.real), np.array(whole.imag)]
    return [np.asarray(x).astype(aval.dtype, copy=False)]


def from_parts(parts: Sequence[Array], aval: _jax.Aval) -> jax.Array:
    if _jax.is_key(aval):
        impl = _jax.key_impl(aval.dtype)
        data = parts[0] if parts else np.zeros((*aval.shape, *impl.key_shape), np.uint32)
        return jax.random.wrap_key_data(_jax.array_of(data), impl=impl)
    if kind_of(aval) == "plain":
        return _jax.array_of(parts[0], aval.weak_type)
    whole = np.zeros(aval.shape, aval.dtype)
    if parts:
        whole.real, whole.imag = parts
    return _jax.array_of(whole, aval.weak_type)
