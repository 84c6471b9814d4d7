"""Lines of C, and the names, types and literals in them."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np

from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.statements import Strips, walk
from tilax.errors import Location
from tilax.ir import Affine, Atom, Buffer, DType, Kernel, Lane, Op, Value, dtypes, numerics, ops
from tilax.ir.functions import Scalar

ROUTINE = "ROUTINE"  # Starts the functions that may be compiled apart from their callers.
INTERLEAVED = "/* Vectors take turns. */"
_REGISTER_TYPES = {
    dtypes.BOOL: "mask",
    dtypes.INT32: "i32",
    dtypes.UINT32: "u32",
    dtypes.INT64: "i64",
    dtypes.UINT64: "u64",
    dtypes.FLOAT32: "f32",
    dtypes.FLOAT64: "f64",
}
_UNSAFE_BYTE = re.compile(rb'[^ -~]|["\\?]')


def register_type(dtype: DType, vector: bool = False) -> str:
    """A storage type is held as its raw bits."""
    return "v" * vector + _REGISTER_TYPES.get(dtype, "u32")


def memory_type(dtype: DType) -> str:
    return _REGISTER_TYPES[dtype] if dtype.itemsize >= 4 else f"u{8 * dtype.itemsize}"


def literal(value: Scalar, dtype: DType) -> str:
    if dtype == dtypes.BOOL:
        return "-1" if value else "0"
    if dtype not in dtypes.COMPUTE:
        return f"{int(numerics.bit_pattern(numerics.from_scalar(value, dtype))):#x}u"
    if dtypes.is_float(dtype):
        suffix = "f" if dtype == dtypes.FLOAT32 else ""
        if math.isfinite(value):
            with np.printoptions(legacy=False):  # The user's options could drop digits.
                return f"{dtype.type(value)!s}{suffix}"
        sign = "-" if math.copysign(1, value) < 0 else ""
        return f'{sign}__builtin_nan{suffix}("")' if math.isnan(value) else f"{sign}__builtin_inf{suffix}()"
    width = dtypes.bits(dtype)
    if value == -(2 ** (width - 1)):
        return f"INT{width}_MIN"
    return f"{int(value)}{'' if dtypes.is_signed(dtype) else 'u'}{'ll' if width == 64 else ''}"


def string(text: str) -> str:
    """A literal that holds any text. `?` is escaped because it can start a trigraph."""
    escaped = _UNSAFE_BYTE.sub(lambda found: b"\\%03o" % ord(found[0]), text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def wrapped(number: int, width: int) -> str:
    half = 2 ** (width - 1)
    number = (number + half) % (2 * half) - half
    return f"INT{width}_MIN" if number == -half else str(number)


def total(terms: Iterable[tuple[str, int]], constant: int = 0, width: int = 64) -> str:
    parts = [name if n == 1 else f"-{name}" if n == -1 else f"{wrapped(n, width)} * {name}" for name, n in terms]
    if constant or not parts:
        parts.append(wrapped(constant, width))
    return " + ".join(parts).replace("+ -", "- ")


def identifier(name: str) -> str:
    return re.sub(r"^(?![A-Za-z])|[^A-Za-z0-9]", "_", name[:32])


def _in_64_bits(atom: Atom, name: Callable[[Value], str]) -> str:
    if isinstance(atom, Lane):
        return f"i{atom.axis}"
    return name(atom) if atom.dtype == dtypes.INT64 else f"(i64){name(atom)}"


@dataclass
class _Call:
    """The call of the statement that is being outlined."""

    names: dict[Value | Buffer, str]  # The caller's.
    arguments: dict[str, str]  # By the declaration of the parameter.
    origins: dict[Hashable, int] = field(default_factory=dict)  # The constant that is passed with some terms.
    _parameters: dict[Hashable, str] = field(default_factory=dict)

    def parameter(self, kind: str, argument: str, owner: Buffer | None = None) -> str:
        name = self._parameters.setdefault((kind, argument, owner), f"p{len(self._parameters)}")
        self.arguments[f"{kind} {name}"] = argument
        return name


class Writer:
    def __init__(self, kernel: Kernel, isa: Isa, *, compact: bool) -> None:
        self.isa = isa
        self.compact = compact  # Whether the kernel is so long that less code is worth some speed.
        self.packed = {buffer for buffer in kernel.inputs if dtypes.bits(buffer.dtype) <= 4}
        self.scratch = {op.buffer for op in walk(kernel.body) if isinstance(op, ops.Allocate)}
        self.in_strips = {buffer for op in walk(kernel.body) if isinstance(op, Strips) for buffer in op.local}
        self.constants: dict[Value, ops.Constant] = {}
        self.functions: list[str] = []
        self.shared: set[Buffer] = set()  # The buffers that other threads may touch meanwhile.
        self.rows: tuple[str, str] | None = None  # The range of lane 0 within strips.
        self._routines: dict[str, str] = {}
        self._call: _Call | None = None
        self._literals: dict[Value | Buffer, str] = {}
        self._lines: list[str] = []
        self._indent = 0
        self._names: dict[Value | Buffer, str] = {}
        self._loc: Location | None = None

    def constant(self, op: ops.Constant) -> None:
        text = literal(op.value, op.result.dtype)
        self.constants[op.result] = op
        self._literals[op.result] = f"({text})" if text.startswith("-") else text

    def let(self, kind: str, expression: str) -> str:
        """A name for the value of `expression`."""
        if expression.isidentifier():
            return expression
        name = self.name(Value((), dtypes.INT32))
        self.line(f"{kind} {name} = {expression};")
        return name

    def extent(self, buffer: Buffer) -> tuple[str, str]:
        """The range of the offsets in `buffer` that have memory here, as far as that is known."""
        if buffer.is_symbolic:
            return "0", "0"
        if buffer not in self.in_strips:
            return "0", str(buffer.size)
        assert self.rows is not None
        top, bottom = (total([(row, buffer.size // buffer.shape[0])]) for row in self.rows)
        return top, bottom

    def is_private(self, buffer: Buffer) -> bool:
        """Whether no other thread can touch `buffer` meanwhile."""
        return buffer in self.in_strips or (buffer in self.scratch and buffer not in self.shared)

    def is_declared(self, item: Value | Buffer) -> bool:
        return item in self._names

    def name(self, item: Value | Buffer) -> str:
        call = self._call
        if number := self._literals.get(item):
            return call.parameter("f32", number) if call and self.compact and item.dtype == dtypes.FLOAT32 else number
        if item not in self._names:
            stem = "v" if isinstance(item, Value) else "b" if call and self.compact else f"{identifier(item.name)}_b"
            self._names[item] = f"{stem}{len(self._names)}"
            if call and item in call.names:
                call.arguments[self.declaration(item)] = call.names[item]
        return self._names[item]

    def number(self, value: int) -> str:
        """A number that the caller of an outlined statement passes, so that more statements share the routine."""
        return self._call.parameter("i64", str(value)) if self._call else str(value)

    def declaration(self, item: Value | Buffer) -> str:
        if isinstance(item, Buffer):
            return f"{memory_type(item.dtype)} *{self.name(item)}"
        return f"{register_type(item.dtype)} {self.name(item)}"

    def affine(self, expression: Affine, within: Buffer | None = None) -> str:
        """An expression of scalars, in 64 bits, which may be an offset `within` a buffer.

        The caller of an outlined statement adds up the terms that it knows. So copies that differ only in where they
        read and write are one routine.
        """
        call = self._call
        known = tuple(term for term in expression.terms if term[0] in call.names) if call else ()
        terms = [(_in_64_bits(atom, self.name), n) for atom, n in expression.terms if (atom, n) not in known]
        if call is None or not (known or (within and self.compact)):
            return total(terms, expression.constant)
        origin = call.origins.setdefault((within, known), expression.constant)
        argument = total(((_in_64_bits(atom, call.names.__getitem__), n) for atom, n in known), origin)
        return total([*terms, (call.parameter("i64", argument, within), 1)], expression.constant - origin)

    def line(self, text: str) -> None:
        self._lines.append("  " * self._indent + text)

    def locate(self, loc: Location | None) -> None:
        if loc and loc is not self._loc and loc.line > 0:
            self._lines.append(f"#line {loc.line} {string(loc.file)}")
        self._loc = loc

    def printing(self, op: Op) -> AbstractContextManager[None]:
        """The lines of this block are for `op`. Only a profiling build keeps this, and the next."""
        return nullcontext()

    def note_lane_by_lane(self, buffer: Buffer, stride: int | None, *, writes: bool) -> None:
        """The access that is being printed takes its lanes one at a time."""

    @contextmanager
    def braces(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._indent += 1
        yield
        self._indent -= 1
        self.line("}")

    @contextmanager
    def function(self, signature: str) -> Iterator[None]:
        """Write a function, which goes ahead of any that is being written."""
        outer = self._lines, self._indent, self._loc
        self._lines, self._indent, self._loc = [], 0, None
        with self.braces(signature):
            yield
        self.functions.append("\n".join(self._lines))
        self._lines, self._indent, self._loc = outer

    def routine(self, result: str, stem: str, parameters: Iterable[str], body: Callable[[], None]) -> str:
        """Write a function, unless there is an equal one already, and return its name. `body` may add `parameters`."""
        with self.function(""):
            body()
        text = f"({', '.join(parameters)}) {self.functions.pop()}"
        code = self.identity(result + text)
        if code not in self._routines:
            self._routines[code] = f"{stem}_{len(self._routines)}"
            hint = " SCHEDULED" * (INTERLEAVED in text)
            self.functions.append(f"{ROUTINE}{hint} {result} {self._routines[code]}{text}")
        return self._routines[code]

    def identity(self, code: str) -> str:
        """What two routines must have in common to be one."""
        return re.sub(r"(?m)^#line .*\n", "", code)

    def outline(self, stem: str, body: Callable[[], None]) -> str:
        """Write `body` as a routine, and return the call. Whatever it uses of the caller's becomes a parameter."""
        call = _Call(self._names, {"tx_call *call": "call"} | {f"i64 {name}": name for name in self.rows or ()})
        self._call, self._names = call, {}
        name = self.routine("int", stem, call.arguments, body)
        self._call, self._names = None, call.names
        return f"{name}({', '.join(call.arguments.values())})"
