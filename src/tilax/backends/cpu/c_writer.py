"""Lines of C, and the names, types and literals in them."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.prefetch import plan_prefetches
from tilax.errors import Location
from tilax.ir import Affine, Atom, Buffer, DType, Kernel, Lane, Value, dtypes, numerics, ops, traverse
from tilax.ir.functions import Scalar

_REGISTER_TYPES = {
    dtypes.BOOL: "mask",
    dtypes.INT32: "i32",
    dtypes.UINT32: "u32",
    dtypes.INT64: "i64",
    dtypes.UINT64: "u64",
    dtypes.FLOAT32: "f32",
    dtypes.FLOAT64: "f64",
}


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
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in text.encode(errors="replace"))
    return f'"{"".join(plain)}"'


def wrapped(number: int, width: int) -> str:
    half = 2 ** (width - 1)
    number = (number + half) % (2 * half) - half
    return f"INT{width}_MIN" if number == -half else str(number)


def total(terms: Iterable[tuple[str, int]], constant: int = 0, width: int = 64) -> str:
    parts = [name if n == 1 else f"-{name}" if n == -1 else f"{wrapped(n, width)} * {name}" for name, n in terms]
    if constant or not parts:
        parts.append(wrapped(constant, width))
    return " + ".join(parts).replace("+ -", "- ")


class Writer:
    def __init__(self, kernel: Kernel, isa: Isa) -> None:
        self.isa = isa
        self.packed = {buffer for buffer in kernel.inputs if dtypes.bits(buffer.dtype) <= 4}
        self.prefetches = plan_prefetches(kernel)
        self.functions: list[str] = []
        self.shared: set[Buffer] = set()  # The buffers that other threads may touch meanwhile.
        self.rows: tuple[str, str] | None = None  # The range of lane 0 within strips.
        self.micro_kernels: dict[object, str] = {}
        self.compact = False  # Whether the kernel is so long that less code is worth some speed.
        self._routines: dict[str, str] = {}
        self._lifted: dict[tuple[str, str], str] | None = None
        self._constants: dict[Value | Buffer, str] = {}
        self._lines: list[str] = []
        self._indent = 0
        self._names: dict[Value | Buffer, str] = {}
        self._loc: Location | None = None
        for op in traverse.walk(kernel.body):
            if isinstance(op, ops.Constant):
                self.constant(op)

    def constant(self, op: ops.Constant) -> None:
        text = literal(op.value, op.result.dtype)
        self._constants[op.result] = f"({text})" if text.startswith("-") else text

    def is_constant(self, value: Value) -> bool:
        return value in self._constants

    def name(self, item: Value | Buffer) -> str:
        if item in self._constants:
            number = self._constants[item]
            return self.lift("f32", number) if item.dtype == dtypes.FLOAT32 else number
        if item not in self._names:
            stem = "v" if isinstance(item, Value) else re.sub(r"^(?![A-Za-z])|[^A-Za-z0-9]", "_", item.name[:32]) + "_b"
            self._names[item] = f"{stem}{len(self._names)}"
        return self._names[item]

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Lane):
            return f"i{atom.axis}"
        return self.name(atom) if atom.dtype == dtypes.INT64 else f"(i64){self.name(atom)}"

    def affine(self, expression: Affine) -> str:
        """An expression of scalars, in 64 bits."""
        return total(((self.atom(atom), n) for atom, n in expression.terms), expression.constant)

    def line(self, text: str) -> None:
        self._lines.append("  " * self._indent + text)

    def locate(self, loc: Location | None) -> None:
        if loc and loc is not self._loc and loc.line > 0:
            self._lines.append(f"#line {loc.line} {string(loc.file)}")
        self._loc = loc

    @contextmanager
    def braces(self, header: str = "", end: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._indent += 1
        yield
        self._indent -= 1
        self.line("}" + end)

    @contextmanager
    def function(self, signature: str) -> Iterator[None]:
        """Write a function, which goes ahead of any that is being written."""
        outer = self._lines, self._indent, self._loc
        self._lines, self._indent, self._loc = [], 0, None
        with self.braces(signature):
            yield
        self.functions.append("\n".join(self._lines))
        self._lines, self._indent, self._loc = outer

    def routine(
        self, result: str, parameters: Callable[[], list[str]], body: Callable[[], None]
    ) -> tuple[str, list[str]]:
        """Write a function that has names of its own, unless there is an equal one already.

        Returns its name, and the arguments that follow those for `parameters`.
        """
        outer, self._names, self._lifted = (self._names, self._lifted), {}, {}
        declared = parameters()
        with self.function(""):
            body()
        lifted, (self._names, self._lifted) = self._lifted, outer
        declared += (f"{kind} {name}" for (kind, _), name in lifted.items())
        text = f"({', '.join(declared)}) {self.functions.pop()}"
        code = re.sub(r"(?m)^#line .*\n", "", text)
        if code not in self._routines:
            self._routines[code] = f"routine_{len(self._routines)}"
            self.functions.append(f"OUTLINE {result} {self._routines[code]}{text}")
        return self._routines[code], [number for _, number in lifted]

    def lift(self, kind: str, number: str) -> str:
        """Within a routine, make a parameter of a number that may be all that tells it from others."""
        return number if self._lifted is None else self._lifted.setdefault((kind, number), f"k{len(self._lifted)}")

    def offset(self, expression: Affine) -> str:
        """An expression that locates an element of a buffer."""
        if self._lifted is None or not expression.constant:
            return self.affine(expression)
        return f"{self.affine(expression - expression.constant)} + {self.lift('i64', str(expression.constant))}"
