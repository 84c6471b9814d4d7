"""Lanes of which only some bits mean nothing, as when half of a word has been written.

    (word & 0xFFFF0000) | low       leaves the high half undefined
    (that & 0x0000FFFF) | high      is defined

A mark's `Origin` says which bits it covers. Masks, shifts and casts follow those bits, and moves keep them. After any
other op the whole lane is undefined.
"""

from dataclasses import replace

import numpy as np

from tilax.analysis.windows import window_values
from tilax.backends.checker.undefined import ALL_BITS, CLEAN, Marks, Origin
from tilax.backends.interpreter.windows import Values
from tilax.ir import Op, Value, dtypes, ops
from tilax.ir.numerics import Array


class Bits:
    def __init__(self, origins: list[Origin]) -> None:
        self._origins = origins
        self._variants: dict[tuple[int, int], int] = {}  # From a mark and some bits to the mark for those bits.

    def refine(self, op: Op, found: Array, values: Values, marks: Marks) -> Array:
        """`found`, the marks of what `op` computes or stores, with the bits that each now covers."""
        if found is CLEAN:
            return found
        if isinstance(op, ops.Elementwise) and (bits := self._follow(op, values, marks)) is not None:
            every = _every_bit(op.result)
            return self._covering(found, np.where(bits & every == every, np.uint64(ALL_BITS), bits & every))
        if not self._variants or _only_moves(op, marks):
            return found
        return self._covering(found, np.asarray(ALL_BITS, np.uint64))

    def _follow(self, op: ops.Elementwise, values: Values, marks: Marks) -> Array | None:
        """The undefined bits of the result, if `op` is one that they can be followed through."""
        x, y = op.operands[0], op.operands[-1]
        if not (dtypes.is_integer(x.dtype) and dtypes.is_integer(op.result.dtype)):
            return None
        match op.function:
            case "and" | "or":
                # A defined 0 decides a bit of an `and`, and a defined 1 a bit of an `or`.
                in_x, in_y = (self._undefined(z, marks) for z in (x, y))
                open_x, open_y = ((values[z] if op.function == "and" else ~values[z]).astype(np.uint64) for z in (x, y))
                return np.asarray((in_x & in_y) | (in_x & open_y) | (in_y & open_x))
            case "shl" | "shr" if y not in marks:
                shift = np.left_shift if op.function == "shl" else np.right_shift
                return np.asarray(shift(self._undefined(x, marks), values[y].astype(np.uint64)))
            case "convert" if not dtypes.is_signed(x.dtype) or dtypes.bits(op.result.dtype) <= dtypes.bits(x.dtype):
                return self._undefined(x, marks)
        return None

    def _undefined(self, value: Value, marks: Marks) -> Array:
        given = marks.get(value, CLEAN)
        numbers, positions = np.unique(given, return_inverse=True)
        bits = np.array([self._origins[n].bits if n else 0 for n in numbers], np.uint64)
        return np.asarray(bits[positions].reshape(given.shape) & _every_bit(value))

    def _covering(self, found: Array, bits: Array) -> Array:
        found, bits = np.broadcast_arrays(found, bits)
        result = np.zeros(found.shape, np.int32)
        lanes = (bits > 0) & (found > 0)
        numbers, patterns = found[lanes], bits[lanes]
        # A mask that is data gives each lane bits of its own, so each distinct pair is looked up once, in one pass.
        pairs = np.unique(patterns, return_inverse=True)[1] * len(self._origins) + numbers
        _, first, positions = np.unique(pairs, return_index=True, return_inverse=True)
        variants = map(self._variant, numbers[first].tolist(), patterns[first].tolist())
        result[lanes] = np.fromiter(variants, np.int32)[positions]
        return result

    def _variant(self, mark: int, bits: int) -> int:
        if self._origins[mark].bits == bits:
            return mark
        if (mark, bits) not in self._variants:
            self._variants[mark, bits] = len(self._origins)
            self._origins.append(replace(self._origins[mark], bits=bits))
        return self._variants[mark, bits]


def _every_bit(value: Value) -> np.uint64:
    return np.uint64(2 ** dtypes.bits(value.dtype) - 1)


def _only_moves(op: Op, marks: Marks) -> bool:
    """Whether each lane is a copy of another, and nothing undefined chooses which."""
    match op:
        case ops.Load() | ops.Store() | ops.Reindex():
            return marks.keys().isdisjoint(window_values(op.window))
        case ops.Elementwise():
            return op.function == "bitcast" or (op.function == "select" and op.operands[0] not in marks)
    return isinstance(op, ops.Reshape | ops.Concatenate)
