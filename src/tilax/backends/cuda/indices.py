"""Index arithmetic in as few bits as its range allows. A GPU's registers have 32."""

from collections.abc import Mapping
from dataclasses import replace

from tilax.analysis.inequalities import Range
from tilax.backends.cuda.dialect import rewrite
from tilax.backends.cuda.ranges import Ranges, fits
from tilax.ir import Affine, Atom, Block, Builder, Lane, Op, Shape, Value, dtypes, ops, traverse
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


def clamp_guards(block: Block, known: Mapping[Value, Range]) -> Block:
    """Keep guards from overflowing 64 bits, so that a wild index cannot wrap into range.

    An atom is clamped only far beyond the size of any memory, where the guard's sign is already settled.
    """
    ranges = Ranges(block, known)

    def clamped(b: Builder, guard: Affine, shape: Shape) -> Affine:
        if fits(ranges.span(guard * 2, shape), INT64):
            return guard

        def clamp(atom: Atom) -> Atom:
            limit = 2**61 // (len(guard.terms) * abs(guard.coefficient(atom)))
            if isinstance(atom, Lane) or max(map(abs, ranges.of(atom))) <= limit:
                return atom
            below = b.apply("min", atom, limit)
            return b.apply("max", below, -limit) if dtypes.is_signed(atom.dtype) else below

        return guard.substitute(clamp)

    def rule(b: Builder, op: Op) -> tuple[Value, ...] | None:
        if not isinstance(op, ops.Access | ops.Reindex):
            return None
        guards = tuple(clamped(b, guard, op.window.shape) for guard in op.window.guards)
        b.emit(replace(op, window=replace(op.window, guards=guards)))
        return ()

    return rewrite(block, rule)
