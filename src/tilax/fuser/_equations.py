"""Tracing a fusion to a flat list of simple equations, and applying those again."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax import _jax
from tilax.fuser._marks import CUSTOM, find_mark, marking
from tilax.language.elementwise import is_elementwise
from tilax.tracing.jaxprs import called_jaxpr, retrace, run

READ, WRITES = "get", ("swap", "addupdate")


def is_ref_type(aval: _jax.Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def is_access(eqn: _jax.Eqn) -> bool:
    return eqn.primitive.name in (READ, *WRITES)


def type_of(aval: _jax.Aval) -> Any:
    if not isinstance(aval, jax.core.ShapedArray):
        return aval
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def retyped(value: Any, aval: _jax.Aval) -> Any:
    """The result of a kernel, with the weak type and the sharding of the value that it stands for."""
    if not isinstance(aval, jax.core.ShapedArray):
        return value
    if jax.typeof(value).weak_type != aval.weak_type:
        value = lax.convert_element_type_p.bind(value, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)
    if aval.sharding.mesh.explicit_axes and jax.typeof(value).sharding != aval.sharding:
        value = jax.reshard(value, aval.sharding)
    return value


def scope_of(eqn: _jax.Eqn) -> Any:
    """Gives new equations the names of `eqn`, by which `fuse` knows where they came from."""
    names = _jax.scope_names(eqn)
    return jax.named_scope(names) if names else nullcontext()


def rebind(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
    """Apply an equation. A custom fusion keeps its mark only if something will look for it."""
    if CUSTOM not in marking.value and find_mark(CUSTOM, eqn):
        return run(eqn.params["jaxpr"], operands, rebind)
    return _jax.bind_equation(eqn, operands)


def trace_fusion(
    function: Callable[..., Any], args: Any, kwargs: Any, *, keep_derivatives: bool = False
) -> tuple[_jax.ClosedJaxpr, Any]:
    """The function as simple ops, with no inner calls but custom fusions, and the types of its results."""

    def simplify(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
        name, called = eqn.primitive.name, called_jaxpr(eqn)
        if called is not None and not find_mark(CUSTOM, eqn) and not (keep_derivatives and name.startswith("custom_")):
            with scope_of(eqn):
                return run(called, operands, simplify)
        if name in ("stack", "unstack"):
            with scope_of(eqn):
                return _restack(name, operands, eqn.params["axis"])
        if _is_constant_index(eqn, operands):
            with jax.ensure_compile_time_eval():
                return [np.asarray(x)[()] for x in _jax.bind_equation(eqn, operands)]
        return _jax.bind_equation(eqn, operands)

    with marking((CUSTOM,)):
        closed, types = jax.make_jaxpr(lambda a, k: function(*a, **k), return_shape=True)(args, kwargs)
        return retrace(lambda xs: run(closed, xs, simplify), closed), types


def _restack(name: str, operands: list[Any], axis: int) -> Sequence[Any]:
    if name == "stack":
        return [lax.concatenate([lax.expand_dims(x, (axis,)) for x in operands], axis)]
    return [lax.squeeze(x, (axis,)) for x in lax.split(operands[0], [1] * operands[0].shape[axis], axis)]


def _is_constant_index(eqn: _jax.Eqn, operands: list[Any]) -> bool:
    """JAX wraps even a constant start of a slice in the arithmetic for negative indices."""
    is_traced = any(isinstance(x, jax.core.Tracer) for x in operands)
    if is_traced or not is_elementwise(eqn) or eqn.primitive.name == "pvary":
        return False
    aval = eqn.outvars[0].aval
    return not aval.shape and (aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.integer))
