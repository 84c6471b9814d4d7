"""Optimisation barriers: forms that Triton and ptxas do not match, where they would go wrong. Each is always sound."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

from tilax.analysis.effects import effects
from tilax.analysis.inequalities import Range
from tilax.backends.cuda.dialect import machine_function
from tilax.backends.cuda.ranges import Ranges
from tilax.ir import Block, Builder, Lane, Op, Value, dtypes, ops, traverse
from tilax.ir.rewrite import rewrite, update


def shield_sums(block: Block) -> Block:
    """Keep Triton from taking a sum of products for a matrix product. An axis of size 1 moves no element.

        %2: float32[32, 1, 32] = reduce add %1      =>      %3: float32[1, 32, 4, 32] = reshape %1
                                                            %4: float32[1, 32, 1, 32] = reduce add %3
                                                            %2: float32[32, 1, 32] = reshape %4

    Triton rewrites `sum(x[:, :, None] * y[None], 1)` as a dot. Version 3.6 makes that a TF32 dot, counts the terms of a
    short one several times, and does not look at which axis is summed. It needs a float sum of three or more axes, the
    first of them long, straight from a product. Its own folding can uncover a product, so no sum keeps that form.
    """

    def rule(b: Builder, op: Op) -> Op | None:
        if not isinstance(op, ops.Reduce) or op.combiner != "add" or not dtypes.is_float(op.result.dtype):
            return None
        if len(op.source.shape) < 3 or op.source.shape[0] == 1:
            return None
        terms, total = (Value((1, *x.shape), x.dtype) for x in (op.source, op.result))
        # Not `b.reshape`, whose `Reindex` would print as `x[None]` and tie the tile to another layout.
        b.emit(ops.Reshape(terms, op.source))
        b.emit(replace(op, result=total, source=terms, axes=tuple(axis + 1 for axis in op.axes)))
        return ops.Reshape(op.result, total)

    return rewrite(block, rule)


def hide_constant_accumulators(block: Block, capability: int) -> Block:
    """Make a loop's first accumulator `opaque`, which is the identity, so that ptxas lets `wgmma` instructions overlap.

        %0 = reindex %zero[]                    %0 = reindex %zero[]
        %2 = for ... with %acc = %0       =>    %1 = opaque %0
        %3 = dot %p, %v, acc=%2                 %2 = for ... with %acc = %1

    Otherwise the path that skips the loop fills the registers just before the wait that follows the loop. ptxas takes
    that for a write to a `wgmma` in flight, and waits after every one in the kernel (its warning C7515).
    """
    if capability // 10 != 9:
        return block
    filled = {op.result for op in traverse.walk(block) if isinstance(op, ops.Reindex) and not op.source.shape}

    def rule(b: Builder, op: Op) -> Op | None:
        if not isinstance(op, ops.For) or (op.trips.is_constant and op.trips.constant > 0):
            return None
        products = {dot.result for dot in traverse.walk(op) if isinstance(dot, ops.Dot)}
        inits = [
            machine_function(b, "opaque", init)
            if init in filled and following in products and dtypes.bits(init.dtype) == 32
            else init
            for init, following in zip(op.inits, op.body.yields, strict=True)
        ]
        return update(op, inits=tuple(inits))

    return rewrite(block, rule)


def hide_from_triton(block: Block, known: Mapping[Value, Range]) -> Block:
    """Put values behind a move in PTX, wherever Triton's analyses would go wrong.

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

    ptxas removes the move. It only costs what Triton would have learnt, so plain index arithmetic is left alone.
    """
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
            case ops.If() if loads_may_sink and any(value.shape for value in op.results):
                hidden = _hidden(b, b.convert(op.condition, dtypes.INT32))
                return replace(op, condition=b.apply("ne", hidden, 0))
        return None

    return rewrite(block, rule)


def _hidden(b: Builder, x: Value) -> Value:
    """A bitcast to the same type, which is printed as the move. Unlike "opaque", it keeps the range of `x` known."""
    return b.fold(ops.Elementwise(Value(x.shape, x.dtype), "bitcast", (x,)))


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
