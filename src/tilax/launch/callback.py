"""Running a kernel in an interpreter, from an XLA program.

A callback runs on a thread that may not have 64-bit types on, so those cross as pairs of words.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from tilax import _jax
from tilax.backends.checks import Checks
from tilax.errors import KernelError
from tilax.ir import Buffer, dtypes
from tilax.launch import faults
from tilax.launch.options import INTERPRETER, Backend
from tilax.launch.placed_effects import is_partitioned, lower_replicated
from tilax.launch.prepared import PreparedKernel
from tilax.runtime.calls import count_call

callback_p = Primitive("tilax_callback")
callback_p.multiple_results = True
callback_p.def_effectful_abstract_eval(
    lambda *_, prepared, backend: (list(map(_word_type, prepared.header.outputs)), prepared.effects)
)


def _word_type(buffer: Buffer) -> _jax.Aval:
    if dtypes.bits(buffer.dtype) == 64:
        return jax.core.ShapedArray((*buffer.shape, 2), np.uint32)
    return jax.core.ShapedArray(buffer.shape, buffer.dtype)


def to_words(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.uint32) if dtypes.bits(x.dtype) == 64 else x


def from_words(x: jax.Array, buffer: Buffer) -> jax.Array:
    return x if x.dtype == buffer.dtype else lax.bitcast_convert_type(x, buffer.dtype)


def _viewed(x: Any, like: Any) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1).view(like.dtype).reshape(like.shape)


@_jax.cache(256)
def _interpreter(prepared: PreparedKernel, backend: Backend) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    if isinstance(backend, Checks):
        from tilax.backends import checker

        return lambda inputs: checker.check(prepared.kernel, inputs, backend)
    if backend == INTERPRETER:
        from tilax.backends.interpreter import interpret
        from tilax.passes import refuse_bad_accesses

        refuse_bad_accesses(prepared.lowered)
        return functools.partial(interpret, prepared.kernel)
    from tilax.backends.cuda import simulate

    return simulate(prepared.kernel, checks=prepared.checks)


def _lower_callback(
    ctx: _jax.LoweringContext, *operands: Any, prepared: PreparedKernel, backend: Backend
) -> Sequence[Any]:
    if is_partitioned(ctx):
        return _lower_on_each_device(ctx, operands, prepared, backend)
    run, result_types = _interpreter(prepared, backend), ctx.avals_out

    def callback(*words: np.ndarray) -> tuple[np.ndarray, ...]:
        count_call()
        try:
            return tuple(map(_viewed, run(list(map(_viewed, words, prepared.header.inputs))), result_types))
        except BaseException as error:
            if isinstance(error, KernelError):
                faults.record(error, backend.owner if isinstance(backend, Checks) else backend)
            raise faults.for_xla(error) from None

    return _jax.emit_callback(ctx, callback, operands)


def _lower_on_each_device(
    ctx: _jax.LoweringContext, operands: Sequence[Any], prepared: PreparedKernel, backend: Backend
) -> Sequence[Any]:
    """If one device ran it for all, a fault there would leave the others waiting for its results until XLA aborts."""
    inputs = prepared.header.inputs

    def arrays(*words: jax.Array) -> list[jax.Array]:
        return list(map(from_words, words, inputs))

    def bind(*held: jax.Array, prepared: PreparedKernel) -> Any:
        return callback_p.bind(*map(to_words, held), prepared=prepared, backend=backend)

    types = [jax.core.ShapedArray(x.shape, x.dtype) for x in inputs]
    with jax.enable_x64(True):
        held = mlir.lower_fun(arrays)(ctx.replace(avals_out=types), *operands)
    return lower_replicated(ctx, bind, held, prepared)


mlir.register_lowering(callback_p, _lower_callback)
