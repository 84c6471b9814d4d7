"""Index arithmetic in as few bits as its range allows. A GPU's registers have 32."""

from collections.abc import Mapping
from dataclasses import replace

from tilax.analysis.inequalities import Range
from tilax.backends.cuda.ranges import Ranges, fits
from tilax.ir import Affine, Block, Builder, Lane, Op, Value, dtypes, ops, traverse
from tilax.ir.dtypes import INT32, INT64

_NARROWABLE = frozenset({"add", "sub", "mul", "div", "rem", "min", "max", "and", "eq", "ne", "lt", "le"})


def narrow_indices(block: Block, known: Mapping[Value, Range]) -> Block:
    """Count and compute in 32 bits wherever the operands and the result are proven to fit."""
    ranges = Ranges(block, known)
    short: dict[Value, Value] = {}

    def is_small(value: Value) -> bool:
        return value.dtype == INT64 and fits(ranges.of(value), INT32)

    def shortened(expression: Affine) -> Affine:
        return expression.substitute(lambda atom: atom if isinstance(atom, Lane) else short.get(atom, atom))

    def narrow(b: Builder, op: Op) -> Value | None:
        match op:
            case ops.Constant() if is_small(op.result):
                return b.constant(op.value, INT32)
            case ops.Index() if is_small(op.result):
                return b.index(op.expression, op.result.shape, INT32)
            case ops.Elementwise(function="convert") if op.result.dtype == INT64 and op.operands[0].dtype == INT32:
                return op.operands[0]
            case ops.Elementwise() if op.function in _NARROWABLE and all(x in short for x in op.operands):
                if op.result.dtype == dtypes.BOOL or is_small(op.result):
                    return b.apply(op.function, *(short[x] for x in op.operands))
        return None

    def visit(old: Block, counter: Value | None = None) -> Block:
        b = Builder()
        params = old.params
        if counter is not None:
            short[counter] = Value((), INT32)
            params = (short[counter], *params[1:])
            b.emit(ops.Elementwise(counter, "convert", (short[counter],)))
        for op in old.ops:
            b.loc = op.loc
            if isinstance(op, ops.For):
                small = all(fits(ranges.span(bound), INT32) for bound in (op.lower, op.upper))
                body = visit(op.body, op.counter if small else None)
                b.emit(replace(op, lower=shortened(op.lower), upper=shortened(op.upper), body=body))
                continue
            if isinstance(op, ops.Index):
                op = replace(op, expression=shortened(op.expression))
            elif isinstance(op, ops.Access):
                op = replace(op, window=op.window.map_expressions(shortened))
            if (value := narrow(b, op)) is None:
                b.emit(traverse.map_blocks(op, visit))
            elif value.dtype == INT32:
                (result,) = traverse.results(op)
                short[result] = value
                b.emit(ops.Elementwise(result, "convert", (value,)))
            else:
                b.ops[-1] = traverse.with_results(b.ops[-1], traverse.results(op))
        return Block(params, tuple(b.ops), old.yields)

    return visit(block)
