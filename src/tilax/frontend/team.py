"""The memory that the cores and devices of a team share, and the points at which they all meet.

Whatever another member can reach stops being scratch. It becomes an operand that starts as zeros, with a leading axis
of cores, so no pass takes it for private.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import jaxprs_in_params

from tilax import _jax
from tilax.frontend.converter import Converter
from tilax.frontend.scratch import AllocateGlobal, assert_drained
from tilax.ir import Affine, Block, Buffer, Kernel, Op, Value, Window, dtypes, ops, traverse
from tilax.language.memory import holds_semaphores
from tilax.language.scoped import Global
from tilax.language.tpu.peers import RemoteEffect
from tilax.tracing.program import Program


@dataclass(frozen=True, slots=True, eq=False)
class Reach(ops.Attach):
    """An `Attach` to the scratch or operand of any member. None stands for this member's own device or core."""

    device: Value | None  # type: ignore[assignment]
    core: Value | None


def needs_team(program: Program) -> bool:
    return bool(program.mesh) or (program.cores is not None and not program.cores.is_whole_device)


def talks(program: Program) -> bool:
    """Whether a member may signal a semaphore that another awaits."""
    if program.mesh or program.cores is None or program.cores.count == 1:
        return bool(program.mesh)
    is_remote = any(isinstance(effect, RemoteEffect) for effect in program.body.effects)
    shares = any(holds_semaphores(operand.memory_space) for operand in program.operands)
    return is_remote or shares or _has_global_semaphore(program.body)


def _has_global_semaphore(jaxpr: Any) -> bool:
    for eqn in _jax.open_jaxpr(jaxpr)[0].eqns:
        spaces = (getattr(var.aval, "memory_space", None) for var in eqn.outvars)
        inner = [eqn.params["program"].body] if "program" in eqn.params else jaxprs_in_params(eqn.params)
        if any(isinstance(x, Global) and holds_semaphores(x.space) for x in spaces) or any(
            map(_has_global_semaphore, inner)
        ):
            return True
    return False


class Member:
    """Emits what one member of a team does beside the user's body."""

    def __init__(self, cx: Converter, program: Program) -> None:
        self.cx, self.program = cx, program
        cores, devices = program.cores.count if program.cores else 1, math.prod(size for _, size in program.mesh)
        self.team = ops.Team(cores, devices, Buffer("rank", (), dtypes.INT32))
        self.core = cx.apply("rem", cx.apply("max", cx.load(self.team.rank), 0), cores)
        cx.talks = talks(program)
        self.arrivals = Buffer("arrivals", (), dtypes.INT32)  # Only the first device's counts.
        self.meetings = cx.allocate("meetings", (), dtypes.INT32)
        cx.emit(AllocateGlobal(self.arrivals))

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
        self._meet()
        everything = list(traverse.walk(body))
        sources = {op.buffer: op.source for op in everything if isinstance(op, Reach)}
        unchecked = {*operands, *(op.buffer for op in everything if isinstance(op, AllocateGlobal))}
        signals = {sources.get(op.buffer, op.buffer): op.loc for op in everything if isinstance(op, ops.Signal)}
        for buffer, loc in signals.items():
            if buffer not in unchecked:
                assert_drained(cx, buffer.name, cx.load(buffer), loc)
        if self.program.batches:  # The next element uses the same semaphores.
            self._meet()

    def _meet(self) -> None:
        cx, zero, counter = self.cx, self.cx.constant(0, dtypes.INT32), replace(self.arrivals)
        expected = cx.apply("add", cx.load(self.meetings), self.team.cores * self.team.devices)
        cx.store(self.meetings, None, expected)
        cx.emit(Reach(counter, self.arrivals, zero, None))
        cx.emit(ops.Signal(counter, Window((), ()), cx.constant(1, dtypes.INT32)))
        cx.emit(ops.Wait(counter, Window((), ()), expected, zero, ""))

    def share(self, kernel: Kernel, fresh_semaphores: Sequence[Buffer]) -> Kernel:
        everything = list(traverse.walk(kernel.body))
        counted = {op.buffer for op in everything if isinstance(op, ops.Signal | ops.Wait)}
        counted |= {op.source for op in everything if isinstance(op, Reach) and op.buffer in counted}
        exposed = counted | {op.source for op in everything if isinstance(op, Reach)}
        common = [op.buffer for op in everything if isinstance(op, AllocateGlobal)]
        per_core = {
            op.buffer: replace(op.buffer, shape=(self.team.cores, *op.buffer.shape))
            for op in everything
            if isinstance(op, ops.Allocate) and op.buffer in exposed and op.buffer not in common
        }
        sharer = _Sharer(self, {*common, *per_core}, per_core, counted)
        added = (*common, *per_core.values())
        return replace(
            kernel,
            inputs=(*kernel.inputs, self.team.rank, *fresh_semaphores, *added),
            outputs=(*kernel.outputs, *added),
            body=sharer.visit(kernel.body),
            team=self.team,
        )


class _Sharer:
    def __init__(
        self, member: Member, shared: set[Buffer], per_core: dict[Buffer, Buffer], counted: set[Buffer]
    ) -> None:
        self.member, self.shared, self.per_core, self.counted = member, shared, per_core, counted
        # Where each buffer now lies, and at which index of a leading axis.
        self.homes: dict[Buffer, tuple[Buffer, Affine | None]] = {
            old: (new, Affine.of(member.core)) for old, new in per_core.items()
        }

    def visit(self, block: Block) -> Block:
        cx = Converter()
        for op in block.ops:
            cx.loc = op.loc
            if isinstance(op, Reach):
                self._attach(cx, op)
            elif isinstance(op, ops.Access | ops.Signal | ops.Wait | ops.Note):
                op = replace(op, volatile=True) if isinstance(op, ops.Load) and op.buffer in self.counted else op
                cx.emit(traverse.within(op, *self.homes[op.buffer]) if op.buffer in self.homes else op)
            elif not (isinstance(op, ops.Allocate) and op.buffer in self.shared):
                cx.emit(self._interruptible(traverse.map_blocks(op, self.visit)))
        return replace(block, ops=tuple(cx.ops))

    def _attach(self, cx: Converter, op: Reach) -> None:
        target = self.per_core.get(op.source, op.source)
        if op.device is not None and self.member.team.devices > 1:
            cx.emit(ops.Attach(alias := replace(target), target, op.device))
            target = alias
        self.homes[op.buffer] = target, Affine.of(op.core or self.member.core) if op.source in self.per_core else None

    def _interruptible(self, op: Op) -> Op:
        """A loop that may be spinning lets the others run, and ends if one of them fails."""
        if not isinstance(op, ops.While) or not any(map(ops.synchronises, traverse.walk(op))):
            return op
        cx = Converter(op.loc)
        zero = cx.constant(0, dtypes.INT32)
        cx.emit(ops.Wait(self.member.arrivals, Window((), ()), zero, zero, ""))
        return replace(op, body=replace(op.body, ops=(*cx.ops, *op.body.ops)))
