"""Prints the ops of one point of a nest, or of one vector of points. Scalar ops outside nests print the same way."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from tilax.backends.cpu import c_access, c_reports
from tilax.backends.cpu.access_patterns import find_table, interleaved_stores, likely_slope
from tilax.backends.cpu.c_access import Address
from tilax.backends.cpu.c_elementwise import apply, apply_constant, convert, is_long, splat
from tilax.backends.cpu.c_writer import Writer, memory_type, register_type, total
from tilax.backends.cpu.statements import Choice
from tilax.errors import InternalError
from tilax.ir import Affine, Atom, DType, Lane, Op, Shape, Value, Window, dtypes, linearize, ops


@dataclass
class PointPrinter:
    out: Writer
    axis: int | None = None  # The lane that a vector spans.
    active: str | None = None  # The mask of the lanes that are within the loop, unless all are.
    assumed: Collection[Affine | Value] = ()  # The guards and masks that hold here.
    indices: dict[Value, Affine] = field(default_factory=dict)
    body: Sequence[Op] = ()  # All the ops of the vector loop, in the order in which they are emitted.
    shape: Shape = ()  # Of the nest.

    def is_vector(self, atom: Atom) -> bool:
        if self.axis is None:
            return False
        return atom.axis == self.axis if isinstance(atom, Lane) else bool(atom.shape) and atom.shape[-1] > 1

    def operand(self, value: Value) -> str:
        name = self.out.name(value)
        return name if self.axis is None or self.is_vector(value) else splat(name, value.dtype)

    def emit(self, op: Op) -> None:
        with self.out.printing(op):
            self._emit(op)

    def _emit(self, op: Op) -> None:
        match op:
            case ops.Constant():
                self.out.constant(op)
            case ops.Index():
                self.indices[op.result] = op.expression
                self._define(op.result, self._index(op.expression, op.result.dtype))
            case ops.Elementwise():
                self._define(op.result, self._elementwise(op))
            case ops.Load():
                if op.volatile:
                    self.out.line("REREAD();")
                self._define(op.result, self._load(op))
            case ops.Store():
                self._store(op)
            case ops.Atomic():
                self._atomic(op)
            case ops.Assert():
                self._assert(op)
            case _:
                raise InternalError(f"{type(op).__name__} reached the C printer")

    def _define(self, value: Value, expression: str) -> None:
        self.out.line(f"{register_type(value.dtype, self.axis is not None)} {self.out.name(value)} = {expression};")

    # Index expressions.

    def _split(self, expression: Affine) -> tuple[Affine, list[tuple[Atom, int]]]:
        """Its value in the first lane if the vectors in it were zero, and the terms that differ from lane to lane."""
        first = tuple(term for term in expression.terms if isinstance(term[0], Lane) or not self.is_vector(term[0]))
        return Affine(first, expression.constant), [term for term in expression.terms if self.is_vector(term[0])]

    def _index(self, expression: Affine, dtype: DType) -> str:
        first, varying = self._split(expression)
        scalar = self.out.affine(first)
        if self.axis is None:
            return scalar if dtype == dtypes.INT64 else f"({register_type(dtype)})({scalar})"
        signed = dtypes.integer(dtypes.bits(dtype), signed=True)
        terms = [(splat(scalar, signed), 1)]
        for atom, n in varying:
            name, source = ("IOTA", dtypes.INT32) if isinstance(atom, Lane) else (self.out.name(atom), atom.dtype)
            terms.append((convert(name, source, signed, True), n))
        vector = total(terms, width=dtypes.bits(dtype))
        return vector if dtype == signed else f"({register_type(dtype, True)})({vector})"

    def _holds(self, guard: Affine) -> str:
        """The mask of `guard >= 0`, compared in 32 bits where that is exact."""
        first, varying = self._split(guard)
        match varying:
            case []:
                scalar = f"-({self.out.affine(first)} >= 0)"
                return scalar if self.axis is None else splat(scalar, dtypes.BOOL)
            case [(Lane(), _)] if self._is_small(guard):
                return f"({self._index(guard, dtypes.INT32)} >= 0)"
            case [(Lane(), n)] if abs(n) < 2**24:
                return f"at_least({total([('IOTA', n)])}, {self.out.affine(-first)})"
            case [(Value() as value, 1)] if value.dtype == dtypes.INT32:
                return f"at_least({self.out.name(value)}, {self.out.affine(-first)})"
            case [(Value() as value, -1)] if value.dtype == dtypes.INT32:
                return f"at_most({self.out.name(value)}, {self.out.affine(first)})"
        return f"le_vi64(splat_i64(0), {self._index(guard, dtypes.INT64)})"

    def _is_small(self, guard: Affine) -> bool:
        """Whether it fits in 32 bits in every lane, and in those of a vector that overhangs the row."""
        if guard.values or not self.shape:
            return False
        spans = (abs(n) * (self.shape[axis] + self.out.isa.lanes) for axis, n in guard.lanes.items())
        return abs(guard.constant) + sum(spans) < 2**31

    def _elementwise(self, op: ops.Elementwise) -> str:
        last = op.operands[-1]
        orders_indices = self.axis is not None and op.function in ("lt", "le") and last.dtype == dtypes.INT64
        if orders_indices and (mask := self._compare_indices(op)):
            return mask
        operands, vector = [self.operand(value) for value in op.operands], self.axis is not None
        if isinstance(op, Choice) and op.operands[0].shape[-1:] != (1,) and all(map(self._is_small, op.guards)):
            operands[0] = f"({' & '.join(map(self._holds, op.guards))})"
        known = self.out.constants.get(last)
        if known and (plain := apply_constant(op.function, operands[0], known.value, last.dtype, vector)):
            return plain
        inline = apply(op.function, operands, last.dtype, op.result.dtype, vector)
        is_one_lane = inline.endswith("[0]")  # A scalar that takes the path of a vector.
        if not (self.out.compact and (is_one_lane or is_long(op.function, last.dtype))):
            return inline
        names = "xy"[: len(operands)]
        parameters = [f"{register_type(last.dtype, vector)} {name}" for name in names]
        body = f"return {apply(op.function, names, last.dtype, op.result.dtype, vector)};"
        result = register_type(op.result.dtype, vector)
        routine = self.out.routine(result, op.function, parameters, lambda: self.out.line(body))
        return f"{routine}({', '.join(operands)})"

    def _compare_indices(self, op: ops.Elementwise) -> str | None:
        """`lt` or `le` of 64-bit indices as a guard, which takes half the registers. A tile of indices never wraps."""
        a, b = (self.indices.get(x) if self.is_vector(x) else Affine.of(x) for x in op.operands)
        if a is None or b is None:
            return None
        a_varying, b_varying = (Affine(tuple(self._split(side)[1])) for side in (a, b))
        varying = b_varying - a_varying
        if varying.largest_number >= 2**24 or any(dtypes.bits(value.dtype) > 32 for value in varying.values):
            return None
        # The rest of each side may be anywhere in 64 bits, and so may their difference be outside.
        gap, rests = Value((), dtypes.INT64), (self.out.affine(b - b_varying), self.out.affine(a - a_varying))
        self.out.line(f"i64 {self.out.name(gap)} = clamped_difference({', '.join(rests)});")
        return self._holds(varying + gap - (op.function == "lt"))

    # Memory.

    def _mask(self, window: Window) -> str | None:
        tests = [self.active] if self.active else []
        tests += [self._holds(guard) for guard in window.guards if guard not in self.assumed]
        if window.mask is not None and window.mask not in self.assumed:
            tests.append(self.operand(window.mask))
        return " & ".join(tests) or None

    def _address(self, op: ops.Access) -> Address:
        offset = linearize(op.window.index, op.buffer.shape)
        first, varying = self._split(offset)
        stride = None if any(isinstance(atom, Value) for atom, _ in varying) else sum(n for _, n in varying)
        return Address(op.buffer, first, stride, partial(self._index, offset))

    def _load(self, op: ops.Load) -> str:
        """A guard on the whole vector is a branch: a masked load that is far out of range can be very slow."""
        whole = [guard for guard in op.window.guards if guard not in self.assumed and not self._split(guard)[1]]
        if self.axis is None or not whole:
            return self._masked_load(op)
        window = replace(op.window, guards=tuple(guard for guard in op.window.guards if guard not in whole))
        other = self.operand(op.other) if op.other else splat("0", op.result.dtype)
        test = " && ".join(f"{self.out.affine(guard)} >= 0" for guard in whole)
        return f"{test} ? {self._masked_load(op, window)} : {other}"

    def _masked_load(self, op: ops.Load, window: Window | None = None) -> str:
        dtype, mask, address = op.buffer.dtype, self._mask(window or op.window), self._address(op)
        vector = self.axis is not None
        if not vector:
            bits = c_access.element(self.out, address)
        else:
            mask = mask and self.out.let("vmask", mask)
            bits = self._look_up(op, address, mask) or c_access.load(self.out, address, mask)
        if dtype == dtypes.BOOL:
            loaded = convert(bits, dtypes.UINT32, dtype, vector)
        else:
            loaded = f"({register_type(dtype, True)}){bits}" if vector else bits
        if mask and not vector:
            return f"{mask} ? {loaded} : {self.operand(op.other) if op.other else 0}"
        if mask and mask != self.active and op.other:
            return apply("select", [mask, loaded, self.operand(op.other)], dtype, dtype, True)
        return loaded

    def _look_up(self, op: ops.Load, address: Address, mask: str | None) -> str | None:
        if address.stride is not None or op.buffer in self.out.packed or op.buffer.dtype.itemsize > 4:
            return None
        out, longest = self.out, self.out.isa.longest_table
        if table := find_table(op, self.is_vector, self.body, out.constants, longest):
            return c_access.look_up(out, address, table, self._index(table.position, dtypes.INT32), mask)
        is_near = longest and address.offset_type == dtypes.INT32 and op.buffer.size >= out.isa.lanes
        if is_near and 0 < abs(slope := likely_slope(op, self.is_vector, self.body, out.constants)) < 1:
            return c_access.look_up_nearby(out, address, mask, ascends=slope > 0)
        return None

    def _store(self, op: ops.Store) -> None:
        out, address = self.out, self._address(op)
        if self.axis is None:
            mask = self._mask(op.window)
            out.line(f"{f'if ({mask}) ' if mask else ''}{c_access.element(out, address)} = {self._bits(op)};")
            return
        slots = self._interleaved.get(op, (op,))
        if slots:
            mask, kind = self._mask(op.window), c_access.bits_type(op.buffer)
            values = [out.let(kind, f"({kind}){self._bits(store)}") for store in slots]
            c_access.store(out, self._address(slots[0]), values, mask and out.let("vmask", mask))

    @cached_property
    def _interleaved(self) -> dict[ops.Store, tuple[ops.Store, ...]]:
        return interleaved_stores(self.body, lambda op: self._address(op).stride, self.assumed)

    def _bits(self, op: ops.Store) -> str:
        return f"({self.operand(op.value)} & 1)" if op.buffer.dtype == dtypes.BOOL else self.operand(op.value)

    def _in_lane(self, lane: str) -> Callable[[Value], str]:
        return lambda value: self.out.name(value) + (f"[{lane}]" if self.is_vector(value) else "")

    def _atomic(self, op: ops.Atomic) -> None:
        out, mask, address = self.out, self._mask(op.window), self._address(op)
        if op.result:
            self._define(op.result, "{0}")
        with out.braces():
            if self.axis is None:
                header, offset = f"if ({mask}) " if mask else "", out.affine(address.first, op.buffer)
            else:
                is_cheap = op.buffer not in out.shared and op.buffer.dtype in dtypes.COMPUTE
                header, offset = c_access.each_lane(out, address, mask, unrolled=is_cheap)
            update = _update(op, f"&{out.name(op.buffer)}[{offset}]", self._in_lane("l"), op.buffer in out.shared)
            old = f"{self._in_lane('l')(op.result)} = " if op.result else ""
            out.line(f"{header}{old}{update};")

    def _assert(self, op: ops.Assert) -> None:
        tests = [f"~{self.operand(op.condition)}", op.where and self.operand(op.where), self.active]
        broken = " & ".join(test for test in tests if test)
        with self.out.braces(f"if (UNLIKELY({broken if self.axis is None else f'any_lane({broken})'}))"):
            if self.axis is not None:
                self.out.line(f"int l = first_lane({broken});")
            c_reports.fail(self.out, op, self._in_lane("l"))


def _update(op: ops.Atomic, address: str, name: Callable[[Value], str], shared: bool) -> str:
    """An expression that updates one element, and whose value is the old one."""
    dtype, value = op.buffer.dtype, name(op.value)
    wide = dtypes.widened(dtype)
    if shared and op.kind in ("add", "and", "or", "xor") and dtypes.is_integer(dtype) and dtype == wide:
        return f"__atomic_fetch_{op.kind}({address}, {value}, __ATOMIC_ACQ_REL)"
    if op.kind == "xchg":
        new = value
    elif op.expected:
        # By bits, as hardware does: a loop that swaps out a NaN must end, and -0.0 is not 0.0.
        raw = f"u{8 * dtype.itemsize}"
        new = f"BITS_AS({raw}, old) == BITS_AS({raw}, ({memory_type(dtype)}){name(op.expected)}) ? {value} : old"
    else:
        operands = [convert(x, dtype, wide, False) for x in ("old", value)]
        new = convert(f"({apply(op.kind, operands, wide, wide, False)})", wide, dtype, False)
    return f"UPDATE_{'SHARED' if shared else 'PRIVATE'}({memory_type(dtype)}, {address}, {new})"
