"""SPMD lowering: the outermost teams become the members of a launch, each of which reads its rank from an input.

    team of 2 devices                          kernel(..., @rank, @sem: int32[4]) on 2 devices of 4 cores
      team of 4 cores as %core                   %core = rem (load @rank), 4
        allocate @sem: int32              ->
        attach @peer, @sem, %d, %c               attach @peer, @sem, %d
        signal @peer[], 1                        signal @peer[%c], 1

Whatever another member can reach becomes an operand that starts as zeros, so no pass takes it for private. The teams
within a core stay, for `threads/` to schedule.
"""

from dataclasses import replace

from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Value, Window, dtypes, ops, traverse
from tilax.ir.rewrite import Replacement, Rewriter


def lower_teams(kernel: Kernel) -> Kernel:
    match kernel.body.ops:
        case (ops.Team(level="device", body=Block(ops=(*common, ops.Team(level="core") as cores))) as devices,):
            kernel = _as_members(kernel, devices, common, cores)
    return kernel


def _as_members(kernel: Kernel, devices: ops.Team, allocations: list[Op], cores: ops.Team) -> Kernel:
    team = ops.Members(cores.size, devices.size, Buffer("rank", (), dtypes.INT32), cores.talks)
    b = Builder(kernel.loc)
    rank = b.apply("max", b.load(team.rank), 0)
    core = b.apply("rem", rank, team.cores)
    indices = {cores.body.params[0]: core, devices.body.params[0]: b.apply("div", rank, team.cores)}
    sharer = _Sharer(cores.body, team, core)
    body = sharer.run(traverse.substitute(cores.body, indices))
    common = [op.buffer for op in allocations if isinstance(op, ops.Allocate)]
    added = [*common, *sharer.per_core.values(), *sharer.pauses]
    if team.talks and any(isinstance(op, ops.Team) for op in traverse.walk(body)):
        added.append(Buffer("signals", (), dtypes.INT32, "semaphore"))
        team = replace(team, signals=added[-1])
    # A peer may signal a new semaphore before its owner could clear it.
    fresh = [x for x in kernel.outputs if x.space == "semaphore" and x.size and x not in kernel.inputs]
    return replace(
        kernel,
        inputs=(*kernel.inputs, team.rank, *fresh, *added),
        outputs=(*kernel.outputs, *added),
        body=Block(ops=(*b.ops, *body.ops)),
        team=team,
    )


class _Sharer(Rewriter):
    """Moves the scratch that other members reach into operands, with a leading axis of cores."""

    def __init__(self, body: Block, team: ops.Members, core: Value) -> None:
        super().__init__()
        self._team, self._core = team, core
        attached = {op.buffer: op.source for op in traverse.walk(body) if isinstance(op, ops.Attach)}
        self._counted = {op.buffer for op in traverse.walk(body) if team.talks and isinstance(op, ops.COUNTING)}
        self._counted |= {source for alias, source in attached.items() if alias in self._counted}
        exposed = {*self._counted, *attached.values()}
        self.per_core = {
            op.buffer: replace(op.buffer, shape=(team.cores, *op.buffer.shape), owners=("core",))
            for op in traverse.walk(body)
            if isinstance(op, ops.Allocate) and op.buffer in exposed
        }
        self.pauses: list[Buffer] = []  # A semaphore that nothing signals, if a loop needs one.
        # Where each buffer now lies, and at which index of a leading axis.
        self._homes: dict[Buffer, tuple[Buffer, Affine | None]] = {
            old: (new, Affine.of(core)) for old, new in self.per_core.items()
        }

    def rewrite(self, op: Op) -> Replacement:
        match op:
            case ops.Allocate() if op.buffer in self.per_core:
                pass
            case ops.Attach():
                self._attach(op)
            case ops.Load() | ops.Store() | ops.Atomic() | ops.Signal() | ops.Wait():
                if isinstance(op, ops.Load) and op.buffer in self._counted:
                    op = replace(op, volatile=True)
                self.emit(traverse.within(op, *self._homes[op.buffer]) if op.buffer in self._homes else op)
            case ops.While() if any(map(self._may_spin, traverse.walk(op))):
                pause = self.block((), self._pause)
                self.emit(replace(op, body=replace(op.body, ops=(*pause.ops, *op.body.ops))))
            case _:
                return None
        return ()

    def _attach(self, op: ops.Attach) -> None:
        target = self.per_core.get(op.source, op.source)
        if op.device is not None and self._team.devices > 1:
            self.emit(ops.Attach(alias := replace(target), target, op.device))
            target = alias
        self._homes[op.buffer] = target, Affine.of(op.core or self._core) if op.source in self.per_core else None

    def _may_spin(self, op: Op) -> bool:
        return self._team.talks if isinstance(op, ops.COUNTING) else ops.synchronises(op)

    def _pause(self) -> None:
        """A wait for nothing lets the others run, and ends the loop if one of them has failed."""
        self.pauses = self.pauses or [Buffer("pause", (), dtypes.INT32, "semaphore")]
        zero = self.constant(0, dtypes.INT32)
        self.emit(ops.Wait(self.pauses[0], Window((), ()), zero, zero, ""))
