"""Prints statements as a C library: a serial `run`, a task for each outermost parallel loop, and routines.

A costly statement is outlined into a routine. What is left in `run` and the tasks is the glue.
"""

from collections.abc import Sequence
from functools import cache
from importlib import resources

from tilax.analysis.effects import is_parallel
from tilax.backends.cpu import arena, c_reports, statements
from tilax.backends.cpu.c_dot import print_multiply, print_transpose
from tilax.backends.cpu.c_nest import print_nest
from tilax.backends.cpu.c_point import PointPrinter
from tilax.backends.cpu.c_thin_dot import print_thin_multiply
from tilax.backends.cpu.c_writer import Writer, memory_type, string
from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.statements import LoopNest, Multiply, Show, Strips, Swap, ThinMultiply, Transpose
from tilax.errors import LimitError
from tilax.ir import Affine, Block, Buffer, Kernel, Op, Value, linearize, ops
from tilax.runtime.signature import signature
from tilax.tiling.nests import parallel_nest, rectangular

MOST_SCRATCH_BYTES = 4 << 30
_WORTH_A_CALL = 256  # In cycles.
_LONG_KERNEL = 400  # In statements and the ops within them.


@cache
def prelude(isa: Isa) -> str:
    """The definitions that printed code relies on."""
    folder = resources.files(__package__) / "include"
    math = sorted(path.name for path in folder.iterdir() if path.name.startswith("math"))
    names = "vector.h", "memory.h", "loops.h", "convert.h", "dot.h", *math, "text.h"
    headers = [(folder / name).read_text() for name in names]
    return "\n".join([f'#define LANES {isa.lanes}\n#include "kernel_abi.h"', *headers])


def print_program(kernel: Kernel, isa: Isa, out: Writer | None = None) -> str:
    return _KernelPrinter(kernel, out or Writer(kernel, isa, compact=is_long(kernel))).text()


def is_long(kernel: Kernel) -> bool:
    return sum(1 for _ in statements.walk(kernel.body)) > _LONG_KERNEL


class _KernelPrinter:
    def __init__(self, kernel: Kernel, out: Writer) -> None:
        self.kernel = kernel
        self.out = out
        self.scalars = PointPrinter(self.out)
        self.main = arena.with_margins(arena.lay_out(kernel.body, is_parallel))
        self.layout = self.main
        self.task_bytes = 0
        self.slots = kernel.inputs + kernel.outputs
        self.out.shared = set(kernel.operands if kernel.team else ())

    def text(self) -> str:
        out, kernel = self.out, self.kernel
        with out.function("static int run(tx_call *call, char *arena)"):
            for buffer in kernel.operands:
                out.line(f"{self.out.declaration(buffer)} = call->buffers[{self.slots.index(buffer)}];")
            self.block(kernel.body)
            out.line("return 0;")
        if (needed := max(self.main.size, self.task_bytes)) > MOST_SCRATCH_BYTES:
            raise LimitError(
                f"Kernel {kernel.name!r} needs too much scratch memory.",
                kernel.loc,
                cause=f"its scratch and values take {needed:,} bytes, and the limit is {MOST_SCRATCH_BYTES:,}.",
                fix="use a grid with smaller blocks, or smaller scratch.",
            )
        team = kernel.team and f", {kernel.team.cores}, {kernel.team.devices}, {self.slots.index(kernel.team.rank)}"
        facts = f"TX_ABI_VERSION, {self.main.size}, {self.task_bytes}, run{team or ''}"
        info = f"const tx_kernel_info tx_kernel = {{{facts}}};\n"
        buffers = f"const char tx_signature[] = {string(signature(kernel.inputs, kernel.outputs))};"
        return "\n\n".join([*out.functions, buffers, info])

    def place(self, buffer: Buffer, shift: str = "") -> None:
        if buffer in self.layout.offsets:
            start = f"({memory_type(buffer.dtype)} *)(arena + {self.layout.offsets[buffer]})"
            self.out.line(f"{self.out.declaration(buffer)} = {start}{shift};")

    def declare(self, variables: Sequence[Value], values: Sequence[Value] = ()) -> None:
        for n, variable in enumerate(variables):
            self.out.line(self.out.declaration(variable) + (f" = {self.out.name(values[n])};" if values else ";"))

    def assign(self, variables: Sequence[Value], values: Sequence[Value]) -> None:
        for variable, value in zip(variables, values, strict=True):
            self.out.line(f"{self.out.name(variable)} = {self.out.name(value)};")

    def block(self, block: Block) -> None:
        for op in block.ops:
            if not isinstance(op, ops.Constant | ops.Allocate):
                self.out.locate(op.loc)
            with self.out.printing(op):
                if self.is_outlined(op):
                    self.outline(op)
                else:
                    self.statement(op)

    def is_outlined(self, op: Op) -> bool:
        """A C compiler's time grows faster than a function's length, and peeled or unrolled code repeats itself."""
        if not (isinstance(op, Multiply | ThinMultiply) or (isinstance(op, LoopNest) and op.shape)):
            return isinstance(op, Transpose) and self.out.compact
        return self.out.compact or self.out.rows is not None or statements.cycles(op) >= _WORTH_A_CALL

    def outline(self, op: Op) -> None:
        def body() -> None:
            self.out.locate(op.loc)
            self.statement(op)
            self.out.line("return 0;")

        call = self.out.outline("statement", body)
        may_fail = any(isinstance(inner, ops.Assert) for inner in statements.walk(op))
        self.out.line(f"if ({call}) return 1;" if may_fail else f"{call};")

    def statement(self, op: Op) -> None:
        out = self.out
        match op:
            case ops.Allocate():
                self.place(op.buffer)
            case ops.Attach(device=Value() as device):
                peer = f"call->peer(call, {out.name(device)}, {self.slots.index(op.source)})"
                out.line(f"{out.declaration(op.buffer)} = {peer};")
            case ops.Signal():
                out.line(f"call->signal(call, {self.count(op)}, {out.name(op.amount)});")
            case ops.Wait():
                arguments = self.count(op), out.name(op.needed), out.name(op.taken), string(op.site)
                out.line(f"if (call->wait(call, {', '.join(arguments)})) return 1;")
            case LoopNest():
                print_nest(out, op)
            case Multiply():
                print_multiply(out, op)
            case ThinMultiply():
                print_thin_multiply(out, op)
            case Transpose():
                print_transpose(out, op)
            case Swap():
                out.line(f"EXCHANGE({out.name(op.first)}, {out.name(op.second)});")
            case Show():
                c_reports.show(out, op)
            case Strips():
                self.strips(op)
            case ops.For() if is_parallel(op) and self.layout is self.main:
                self.parallel(op)
            case ops.For():
                i = out.name(op.counter)
                self.declare(op.results, op.inits)
                with out.braces(f"for (i64 {i} = {out.affine(op.lower)}; {i} < {out.affine(op.upper)}; {i}++)"):
                    self.declare(op.carried, op.results)
                    self.block(op.body)
                    self.assign(op.results, op.body.yields)
            case ops.While():
                again = Value((), op.condition.dtype)
                self.declare((again, *op.results), (op.condition, *op.inits))
                with out.braces(f"while ({out.name(again)})"):
                    self.declare(op.carried, op.results)
                    self.block(op.body)
                    self.assign((again, *op.results), op.body.yields)
            case ops.If():
                self.declare(op.results)
                for header, block in ((f"if ({out.name(op.condition)})", op.then), ("else", op.otherwise)):
                    if block is op.then or block.ops or block.yields:
                        with out.braces(header):
                            self.block(block)
                            self.assign(op.results, block.yields)
            case _:
                self.scalars.emit(op)

    def count(self, op: ops.Signal | ops.Wait) -> str:
        return f"(i32 *)&{self.out.name(op.buffer)}[{self.out.affine(linearize(op.window.index, op.buffer.shape))}]"

    def strips(self, op: Strips) -> None:
        out = self.out
        with out.braces(f"for (i64 top = 0; top < {op.rows}; top += {op.step})"):
            out.line(f"i64 bottom = min_i64(top + {op.step}, {op.rows});")
            for buffer in op.local:
                self.place(buffer, f" - top * {buffer.size // buffer.shape[0]}")
            out.rows = "top", "bottom"
            self.block(op.body)
            out.rows = None

    def parallel(self, outermost: ops.For) -> None:
        """Collapse the perfectly nested parallel loops into one range of tasks."""
        out, loops = self.out, rectangular(parallel_nest(outermost))
        body = loops[-1].body
        trips = [f"max_i64(0, {out.affine(loop.trips)})" for loop in loops]
        layout = arena.with_margins(arena.lay_out(body, lambda _: False))
        self.task_bytes = max(self.task_bytes, layout.size)
        captured = [item for item in dict.fromkeys(statements.uses(outermost)) if out.is_declared(item)]
        task = f"task_{out.name(outermost.counter)}"
        members = "".join(f"{out.declaration(item)}; " for item in captured) or "char unused; "
        out.functions.append(f"struct {task} {{ {members}}};")
        with out.function(f"static int {task}(tx_call *call, const void *closure, i64 iteration, char *arena)"):
            for item in captured:
                out.line(f"{out.declaration(item)} = ((const struct {task} *)closure)->{out.name(item)};")
            for loop, count in zip(reversed(loops), reversed(trips), strict=True):
                first = "" if loop.lower == Affine() else f"{out.affine(loop.lower)} + "
                out.line(f"{out.declaration(loop.counter)} = {first}iteration % {count}; iteration /= {count};")
            outer = out.shared
            self.layout, out.shared = layout, {item for item in captured if isinstance(item, Buffer)}
            self.block(body)
            self.layout, out.shared = self.main, outer
            out.line("return 0;")
        closure = f"&(struct {task}){{{', '.join(map(out.name, captured)) or 0}}}"
        effort = min(statements.cycles(body), 2**40)
        out.line(f"if (call->parallel(call, {task}, {closure}, {' * '.join(trips)}, {effort})) return 1;")
