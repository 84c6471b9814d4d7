"""Reductions and cumulative ops, as nests."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilax.backends.cpu.expand import Expander, Position, ends_short
from tilax.backends.cpu.scope import Scope
from tilax.backends.cpu.statements import Fold, Scan
from tilax.ir import Affine, Buffer, Op, Shape, Value, functions, ops
from tilax.ir.functions import Combiner

_JAMMED = 4

Term: TypeAlias = Callable[[Expander, Position], Value]


def reduce_summation(shape: Shape, axes: Sequence[int]) -> ops.Summation:
    """Partial sums in the lanes of a register suit a reduction of the axis that vectors span."""
    long_axes = [axis for axis, n in enumerate(shape) if n > 1]
    is_spanned = bool(long_axes) and long_axes[-1] in axes and not _passes_over(shape, axes)
    return "lanes" if is_spanned else "serial"


def cumulative_summation(op: ops.Cumulative) -> ops.Summation:
    is_spanned = op.result.shape[op.axis] > 1 and all(n == 1 for n in op.result.shape[op.axis + 1 :])
    return "lanes" if is_spanned and not op.reverse and op.result.dtype.itemsize <= 4 else "serial"


def _passes_over(shape: Shape, axes: Sequence[int]) -> bool:
    """Vectors may pass over a short last axis only for one that is kept, or their lanes would meet in the result."""
    return ends_short(shape) and [axis for axis, n in enumerate(shape) if n > 1][-2] not in axes


def lower_reduce(scope: Scope, op: ops.Reduce) -> None:
    target = scope.temporary(op.result.shape, op.result.dtype)
    shape = op.source.shape
    summation = op.summation or reduce_summation(shape, op.axes)

    def term(nest: Expander, at: Position) -> Value:
        return nest.element(op.source, at)

    reduce_into(scope, target, shape, op.axes, op.combiner, summation, term, jammed=_terms_at_once(scope, op))
    scope.define(op.result, target)


def _terms_at_once(scope: Scope, op: ops.Reduce) -> int:
    """Unroll and jam, for totals that will not stay in registers. A stored source is better summed as it is made."""
    is_wide = (
        math.prod(op.result.shape[op.axes[-1] + 1 : -1]) > 1
        or op.result.shape[-1] > scope.isa.lanes * scope.isa.registers // 2
    )
    is_light = isinstance(scope.sources[op.source], Op) and scope.placement.is_light(op.source)
    return _JAMMED if is_wide and is_light and op.source.shape[op.axes[-1]] % _JAMMED == 0 else 1


def reduce_into(
    scope: Scope,
    target: Buffer,
    shape: Shape,
    axes: Sequence[int],
    combiner: Combiner,
    summation: ops.Summation,
    term: Term,
    keep: bool = True,
    jammed: int = 1,
) -> None:
    """Combine `term` over `axes` of `shape`. They stay in `target` with size 1 if `keep`.

    A serial sum takes `jammed` terms, in their order, for each visit of its total.
    """
    reduced = [axis for axis in axes if shape[axis] > 1]
    kept = [axis for axis in range(len(shape)) if axis not in reduced]

    def slot(position: Sequence[Affine]) -> list[Affine]:
        return [Affine() if axis in axes else index for axis, index in enumerate(position) if keep or axis not in axes]

    if reduced and summation == "lanes":
        order = kept + reduced
        nest = scope.expander(tuple(shape[axis] for axis in order))
        position = tuple(nest.here[order.index(axis)] for axis in range(len(shape)))
        first = len(nest.shape) - len(reduced)
        nest.emit(Fold(target, nest.pointing(slot(position)), term(nest, position), combiner, first))
        scope.emit(nest.finish())
    else:
        start = scope.expander(tuple(1 if axis in axes else n for axis, n in enumerate(shape)))
        identity = start.constant(functions.identity(combiner, target.dtype), target.dtype)
        start.store(target, start.target(slot(start.here)), identity)
        scope.emit(start.finish())
        last = reduced[-1] if reduced else 0
        shorter = tuple(n // jammed if axis == last else n for axis, n in enumerate(shape))
        nest = scope.expander(shorter, any_order=_passes_over(shape, axes))
        window = nest.target(slot(nest.here))
        total = nest.load(target, window)
        for n in range(jammed):
            position = tuple(x * jammed + n if axis == last else x for axis, x in enumerate(nest.here))
            total = nest.apply(combiner, total, term(nest, position))
        nest.store(target, window, total)
        # A cut may leave no kept axis for vectors to span.
        scope.emit(nest.finish(scalar=any(len(nest.shape) - 1 in nest.here[axis].lanes for axis in reduced)))


def lower_cumulative(scope: Scope, op: ops.Cumulative) -> None:
    shape, axis = op.result.shape, op.axis
    target = scope.temporary(shape, op.result.dtype)
    nest = scope.expander(shape)

    def at(step: Affine) -> Position:
        return (*nest.here[:axis], shape[axis] - 1 - step if op.reverse else step, *nest.here[axis + 1 :])

    step = nest.here[axis]
    along_vectors = all(n == 1 for n in shape[axis + 1 :])
    in_registers = (op.summation or cumulative_summation(op)) == "lanes"
    if in_registers:
        nest.emit(Scan(total := Value(nest.shape, target.dtype), nest.element(op.source), op.combiner))
    else:
        identity = nest.constant(functions.identity(op.combiner, target.dtype), target.dtype)
        before = nest.load(target, nest.pointing(at(step - 1), [step - 1]), identity)
        total = nest.apply(op.combiner, before, nest.element(op.source, at(step)))
    nest.store(target, nest.target(at(step)), total)
    scope.emit(nest.finish(scalar=along_vectors and not in_registers))
    scope.define(op.result, target)
