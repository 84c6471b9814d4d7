"""Uniformity analysis: a tile that is the same all along an axis is held as one lane of it, even across a loop.

    for ..., %m: [128, 128] = -inf                 for ..., %m: [128, 1] = -inf
      yield max %m, (broadcast %top)       =>        yield max %m, %top

TPU kernels repeat a row's running maximum and sum across 128 lanes. Always sound: a tile is narrowed only along axes
where every lane is computed alike from the same numbers. The wide tile is left as a broadcast, for `simplify` to take.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilax.analysis.axes import operand_parts
from tilax.ir import Affine, Block, Kernel, Op, Shape, Value, Window, broadcast_shapes, ops, traverse
from tilax.ir.rewrite import Replacement, Rewriter


def narrow_tiles(kernel: Kernel) -> Kernel:
    shapes = _Shapes(kernel.body)
    # `simplify` has already narrowed all that a broadcast makes within one block.
    joined = (op for op in traverse.walk(kernel.body) if not isinstance(op, ops.Reindex | ops.Elementwise))
    if all(shapes.of(value) == value.shape for op in joined for value in traverse.results(op)):
        return kernel
    return _Narrower(shapes).run(kernel)


class _Shapes:
    """The least shape from which each value is a broadcast. Carried tiles start at one lane, and widen as they must."""

    def __init__(self, body: Block) -> None:
        self.least: dict[Value, Shape] = {}
        self.has_widened = True
        while self.has_widened:
            self.has_widened = False
            self.visit(body)

    def of(self, value: Value) -> Shape:
        return self.least.get(value, value.shape)

    def join(self, targets: Sequence[Value], *sources: Sequence[Value]) -> None:
        for target, *values in zip(targets, *sources, strict=True):
            shape = broadcast_shapes(*map(self.of, values))
            self.has_widened |= shape != self.least.get(target)
            self.least[target] = shape

    def visit(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op, ops.For | ops.While):
                for param, init in zip(op.carried, op.inits, strict=True):
                    self.least.setdefault(param, self.of(init))
                self.visit(op.body)
                self.join(op.carried, op.carried, op.inits, [carry.following for carry in op.carries])
                self.join(op.results, op.carried)
            elif isinstance(op, ops.If):
                self.visit(op.then)
                self.visit(op.otherwise)
                self.join(op.results, op.then.yields, op.otherwise.yields)
            elif isinstance(op, ops.Elementwise):
                self.least[op.result] = broadcast_shapes(*map(self.of, op.operands))
            elif isinstance(op, ops.PURE):
                view = self.as_view(op)
                self.least[op.result] = view[1].shape if view else op.result.shape

    def as_view(self, op: Op) -> tuple[Value, Window] | None:
        """The narrow result of an op that only moves lanes, as a window on its narrow source."""
        match op:
            case ops.Reindex(result, source, window) if window.is_total:
                index = window.index
            case ops.Concatenate(result, (source, *rest), axis) if set(rest) <= {source} and self.of(source)[axis] == 1:
                index = Window.whole(source.shape).index
            case ops.Reshape(result, source):
                parts = ((operand_parts(op, axis), x) for axis, x in enumerate(Window.whole(result.shape).index))
                kept = {part[0][1]: x for part, x in parts if part}
                if any(n > 1 and axis not in kept for axis, n in enumerate(self.of(source))):
                    return None
                index = tuple(kept.get(axis, Affine()) for axis in range(len(source.shape)))
            case _:
                return None
        index = tuple(x if n > 1 else Affine() for x, n in zip(index, self.of(source), strict=True))
        shape = tuple(n if any(x.varies_along(axis) for x in index) else 1 for axis, n in enumerate(result.shape))
        return source, Window(shape, index)


class _Narrower(Rewriter):
    def __init__(self, shapes: _Shapes) -> None:
        super().__init__()
        self.shapes = shapes
        self.narrowed: dict[Value, Value] = {}

    def narrow(self, value: Value) -> Value:
        if self.shapes.of(value) == value.shape:
            return value
        return self.narrowed.setdefault(value, Value(self.shapes.of(value), value.dtype))

    def widen(self, values: Sequence[Value]) -> None:
        for value in values:
            if self.narrow(value) is not value:
                self.broadcast(self.narrow(value), value.shape)
                self.ops[-1] = traverse.with_results(self.ops[-1], (value,))

    def handed(self, values: Sequence[Value], targets: Sequence[Value]) -> tuple[Value, ...]:
        """`values` in the narrow shapes of `targets`, which match the last of them."""
        others = len(values) - len(targets)
        pairs = zip(values[others:], targets, strict=True)
        return *values[:others], *(self.broadcast(self.narrow(x), self.shapes.of(to)) for x, to in pairs)

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        def body(*_: Value) -> Sequence[Value]:
            self.widen(block.params)
            self.ops += self.rewrite_block(block).ops
            return self.handed(block.yields, traverse.results(op))

        return self.block(tuple(map(self.narrow, block.params)), body)

    def rewrite(self, op: Op) -> Replacement:
        results = traverse.results(op)
        narrow = tuple(map(self.narrow, results))
        if isinstance(op, ops.For | ops.While):
            op = replace(op, inits=self.handed(op.inits, results))
        elif narrow == results:
            return None
        elif isinstance(op, ops.Elementwise):
            op = traverse.map_operands(op, self.narrow)
        elif view := self.shapes.as_view(op):
            op = ops.Reindex(narrow[0], self.narrow(view[0]), view[1])
        self.emit(traverse.with_results(op, narrow))
        self.widen(results)
        return ()
