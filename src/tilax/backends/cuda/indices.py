"""Integer narrowing: index arithmetic in 32 bits, which is what a GPU's registers have.

    for %i: int64 in 0 .. 8                 for %j: int32 in 0 .. 8
      %0: int64 = mul %i, 128       =>        %1: int32 = mul %j, 128
                                              %0: int64 = convert %1

Sound where range analysis proves that the operands and the result fit.
"""

from collections.abc import Mapping
from dataclasses import replace

from tilax.analysis.inequalities import Range
from tilax.backends.cuda.ranges import Ranges, fits
from tilax.ir import Affine, Block, Lane, Op, Value, dtypes, ops
from tilax.ir.dtypes import INT32, INT64
from tilax.ir.rewrite import Rewriter, update

_NARROWABLE = frozenset({"add", "sub", "mul", "div", "rem", "min", "max", "and", "eq", "ne", "lt", "le"})


def narrow_indices(block: Block, known: Mapping[Value, Range]) -> Block:
    return _Narrower(Ranges(block, known)).run(block)


class _Narrower(Rewriter):
    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self._ranges = ranges
        self._short: dict[Value, Value] = {}

    def _is_small(self, value: Value) -> bool:
        return value.dtype == INT64 and fits(self._ranges.of(value), INT32)

    def _shortened(self, expression: Affine) -> Affine:
        return expression.substitute(lambda atom: atom if isinstance(atom, Lane) else self._short.get(atom, atom))

    def _widen(self, short: Value, result: Value) -> Op:
        self._short[result] = short
        return ops.Elementwise(result, "convert", (short,))

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        if isinstance(op, ops.For) and all(fits(self._ranges.range(bound), INT32) for bound in (op.lower, op.upper)):
            counter = Value((), INT32)
            widening, body = self._widen(counter, op.counter), self.rewrite_block(block)
            return Block((counter, *op.carried), (widening, *body.ops), body.yields)
        return self.rewrite_block(block)

    def rewrite(self, op: Op) -> Op | None:
        match op:
            case ops.For():
                return update(op, lower=self._shortened(op.lower), upper=self._shortened(op.upper))
            case ops.Load() | ops.Store() | ops.Atomic():
                return update(op, window=op.window.map_expressions(self._shortened))
            case ops.Constant() if self._is_small(op.result):
                return self._widen(self.constant(op.value, INT32), op.result)
            case ops.Index() if self._is_small(op.result):
                return self._widen(self.index(self._shortened(op.expression), op.result.shape, INT32), op.result)
            case ops.Index():
                return update(op, expression=self._shortened(op.expression))
            case ops.Elementwise(function="convert") if op.result.dtype == INT64 and op.operands[0].dtype == INT32:
                self._short[op.result] = op.operands[0]
            case ops.Elementwise() if op.function in _NARROWABLE and all(x in self._short for x in op.operands):
                operands = tuple(self._short[x] for x in op.operands)
                if op.result.dtype == dtypes.BOOL:
                    return replace(op, operands=operands)
                if self._is_small(op.result):
                    return self._widen(self.apply(op.function, *operands), op.result)
        return None
