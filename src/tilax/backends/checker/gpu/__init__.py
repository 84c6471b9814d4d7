"""The checker's rules for Mosaic GPU: threads in progress together, barriers, and work that ends only at its wait."""

from collections.abc import Sequence

import numpy as np

from tilax.backends.checker.gpu import reports
from tilax.backends.checker.gpu.launch import Findings, Launch
from tilax.backends.checker.gpu.member import Member
from tilax.backends.checker.gpu.turns import Turns, together
from tilax.backends.checker.shadow import Shadow
from tilax.backends.checks import Checks
from tilax.backends.interpreter.machine import Memory, initial_memory
from tilax.ir import Kernel, dtypes, ops, traverse
from tilax.ir.numerics import Array
from tilax.ir.verifier import refuse_assembly


def has_threads(kernel: Kernel) -> bool:
    return any(isinstance(op, ops.Team) and op.level == "thread" for op in traverse.walk(kernel.body))


def check_threads(kernel: Kernel, inputs: Sequence[Array], checks: Checks) -> list[Array]:
    """The outputs of a kernel, if it has no fault.

    If other arrivals could have satisfied some wait, the kernel runs again, and that wait orders only what it is sure
    of. Each run can only weaken a wait, so this ends. Most kernels have no such wait, and run once.
    """
    refuse_assembly(kernel)
    findings, earlier = Findings(), None
    while True:
        memory = initial_memory(kernel, inputs)
        shadow = Shadow(kernel, checks, memory)
        if earlier is not None:
            shadow.reported = earlier.reported
        launch = Launch(shadow, findings)
        with np.errstate(all="ignore"):
            _run(launch, memory)
        if not findings.weaken(launch.doubts):
            break
        earlier = shadow
    shadow.check_outputs(memory)
    return [memory[buffer] for buffer in kernel.outputs]


def _run(launch: Launch, memory: Memory) -> None:
    kernel = launch.shadow.kernel
    first = Member(memory, launch, 0)
    for buffer in kernel.operands:
        first.allocate(buffer)

    def device(rank: int) -> Turns:
        member = Member(
            memory | ({kernel.team.rank: np.array(rank, dtypes.INT32)} if kernel.team else {}), launch, rank
        )
        member.histories, member.counters = dict(first.histories), dict(first.counters)
        yield from member.perform(kernel.body)

    for obstacle in together(map(device, range(kernel.team.members if kernel.team else 1))):
        if not obstacle.is_cleared():
            for cluster in launch.clusters:  # Such a fault would be the cause.
                launch.report(cluster.faults(launch.latest_doubt()))
            raise reports.deadlock(list(obstacle.waiters()))
    launch.note_doubts(launch.semaphores)
