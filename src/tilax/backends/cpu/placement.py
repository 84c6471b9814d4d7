"""Producer fusion: a tile that is not chosen to be stored is computed inside the loops of whatever reads it.

Any choice is sound. `Scope` stores an expression after all if its memory is about to change.
"""

import math
from collections import defaultdict

from tilax.analysis.effects import effects
from tilax.ir import Block, Op, Value, dtypes, ops, traverse

_CHEAP = 4  # Up to this cost, computing a tile again beats storing and loading it.
_DEEPEST = 64  # The longest chain of ops in one expression.
_FAST = frozenset("add sub mul neg abs max min eq ne lt le and or xor not shl shr sar select convert bitcast".split())  # noqa: SIM905


def is_expression(op: Op) -> bool:
    """Whether any one element of the result can be computed alone."""
    if isinstance(op, ops.Load):
        return not op.volatile
    return isinstance(op, ops.Index | ops.Elementwise | ops.Reindex)


class Placement:
    def __init__(self, body: Block) -> None:
        self.stored: set[Value] = set()
        self.read_by_lanes: set[Value] = set()  # Those that more than dots read. Dots suit any layout.
        self.masked: set[Value] = set()  # Those computed from a select, so that whole stretches may be zero.
        # What this program or another writes.
        self.changing = effects(body.ops).writes | {x.source for x in traverse.walk(body) if isinstance(x, ops.Attach)}
        self._costs: dict[Value, int] = {}
        # Who evaluates each tile. Only whether there are several matters, so no set grows past two.
        self._readers: dict[Value, set[object]] = defaultdict(set)
        self._depths: dict[Value, int] = defaultdict(int)
        self._read_in_loop: set[Value] = set()
        for op in traverse.walk(body):
            if is_expression(op):
                self._costs[traverse.results(op)[0]] = _own_cost(op) + sum(map(self._cost, set(traverse.operands(op))))
            if isinstance(op, ops.Elementwise):
                tiles = [value for value in op.operands if value.shape == op.result.shape]
                if (op.function == "select" and op.operands[0].shape) or not self.masked.isdisjoint(tiles):
                    self.masked.add(op.result)
        self._place(body)

    def is_cheap(self, value: Value) -> bool:
        return self._cost(value) <= _CHEAP

    def _cost(self, value: Value) -> int:
        return min(self._costs.get(value, 1), _CHEAP + 1) if value.shape else 0

    def _place(self, block: Block) -> None:
        for slot, value in enumerate(block.yields):
            self._read(value, {(block, slot)})
        self.read_by_lanes.update(block.yields)
        for op in reversed(block.ops):
            for inner in traverse.blocks(op):
                self._place(inner)
            if isinstance(op, ops.For | ops.While):
                self._read_in_loop.update(traverse.free_values(op.body))
            if isinstance(op, ops.Dot):
                self.read_by_lanes.update([op.acc] if op.acc else [])
            elif not isinstance(op, ops.Elementwise) or op.function != "convert" or op.result in self.read_by_lanes:
                self.read_by_lanes.update(traverse.operands(op))
            if is_expression(op) and traverse.results(op)[0].shape:
                self._place_expression(op)
            elif isinstance(op, ops.Store) and op.value.size < math.prod(op.window.shape):
                for value in traverse.operands(op):
                    self._read(value, {op, None})
            else:
                for slot, value in enumerate(traverse.operands(op)):
                    self._read(value, {(op, slot)})

    def _place_expression(self, op: Op) -> None:
        (result,) = traverse.results(op)
        readers, depth = self._readers[result], self._depths[result] + 1
        repeated = len(readers) > 1 and not self.is_cheap(result)
        looped = result in self._read_in_loop and self._cost(result) > 1
        if isinstance(op, ops.Reindex) and depth <= _DEEPEST:
            # A view costs nothing, so its source is what may be worth storing.
            readers = {(op, reader) for reader in readers}
            if looped:
                self._read_in_loop.add(op.source)
        elif repeated or looped or depth > _DEEPEST:
            self.stored.add(result)
            readers, depth = {op}, 0
        for value in traverse.operands(op):
            self._read(value, {op, None} if value.size < result.size else readers, depth)

    def _read(self, value: Value, readers: set[object], depth: int = 0) -> None:
        if len(self._readers[value]) < 2:
            self._readers[value] |= readers
        self._depths[value] = max(self._depths[value], depth)


def _own_cost(op: Op) -> int:
    match op:
        case ops.Elementwise(function="convert") if dtypes.is_float(op.operands[0].dtype):
            return 1 if dtypes.bits(op.result.dtype) >= 32 and dtypes.is_float(op.result.dtype) else _CHEAP
        case ops.Elementwise():
            return 1 if op.function in _FAST else _CHEAP + 1
        case ops.Load() | ops.Reindex():
            indices = (value for expression in op.window.index for value in expression.values)
            gathers = any(value.shape and value.shape[-1] > 1 for value in indices)
            return isinstance(op, ops.Load) + (not op.window.is_total) + _CHEAP * gathers
    return 0
