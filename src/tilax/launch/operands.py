"""Running IR from an XLA program: as a custom call to compiled code, or as a callback to an interpreter."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from tilax import _jax
from tilax.backends.checks import Checks
from tilax.ir import Buffer, DType
from tilax.launch.callback import callback_p, from_words, to_words
from tilax.launch.checking import screened
from tilax.launch.custom_call import custom_call_p
from tilax.launch.element_types import require_passable
from tilax.launch.options import COMPILED, Backend
from tilax.launch.prepared import PreparedKernel
from tilax.launch.symbolic import with_sizes


def launch(prepared: PreparedKernel, backend: Backend, operands: Sequence[jax.Array]) -> list[jax.Array]:
    operands = with_sizes(prepared, backend, operands)
    # The call may have been traced in a local `enable_x64`, which is over by now. Every dtype in a launch is stated.
    with jax.enable_x64(True):
        return _launch(prepared, backend, operands)


def _launch(prepared: PreparedKernel, backend: Backend, operands: Sequence[jax.Array]) -> list[jax.Array]:
    kernel = prepared.header
    types = [*(x.dtype for x in operands), *prepared.result_types]
    for dtype, buffer in zip(types, kernel.inputs + kernel.outputs, strict=True):
        require_passable(dtype, buffer, kernel.loc)
    held = [to_storage(x, buffer) for x, buffer in zip(operands, kernel.inputs, strict=True)]

    def interpreted() -> list[jax.Array]:
        words = callback_p.bind(*map(to_words, held), prepared=prepared, backend=backend)
        return [from_words(x, buffer) for x, buffer in zip(words, kernel.outputs, strict=True)]

    if backend == COMPILED:
        results = custom_call_p.bind(*held, prepared=prepared)
    elif isinstance(backend, Checks) and (screen := screened(prepared.kernel, backend)):
        *unsuspected, alarm = custom_call_p.bind(*held, prepared=prepared.with_kernel(screen))
        results = lax.cond(alarm, interpreted, lambda: unsuspected)
    else:
        results = interpreted()
    return [from_storage(x, dtype) for x, dtype in zip(results, prepared.result_types, strict=True)]


def to_storage(x: jax.Array, buffer: Buffer) -> jax.Array:
    if _jax.is_key(x):
        return jax.random.key_data(x)
    return jnp.stack([x.real, x.imag], -1) if jnp.iscomplexobj(x) else lax.convert_element_type(x, buffer.dtype)


def from_storage(x: jax.Array, dtype: DType) -> jax.Array:
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(x, impl=_jax.key_impl(dtype))
    return lax.complex(x[..., 0], x[..., 1]) if dtype.kind == "c" else lax.convert_element_type(x, dtype)
