"""Updates in place: a store of a tile that mostly equals what is already there writes only the part that may differ.

    store @a[l0, l1], select (eq l0, %j), %row, @a[l0, l1]      =>      store @a[clamp(%j), l1], that row of the select

Sound because each lane that is left out would have been stored with the value that it has.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tilax.analysis.facts import through
from tilax.analysis.windows import injective
from tilax.backends.cpu.expand import Source
from tilax.backends.cpu.placement import Placement
from tilax.backends.cpu.rows import clamp, only_lanes
from tilax.ir import Affine, Builder, Op, Value, Window, lanes, ops, traverse


class Change(NamedTuple):
    """The result of `op` equals `base`, except at `positions` on some axes and within `bounds` on others."""

    op: Op
    base: Value
    positions: dict[int, Affine]
    bounds: tuple[Affine, ...]


def changes(op: Source | None, placement: Placement) -> list[Change]:
    found = []
    if isinstance(op, ops.Elementwise) and op.function == "select" and op.operands[0].shape:
        arms = [
            (x, truth) for x, truth in zip(op.operands[1:], (False, True), strict=True) if x.shape == op.result.shape
        ]
        found = [_change(op, base, placement.facts.implied(op.operands[0], truth)) for base, truth in arms]
    elif isinstance(op, ops.Reindex) and op.other and op.other.shape == op.result.shape:
        found = [_change(op, op.other, op.window.guards)]
    return [change for change in found if change.positions or change.bounds]


def _change(op: Op, base: Value, guards: Iterable[Affine]) -> Change:
    linear = [guard for guard in guards if guard.lanes and guard.without_lanes().is_scalar]
    positions = only_lanes(linear)
    # A bound on the axis that vectors span would cost masked stores, which are slower than whole ones.
    outer = [axis for axis, n in enumerate(base.shape) if n > 1 and axis not in positions][:-1]
    return Change(op, base, positions, tuple(guard for guard in linear if set(guard.lanes) <= set(outer)))


def change_in_place(store: ops.Store, sources: Mapping[Value, Source], placement: Placement) -> Change | None:
    """How the value of `store` differs from a tile that lies where it goes."""
    op = sources.get(store.value)
    if not isinstance(op, ops.Elementwise | ops.Reindex) or store.value.shape != store.window.shape:
        return None

    def is_in_place(value: Value) -> bool:
        source = sources.get(value)
        if isinstance(source, ops.Load):
            return source.buffer is store.buffer and source.window == store.window
        return source is store.buffer and store.window == Window.whole(value.shape)

    if not any(map(is_in_place, traverse.operands(op))) or not store.window.is_total or not injective(store.window):
        return None
    return next((change for change in changes(op, placement) if is_in_place(change.base)), None)


def changed_part(b: Builder, store: ops.Store, change: Change) -> tuple[Window, ops.Reindex]:
    """Where in the buffer to write, and the view of the value that goes there. Only scalars are emitted."""
    shape = store.window.shape
    positions = {axis: clamp(b, position, shape, axis) for axis, position in change.positions.items()}
    smaller = tuple(1 if axis in positions else n for axis, n in enumerate(shape))
    part = Window(smaller, tuple(positions.get(axis, x) for axis, x in enumerate(lanes(shape))))
    index = tuple(x for position in store.window.index if (x := through(position, part)) is not None)
    return Window(smaller, index, change.bounds), ops.Reindex(Value(smaller, store.value.dtype), store.value, part)
