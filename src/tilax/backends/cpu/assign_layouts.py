"""Layout assignment: tiles are permuted so that vectors span the axis that suits them, which `layouts.py` chooses.

    %a: [64, 16] = load @a[l0, l1]                 %a: [16, 64] = transpose (load @a[l0, l1])
    for ... with %h: [64, 16]               =>     for ... with %h: [16, 64]
      %y: [64, 1] = reduce 'add', %h * %a, (1)       %y: [1, 64] = reduce 'add', %h * %a, (0)

Any choice is sound, as a tile is transposed wherever it is wanted in another layout than it was made in. A store whose
lanes may meet keeps its order. Sums are reordered, so the choice rests on shapes alone. A check of several bad lanes
reports the first in its new order.
"""

from collections.abc import Sequence
from dataclasses import replace

from tilax.analysis.effects import holds_parallel_loop
from tilax.backends.cpu.layouts import Layouts, is_wide, lanes_of
from tilax.backends.cpu.vector_costs import moved_last, permuted
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Lane, Op, Shape, Value, Window, lane, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import update
from tilax.passes.remove_dead_code import remove_dead_code
from tilax.tiling.axis_graph import Cuts
from tilax.tiling.cut import cut
from tilax.tiling.dimensions import ProgramBody
from tilax.tiling.nests import map_nests, nested, parallel_nest

_TILE_LANES = 2048  # Tiles of this size stay in the first cache. Turned ones no longer run a few rows at a time.
_LEAST_CHUNK = 64


def assign_layouts(kernel: Kernel) -> Kernel:
    if any(isinstance(op, ops.TEAMWORK) for op in traverse.walk(kernel.body)):
        return kernel  # Other members may know scratch by its layout.

    def turn(program: ProgramBody) -> list[Op] | None:
        layouts = Layouts(program.body)
        if not layouts.turns:
            return None
        if kernel.team is None and (cuts := _cuts_for_cache(program, layouts)):
            return [_turned_nest(op) for op in cut(program, cuts, into="programs")]
        body = _Turner(layouts).run()
        return [nested(program.nest, body.ops)] if program.nest else list(body.ops)

    if any(map(holds_parallel_loop, kernel.body.ops)):
        turned = map_nests(kernel, lambda nest: turn(ProgramBody.of(nest)))
    else:
        turned = update(kernel, body=update(kernel.body, ops=tuple(turn(ProgramBody(kernel.body)) or kernel.body.ops)))
    return kernel if turned is kernel else remove_dead_code(turned)


def _turned_nest(op: Op) -> Op:
    nest = parallel_nest(op)
    return nested(nest, _Turner(Layouts(ProgramBody.of(nest).body)).run().ops) if nest else op


def _cuts_for_cache(program: ProgramBody, layouts: Layouts) -> Cuts:
    """Cut the new last axis of the largest tile into programs, if that repeats little."""
    turned = [(op, axis) for op, axis in layouts.turns.items() if isinstance(op, ops.PURE)]
    if not turned:
        return {}
    op, axis = max(turned, key=lambda pair: traverse.results(pair[0])[0].size)
    extent = lanes_of(op)[axis]
    size = max(_LEAST_CHUNK, _TILE_LANES * extent // op.result.size // _LEAST_CHUNK * _LEAST_CHUNK)
    if extent < 2 * size:
        return {}
    size = next((n for n in range(size, size // 2, -_LEAST_CHUNK // 4) if extent % n == 0), size)
    options = ({dimension: size} for dimension in program.dimensions if dimension.versions.get(op) == (axis,))
    return next((cuts for cuts in options if program.work(cuts) < 1.1 * program.work({})), {})


class _Turner(Builder):
    """Each tile keeps its name in its old layout, by a transpose that is dead unless something needs it."""

    def __init__(self, layouts: Layouts) -> None:
        super().__init__()
        self.layouts, self.turns = layouts, layouts.turns
        self.forms: dict[tuple[Value, int], Value] = {}  # Tiles with an axis moved to the end.
        self.scratch: dict[Buffer, Buffer] = {}

    def run(self) -> Block:
        if crossed := next((op for op in self.turns if isinstance(op, Op) and op.loc), None):
            extent = lanes_of(crossed)[self.turns[crossed]]
            remark("done", f"Tiles are transposed, so that vectors run along an axis of {extent} lanes.", crossed.loc)
        return self.block((), lambda: self.inline(self.layouts.body))

    def form(self, value: Value, last: int | None) -> Value:
        if last is None or not value.shape:
            return value
        return self.forms.get((value, last)) or self.transpose(value, moved_last(len(value.shape), last))

    def fresh(self, value: Value) -> Value:
        if (last := self.layouts.last_axis(value, self.turns)) is None:
            return value
        return self.forms.setdefault((value, last), Value(permuted(value.shape, last), value.dtype))

    def announce(self, values: Sequence[Value]) -> None:
        """Emit the other layouts of new tiles here, outside the loops that may use them."""
        for value in values:
            if (last := self.layouts.last_axis(value, self.turns)) is not None:
                index = permuted(Window.whole(value.shape).index, last)
                self.emit(ops.Reindex(value, self.forms[value, last], Window(value.shape, index)))
            for user in self.layouts.users.get(value, ()) if is_wide(value.shape) else ():
                for operand, axis in self.layouts.wanted(user, self.turns.get(user)):
                    if operand is value and axis is not None:
                        self.forms[value, axis] = self.form(value, axis)

    def inline(self, block: Block) -> None:
        for op in block.ops:
            with self.at(op.loc):
                if isinstance(op, ops.For | ops.While | ops.If):
                    self.control(op)
                elif isinstance(op, ops.Allocate) and (last := self.turns.get(op.buffer)) is not None:
                    self.scratch[op.buffer] = replace(op.buffer, shape=permuted(op.buffer.shape, last))
                    self.emit(replace(op, buffer=self.scratch[op.buffer]))
                else:
                    new = self.with_source(op, self.turned(op, self.turns[op]) if op in self.turns else op)
                    self.emit(
                        traverse.with_results(new, tuple(map(self.fresh, traverse.results(op))))
                        if op in self.turns
                        else new
                    )
                self.announce(traverse.results(op))

    def control(self, op: ops.For | ops.While | ops.If) -> None:
        def handed(values: Sequence[Value]) -> tuple[Value, ...]:
            others = len(values) - len(op.results)
            pairs = zip(values[others:], op.results, strict=True)
            return *values[:others], *(self.form(value, self.turns.get(result)) for value, result in pairs)

        def turn_block(block: Block) -> Block:
            def body(*_: Value) -> Sequence[Value]:
                self.announce(block.params)
                self.inline(block)
                return handed(block.yields)

            return self.block(tuple(map(self.fresh, block.params)), body)

        entered = op if isinstance(op, ops.If) else replace(op, inits=handed(op.inits))
        self.emit(traverse.with_results(traverse.map_blocks(entered, turn_block), tuple(map(self.fresh, op.results))))

    def with_source(self, old: Op, op: Op) -> Op:
        """Point a window at its source in the layout that this was made in."""
        if isinstance(op, ops.Access) and op.buffer in self.scratch:
            window = replace(op.window, index=permuted(op.window.index, self.turns[op.buffer]))
            return replace(op, buffer=self.scratch[op.buffer], window=window)
        if isinstance(op, ops.Reindex) and isinstance(old, ops.Reindex):
            last = self.layouts.last_axis(old.source, self.turns)
            window = replace(op.window, index=permuted(op.window.index, last))
            return update(op, source=self.form(old.source, last), window=window)
        return op

    def turned(self, op: Op, last: int) -> Op:
        order = moved_last(len(lanes_of(op)), last)

        def relabelled(expression: Affine) -> Affine:
            return expression.substitute(lambda atom: lane(order.index(atom.axis)) if isinstance(atom, Lane) else atom)

        if isinstance(op, ops.Dot):
            return self.products(op, last)
        if isinstance(op, ops.Reshape):
            return replace(op, source=self.form(*self.layouts.wanted(op, last)[0]))
        if isinstance(op, ops.Reindex):
            op = replace(op, source=Value((), op.source.dtype))  # It has axes of its own, and is put back later.
        op = traverse.map_operands(op, lambda value: self.form(value, last))
        match op:
            case ops.Index():
                return replace(op, expression=relabelled(op.expression))
            case ops.Reindex() | ops.Load() | ops.Store():
                window = op.window.map_expressions(relabelled)
                return replace(op, window=replace(window, shape=permuted(window.shape, last)))
            case ops.Reduce():
                return replace(op, axes=tuple(sorted(map(order.index, op.axes))))
            case ops.Cumulative() | ops.Concatenate():
                return replace(op, axis=order.index(op.axis))
        return op

    def products(self, op: ops.Dot, last: int) -> Op:
        """A dot of tiny matrices is a sum of products, each of whole vectors along the batch or the rows."""
        rank, dtype = len(op.result.shape), op.result.dtype
        shape: Shape = (op.lhs.shape[-1], *permuted(op.result.shape, last))
        places = [1 + moved_last(rank, last).index(axis) for axis in range(rank)]
        factors = []
        sides = [*places[:-1], 0], [*places[:-2], 0, places[-1]]
        for (value, axis), axes in zip(self.layouts.wanted(op, last), sides, strict=False):
            least = tuple(n if place in axes else 1 for place, n in enumerate(shape))
            factors.append(self.broadcast(self.convert(self.form(value, axis), dtype), least, permuted(axes, axis)))
        total = self.reshape(self.reduce("add", self.apply("mul", *factors), [0]), shape[1:])
        if op.acc is None:
            return ops.Reindex(op.result, total, Window.whole(total.shape))
        return ops.Elementwise(op.result, "add", (self.form(op.acc, last), total))
