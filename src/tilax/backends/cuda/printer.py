"""Legal IR as Triton source, an op to a line."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tilax.backends.cuda.dialect import INSTRUCTIONS, Barrier, BoxLoad, BoxStore, Descriptor, Stop, padded
from tilax.backends.cuda.module import Function, Parameter
from tilax.backends.cuda.numbers import triton_type
from tilax.backends.cuda.outlining import outlined
from tilax.backends.cuda.ranges import Ranges, fits
from tilax.backends.cuda.streaming import streaming_stages
from tilax.errors import InternalError
from tilax.ir import Affine, Atom, Block, Buffer, DType, Lane, Op, Shape, Value, Window, dtypes, numerics, ops, traverse
from tilax.ir.affine import linearize
from tilax.ir.builder import extent
from tilax.ir.dtypes import FLOAT32, INT32, INT64
from tilax.ir.functions import Scalar

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"

_FAR = 2**30
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_OPERATORS |= {"sar": ">>", "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "div": "//", "rem": "%"}
_OPERATORS |= {"quick_div": "/"}
_CALLS = {"select": "tl.where", "abs": "tl.abs", "floor": "tl.floor", "ceil": "tl.ceil"}
_LIBDEVICE = {"round_even": "rint", "popcount": "popc", "rem": "fmod"}


@dataclass(frozen=True, slots=True)
class Frame:
    """What the printer needs to know beyond the ops."""

    capability: int
    program: Value
    programs: int
    scratch: Mapping[Buffer, tuple[int, int]]  # The offset in the workspace, and the bytes from program to program.
    ranges: Ranges
    fence_atomics: bool


def print_function(kernel_name: str, number: int, body: Block, frame: Frame, workspace: Buffer) -> Function:
    printer = _Printer(frame, workspace, outlined(body), streaming_stages(body))
    printer.names[frame.program] = "program"
    for counter in body.params:
        printer.parameter(counter, "step", "i64")
    printer.block(body)
    name = f"{_identifier(kernel_name)}_launch{number}"
    lines = [
        *printer.helpers.values(),
        "@triton.jit",
        f"def {name}({', '.join(map(printer.names.__getitem__, printer.signature))}):",
        "    program = tl.program_id(0)",
        *printer.prologue,
        *printer.lines,
    ]
    return Function(
        name, "\n".join(lines) + "\n", tuple(printer.signature), tuple(printer.signature.values()), frame.programs
    )


def _identifier(text: str) -> str:
    """The user's names reach the source only as letters, digits and underscores."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text).lstrip("_0123456789")[:40].rstrip("_") or "x"


def _wrapped(number: int, dtype: DType) -> int:
    half = 1 << (dtypes.bits(dtype) - 1)
    return (number + half) % (2 * half) - half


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


def _stretched(text: str, shape: Shape, new: Shape) -> str:
    return text if padded(shape) == padded(new) else f"tl.broadcast_to({text}, {padded(new)})"


class _Printer:
    def __init__(self, frame: Frame, workspace: Buffer, outlined: Mapping[Op, bool], stages: Mapping[Op, int]) -> None:
        self.frame = frame
        self.stages = stages
        self.outlined = outlined
        self.workspace = workspace
        self.names: dict[Parameter, str] = {}
        self.signature: dict[Parameter, str] = {}
        self.helpers: dict[str, str] = {}
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.indent = ""
        self.place = ""

    # Names and types.

    def name(self, value: Value) -> str:
        return self.names.setdefault(value, f"v{len(self.names)}")

    def listed(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.name, values))

    def parameter(self, item: Parameter, hint: str, spelling: str) -> str:
        self.signature[item] = spelling
        return self.names.setdefault(item, f"{_identifier(hint)}_{len(self.names)}")

    def spelling(self, dtype: DType) -> str:
        return triton_type(dtype, self.frame.capability)

    def type(self, dtype: DType) -> str:
        family, width = re.split(r"(?=\d)", self.spelling(dtype), maxsplit=1)
        return "tl." + {"i": "int", "u": "uint", "fp": "float", "bf": "bfloat"}[family] + width

    def pointer(self, buffer: Buffer) -> str:
        if buffer not in self.frame.scratch:
            return self.parameter(buffer, buffer.name, "*" + self.spelling(buffer.dtype))
        if buffer not in self.names:
            offset, stride = self.frame.scratch[buffer]
            address = (
                f"{self.pointer(self.workspace)} + {self.sum(Affine.of(self.frame.program) * stride + offset, INT64)}"
            )
            name = self.names[buffer] = f"{_identifier(buffer.name)}_{len(self.names)}"
            self.prologue.append(f"    {name} = ({address}).to(tl.pointer_type({self.type(buffer.dtype)}))")
        return self.names[buffer]

    def descriptor(self, descriptor: Descriptor) -> str:
        spelling = f"tensordesc<{self.spelling(descriptor.buffer.dtype)}{list(descriptor.box)}>"
        return self.parameter(descriptor, f"{descriptor.buffer.name}_tiles", spelling)

    def combiner(self, combiner: str, dtype: DType) -> str:
        name = f"combine_{combiner}_{dtype}"
        self.helpers[name] = f"@triton.jit\ndef {name}(a, b):\n    return {_elementwise(combiner, dtype, 'ab')}\n\n"
        return name

    # Expressions.

    def constant(self, value: Scalar, dtype: DType) -> str:
        if not dtypes.is_float(dtype):
            return f"tl.full((), {int(value)}, {self.type(dtype)})"
        # Triton's literals lose the sign of zero and the payload of NaN.
        if dtype.itemsize == 1 or math.isnan(value) or (value == 0 and math.copysign(1, value) < 0):
            bits = int(numerics.bit_pattern(numerics.from_scalar(value, dtype)))
            return f"tl.full((), {bits:#x}, tl.uint{8 * dtype.itemsize}).to({self.type(dtype)}, bitcast=True)"
        literal = repr(float(value)) if math.isfinite(value) else f'float("{value}")'
        full = f"tl.full((), {literal}, {self.type(dtypes.widened(dtype))})"
        return full if dtype in dtypes.COMPUTE else f"{full}.to({self.type(dtype)})"

    def atom(self, atom: Atom, dtype: DType, shape: Shape) -> str:
        if isinstance(atom, Lane):
            axes = ", ".join(":" if axis == atom.axis else "None" for axis in range(len(shape)))
            text, held = f"tl.arange(0, {padded(shape)[atom.axis]})" + (f"[{axes}]" if shape[1:] else ""), INT32
        else:
            text, held = self.name(atom), atom.dtype
        return text if held == dtype else f"{text}.to({self.type(dtype)})"

    def sum(self, expression: Affine, dtype: DType, shape: Shape = ()) -> str:
        """`expression`, wrapped to the signed `dtype`. Scalars come first, so that they are added only once."""
        scalars = [(x, n) for x, n in expression.terms if isinstance(x, Value) and not x.shape]
        terms = [(self.atom(x, dtype, shape), n) for x, n in dict.fromkeys([*scalars, *expression.terms])]
        parts = [text if n == 1 else f"{text} * {_wrapped(n, dtype)}" for text, n in terms]
        if constant := _wrapped(expression.constant, dtype):
            parts.insert(len(scalars), str(constant))
        return " + ".join(parts) or "0"

    def integer(self, expression: Affine, dtype: DType, shape: Shape = ()) -> str:
        """`expression` as a tensor, never a Python number."""
        text = self.sum(expression, dtype, shape)
        return f"tl.full((), {text}, {self.type(dtype)})" if expression.is_constant else text

    def guard(self, guard: Affine, shape: Shape) -> str:
        """Lanes on the left and scalars on the right, from which Triton sees that runs of lanes agree."""
        tiles = Affine(tuple((x, n) for x, n in guard.terms if isinstance(x, Lane) or x.shape))
        left = tiles if tiles.terms else Affine(guard.terms)
        relation, right = ">=", left - guard
        if left.terms and left.terms[0][1] < 0:
            left, relation, right = -left, "<", 1 - right
        near, far = (self.frame.ranges.span(side, padded(shape)) for side in (left, right))
        dtype = INT32 if fits(near, INT32) and fits(far, INT32) else INT64
        bound = self.sum(right, dtype)
        if dtype == INT64 and tiles.terms and right.terms and max(map(abs, near)) < _FAR:
            # Clamping the one scalar saves widening every lane.
            dtype, bound = INT32, f"tl.minimum(tl.maximum({bound}, {-_FAR}), {_FAR}).to(tl.int32)"
        return f"({self.integer(left, dtype, shape)} {relation} {bound})"

    def mask(self, window: Window) -> str:
        tests = [self.guard(guard, window.shape) for guard in window.guards]
        return " & ".join(tests + ([self.name(window.mask)] if window.mask else []))

    def offset(self, op: ops.Access) -> str:
        # An active lane's offset lies inside the buffer, so it comes out right even if the terms wrap.
        offset, shape = linearize(op.window.index, op.buffer.shape), op.window.shape
        text = self.integer(offset, INT32 if op.buffer.size < 2**31 else INT64, shape)
        return _stretched(text, extent(offset, shape), shape)

    def address(self, op: ops.Access) -> str:
        return f"{self.pointer(op.buffer)} + ({self.offset(op)})"

    def start(self, op: BoxLoad | BoxStore) -> str:
        return f"[{', '.join(self.sum(expression, INT32) for expression in op.start)}]"

    def whole(self, value: Value, shape: Shape) -> str:
        return _stretched(self.name(value), value.shape, shape)

    # Ops.

    def value(self, op: Op) -> str:
        match op:
            case ops.Constant():
                return self.constant(op.value, op.result.dtype)
            case ops.Index():
                shape, dtype = op.result.shape, op.result.dtype
                text = self.integer(op.expression, dtypes.integer(dtypes.bits(dtype), signed=True), shape)
                text = text if dtypes.is_signed(dtype) else f"({text}).to({self.type(dtype)})"
                return _stretched(text, extent(op.expression, shape), shape)
            case ops.Elementwise(function="bitcast") if op.result.dtype == op.operands[0].dtype in dtypes.COMPUTE:
                return self.instruction(f"mov.b{8 * op.result.dtype.itemsize} $0, $1;", op.operands[0])
            case ops.Elementwise(function="convert" | "bitcast"):
                how = ", bitcast=True" if op.function == "bitcast" else ""
                return f"{self.name(op.operands[0])}.to({self.type(op.result.dtype)}{how})"
            case ops.Elementwise() if op.function in INSTRUCTIONS:
                is_pure = op.function != "opaque"  # Or lanes with equal operands would share a register.
                return self.instruction(INSTRUCTIONS[op.function], op.operands[0], is_pure=is_pure)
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
                return text if op.operands else _stretched(text, (), op.result.shape)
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
                guarded = ", ".join(_identifier(buffer.name) for buffer in op.buffers)
                return "tl.debug_barrier()" + (f"  # {guarded}" if guarded else "")
            case Stop():
                return f'tl.inline_asm_elementwise("mov.u32 $0, 0; exit;", "=r", [], tl.int32, False, 1)  # {op.reason}'
        raise InternalError(f"Triton has no form of {type(op).__name__}")

    def instruction(self, code: str, x: Value, *, is_pure: bool = True) -> str:
        registers = "=l,l" if x.dtype.itemsize == 8 else "=r,r"
        arguments = f'"{code}", "{registers}", [{self.name(x)}], {self.type(x.dtype)}, {is_pure}, 1'
        return f"tl.inline_asm_elementwise({arguments})"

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
            return _stretched(text, (), result)
        kept = tuple(n if axis in targets else 1 for axis, n in enumerate(result))
        if targets != sorted(targets):
            text = f"tl.permute({text}, {tuple(map(targets.index, sorted(targets)))})"
        elif source == kept:
            return self.whole(op.source, result)
        if len(targets) < len(result):
            text += f"[{', '.join(':' if axis in targets else 'None' for axis in range(len(result)))}]"
        return _stretched(text, kept, result)

    def combine(self, op: ops.Reduce | ops.Cumulative) -> str:
        is_bool = op.source.dtype == dtypes.BOOL
        text = self.name(op.source) + (".to(tl.int32)" if is_bool else "")
        combiner = self.combiner(op.combiner, INT32 if is_bool else op.source.dtype)
        if isinstance(op, ops.Cumulative):
            text = f"tl.associative_scan({text}, {op.axis}, {combiner}, reverse={op.reverse})"
        else:
            for axis in reversed(op.axes):
                text = f"tl.reduce({text}, {axis}, {combiner}, keep_dims=True)"
        return f"{text} != 0" if is_bool else text

    def dot(self, op: ops.Dot) -> str:
        batch = math.prod(padded(op.result.shape[:-2]))

        def stacked(shape: Shape) -> Shape:
            return (batch, *padded(shape[-2:])) if batch > 1 else padded(shape[-2:])

        arguments = [_reshaped(self.name(x), padded(x.shape), stacked(x.shape)) for x in (op.lhs, op.rhs, op.acc) if x]
        if op.lhs.dtype in dtypes.COMPUTE:
            is_fast = op.lhs.dtype == FLOAT32 and op.precision != "highest"
            arguments.append(f'input_precision="{"tf32" if is_fast else "ieee"}"')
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
                self.assign(op.carried, op.inits)
                spell = self.sum if op.counter.dtype == INT32 else self.integer
                bounds = ", ".join(spell(bound, op.counter.dtype) for bound in (op.lower, op.upper))
                steps = f"tl.range({bounds}, num_stages={self.stages[op]})" if op in self.stages else f"range({bounds})"
                self.line(f"for {self.name(op.counter)} in {steps}:")
                self.block(op.body, op.carried)
                self.names.update(zip(op.results, map(self.name, op.carried), strict=True))
            case ops.While():
                state = (Value((), dtypes.BOOL), *op.carried)
                self.assign(state, (op.condition, *op.inits))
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
