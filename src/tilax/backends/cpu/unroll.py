"""Unrolling of vector loops, for the two cases in which it pays for the C compiler's time.

A long chain of dependent instructions takes turns with that of the next vector: a processor overlaps iterations by
itself only as far as its queues reach, and one `exp` nearly fills them. And a short row of totals that the loop around
it updates stays in registers (scalar replacement).

Both are sound because the ops of a nest give the same results for any width of vector.
"""

from collections.abc import Sequence

from tilax.backends.cpu.c_elementwise import is_long
from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.statements import LoopNest, Prefetch, Region, Scan, accesses, is_effect, map_expressions
from tilax.ir import Affine, Lane, Op, Value, dtypes, ops, traverse

_LONGEST_BODY = 64
_MOST_FUNCTIONS = 3  # With more, they overlap each other, and the C compiler's time would double.
_LONGEST_UNROLLED = 80
_LEAST_TERMS = 8


def _long_functions(body: Sequence[Op]) -> int:
    return sum(isinstance(op, ops.Elementwise) and is_long(op.function, op.result.dtype) for op in body)


def vectors_at_once(body: Sequence[Op], axis: int) -> int:
    functions = _long_functions(body)
    is_plain = not any(isinstance(op, ops.Atomic | ops.Assert | Scan) for op in body)
    stores = (Region(op.buffer, op.window.index) for op in body if isinstance(op, ops.Store))
    is_plain &= all(abs(region.stride(axis)) <= 1 for region in stores)  # Or its fields would be stored apart.
    return 2 if is_plain and 0 < functions <= _MOST_FUNCTIONS and len(body) <= _LONGEST_BODY else 1


def running_total(nest: LoopNest, body: Sequence[Op], isa: Isa) -> ops.Load | None:
    """The load of a row that fits in registers, if the last two loops only update that row."""
    effects, rank = [op for op in body if is_effect(op) and not isinstance(op, Prefetch)], len(nest.shape)
    if rank < 2 or nest.scalar or nest.guards or len(effects) != 1 or not isinstance(store := effects[0], ops.Store):
        return None
    vectors, rest = divmod(nest.shape[-1], isa.lanes)
    is_small = vectors <= isa.registers // 2 and vectors * len(body) <= _LONGEST_UNROLLED and not _long_functions(body)
    if rest or not is_small or nest.shape[-2] < _LEAST_TERMS or dtypes.bits(store.buffer.dtype) != 32:
        return None
    row = Region(store.buffer, store.window.index)
    if row.stride(rank - 1) != 1 or row.stride(rank - 2) or not row.start.is_scalar:
        return None
    loads = [op for op in body if isinstance(op, ops.Load) and op.buffer is store.buffer and op.window == store.window]
    touches = sum(region.buffer is store.buffer for region, _ in accesses(nest))
    masked = [op for op in body if isinstance(op, ops.Access) and not op.window.is_total]
    is_cheap = all(isinstance(op, ops.Load) and dtypes.bits(op.buffer.dtype) in isa.masked_widths for op in masked)
    return loads[0] if len(loads) == 1 and touches == 2 and is_cheap else None


def shifted(body: Sequence[Op], axis: int, lanes: int) -> list[Op]:
    """A copy of `body` for the vector that starts `lanes` later."""
    renamed: dict[Value, Value] = {}

    def moved(expression: Affine) -> Affine:
        return expression + lanes * expression.coefficient(Lane(axis))

    def later(op: Op) -> Op:
        op = map_expressions(traverse.rename(op, renamed), moved)
        renamed.update({value: Value(value.shape, value.dtype) for value in traverse.results(op)})
        return traverse.with_results(op, tuple(renamed[value] for value in traverse.results(op)))

    return list(map(later, body))
