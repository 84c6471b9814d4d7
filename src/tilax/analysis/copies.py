"""Scratch that is filled by copies of one shape, seen as a grid of chunks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilax.analysis.cache import cached
from tilax.analysis.effects import accesses
from tilax.analysis.windows import injective, window_values
from tilax.ir import Affine, Buffer, Kernel, Op, Shape, Value, Window, ops, traverse


class Chunks(NamedTuple):
    """Every store to a buffer copies a window of a read-only operand into one whole chunk of it."""

    extents: Shape  # Of one chunk, along each axis of the buffer.
    axes: dict[int, int]  # The axis of the buffer that each lane of a copy walks.
    sources: dict[ops.Store, ops.Load]

    def place(self, store: ops.Store) -> tuple[Affine, ...]:
        """Which chunk a store fills."""
        return tuple(
            Affine(tuple((atom, n // extent) for atom, n in x.without_lanes().terms), x.constant // extent)
            for x, extent in zip(store.window.index, self.extents, strict=True)
        )


def lane_part(expression: Affine) -> Affine:
    return expression - expression.without_lanes()


def is_multiple(expression: Affine, factor: int) -> bool:
    return all(n % factor == 0 for n in (expression.constant, *(n for _, n in expression.terms)))


@cached
def copy_targets(kernel: Kernel) -> dict[Buffer, Chunks]:
    """The scratch that holds nothing but copies."""
    if not (scratch := traverse.scratch(kernel.body)):
        return {}
    definitions, read_only = traverse.definitions(kernel.body), kernel.read_only
    return {
        buffer: chunks
        for buffer, group in accesses(kernel.body.ops).items()
        if buffer in scratch and (chunks := _as_chunks(group, definitions, read_only))
    }


def _as_chunks(
    group: Sequence[ops.Access], definitions: Mapping[Value, Op], read_only: frozenset[Buffer]
) -> Chunks | None:
    sources: dict[ops.Store, ops.Load] = {}
    for op in group:
        if isinstance(op, ops.Atomic) or ops.synchronises(op):
            return None
        if isinstance(op, ops.Store):
            load = definitions.get(op.value)
            if not (isinstance(load, ops.Load) and load.buffer in read_only and _is_plain_copy(load, op)):
                return None
            sources[op] = load
    forms = {(store.window.shape, tuple(map(lane_part, store.window.index))) for store in sources}
    if len(forms) != 1:
        return None
    [(shape, steps)] = forms
    axes = {lane: axis for axis, x in enumerate(steps) for lane in x.lanes}
    extents = tuple(max((shape[lane] for lane in x.lanes), default=1) for x in steps)
    starts = (zip(store.window.index, extents, strict=True) for store in sources)
    aligned = all(is_multiple(x.without_lanes(), extent) for start in starts for x, extent in start)
    return Chunks(extents, axes, sources) if aligned and max(extents, default=1) > 1 else None


def _is_plain_copy(load: ops.Load, store: ops.Store) -> bool:
    target: Window = store.window
    steps = [n for x in target.index for n in x.lanes.values()]
    return (
        not load.volatile
        and load.other is None
        and load.window.shape == target.shape
        and not any(value.shape for value in window_values(load.window) + window_values(target))
        and not any(guard.lanes for guard in target.guards)
        and injective(target)
        and steps == [1] * sum(n > 1 for n in target.shape)
    )
