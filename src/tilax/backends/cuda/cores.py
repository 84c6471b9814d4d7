"""The cores of a team as the programs of one launch, and their semaphores as atomics."""

from dataclasses import replace

from tilax.analysis.effects import effects
from tilax.backends.cuda.device import Device
from tilax.backends.cuda.dialect import fold
from tilax.errors import DEADLOCK_FIX, DEADLOCK_SUMMARY, LimitError, UnsupportedError
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Op, Order, Value, Window, dtypes, lane, ops, traverse
from tilax.ir.rewrite import rewrite
from tilax.passes.lower_language import lower_language
from tilax.passes.threads.deadlock import may_deadlock

_MOST_NAMED = 8  # Cores in the report of a deadlock.


def run_together(kernel: Kernel) -> bool:
    """Whether the cores may wait for each other. If not, they are a parallel axis like any other."""
    return kernel.team is not None and effects(lower_language(kernel).body.ops).synchronises


def threads_may_deadlock(kernel: Kernel) -> bool:
    """Whether some of a GPU kernel's waits are still checked once its threads are scheduled."""
    teams = (op for op in traverse.walk(kernel.body) if isinstance(op, ops.Team))
    return any(team.talks for team in teams) and may_deadlock(lower_language(kernel))


def refuse_team(kernel: Kernel, device: Device) -> None:
    if kernel.team and kernel.team.devices > 1 and not kernel.team.is_joined:
        raise UnsupportedError(
            "Remote copies and signals between GPUs are not supported.",
            kernel.loc,
            cause="Tilax makes them only between cores, and between the CPU devices of one process.",
            fix="Exchange data between kernels, with JAX's collectives under shard_map.",
        )
    if kernel.team and kernel.team.members > device.sms and run_together(kernel):
        raise LimitError(
            f"Kernel {kernel.name!r} has more cores that wait for each other than this GPU can run at once.",
            kernel.loc,
            cause=f"It has {kernel.team.members}, and the GPU has {device.sms} SMs.",
            fix="Use a smaller mesh.",
        )


def as_programs(kernel: Kernel, order: Order) -> Kernel:
    """A loop over the cores. If it is `PARALLEL`, nothing within it stays so."""
    team, b = kernel.team, Builder(kernel.loc)
    assert team is not None
    semaphores = _Semaphores(b, team.members)

    def program(core: Value) -> None:
        def rule(b: Builder, op: Op) -> Value | tuple[Value, ...] | None:
            match op:
                case ops.Load() if op.buffer is team.rank:
                    return b.index(core, (), dtypes.INT32)
                case ops.Signal():
                    semaphores.signal(b, op)
                case ops.Wait():
                    semaphores.wait(b, op, core)
                case ops.For() if order is Order.PARALLEL:
                    b.emit(replace(op, order=Order.SEQUENTIAL))
                case _:
                    return None
            return ()

        b.ops += rewrite(lower_language(kernel).body, rule).ops

    b.loop(0, team.members, program, order=order)
    return replace(kernel, body=Block(ops=tuple(b.ops)), team=None)


def _read(b: Builder, buffer: Buffer, window: Window) -> Value:
    """An atomic, unlike a load, gives every thread of the program the same answer."""
    return b.atomic("add", buffer, window, b.constant(0, buffer.dtype))


class _Semaphores:
    """Every signal also advances an epoch. A core that finds its count short notes the epoch that it read before.

    If all cores have noted one epoch and it has not advanced, none of them can ever go on.
    """

    def __init__(self, b: Builder, cores: int) -> None:
        self.cores = cores
        self.epoch = b.allocate("epoch", (), dtypes.INT32)
        self.stuck_since, self.lines = (b.allocate(name, (cores,), dtypes.INT32) for name in ("stuck since", "lines"))

    def signal(self, b: Builder, op: ops.Signal) -> None:
        b.atomic("add", op.buffer, op.window, op.amount)
        b.atomic("add", self.epoch, Window((), ()), b.constant(1, dtypes.INT32))

    def wait(self, b: Builder, op: ops.Wait, core: Value) -> None:
        def attempt() -> list[Value]:
            epoch, count = _read(b, self.epoch, Window((), ())), _read(b, op.buffer, op.window)

            def take() -> list[Value]:
                found = b.atomic("cas", op.buffer, op.window, b.apply("sub", count, op.taken), count)
                return [b.apply("ne", found, count)]

            def note() -> list[Value]:
                self._check_for_deadlock(b, op, core, epoch)
                return [b.constant(True, dtypes.BOOL)]

            return list(b.branch(b.apply("le", 0, b.apply("sub", count, op.needed)), take, note))

        b.loop_while(b.constant(True, dtypes.BOOL), attempt)

    def _check_for_deadlock(self, b: Builder, op: ops.Wait, core: Value, epoch: Value) -> None:
        mine, mark = Window((), (Affine.of(core),)), b.apply("add", epoch, 1)
        b.atomic("xchg", self.lines, mine, b.constant(op.loc.line if op.loc and op.name else 0, dtypes.INT32))
        b.atomic("xchg", self.stuck_since, mine, mark)
        everyone = Window((self.cores,), (lane(0) if self.cores > 1 else Affine(),))
        all_stuck = fold(b, "and", b.apply("eq", _read(b, self.stuck_since, everyone), mark))

        def report() -> None:
            cause: list[str | Value] = ["The lines at which the cores wait, with 0 for one that has finished, are"]
            for n in range(min(self.cores, _MOST_NAMED)):
                cause += f"{',' if n else ''} core {n}: ", _read(b, self.lines, Window((), (Affine.of(n),)))
            has_advanced = b.apply("ne", _read(b, self.epoch, Window((), ())), epoch)
            b.emit(ops.Assert(has_advanced, None, DEADLOCK_SUMMARY, (*cause, "."), DEADLOCK_FIX, "check"))

        b.branch(all_stuck, report)
