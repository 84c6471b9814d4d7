"""One-hot selects as indexing: a reduction that keeps a single lane reads that lane alone.

    %hot = select (eq l0, %j), %x, 0.0                  %hot = select (eq l0, %j), %x, 0.0
    %row = reduce 'add', %hot, (0)             =>       %row = add %hot[clamp(%j), l1], 0.0

Sound if the condition can hold in only one lane of the axis, and the other lanes hold a scalar that counts the same
once as many times: zero in a sum, or any in a maximum. `%hot` is computed only where it is read.
"""

from collections.abc import Iterable

from tilax.analysis.effects import facts_of
from tilax.analysis.facts import Facts
from tilax.ir import Affine, Block, Builder, Lane, Op, Shape, Value, Window, lanes, ops, traverse
from tilax.ir.builder import extent
from tilax.ir.remarks import remark
from tilax.ir.rewrite import rewrite

_LEAST_GATHERED = 8  # The shortest axis on which a gather beats a sum.


def only_lanes(guards: Iterable[Affine]) -> dict[int, Affine]:
    """For each axis on which `guards` allow just one lane, that lane. It may be out of range."""
    every = list(guards)
    equations = [x for x in every if -x in every and len(x.lanes) == 1 and 1 in x.lanes.values()]
    solved = [(axis, Affine.of(Lane(axis)) - x) for x in equations for axis in x.lanes]
    return {axis: position for axis, position in solved if not position.varies_along(axis)}


def clamp(b: Builder, position: Affine, shape: Shape, axis: int) -> Affine:
    """The nearest lane of the axis. Where `position` is not one, the guards that gave it hold in none."""
    wide = b.index(position, extent(position, shape))
    nearest = b.apply("min", b.apply("max", wide, 0), shape[axis] - 1)
    return Affine.of(nearest)


def pick_rows(body: Block) -> Block:
    definitions = traverse.definitions(body)

    def rule(b: Builder, op: Op) -> Op | None:
        if not isinstance(op, ops.Reduce) or op.combiner == "mul":
            return None
        select = definitions.get(op.source)
        if isinstance(select, ops.Elementwise) and select.function == "convert":
            select = definitions.get(select.operands[0])
        if not isinstance(select, ops.Elementwise) or select.function != "select" or not select.operands[0].shape:
            return None
        for truth, fill in zip((True, False), select.operands[:0:-1], strict=True):
            if not fill.shape and (picked := _pick(b, op, facts_of(body), select.operands[0], truth, fill)):
                remark("done", "This reduction keeps one lane, so it reads only that one.", op.loc)
                return picked
        return None

    return rewrite(body, rule)


def _pick(b: Builder, op: ops.Reduce, facts: Facts, condition: Value, truth: bool, fill: Value) -> Op | None:
    shape = op.source.shape
    if op.combiner in ("add", "xor") and facts.constant(fill) != 0:
        return None
    positions = only_lanes(facts.implied(condition, truth))
    if any(axis not in positions or any(map(positions[axis].varies_along, op.axes)) for axis in op.axes):
        return None
    if any(not positions[axis].is_scalar and shape[axis] < _LEAST_GATHERED for axis in op.axes):
        return None
    index = [clamp(b, positions[axis], shape, axis) if axis in op.axes else x for axis, x in enumerate(lanes(shape))]
    row = b.reindex(op.source, Window(op.result.shape, tuple(index)))
    # A sum starts from +0.0, and so never gives -0.0.
    rest = b.constant(0, row.dtype) if op.combiner == "add" else b.convert(fill, row.dtype)
    return ops.Elementwise(op.result, op.combiner, (row, rest), loc=op.loc)
