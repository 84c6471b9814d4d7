"""Giving a loop's accumulator its own registers from the start, so that ptxas lets `wgmma` instructions overlap.

    %0 = reindex %zero[]                    %0 = reindex %zero[]
    %2 = for ... with %acc = %0       =>    %1 = opaque %0
    %3 = dot %p, %v, acc=%2                 %2 = for ... with %acc = %1

Otherwise the path that skips the loop fills the registers just before the wait that follows the loop. ptxas takes that
for a write to a `wgmma` in flight, and waits after every one in the kernel (its warning C7515).
Always sound: `opaque` is the identity.
"""

from dataclasses import replace

from tilax.backends.cuda.dialect import machine_function
from tilax.ir import Block, Builder, Op, Value, dtypes, ops, traverse
from tilax.ir.rewrite import rewrite


def hide_constant_accumulators(block: Block, capability: int) -> Block:
    if capability // 10 != 9:
        return block
    filled = {op.result for op in traverse.walk(block) if isinstance(op, ops.Reindex) and not op.source.shape}

    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        if not isinstance(op, ops.For) or _surely_runs(op):
            return None
        products = {dot.result for dot in traverse.walk(op) if isinstance(dot, ops.Dot)}
        inits = [
            machine_function(b, "opaque", init)
            if init in filled and following in products and dtypes.bits(init.dtype) == 32
            else init
            for init, following in zip(op.inits, op.body.yields, strict=True)
        ]
        b.emit(replace(op, inits=tuple(inits)))
        return op.results

    return rewrite(block, rule)


def _surely_runs(loop: ops.For) -> bool:
    trips = loop.upper - loop.lower
    return trips.is_constant and trips.constant > 0
