"""An optimisation barrier on a loop's first accumulator, so that ptxas lets `wgmma` instructions overlap.

    %0 = reindex %zero[]                    %0 = reindex %zero[]
    %2 = for ... with %acc = %0       =>    %1 = opaque %0
    %3 = dot %p, %v, acc=%2                 %2 = for ... with %acc = %1

Otherwise the path that skips the loop fills the registers just before the wait that follows the loop. ptxas takes that
for a write to a `wgmma` in flight, and waits after every one in the kernel (its warning C7515).
Always sound: `opaque` is the identity.
"""

from tilax.backends.cuda.dialect import machine_function
from tilax.ir import Block, Builder, Op, dtypes, ops, traverse
from tilax.ir.rewrite import rewrite, update


def hide_constant_accumulators(block: Block, capability: int) -> Block:
    if capability // 10 != 9:
        return block
    filled = {op.result for op in traverse.walk(block) if isinstance(op, ops.Reindex) and not op.source.shape}

    def rule(b: Builder, op: Op) -> Op | None:
        if not isinstance(op, ops.For) or (op.trips.is_constant and op.trips.constant > 0):
            return None
        products = {dot.result for dot in traverse.walk(op) if isinstance(dot, ops.Dot)}
        inits = [
            machine_function(b, "opaque", init)
            if init in filled and following in products and dtypes.bits(init.dtype) == 32
            else init
            for init, following in zip(op.inits, op.body.yields, strict=True)
        ]
        return update(op, inits=tuple(inits))

    return rewrite(block, rule)
