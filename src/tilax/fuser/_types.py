"""What a type says beyond its shape and dtype, which a kernel's results do not keep."""

from typing import Any

import jax
from jax import lax

from tilax import _jax


def is_spread(eqn: _jax.Eqn) -> bool:
    """Whether an operand or a result is sharded, a partial sum or on the host. A kernel works on whole arrays."""
    avals = [x.aval for x in (*eqn.invars, *eqn.outvars) if isinstance(x.aval, jax.core.ShapedArray)]
    shardings = [eqn.params.get("sharding"), *(aval.sharding for aval in avals)]
    return any(map(_is_sharded, shardings)) or any(
        aval.manual_axis_type.unreduced or aval.manual_axis_type.reduced or aval.memory_space != jax.memory.Space.Device
        for aval in avals
    )


def _is_sharded(sharding: Any) -> bool:
    if not isinstance(sharding, jax.NamedSharding):
        return False
    spec = sharding.spec
    return bool(spec.unreduced or spec.reduced) or any(axes is not None for axes in spec)


def retyped(value: Any, aval: _jax.Aval) -> Any:
    """The result of a kernel, with the weak type and the sharding of the value that it stands for."""
    if not isinstance(aval, jax.core.ShapedArray):
        return value
    if jax.typeof(value).weak_type != aval.weak_type:
        value = lax.convert_element_type_p.bind(value, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)
    if aval.sharding.mesh.explicit_axes and jax.typeof(value).sharding != aval.sharding:
        value = jax.reshard(value, aval.sharding)
    return value
