"""The cores and devices that run a call, and the points at which they all meet."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from tilax.frontend.converter import Converter
from tilax.frontend.semaphores import assert_drained
from tilax.ir import Block, Buffer, Op, Value, Window, dtypes, ops, traverse
from tilax.ir.rewrite import replace_ops
from tilax.language.memory import holds_semaphores
from tilax.language.scoped import Global
from tilax.language.tpu.peers import RemoteEffect
from tilax.tracing.jaxprs import all_equations
from tilax.tracing.program import Program


def needs_team(program: Program) -> bool:
    return bool(program.mesh) or (program.cores is not None and not program.cores.is_whole_device)


def talks(program: Program) -> bool:
    """Whether a member may signal a semaphore that another awaits."""
    if program.mesh or program.cores is None or program.cores.count == 1:
        return bool(program.mesh)
    is_remote = any(isinstance(effect, RemoteEffect) for effect in program.body.effects)
    shares = any(holds_semaphores(operand.memory_space) for operand in program.operands)
    spaces = (getattr(var.aval, "memory_space", None) for eqn in all_equations(program.body) for var in eqn.outvars)
    return is_remote or shares or any(isinstance(x, Global) and holds_semaphores(x.space) for x in spaces)


def emit_teams(cx: Converter, program: Program, body: Callable[["Member"], None]) -> None:
    """A team of devices, each with a team of cores, each of which runs `body`."""
    cx.talks = talks(program)
    devices, cores = math.prod(size for _, size in program.mesh), program.cores.count if program.cores else 1

    def core(index: Value) -> None:
        cx.outermost = cx.ops
        body(Member(cx, program, index, devices * cores))
        if cx.talks:
            cx.ops[:] = _with_lasting_semaphores(Block(ops=tuple(cx.ops)))

    def device(_: Value) -> None:
        cx.team("core", cores, core, talks=cx.talks)
        cx.ops[:0] = cx.globals

    cx.team("device", devices, device, talks=cx.talks)


def _with_lasting_semaphores(body: Block) -> list[Op]:
    """Allocate every semaphore first. A peer may signal it before its owner enters the scope, or again after."""
    found = [op for op in traverse.walk(body) if isinstance(op, ops.Allocate) and op.buffer.space == "semaphore"]
    return [*found, *replace_ops(body, dict.fromkeys(found, ())).ops]


class Member:
    """Emits what one core does beside the user's body."""

    def __init__(self, cx: Converter, program: Program, core: Value, members: int) -> None:
        self.cx, self.program, self.core, self.members = cx, program, core, members
        self.arrivals = Buffer("arrivals", (), dtypes.INT32, "semaphore")  # Only the first device's counts.
        self.meetings = cx.allocate("meetings", (), dtypes.INT32)
        cx.globals.append(ops.Allocate(self.arrivals, loc=cx.loc))

    def core_indices(self) -> dict[Hashable, Value]:
        """This core's index along each mesh."""
        found, first = {}, 0
        for name, count in self.program.cores.meshes if self.program.cores else ():
            found[name], first = self.cx.apply("sub", self.core, first), first + count
        return found

    def finish(self, body: Block, operands: Sequence[Buffer | None]) -> None:
        """After `body`, wait for the others, and check that no signal of theirs is left over."""
        cx = self.cx
        if not cx.talks:
            return
        self.meet()
        sources = {op.buffer: op.source for op in traverse.walk(body) if isinstance(op, ops.Attach)}
        signals = {sources.get(x.buffer, x.buffer): x.loc for x in traverse.walk(body) if isinstance(x, ops.Signal)}
        unchecked = {*operands, *(op.buffer for op in cx.globals)}
        for buffer, loc in signals.items():
            if buffer not in unchecked:
                assert_drained(cx, buffer.name, cx.load(buffer), loc)
        if self.program.batches:  # The next element uses the same semaphores.
            self.meet()

    def meet(self) -> None:
        cx, zero, counter = self.cx, self.cx.constant(0, dtypes.INT32), replace(self.arrivals)
        expected = cx.apply("add", cx.load(self.meetings), self.members)
        cx.store(self.meetings, None, expected)
        cx.emit(ops.Attach(counter, self.arrivals, zero))
        cx.emit(ops.Signal(counter, Window((), ()), cx.constant(1, dtypes.INT32)))
        cx.emit(ops.Wait(counter, Window((), ()), expected, zero, ""))
