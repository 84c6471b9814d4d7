"""Whether fusing pays. Costs are for one element, in units of one simple vector operation."""

import math
from collections import defaultdict
from collections.abc import Iterable

import jax.numpy as jnp

from tilax import _jax
from tilax.ir import Buffer, ops
from tilax.language.elementwise import is_elementwise
from tilax.launch.primitive import prepare
from tilax.tiling.dimensions import run_counts
from tilax.tracing.jaxprs import variables
from tilax.tracing.program import Program

_CHEAP = {
    *("abs", "add", "clamp", "integer_pow", "max", "min", "mul", "neg", "square", "sub"),
    *("and", "not", "or", "xor", "shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("eq", "ge", "gt", "le", "lt", "ne", "select_n"),
    *("convert_element_type", "copy", "stop_gradient"),
}
_LONG_FUNCTION = 15
_ROUND_TRIP = 6  # For each byte of an array that is written, and read again.
_STAGING = 3  # A computed tile must be stored before a dot can use it, while a plain one is read where it lies.


def reads_per_element(program: Program) -> list[float]:
    """For each operand of the call, about how often the kernel loads each of its elements."""
    kernel, reads = prepare(program).lowered, defaultdict[Buffer, float](float)
    for op, runs in run_counts(kernel.body):
        if isinstance(op, ops.Load):
            reads[op.buffer] += runs * math.prod(op.window.shape) / _padded_size(op)
    return [reads[buffer] for buffer in kernel.inputs]


def _padded_size(load: ops.Load) -> int:
    """The size of its buffer in whole windows. What overhangs is not read."""
    sides = (max((load.window.shape[axis] for axis in x.lanes), default=1) for x in load.window.index)
    return math.prod(-(-size // side) * side for size, side in zip(load.buffer.shape, sides, strict=True))


def repeating_pays(eqns: Iterable[_jax.Eqn], array: _jax.Aval, reads: float) -> bool:
    """Whether computing `array` at each of its `reads` costs less than keeping it in memory."""
    eqns = list(eqns)
    work = sum(1 if eqn.primitive.name in _CHEAP else _LONG_FUNCTION for eqn in eqns if is_elementwise(eqn))
    made = {var for eqn in eqns for var in eqn.outvars}
    sources = {x for eqn in eqns for x in variables(eqn.invars) if x not in made}
    extra_bytes = sum(_bytes(x.aval) for x in sources if x.aval.size >= array.size) - _bytes(array)
    is_reordered = any(eqn.primitive.name in ("transpose", "rev") for eqn in eqns)
    each = work + _STAGING * (1 + is_reordered) + max(0, extra_bytes)
    return (reads - 1) * each <= _ROUND_TRIP * _bytes(array)


def _bytes(aval: _jax.Aval) -> int:
    return int(jnp.dtype(aval.dtype).itemsize)
