"""Compiling a kernel as a backend does, and keeping each stage and choice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilax.backends import cpu
from tilax.backends.choices import Choices
from tilax.backends.cpu import statements
from tilax.backends.cpu.c_program import print_program
from tilax.backends.cpu.isa import native
from tilax.errors import Location
from tilax.inspection.profile import ProfilingBuild
from tilax.ir import Kernel, Shape, ops, traverse
from tilax.ir.remarks import Cost, Remark
from tilax.passes.manager import History, recorded_passes
from tilax.runtime import host
from tilax.tiling.nests import map_nests


@dataclass(frozen=True, slots=True)
class Build:
    histories: Sequence[History]  # Those that led to the code. The first has the passes that every backend runs.
    final: Kernel  # As it is after tiling.
    tiles: list[str]
    code: str
    profiling: ProfilingBuild | None = None  # For a CPU.
    costs: Sequence[tuple[Cost, Location | None]] = ()  # For a GPU.

    @property
    def stages(self) -> list[tuple[str, Kernel]]:
        # Threads are scheduled within the first pass, so their history begins later and ends sooner.
        histories = sorted(self.histories, key=lambda history: history[0][0] != "threads")
        found = self.histories[0][:1] + [stage for history in histories for stage in history[1:]]
        return [(name, ir) for name, ir in found if isinstance(ir, Kernel)]

    @property
    def remarks(self) -> list[Remark]:
        """All but those on the order of loops, which belong to the axes."""
        found = (remark for history in self.histories for _, remark in history.remarks)
        return list(dict.fromkeys(remark for remark in found if remark.counter is None))


def build_cpu(kernel: Kernel, choices: Choices, recorded: Sequence[History]) -> Build:
    """If the kernel was compiled to run it, its histories are among the `recorded`, and no pass runs again."""
    isa, threads = replace(native(), choices=choices), host.usable_cpus()
    start = next((n for n, history in enumerate(recorded) if history[0][1] is kernel), None)
    if start is None:
        with recorded_passes() as recorded:
            cpu.to_statements(cpu.optimize(kernel, threads * choices.task_factor), isa)
    histories = recorded[start:]
    histories = histories[: 1 + [history[0][0] for history in histories].index("statements")]
    final, lowered = histories[-2][-1][1], histories[-1][-1][1]
    multiplies = (op for op in statements.walk(lowered) if isinstance(op, statements.Multiply))
    registers = [f"dots keep {_shape(op.tile)} sums in registers" for op in multiplies]
    tiles = [*_tasks(final, threads), *_tiles(final), *registers, f"vectors of {isa.lanes} lanes"]
    printed = replace(final, body=lowered)
    return Build(
        histories, final, list(dict.fromkeys(tiles)), print_program(printed, isa), ProfilingBuild(printed, isa)
    )


def build_cuda(kernel: Kernel, capability: int, sms: int | None, checks: bool, choices: Choices) -> Build:
    from tilax.backends.cuda.backend import build
    from tilax.backends.cuda.costs import costs_of
    from tilax.backends.cuda.device import describe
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
    code = "\n\n".join([IMPORTS, *(function.source for function in functions)])
    costs = list(costs_of(built, describe(capability, sms)))
    return Build(_lineage(histories, tiling.kernel), tiling.kernel, list(dict.fromkeys(tiles)), code, costs=costs)


def _lineage(histories: Sequence[History], final: Kernel) -> list[History]:
    """A GPU's backend tries several ways. These are the histories that made `final`, and the one that packed it."""
    chain = [history for history in histories if history[0] == ("packing", final)][:1]
    for history in reversed(histories):
        made = [n for n, (name, ir) in enumerate(history) if ir is final and (n or name == "frontend")]
        if made:
            abandoned = {name for name, _ in history[made[0] + 1 :]}
            history.remarks = [(name, remark) for name, remark in history.remarks if name not in abandoned]
            del history[made[0] + 1 :]
            chain, final = [history, *chain], history[0][1]
    chain = chain if chain and chain[0][0][0] == "frontend" else [histories[0], *chain]
    return [chain[0], *[history for history in histories if history[0][0] == "threads"][:1], *chain[1:]]


def _shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "one element"


def _tasks(kernel: Kernel, threads: int) -> list[str]:
    nests: list[list[ops.For]] = []
    map_nests(kernel, nests.append)
    sizes = [[str(loop.trips.constant) if loop.trips.is_constant else "n" for loop in nest] for nest in nests]
    alone = f"one task for each of {kernel.team.cores} cores" if kernel.team else "one task, on one thread"
    return [f"{'x'.join(each)} tasks on {threads} threads" for each in sizes] or [alone]


def _tiles(kernel: Kernel) -> list[str]:
    shapes: dict[str, dict[str, None]] = {}
    for op in traverse.walk(kernel.body):
        if isinstance(op, ops.Access) and op.buffer in kernel.operands:
            verb = "read" if isinstance(op, ops.Load) else "written"
            shapes.setdefault(f"{op.buffer.name} is {verb} in tiles of", {})[_shape(op.window.shape)] = None
        elif isinstance(op, ops.Dot):
            product = f"{_shape(op.lhs.shape)} @ {_shape(op.rhs.shape)}"
            shapes.setdefault(f"dots in {op.lhs.dtype} of", {})[product] = None
    return [f"{what} {', '.join(each)}" for what, each in shapes.items()]
