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

from tilax.ir import Builder, Kernel, Op, Window, ops
from tilax.ir.rewrite import Replacement, rewrite
from tilax.ir.semaphores import as_counter
from tilax.passes.lower_teams import lower_teams


def lower_language(kernel: Kernel) -> Kernel:
    kernel = lower_teams(kernel)

    def rule(b: Builder, op: Op) -> Replacement:
        match op:
            case ops.Undefined():
                return op.source
            case ops.Promise() | ops.GridStep():
                pass
            case ops.Copy():
                b.ops += op.body.ops
            case ops.Signal() | ops.Wait() if not kernel.blocks_on(op):
                as_counter(b, op)
            case ops.Signal() | ops.Wait() if not op.window.is_total:
                total = replace(op, window=Window((), op.window.index))
                b.branch(b.active(op.window), lambda: b.emit(total))
            case _:
                return None
        return ()

    return rewrite(kernel, rule)
