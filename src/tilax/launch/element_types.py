"""Refusing the element types that JAX has a name for, and XLA cannot pass to a kernel."""

import functools

import jax
import numpy as np
from jax import lax

from tilax.errors import Location, UnsupportedError
from tilax.ir import Buffer, DType, dtypes
from tilax.runtime.signature import named_types


def require_passable(dtype: DType, buffer: Buffer, loc: Location | None) -> None:
    """`dtype` is the user's, for the array that a kernel holds as `buffer`."""
    if isinstance(dtype, np.dtype) and _is_doubtful(dtype) and not _xla_converts(dtype, buffer.dtype):
        raise UnsupportedError(
            f"{buffer.name} has dtype {dtype}, which XLA cannot pass to a kernel.",
            loc,
            cause=f"JAX {jax.__version__} has a name for that type, and its XLA cannot hold or convert it.",
            fix="Pass the values in a wider type, or their bits as uint8.",
        )


def _is_doubtful(dtype: DType) -> bool:
    """JAX takes its types from ml_dtypes, ahead of XLA. Those that the handlers name are old, but for single bits."""
    return dtype.name not in named_types() or (dtype.kind != "c" and dtypes.bits(dtype) == 1)


@functools.cache
def _xla_converts(dtype: DType, held: DType) -> bool:
    """XLA has no list of its types, so this asks it to compile what a launch does with one."""
    convert = jax.jit(lambda x: lax.convert_element_type(x, held))
    try:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            convert.lower(jax.ShapeDtypeStruct((0,), dtype)).compile()
    except (ValueError, jax.errors.JaxRuntimeError):
        return False
    return True
