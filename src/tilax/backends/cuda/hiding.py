"""Optimisation barriers: values are hidden from Triton, behind a move in PTX, wherever its analyses would go wrong.

    %1 = div %0, 32         =>      %1 = div (mov %0), 32

Triton's axis analysis finds runs of consecutive integers, and the power of two that divides the first of each. From
those it widens accesses, and computes one lane for all that it takes to be equal. These of its rules are unsound:

| It assumes that                                  | With i = arange(n), wrong for | Hidden here                   |
|--------------------------------------------------|-------------------------------|-------------------------------|
| a run that is divided is not negative            | (i - 64) // 32                | the dividend                  |
| a run under a remainder is as long as its axis   | i % 32 % 16                   | the dividend                  |
| a run does not wrap in a narrow type             | i.to(int8).to(int32) < 0      | what is converted             |
| a sum, choice, shift or negation that breaks up  | (i + i)[:, None] + i < 32     | the result, where it changes  |
| a run leaves every lane as aligned as the first  |                               | shape: only then does it show |

Its combiner also moves a masked load down to a branch that has the mask for its condition, past any store.

When an arm of a branch gives a tile from outside to a memory access, Triton converts it there to the access's layout.
If the branch yields tiles, it may use that copy outside the arm, and compiling fails. So the access gets its own tile.

Hiding is always sound, and ptxas removes the move. It only costs what Triton would have learnt, so plain index
arithmetic is left alone.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from tilax.analysis.effects import effects
from tilax.analysis.inequalities import Range
from tilax.analysis.windows import window_values
from tilax.backends.cuda.ranges import Ranges
from tilax.ir import Block, Builder, Lane, Op, Value, dtypes, ops, traverse
from tilax.ir.rewrite import rewrite, update


def hide_from_triton(block: Block, known: Mapping[Value, Range]) -> Block:
    runs, ranges = _Runs(block), Ranges(block, known)
    loads_may_sink = _has_sinkable_load(block)

    def misleads(op: ops.Elementwise) -> bool:
        x = op.operands[0]
        if op.function == "convert":
            return op.result.dtype.itemsize < 4 and (x in runs.consecutive or x in runs.broken)
        if op.function not in ("div", "rem") or x not in runs.consecutive or not dtypes.is_integer(x.dtype):
            return False
        is_whole_axis = x in runs.whole and op.operands[1].size == 1
        return ranges.of(x)[0] < 0 or (op.function == "rem" and not is_whole_axis)

    def rule(b: Builder, op: Op) -> Op | None:
        match op:
            case ops.Elementwise() if misleads(op):
                return replace(op, operands=(_hidden(b, op.operands[0]), *op.operands[1:]))
            case ops.Reindex() | ops.Reshape() if op.source in runs.broken:
                return replace(op, source=_hidden(b, op.source))
            case ops.If() if any(value.shape for value in op.results):
                yields = op.then.yields + op.otherwise.yields
                then, otherwise = (_hide_from_accesses(b, arm, yields) for arm in traverse.blocks(op))
                condition = _hidden(b, op.condition) if loads_may_sink else op.condition
                return update(op, condition=condition, then=then, otherwise=otherwise)
        return None

    return rewrite(block, rule)


def _hidden(b: Builder, x: Value, widening: Builder | None = None) -> Value:
    """A bitcast to the same type, which is printed as the move. Unlike "opaque", it keeps the range of `x` known.

    The move takes whole registers. A narrower `x` is extended first, by `widening` if that is given.
    """
    if x.dtype.itemsize >= 4:
        return b.fold(ops.Elementwise(Value(x.shape, x.dtype), "bitcast", (x,)))
    early = widening or b
    bits = early.bitcast(x, dtypes.integer(8 * x.dtype.itemsize, signed=False)) if dtypes.is_float(x.dtype) else x
    word = _hidden(b, early.convert(bits, dtypes.INT32))
    return b.apply("ne", word, 0) if x.dtype == dtypes.BOOL else b.bitcast(b.convert(word, bits.dtype), x.dtype)


def _hide_from_accesses(before: Builder, arm: Block, yields: Collection[Value]) -> Block:
    """Hide the tiles from outside that accesses in `arm` take. An index or a mask stays, unless it is in `yields`.

    Triton lifts a conversion of layout above an extension, so those come `before` the branch.
    """
    outer = {x for x in traverse.free_values(arm) if x.shape}

    def rule(b: Builder, op: Op) -> Op | None:
        if not isinstance(op, ops.Access):
            return None
        exposed = outer.difference(x for x in window_values(op.window) if x not in yields)
        return traverse.rename(op, {x: _hidden(b, x, before) for x in traverse.operands(op) if x in exposed})

    return rewrite(arm, rule)


def _has_sinkable_load(block: Block) -> bool:
    """Whether a tile is loaded, under scalar conditions alone, from memory that may change."""
    written = effects(block.ops).writes
    windows = [op.window for op in traverse.walk(block) if isinstance(op, ops.Load) and op.buffer in written]
    return any(x.shape and not x.is_total and all(guard.is_scalar for guard in x.guards) for x in windows)


class _Runs:
    """What Triton may make of each tile. The sets err on the large side, since it also folds ops away."""

    def __init__(self, block: Block) -> None:
        self.consecutive: set[Value] = set()  # May hold runs.
        self.broken: set[Value] = set()  # May come from a run that was broken up.
        self.whole: set[Value] = set()  # Certain to be linear in the lane numbers.
        self._constants: dict[Value, ops.Constant] = {}
        everything, before = list(traverse.walk(block)), -1
        # Each round follows the values once more around the loops.
        while before < (found := len(self.consecutive) + len(self.broken)):
            before = found
            for op in everything:
                self._learn(op)

    def _learn(self, op: Op) -> None:
        match op:
            case ops.Constant():
                self._constants[op.result] = op
            case ops.Index():
                self._learn_index(op)
            case ops.Elementwise():
                self._learn_elementwise(op)
            case ops.Reindex() | ops.Reshape():
                self._pass_on([op.source], op.result)
            case ops.If():
                for result, *arms in zip(op.results, op.then.yields, op.otherwise.yields, strict=True):
                    self._pass_on(arms, result)
            case ops.For() | ops.While():
                for result, param, *sources in op.carries:
                    self._pass_on(sources, param)
                    self._pass_on(sources, result)

    def _pass_on(self, sources: Sequence[Value], result: Value) -> None:
        for found in (self.consecutive, self.broken):
            if not found.isdisjoint(sources):
                found.add(result)

    def _learn_index(self, op: ops.Index) -> None:
        shape, tiles = op.result.shape, [value for value in op.expression.values if value.size > 1]
        lanes = [{atom.axis} for atom, _ in op.expression.terms if isinstance(atom, Lane) and shape[atom.axis] > 1]
        self._pass_on(tiles, op.result)
        if lanes:
            self.consecutive.add(op.result)
        if not tiles:
            self.whole.add(op.result)
        elif op.result in self.consecutive and _overlap([*lanes, *map(_long_axes, tiles)]):
            self.broken.add(op.result)

    def _learn_elementwise(self, op: ops.Elementwise) -> None:
        result, last = op.result, op.operands[-1]
        keeps_bits = dtypes.is_integer(result.dtype) or op.function in ("bitcast", "select")
        if not keeps_bits or result.dtype.itemsize < 4:
            return
        if self._shrinks(op):
            if op.operands[0] in self.broken:
                self.broken.add(result)
            return
        self._pass_on(op.operands, result)
        if op.function in ("convert", "bitcast") and last in self.whole:
            self.whole.add(result)
        if result in self.consecutive:
            mixes = op.function in ("add", "sub", "select") and _overlap(map(_long_axes, op.operands))
            negates = op.function == "sub" and last in self.consecutive
            if mixes or negates or (op.function == "shl" and last not in self._constants):
                self.broken.add(result)

    def _shrinks(self, op: ops.Elementwise) -> bool:
        """Whether `op` drops low bits, after which no folding can bring a run back."""
        by = self._constants.get(op.operands[-1])
        least = {"div": 2, "shr": 1, "sar": 1}.get(op.function)
        return by is not None and least is not None and by.value >= least


def _long_axes(value: Value) -> set[int]:
    return {axis for axis, n in enumerate(value.shape) if n > 1}


def _overlap(axes: Iterable[set[int]]) -> bool:
    return any(x & y for x, y in combinations(axes, 2))
