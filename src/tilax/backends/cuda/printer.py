"""Legal IR as Triton source, an op to a line."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilax.backends.cuda.dialect import INSTRUCTIONS, Barrier, BoxLoad, BoxStore, Stop, padded
from tilax.backends.cuda.dots import is_tf32
from tilax.backends.cuda.outlining import outlined
from tilax.backends.cuda.spelling import Frame, Parameter, Speller, identifier, stretched
from tilax.backends.cuda.streaming import streaming_stages
from tilax.errors import InternalError
from tilax.ir import Block, Buffer, DType, Op, Shape, Value, dtypes, ops, traverse
from tilax.ir.builder import extent
from tilax.ir.dtypes import FLOAT32, INT32

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"

_WARP = 32
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_OPERATORS |= {"sar": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "div": "//", "rem": "%"}
_OPERATORS |= {"quick_div": "/"}
_CALLS = {"select": "tl.where", "abs": "tl.abs", "floor": "tl.floor", "ceil": "tl.ceil"}
_LIBDEVICE = {"round_even": "rint", "popcount": "popc", "rem": "fmod"}


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    source: str  # Without the imports.
    parameters: tuple[Parameter, ...]
    signature: tuple[str, ...]  # Each parameter's type, as Triton spells it.
    programs: int
    may_stop: bool  # Whether a program may exit in the middle, at a failed check.


def print_function(kernel_name: str, number: int, body: Block, frame: Frame, workspace: Buffer) -> Function:
    printer = _Printer(frame, workspace, outlined(body), streaming_stages(body))
    printer.names[frame.program] = "program"
    for counter in body.params:
        printer.parameter(counter, "step", "i64")
    printer.block(body)
    name = f"{identifier(kernel_name)}_launch{number}"
    lines = [
        *printer.helpers.values(),
        "@triton.jit",
        f"def {name}({', '.join(map(printer.names.__getitem__, printer.signature))}):",
        "    program = tl.program_id(0)",
        *printer.prologue,
        *printer.lines,
    ]
    return Function(
        name,
        source="\n".join(lines) + "\n",
        parameters=tuple(printer.signature),
        signature=tuple(printer.signature.values()),
        programs=frame.programs,
        may_stop=any(isinstance(op, Stop) for op in traverse.walk(body)),
    )


def _elementwise(function: str, dtype: DType, operands: Sequence[str]) -> str:
    listed = ", ".join(operands)
    if function in ("max", "min"):
        return f"tl.{function}imum({listed}{', tl.PropagateNan.ALL' if dtypes.is_float(dtype) else ''})"
    if function == "div" and dtypes.is_float(dtype):
        return f"tl.div_rn({listed})" if dtype == FLOAT32 else " / ".join(operands)
    if function == "sqrt":
        return f"tl.sqrt_rn({listed})" if dtype == FLOAT32 else f"tl.sqrt({listed})"
    if function in _OPERATORS and not (function == "rem" and dtypes.is_float(dtype)):
        return f" {_OPERATORS[function]} ".join(operands)
    return f"{_CALLS.get(function) or 'libdevice.' + _LIBDEVICE.get(function, function)}({listed})"


def _reshaped(text: str, shape: Shape, new: Shape) -> str:
    return text if shape == new else f"tl.reshape({text}, {new})"


class _Printer(Speller):
    def __init__(self, frame: Frame, workspace: Buffer, outlined: Mapping[Op, bool], stages: Mapping[Op, int]) -> None:
        super().__init__(frame, workspace)
        self.stages = stages
        self.outlined = outlined
        self.helpers: dict[str, str] = {}
        self.lines: list[str] = []
        self.indent = ""
        self.place = ""

    # Ops.

    def value(self, op: Op) -> str:
        match op:
            case ops.Constant():
                return self.constant(op.value, op.result.dtype)
            case ops.Index():
                shape, dtype = op.result.shape, op.result.dtype
                text = self.integer(op.expression, dtypes.integer(dtypes.bits(dtype), signed=True), shape)
                text = text if dtypes.is_signed(dtype) else f"({text}).to({self.type(dtype)})"
                return stretched(text, extent(op.expression, shape), shape)
            case ops.Elementwise(result, "bitcast", (x,)) if result.dtype == x.dtype and x.dtype in dtypes.COMPUTE:
                move = f"mov.b{dtypes.bits(x.dtype)} $0, $1;"  # It hides the value from Triton.
                return self.instruction(move, x.dtype, self.name(x))
            case ops.Elementwise(function="convert" | "bitcast"):
                how = ", bitcast=True" if op.function == "bitcast" else ""
                return f"{self.name(op.operands[0])}.to({self.type(op.result.dtype)}{how})"
            case ops.Elementwise() if op.function in INSTRUCTIONS:
                is_pure = op.function != "opaque"  # Or lanes with equal operands would share a register.
                code = INSTRUCTIONS[op.function]
                return self.instruction(code, op.result.dtype, self.name(op.operands[0]), is_pure=is_pure)
            case ops.Elementwise():
                return _elementwise(op.function, op.operands[0].dtype, list(map(self.name, op.operands)))
            case ops.Reindex():
                return self.reindex(op)
            case ops.Reshape():
                return _reshaped(self.name(op.source), padded(op.source.shape), padded(op.result.shape))
            case ops.Reduce() | ops.Cumulative():
                return self.combine(op)
            case ops.Dot():
                return self.dot(op)
            case ops.Assembly():
                types = "".join(f"{self.type(dtype)}," for dtype in op.output_types)
                arguments = [ascii(op.code), ascii(op.constraints), f"[{self.listed(op.operands)}]", f"({types})"]
                text = f"tl.inline_asm_elementwise({', '.join(arguments)}, True, {op.pack})[{op.output}]"
                return text if op.operands else stretched(text, (), op.result.shape)
            case ops.Load():
                return self.load(op)
            case ops.Store():
                mask = "" if op.window.is_total else f", {self.mask(op.window)}"
                return f"tl.store({self.address(op)}, {self.name(op.value)}{mask})"
            case ops.Atomic():
                return self.atomic(op)
            case BoxLoad():
                box = op.descriptor.box
                return _reshaped(f"{self.descriptor(op.descriptor)}.load({self.start(op)})", box, box[-2:])
            case BoxStore():
                value = _reshaped(self.name(op.value), op.descriptor.box[-2:], op.descriptor.box)
                return f"{self.descriptor(op.descriptor)}.store({self.start(op)}, {value})"
            case Barrier():
                guarded = ", ".join(identifier(buffer.name) for buffer in op.buffers)
                return "tl.debug_barrier()" + (f"  # {guarded}" if guarded else "")
            case Stop():
                return f'tl.inline_asm_elementwise("mov.u32 $0, 0; exit;", "=r", [], tl.int32, False, 1)  # {op.reason}'
        raise InternalError(f"Triton has no form of {type(op).__name__}")

    def load(self, op: ops.Load) -> str:
        address, mask, option = self.address(op), self.mask(op.window), ", volatile=True" if op.volatile else ""
        if not mask:
            return f"tl.load({address}{option})"
        fill = self.name(op.other) if op.other and op.other.size == 1 else self.zero(op.buffer.dtype)
        text = f"tl.load({address}, {mask}, {fill}{option})"
        # Triton 3.6 takes lanes with one address and one mask to be equal, whatever they are filled with.
        return f"tl.where({mask}, {text}, {self.name(op.other)})" if op.other and op.other.size > 1 else text

    def zero(self, dtype: DType) -> str:
        if dtypes.is_float(dtype) and dtype.itemsize == 1:
            return f"tl.full((), 0, tl.uint8).to({self.type(dtype)}, bitcast=True)"
        return "0"

    def reindex(self, op: ops.Reindex) -> str:
        source, result = padded(op.source.shape), padded(op.result.shape)
        targets = [next(iter(index.lanes)) for n, index in zip(source, op.window.index, strict=True) if n > 1]
        text = _reshaped(self.name(op.source), source, tuple(result[axis] for axis in targets))
        if not targets:
            return stretched(text, (), result)
        kept = tuple(n if axis in targets else 1 for axis, n in enumerate(result))
        if targets != sorted(targets):
            text = f"tl.permute({text}, {tuple(map(targets.index, sorted(targets)))})"
        elif source == kept:
            return self.whole(op.source, result)
        if len(targets) < len(result):
            text += f"[{', '.join(':' if axis in targets else 'None' for axis in range(len(result)))}]"
        return stretched(text, kept, result)

    def combiner(self, combiner: str, dtype: DType, length: int) -> str:
        """The function that combines two terms, along an axis of `length`."""
        name, text = f"combine_{combiner}_{dtype}", _elementwise(combiner, dtype, "ab")
        if combiner == "add" and dtypes.is_float(dtype) and length <= _WARP:
            # The threads of a warp may have a term each, and each add up all of them. Were a thread to fuse its own
            # product into that sum, their copies of the total would differ. An explicit rounding is never fused.
            name += "_unfused"
            text = self.instruction(f"add.rn.f{dtypes.bits(dtype)} $0, $1, $2;", dtype, "a", "b")
        self.helpers[name] = f"@triton.jit\ndef {name}(a, b):\n    return {text}\n\n"
        return name

    def combine(self, op: ops.Reduce | ops.Cumulative) -> str:
        is_bool = op.source.dtype == dtypes.BOOL
        text = self.name(op.source) + (".to(tl.int32)" if is_bool else "")
        dtype, shape = INT32 if is_bool else op.source.dtype, op.source.shape
        if isinstance(op, ops.Cumulative):
            combiner = self.combiner(op.combiner, dtype, shape[op.axis])
            text = f"tl.associative_scan({text}, {op.axis}, {combiner}, reverse={op.reverse})"
        else:
            for axis in reversed(op.axes):
                text = f"tl.reduce({text}, {axis}, {self.combiner(op.combiner, dtype, shape[axis])}, keep_dims=True)"
        return f"{text} != 0" if is_bool else text

    def dot(self, op: ops.Dot) -> str:
        batch = math.prod(padded(op.result.shape[:-2]))

        def stacked(shape: Shape) -> Shape:
            return (batch, *padded(shape[-2:])) if batch > 1 else padded(shape[-2:])

        arguments = [_reshaped(self.name(x), padded(x.shape), stacked(x.shape)) for x in (op.lhs, op.rhs, op.acc) if x]
        if op.lhs.dtype in dtypes.COMPUTE:
            arguments.append(f'input_precision="{"tf32" if is_tf32(op) else "ieee"}"')
        elif self.spelling(op.lhs.dtype).startswith("fp8"):
            # Hopper's tensor cores keep fewer bits of a float8 sum, so they get only short runs of it.
            arguments.append(f"max_num_imprecise_acc={min(128, padded(op.lhs.shape)[-1])}")
        text = f"tl.dot({', '.join(arguments)}, out_dtype={self.type(op.result.dtype)})"
        return _reshaped(text, stacked(op.result.shape), padded(op.result.shape))

    def atomic(self, op: ops.Atomic) -> str:
        pointer, offset, mask = self.pointer(op.buffer), self.offset(op), self.mask(op.window)
        if op.value.dtype != op.buffer.dtype:
            pointer += f".to(tl.pointer_type({self.type(op.value.dtype)}))"
        value = self.whole(op.value, op.window.shape)
        order = f'sem="{"acq_rel" if self.frame.fence_atomics else "relaxed"}"'
        if op.expected is None:
            return f"tl.atomic_{op.kind}({pointer} + ({offset}), {value}, {mask or None}, {order})"
        expected = self.whole(op.expected, op.window.shape)
        if mask:  # This one takes no mask. An inactive lane swaps the first word for itself, if at all.
            offset, value = f"tl.where({mask}, {offset}, 0)", f"tl.where({mask}, {value}, {expected})"
        return f"tl.atomic_cas({pointer} + ({offset}), {expected}, {value}, {order})"

    # Statements.

    def line(self, text: str) -> None:
        self.lines.append(self.indent + text)

    def assign(self, targets: Sequence[Value], values: Sequence[Value]) -> None:
        if targets:
            self.line(f"{self.listed(targets)} = {self.listed(values)}")

    def initialise(self, carried: Sequence[Value], inits: Sequence[Value]) -> None:
        """Triton carries only the variables that hold another object after one turn of the loop.

        So in `a, b = b, f(a, b)` it would take `a` for a constant if both began as one object. A call makes a new one.
        """
        if len(carried) < 2:
            return self.assign(carried, inits)
        self.helpers["distinct"] = "@triton.jit\ndef distinct(x):\n    return x\n\n"
        self.line(f"{self.listed(carried)} = {', '.join(f'distinct({self.name(x)})' for x in inits)}")

    def block(self, block: Block, targets: Sequence[Value] = ()) -> None:
        self.indent += "    "
        before = len(self.lines)
        for op in block.ops:
            if op in self.outlined:
                self.call(op)
            elif not isinstance(op, ops.Allocate):
                self.statement(op)
        self.assign(targets, block.yields)
        if len(self.lines) == before:
            self.line("pass")
        self.indent = self.indent[4:]

    def call(self, op: Op) -> None:
        """Print `op` as a function of its own, and a call to that."""
        outer = self.lines, self.indent
        self.lines, self.indent, self.place = [], "    ", ""
        self.statement(op)
        if results := self.listed(traverse.results(op)):
            self.line(f"return {results}")
        inside = list(traverse.walk(op))
        arguments = [self.pointer(x.buffer) for x in inside if isinstance(x, ops.Access)]
        arguments += [self.descriptor(x.descriptor) for x in inside if isinstance(x, BoxLoad | BoxStore)]
        arguments += map(self.name, traverse.free_values(op))
        heading = f"part{len(self.helpers)}({', '.join(dict.fromkeys(arguments))})"
        decorator = "@triton.jit(noinline=True)" if self.outlined[op] else "@triton.jit"
        self.helpers[heading] = "\n".join([decorator, f"def {heading}:", *self.lines, "\n"])
        (self.lines, self.indent), self.place = outer, ""
        self.line(f"{results} = {heading}" if results else heading)

    def keep_alive(self, values: Iterable[Value]) -> None:
        """Triton 3.6 crashes on a `while` that carries a tile, unless everything it carries is used afterwards."""
        for value in values:
            bits = "" if value.dtype == dtypes.BOOL else f".to(tl.uint{8 * value.dtype.itemsize}, bitcast=True)"
            word = f"{self.name(value)}{bits}.to(tl.int32)"
            self.line(f'tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [{word}], tl.int32, False, 1)')

    def statement(self, op: Op) -> None:
        if op.loc and (place := re.sub(r"[^\w.:-]", "_", str(op.loc), flags=re.ASCII)) != self.place:
            self.place = place
            self.line(f"# {place}")
        match op:
            case ops.For():
                self.initialise(op.carried, op.inits)
                spell = self.sum if op.counter.dtype == INT32 else self.integer
                bounds = ", ".join(spell(bound, op.counter.dtype) for bound in (op.lower, op.upper))
                steps = f"tl.range({bounds}, num_stages={self.stages[op]})" if op in self.stages else f"range({bounds})"
                self.line(f"for {self.name(op.counter)} in {steps}:")
                self.block(op.body, op.carried)
                self.names.update(zip(op.results, map(self.name, op.carried), strict=True))
            case ops.While():
                state = (Value((), dtypes.BOOL), *op.carried)
                self.initialise(state, (op.condition, *op.inits))
                self.line(f"while {self.name(state[0])}:")
                self.block(op.body, state)
                if any(value.shape for value in state):
                    self.keep_alive(state)
                self.names.update(zip(op.results, map(self.name, op.carried), strict=True))
            case ops.If():
                self.line(f"if {self.name(op.condition)}:")
                self.block(op.then, op.results)
                if op.results or op.otherwise.ops:
                    self.line("else:")
                    self.block(op.otherwise, op.results)
            case _:
                text, results = self.value(op), traverse.results(op)
                self.line(f"{self.listed(results)} = {text}" if results else text)
