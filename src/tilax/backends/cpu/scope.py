"""The tiles of one block while it is lowered: where each one is, and which are still needed.

A tile that is an expression is evaluated late, where it is read. So before anything overwrites a buffer, each live
tile that depends on that buffer is set aside in another.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from tilax.analysis.windows import clashing_axes, injective
from tilax.backends.cpu.demand import Demand
from tilax.backends.cpu.expand import Expander, Flat, Position, Source
from tilax.backends.cpu.isa import Isa
from tilax.backends.cpu.placement import Placement
from tilax.backends.cpu.statements import LoopNest, Region, Swap, accesses, bounded
from tilax.backends.cpu.updates import change_in_place, changed_part, changes
from tilax.ir import Affine, Block, Buffer, Builder, DType, Op, Shape, Value, Window, ops, traverse

_ROW_ELEMENTS = 16  # Rows are padded to this, which is whole vectors on every instruction set.
_LEAST_SWAPPED = 64  # A smaller tile is copied, and keeps an address that the C compiler knows.


class Scope(Builder):
    def __init__(
        self, block: Block, isa: Isa, placement: Placement, demand: Demand, sources: dict[Value, Source]
    ) -> None:
        super().__init__()
        self.isa = isa
        self.placement = placement
        self.demand = demand
        self.sources = sources
        self.hints: dict[Value, Buffer] = {}  # Where a tile will be wanted, so that it is best computed there.
        self.owned: set[Buffer] = set()  # The buffers that this block may reuse once their tile is dead.
        self._reads: dict[Value, frozenset[Buffer]] = {}
        self._uses = {op: (traverse.free_values if traverse.blocks(op) else traverse.operands)(op) for op in block.ops}
        self._last_use: dict[Value, Op | None] = {value: op for op, used in self._uses.items() for value in used}
        self._last_use.update(dict.fromkeys(block.yields))
        self.live = dict.fromkeys(value for value in self._last_use if value in sources)

    def nested(self, block: Block, homes: dict[Value, Buffer]) -> "Scope":
        return Scope(block, self.isa, self.placement, self.demand, self.sources | homes)

    def begin(self, op: Op) -> None:
        """Move to `op`. From here, `live` holds the tiles that are needed after it."""
        self.loc = op.loc
        for value in self._uses[op]:
            if self._last_use[value] is op:
                self.live.pop(value, None)

    def define(self, value: Value, source: Source) -> None:
        self.sources[value] = source
        if value in self._last_use:
            self.live[value] = None

    def compute(self, value: Value, op: Op) -> None:
        """Define `value` by storing the expression `op` now."""
        buffer = self.destination(value, [change.base for change in changes(op, self.placement)])
        self.sources[value] = op
        self.assign(buffer, value, value.shape)
        self._reads.pop(value, None)
        self.define(value, buffer)

    def temporary(self, shape: Shape, dtype: DType) -> Buffer:
        if len(shape) > 1 and shape[-1] >= _ROW_ELEMENTS // 2:
            row = -(-shape[-1] // _ROW_ELEMENTS) * _ROW_ELEMENTS
            if row * dtype.itemsize % 2048 == 0:  # Such rows would fall in the same few sets of a cache.
                row += 64 // dtype.itemsize
            shape = (*shape[:-1], row)
        buffer = self.allocate("tile", shape, dtype, zeroed=False)
        self.owned.add(buffer)
        return buffer

    def expander(self, shape: Shape, *, any_order: bool = False) -> Expander:
        return Expander(self.sources, shape, self.loc, any_order, self.placement.guards_of)

    def for_each(self, sizes: Sequence[int], body: Callable[[Position], None], at: Position = ()) -> None:
        """Emit `body` within loops over `sizes`."""
        if not sizes:
            body(at)
        elif sizes[0] == 1:
            self.for_each(sizes[1:], body, (*at, Affine()))
        else:
            self.loop(0, sizes[0], lambda counter: self.for_each(sizes[1:], body, (*at, Affine.of(counter))))

    def reads(self, value: Value) -> frozenset[Buffer]:
        """The buffers that evaluating `value` would read."""
        if not value.shape:
            return frozenset()
        if value not in self._reads:
            source = self.sources[value]
            if isinstance(source, Op):
                direct = [source.buffer] if isinstance(source, ops.Load) else []
                self._reads[value] = frozenset(direct).union(*map(self.reads, traverse.operands(source)))
            else:
                self._reads[value] = frozenset([source.buffer if isinstance(source, Flat) else source])
        return self._reads[value]

    def destination(
        self, result: Value, donors: Iterable[Value] = (), needed: Sequence[Value] = (), taken: Sequence[Buffer] = ()
    ) -> Buffer:
        """A buffer for `result` that no live or `needed` tile reads: its hint, a donor's, or else a new one."""
        candidates = [self.hints.get(result), *(self.sources[d] for d in donors if d.shape == result.shape)]
        for buffer in candidates:
            usable = isinstance(buffer, Buffer) and buffer in self.owned and buffer not in taken
            if usable and not any(buffer in self.reads(value) for value in (*self.live, *needed)):
                assert isinstance(buffer, Buffer)
                return buffer
        return self.temporary(result.shape, result.dtype)

    def materialize(self, value: Value) -> None:
        if value.shape and isinstance(self.sources[value], Op):
            self.move(value)

    def release(self, buffers: Collection[Buffer], needed: Iterable[Value] = ()) -> None:
        """Make the live and the `needed` tiles independent of `buffers`."""
        for value in (*self.live, *needed):
            if not self.reads(value).isdisjoint(buffers):
                self.move(value)

    def assign(self, buffer: Buffer, value: Value, shape: Shape) -> None:
        if not value.shape or value.shape != shape or self.sources[value] is not buffer:
            self.write(ops.Store(buffer, Window.whole(shape), value))

    def bring_home(self, value: Value, home: Buffer, settled: Sequence[Buffer]) -> None:
        """Leave a yielded tile in `home`, without touching the `settled` homes. One that is stored is not copied."""
        store = ops.Store(home, Window.whole(value.shape), value)
        is_worth_it = value.size >= _LEAST_SWAPPED
        is_update = change_in_place(store, self.sources, self.placement) is not None
        if is_worth_it and not is_update and home in self.reads(value) and self._storing(store)[1]:
            self.move(value)
        held = self.sources[value]
        is_alike = isinstance(held, Buffer) and (held.shape, held.dtype) == (home.shape, home.dtype)
        if is_worth_it and isinstance(held, Buffer) and is_alike and held in self.owned and held not in settled:
            self._swap(held, home)
        else:
            self.release([home])
            self.write(store)

    def _swap(self, first: Buffer, second: Buffer) -> None:
        self.emit(Swap(first, second))
        moved: dict[Source, Source] = {
            first: second,
            second: first,
            Flat(first): Flat(second),
            Flat(second): Flat(first),
        }
        self.sources.update({value: moved[source] for value, source in self.sources.items() if source in moved})
        self._reads.clear()

    def write(self, store: ops.Store) -> None:
        """Emit a nest for `store`. The caller has released its buffer."""
        if change := change_in_place(store, self.sources, self.placement):
            # The new part is often made from the tile itself, and is cheaper to set aside than the result.
            self.release([store.buffer], [x for x in traverse.operands(change.op) if x.size < store.value.size])
            window, part = changed_part(self, store, change)
            self.sources[part.result] = part
            store = replace(store, window=window, value=part.result)
        nest, clashes = self._storing(store)
        if clashes:
            self.release([store.buffer], traverse.operands(store))
            nest, _ = self._storing(store)
        self.emit(nest)

    def _storing(self, store: ops.Store) -> tuple[LoopNest, bool]:
        """The nest, and whether one of its points may read what another writes."""
        nest = self.expander(store.window.shape, any_order=injective(store.window))
        window = replace(nest.window(store.window), shape=nest.shape)
        nest.store(store.buffer, window, nest.element(store.value))
        finished, target = bounded(nest.finish(), window.guards), Region(store.buffer, window.index)
        read = [region for region, writes in accesses(finished) if region.buffer is store.buffer and not writes]
        return finished, any(region != target or clashing_axes(Window(nest.shape, target.index)) for region in read)

    def move(self, value: Value) -> None:
        """Store `value` in a new buffer."""
        buffer = self.temporary(value.shape, value.dtype)
        self.assign(buffer, value, value.shape)
        self.sources[value] = buffer
        self._reads.clear()
