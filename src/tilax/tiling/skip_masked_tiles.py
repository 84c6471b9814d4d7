"""Index-set splitting for causal attention: steps whose scores are all masked compute no scores and no weights.

    for %j in 0 .. 4                                for %j in 0 .. %i + 1
      %s = select (%j*128 + l1 <= %i*128 + l0),       ... as before
                  (dot %q, %k), -inf          =>    for %j in %i + 1 .. 4
      %acc = dot (exp (%s - %m)), %v, acc=...         %acc = ... + exp (-inf - %m) * (the sum of the rows of %v)

Any cut of a loop is sound, and `simplify` then drops the first dot. The second has one weight for each row, so it is
that weight times a sum. That much must stay, since 0 times an infinity or NaN in `v` is NaN. It reorders a sum, and
an infinite weight may give an infinity where there was NaN.
"""

from dataclasses import replace

from tilax.analysis.inequalities import in_worst_lane
from tilax.analysis.rematerialise import backward_slice
from tilax.ir import Affine, Builder, Kernel, Op, Value, dtypes, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import replace_ops
from tilax.passes.simplify import simplify
from tilax.passes.split_loops import Splitter
from tilax.passes.target import Target
from tilax.tiling.transpose_dots import dots_in

_THINNEST_DOT = 16  # Rows. Tensor cores sum a tile far sooner than shuffles between threads do.


def skip_masked_tiles(kernel: Kernel, target: Target) -> Kernel:
    """The cuts are kept only if the new loops are left with no full dot."""
    if not dots_in(kernel) or (cut := _MaskSplitter().run(kernel)) is kernel:
        return kernel
    cut = simplify(cut, target)
    definitions = traverse.definitions(cut.body)
    thinned: dict[Op, list[Op]]
    thinned = {dot: new for dot in dots_in(cut) if (new := _sum_then_weight(dot, definitions.get(dot.lhs)))}
    if len(dots_in(cut)) - len(thinned) > len(dots_in(kernel)):
        return kernel
    remark("done", "Steps whose scores are all masked compute none of them.", next(iter(thinned), kernel).loc)
    return replace_ops(cut, thinned)


class _MaskSplitter(Splitter):
    def changing_guards(self, loop: ops.For) -> list[Affine]:
        """Where a mask on the result of a dot becomes false in every lane."""
        in_best_lane = []
        for op in loop.body.ops:
            match op:
                case ops.Elementwise(function="select", operands=(mask, kept, Value(shape=()))) if mask.shape:
                    if any(isinstance(x, ops.Dot) for x in backward_slice(loop.body.ops, [kept])):
                        in_best_lane += [-in_worst_lane(-x, op.result.shape) for x in self.facts.implied(mask)]
        return self.changing(loop, in_best_lane)


def _sum_then_weight(dot: ops.Dot, lhs: Op | None) -> list[Op]:
    """What replaces a float dot whose left operand, made by `lhs`, is the same all along the contracted axis."""
    *batch, rows, depth = dot.lhs.shape
    if not (isinstance(lhs, ops.Reindex) and lhs.window.is_total and dtypes.is_float(dot.lhs.dtype)):
        return []
    if dot.lhs.dtype.itemsize == 1 or any(position.varies_along(len(batch) + 1) for position in lhs.window.index):
        return []
    b, dtype = Builder(dot.loc), dot.result.dtype
    weights = b.convert(b.reindex(lhs.source, replace(lhs.window, shape=(*batch, rows, 1))), dtype)
    # Scaled down, a sum of finite numbers stays finite. One of float16 does anyway, and could not hold the factor.
    room = 1.0 if dot.lhs.dtype == dtypes.FLOAT16 else 2.0 ** depth.bit_length()
    factors = b.full((*batch, min(rows, _THINNEST_DOT), depth), 1 / room, dot.lhs.dtype)
    sums = b.reduce("max", b.dot(factors, dot.rhs, dtype, None, dot.precision), [len(batch)])  # Of equal rows.
    product = b.apply("mul", b.apply("mul", weights, sums), room)
    b.emit(ops.Elementwise(dot.result, "add", (dot.acc or b.constant(0, dtype), product)))
    return b.ops
