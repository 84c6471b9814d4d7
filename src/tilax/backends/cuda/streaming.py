"""Software pipelining of loops with no dot. Unless it is told, Triton loads ahead only for the tensor cores."""

from tilax.backends.cuda.dialect import Barrier, Stop
from tilax.ir import Block, Op, Order, dtypes, ops, traverse
from tilax.tiling.chunks import padded_size

_BYTES_IN_FLIGHT = 32 << 10  # For one program.
_MOST_STAGES = 8


def streaming_stages(body: Block) -> dict[Op, int]:
    """The stages of each innermost loop that streams tiles from memory which the launch never writes."""
    everything = list(traverse.walk(body))
    if any(isinstance(op, ops.Dot | Stop) for op in everything):  # Dots need the shared memory for themselves.
        return {}
    written = {op.buffer for op in everything if isinstance(op, ops.Store | ops.Atomic)}
    found: dict[Op, int] = {}
    for loop in everything:
        if not isinstance(loop, ops.For) or loop.order is Order.PARALLEL:
            continue
        loads = [op for op in loop.body.ops if isinstance(op, ops.Load)]
        is_plain = not any(traverse.blocks(op) or isinstance(op, Barrier) for op in loop.body.ops)
        if not is_plain or any(op.volatile or op.buffer in written for op in loads):
            continue
        size = sum(padded_size(op.result.shape) * dtypes.bits(op.result.dtype) // 8 for op in loads if op.result.shape)
        stages = min(1 + _BYTES_IN_FLIGHT // size, _MOST_STAGES) if size else 1
        if stages > 1 and not (loop.trips.is_constant and loop.trips.constant < 2 * stages):
            found[loop] = stages
    return found
