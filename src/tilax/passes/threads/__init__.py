"""Static scheduling of a GPU's blocks, threads and warps: the teams within a kernel become sequential code.

Members run one after another if that is known to be right, and otherwise take turns as coroutines. Either way the
schedule is fixed here, so the grid stays parallel and no result depends on timing.
"""

from tilax.ir import Kernel
from tilax.passes.manager import PassManager
from tilax.passes.simplify import simplify
from tilax.passes.target import Target
from tilax.passes.threads.count_phases import count_phases
from tilax.passes.threads.forward_feeds import forward_feeds
from tilax.passes.threads.in_turn import check_own_waits, drop_rehearsed_waits, run_in_turn
from tilax.passes.threads.rehearsal import foresee
from tilax.passes.threads.reroll_members import reroll_members
from tilax.passes.threads.specialise import loop_over_members, separate_blocks, specialise_members
from tilax.passes.threads.state_machine import take_turns

_ANY_TARGET = Target(can_stop=False)  # So no mask is dropped on the strength of an Assert.


def schedule_threads(kernel: Kernel) -> Kernel:
    """It takes a kernel whose outermost teams are lowered, and which has no copies or notes left."""
    manager = PassManager("threads", kernel)
    run = manager.run
    run(simplify, _ANY_TARGET)
    run(separate_blocks)
    run(loop_over_members)
    if run(specialise_members):
        run(simplify, _ANY_TARGET)
    if run(forward_feeds):
        run(simplify, _ANY_TARGET)
    if run(drop_rehearsed_waits):
        run(simplify, _ANY_TARGET)
    run(reroll_members)
    outcome = foresee(manager.result)
    run(count_phases)
    if outcome != "deadlock":  # Only members that take turns get as far as they can, for the report to name them all.
        run(run_in_turn)
        run(check_own_waits)
    run(take_turns, may_deadlock=outcome != "finish")
    return manager.finish()
