"""Lowering what only the language and the checker tell apart, so that later passes see plain loads and stores.

    async copy                                 %1 = load @x[l0]
      %1 = load @x[l0]                         store @y[l0], %1
      store @y[l0], %1                  =>     store @sem[], (load @sem[]) + 512
    signal @sem[], 512                         assert (load @sem[]) - 512 >= 0
    wait @sem[], 512, 512                      store @sem[], (load @sem[]) - 512

A copy happens when it starts, which is one of its legal schedules. So a semaphore that no other member signals is a
counter, and a wait that finds it short would never end.
"""

from dataclasses import replace

from tilax.ir import Builder, Kernel, Op, Window, ops, traverse
from tilax.ir.rewrite import Replacement, rewrite
from tilax.ir.semaphores import as_counter
from tilax.passes.lower_teams import lower_teams


def lower_language(kernel: Kernel) -> Kernel:
    kernel = lower_threads(lower_teams(kernel))

    def rule(b: Builder, op: Op) -> Replacement:
        match op:
            case ops.Signal() | ops.Wait() if not kernel.blocks_on(op):
                as_counter(b, op)
            case ops.Signal() | ops.Wait() if not op.window.is_total:
                total = replace(op, window=Window((), op.window.index))
                b.branch(b.active(op.window), lambda: b.emit(total))
            case _:
                return _without_notes(b, op)
        return ()

    return rewrite(kernel, rule)


def lower_threads(kernel: Kernel) -> Kernel:
    """Schedule the teams that `lower_teams` leaves, if there are any."""
    if not any(isinstance(op, ops.Team) for op in traverse.walk(kernel.body)):
        return kernel
    from tilax.passes.threads import schedule_threads

    return schedule_threads(rewrite(kernel, _without_notes))


def _without_notes(b: Builder, op: Op) -> Replacement:
    match op:
        case ops.Undefined():
            return op.source
        case ops.Copy():
            b.ops += op.body.ops
            return ()
        case ops.Renew():
            return None if op.buffer.space in ("barrier", "semaphore") else ()
        case ops.Assert(kind="rule"):
            return ()
    return () if isinstance(op, ops.NOTES) else None
