"""What may make a built kernel slow on a GPU, the gravest first. Nothing here is measured."""

import math
from collections.abc import Iterator

from tilax.analysis.effects import holds_parallel_loop, is_parallel
from tilax.backends.cuda.backend import Built
from tilax.backends.cuda.device import Device
from tilax.errors import Location
from tilax.ir import Block, Op, ops, traverse
from tilax.ir.remarks import Cost
from tilax.tiling.dimensions import total_work
from tilax.tiling.nests import parallel_nest

_LEAST_WORKSPACE = 1024  # Bytes. Less is bookkeeping, and stays in a cache.


def costs_of(built: Built, device: Device) -> Iterator[tuple[Cost, Location | None]]:
    body = built.tiling.kernel.body
    _, programs, heaviest = max(_stretches(body, 1), key=lambda found: found[0], default=(0, math.inf, None))
    if heaviest and 2 * programs <= device.sms:
        text = f"there are too few programs: {programs:.0f} for {device.sms} SMs"
        yield Cost("programs", text, "give the grid more independent steps, or batch several calls"), _line_of(heaviest)
    everything = list(traverse.walk(body))
    if built.spilled_bytes:
        largest = max(everything, key=lambda op: (_bytes(op), isinstance(op, ops.Dot)))
        text = f"each thread spills {built.spilled_bytes:,} bytes of registers, and this is the largest value"
        yield Cost("spill", text, "use smaller blocks, or keep fewer values alive at once"), largest.loc
    if built.is_serialised:
        dot = max((op for op in everything if isinstance(op, ops.Dot)), key=_bytes)
        text = "wgmma instructions are serialised, so the tensor cores wait after each"
        yield Cost("wgmma", text, "use smaller blocks, and leave the accumulator alone between dots"), dot.loc
    stores = {op.buffer: op for op in reversed(everything) if isinstance(op, ops.Store)}
    scratch = {x: x.size * x.dtype.itemsize for x in traverse.scratch(body) if x in stores}
    for buffer in sorted(scratch, key=lambda x: (-scratch[x], x.name)):
        if scratch[buffer] >= _LEAST_WORKSPACE:
            name = "a value" if buffer.space == "temporary" else buffer.name
            text = f"{name} takes {scratch[buffer]:,} bytes of the workspace, in global memory, and not registers"
            fix = "read and write it whole, at fixed indices, or use smaller blocks"
            yield Cost("workspace", text, fix), stores[buffer].loc


def _stretches(block: Block, times: float) -> Iterator[tuple[float, float, Op]]:
    """The work of each op that is a launch or runs between launches, and how many programs share it."""
    for op in block.ops:
        if holds_parallel_loop(op) and not is_parallel(op):
            trips = op.trips.constant if isinstance(op, ops.For) and op.trips.is_constant else 1
            for inner in traverse.blocks(op):
                yield from _stretches(inner, times * trips)
        else:
            sizes = (loop.trips.constant if loop.trips.is_constant else math.inf for loop in parallel_nest(op))
            yield times * total_work([op]), math.prod(sizes), op


def _line_of(root: Op) -> Location | None:
    plain = (op for op in traverse.walk(root) if not traverse.blocks(op))
    return max(plain, key=lambda op: total_work([op]), default=root).loc


def _bytes(op: Op) -> int:
    return sum(value.size * value.dtype.itemsize for value in traverse.results(op) if not traverse.blocks(op))
