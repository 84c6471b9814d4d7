"""What `Signal` and `Wait` mean where no other member signals the semaphore."""

from tilax.ir import ops
from tilax.ir.builder import Builder


def as_counter(b: Builder, op: ops.Signal | ops.Wait) -> None:
    count = b.load(op.buffer, op.window)
    if isinstance(op, ops.Signal):
        b.store(op.buffer, op.window, b.apply("add", count, op.amount))
        return
    unit = " bytes" if op.counts_bytes else ""
    b.emit(
        ops.Assert(
            b.apply("le", 0, b.apply("sub", count, op.needed)),
            None,
            f"A wait on {op.name} would never end.",
            ("It needs ", op.needed, f"{unit}, and the semaphore holds ", count, "."),
            "Start a copy of this size on this semaphore first." if op.counts_bytes else "Signal the semaphore first.",
            "check",
        )
    )
    b.store(op.buffer, op.window, b.apply("sub", count, op.taken))
