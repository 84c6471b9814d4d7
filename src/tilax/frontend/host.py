"""Primitives that no backend compiles. The interpreter hands them back to JAX, one equation at a time."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from tilax import _jax
from tilax._jax import Aval, key_impl
from tilax.errors import UnsupportedError
from tilax.frontend.values import kind_of, part_types
from tilax.ir import Kernel, ops, traverse


def refusal(kernel: Kernel) -> UnsupportedError | None:
    """Why `kernel` cannot be compiled, if only the interpreter can run it."""
    for op in traverse.walk(kernel.body):
        if isinstance(op, ops.HostCall):
            return UnsupportedError(
                f"{op.name} is not supported in a compiled kernel.",
                op.loc,
                cause="Tilax has no rule that compiles it.",
                fix="Compute it outside the kernel, or pass interpret=True to run the kernel slowly in NumPy.",
            )
    return None


class HostFunction:
    """One equation, as a function from the parts of its operands to the parts of its results."""

    def __init__(
        self, primitive: Primitive, params: dict[str, Any], inputs: Sequence[Aval], outputs: Sequence[Aval]
    ) -> None:
        self._primitive, self._params, self._inputs, self._outputs = primitive, params, inputs, outputs
        # The thread that calls it has settings of its own.
        self._settings = (*_jax.current_settings(), ("jax_debug_nans", False), ("jax_debug_infs", False))
        if any(map(_jax.has_64_bits, (*inputs, *outputs))):
            self._settings += (("jax_enable_x64", True),)
        self._jitted = jax.jit(self._apply)

    def __call__(self, *operands: np.ndarray) -> list[np.ndarray]:
        with _jax.using(self._settings), jax.default_device(jax.local_devices(backend="cpu")[0]):
            return [np.asarray(x) for x in self._jitted(*operands)]

    def _apply(self, *operands: jax.Array) -> list[jax.Array]:
        rest = iter(operands)
        arrays = [_joined(aval, [next(rest) for _ in part_types(aval)]) for aval in self._inputs]
        results = jax.tree.leaves(self._primitive.bind(*arrays, **self._params))
        return [part for aval, x in zip(self._outputs, results, strict=True) for part in _split(aval, x)]


def _joined(aval: Aval, parts: list[jax.Array]) -> jax.Array:
    match kind_of(aval):
        case "empty":
            return lax.full(aval.shape, 0, aval.dtype)
        case "complex":
            return lax.complex(*parts)
        case "key":
            return jax.random.wrap_key_data(parts[0], impl=key_impl(aval.dtype))
    return parts[0]


def _split(aval: Aval, x: jax.Array) -> list[jax.Array]:
    match kind_of(aval):
        case "empty":
            return []
        case "complex":
            return [lax.real(x), lax.imag(x)]
        case "key":
            return [jax.random.key_data(x)]
    return [x]
