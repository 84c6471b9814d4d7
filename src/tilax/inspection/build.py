"""Compiling a kernel as a backend does, and keeping each stage and choice."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilax.backends import cpu
from tilax.backends.choices import Choices
from tilax.backends.cpu import statements
from tilax.backends.cpu.isa import native
from tilax.ir import Block, Kernel, Order, Shape, ops, traverse
from tilax.passes.manager import History, recorded_passes
from tilax.runtime import host


@dataclass(frozen=True, slots=True)
class Build:
    shared: History  # The passes that every backend runs.
    stages: list[tuple[str, Kernel]]  # All of them, up to the kernel that is printed as code.
    tiles: list[str]
    code: str


def build_cpu(kernel: Kernel, choices: Choices) -> Build:
    isa, threads = replace(native(), choices=choices), host.usable_cpus() * choices.task_factor
    with recorded_passes() as histories:
        final = cpu.optimize(kernel, threads)
    shared, tasks = histories
    lowered = cpu.to_statements(final, isa)
    multiplies = (op for op in statements.walk(lowered.body) if isinstance(op, statements.Multiply))
    registers = [f"dots keep {_shape(op.tile)} sums in registers" for op in multiplies]
    tiles = [
        *_tasks(final, f"on {host.usable_cpus()} threads"),
        *_tiles(final),
        *registers,
        f"vectors of {isa.lanes} lanes",
    ]
    return Build(shared, shared + tasks[1:], list(dict.fromkeys(tiles)), cpu.generate(final, isa))


def build_cuda(kernel: Kernel, capability: int, sms: int | None, checks: bool, choices: Choices) -> Build:
    from tilax.backends.cuda.backend import build
    from tilax.backends.cuda.printer import IMPORTS

    with recorded_passes() as histories:
        built = build(kernel, capability, sms=sms, checks=checks, choices=choices)
    tiling, functions = built.tiling, built.module.functions
    tiles = [
        f"programs in each launch: {', '.join(f'{function.programs:,}' for function in functions) or 'none'}",
        *_tiles(tiling.kernel),
        f"{tiling.num_warps} warps, {1 if built.module.log else tiling.num_stages} pipeline stages",
        f"{built.shared_bytes:,} bytes of shared memory, {built.spilled_bytes:,} bytes of registers spilled",
    ]
    # A long kernel is optimised both with and without peeling.
    tries = [history for history in histories if history[0][0] == "frontend"]
    stages = [(f"{name} (second try)" if n else name, ir) for n, each in enumerate(tries) for name, ir in each]
    code = "\n\n".join([IMPORTS, *(function.source for function in functions)])
    return Build(tries[-1], [*stages, ("tiling", tiling.kernel)], list(dict.fromkeys(tiles)), code)


def _shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "one element"


def _tasks(kernel: Kernel, where: str) -> list[str]:
    def nests(block: Block) -> Iterator[list[str]]:
        for op in block.ops:
            inner = [nest for each in traverse.blocks(op) for nest in nests(each)]
            if isinstance(op, ops.For) and op.order is Order.PARALLEL:
                trips = op.upper - op.lower
                yield [str(trips.constant) if trips.is_constant else "n", *(inner[0] if inner else ())]
            else:
                yield from inner

    alone = f"one task for each of {kernel.team.cores} cores" if kernel.team else "one task, on one thread"
    return [f"{'x'.join(nest)} tasks {where}" for nest in nests(kernel.body)] or [alone]


def _tiles(kernel: Kernel) -> list[str]:
    shapes: dict[str, dict[str, None]] = {}
    for op in traverse.walk(kernel.body):
        if isinstance(op, ops.Access) and op.buffer in kernel.operands:
            verb = "read" if isinstance(op, ops.Load) else "written"
            shapes.setdefault(f"{op.buffer.name} is {verb} in tiles of", {})[_shape(op.window.shape)] = None
        elif isinstance(op, ops.Dot):
            shapes.setdefault(f"dots in {op.lhs.dtype} of", {})[f"{_shape(op.lhs.shape)} @ {_shape(op.rhs.shape)}"] = (
                None
            )
    return [f"{what} {', '.join(each)}" for what, each in shapes.items()]
