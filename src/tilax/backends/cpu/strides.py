"""Which integers are piecewise linear along the last axis, and by how much they step from one lane to the next.

`start + iota` steps by 1 until it wraps, `offsets % n` until the next multiple of `n`, and `offsets // n` by 0 until
then. This only names the step. `runs.py` works out where each piece ends, so any answer here is sound.
"""

from collections.abc import Mapping

from tilax.ir import Affine, Lane, Op, Value, dtypes, ops, traverse

SHORTEST_RUN = 16  # Lanes. Finding the end of a shorter one costs more than a gather.
SHORT_STRIDE = 4  # Up to this stride, an access is whole vectors and shuffles.
_LARGEST = 1 << 24
COMPARISONS = ("lt", "le", "eq", "ne")
DIVISIONS = ("div", "rem", "and", "shr", "sar")


def is_vector(value: Value) -> bool:
    return bool(value.shape) and value.shape[-1] > 1


class Strides:
    """Call `learn` on each op in order. A value of any type has stride 0 where it is the same in a whole piece."""

    def __init__(self, constants: Mapping[Value, int]) -> None:
        self.constants = constants
        self._strides: dict[Value, int] = {}
        # Not linear, but the lanes of a vector lie close together, as those of `offsets // 2` and `offsets ^ 1` do.
        self.clustered: set[Value] = set()

    def of(self, value: Value) -> int | None:
        return self._strides.get(value) if is_vector(value) else 0

    def of_sum(self, expression: Affine, rank: int) -> int | None:
        total = expression.coefficient(Lane(rank - 1))
        for value in expression.values:
            if (stride := self.of(value)) is None:
                return None
            total += stride * expression.coefficient(value)
        return total if abs(total) < _LARGEST else None

    def learn(self, op: Op) -> None:
        if isinstance(op, ops.Index | ops.Elementwise | ops.Load | ops.Reindex) and is_vector(op.result):
            stride = self._stride(op)
            if stride is not None and abs(stride) < _LARGEST:
                self._strides[op.result] = stride
            elif isinstance(op, ops.Elementwise) and op.function in ("div", "shr", "sar", "xor"):
                self.clustered.update([op.result] if list(map(self.of, op.operands)) == [1, 0] else [])

    def period(self, op: ops.Elementwise) -> int | None:
        """The constant that one of the `DIVISIONS` divides by. A mask or a shift does if it is of the low bits."""
        n = self.constants.get(op.operands[1])
        if n is None or op.function in ("div", "rem"):
            return n
        if op.function == "and":
            return n + 1 if n & (n + 1) == 0 and 0 <= n < _LARGEST else None
        return 1 << n if 0 <= n < 31 else None

    def _stride(self, op: ops.Index | ops.Elementwise | ops.Load | ops.Reindex) -> int | None:
        rank = len(op.result.shape)
        if isinstance(op, ops.Index):
            return self.of_sum(op.expression, rank)
        if any(self.of(value) is None for value in traverse.operands(op)):
            return None
        if isinstance(op, ops.Elementwise):
            return self._of_function(op, [self._strides.get(value, 0) for value in op.operands])
        steps = [self.of_sum(x, rank) for x in op.window.index]
        if isinstance(op, ops.Reindex):
            is_along_last = op.window.is_total and not any(steps[:-1]) and steps[-1:] in ([], [0], [1])
            return self.of(op.source) if is_along_last and None not in steps else None
        is_uniform = all(step == 0 for step in steps) and not op.volatile and not (op.other and self.of(op.other))
        return 0 if is_uniform and all(self.of_sum(x, rank) is not None for x in op.window.guards) else None

    def _of_function(self, op: ops.Elementwise, steps: list[int]) -> int | None:
        if not any(steps):
            return 0
        a, b = steps[0], steps[-1]
        factors = [self.constants.get(value) for value in op.operands]
        match op.function:
            case "add":
                return a + b
            case "sub":
                return a - b
            case "neg":
                return -a
            case "mul" if factors[0] is not None or factors[1] is not None:
                return (factors[1] or 0) * a + (factors[0] or 0) * b
            case "shl" if factors[1] is not None and 0 <= factors[1] < 31:
                return a << factors[1]
            case "convert" | "bitcast" if op.result.dtype in dtypes.INDEX_TYPES:
                return a
            case name if name in COMPARISONS:
                return 0
            case "min" if factors[1] is not None and factors[1] < SHORTEST_RUN:
                return 0  # As in `sign`. Indices are mostly larger.
            case "min" | "max" | "select":
                return steps[-2] or b  # A clamp mostly lets its index through.
            case name if name in DIVISIONS and b == 0:
                period = self.period(op)
                is_dynamic = factors[1] is None and name in ("div", "rem")
                if is_dynamic or (period is not None and period >= SHORTEST_RUN * abs(a)):
                    return a if name in ("rem", "and") else 0
        return None


def integer_constants(everything: list[Op]) -> dict[Value, int]:
    constants = (op for op in everything if isinstance(op, ops.Constant) and op.result.dtype in dtypes.INDEX_TYPES)
    return {op.result: int(op.value) for op in constants}
