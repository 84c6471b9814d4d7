"""Producer fusion: a tile that is not chosen to be stored is computed inside the loops of whatever reads it.

Any choice is sound. `Scope` stores an expression after all if its memory is about to change.
"""

import math
from collections import defaultdict

from tilax.analysis.effects import effects, facts_of
from tilax.analysis.facts import Facts
from tilax.analysis.inequalities import tightened
from tilax.analysis.windows import window_values
from tilax.backends.cpu.strides import SHORT_STRIDE, SHORTEST_RUN, Strides, integer_constants, is_vector
from tilax.ir import Affine, Block, Op, Value, dtypes, linearize, ops, traverse

_CHEAP = 4  # Up to this cost, computing a tile again beats storing and loading it.
_DEEPEST = 64  # The longest chain of ops in one expression.
_MAIN_SHARE = 6  # A concatenation is an expression if all but one part in this many is one piece.
_EDGE_LANES = 16  # What a boundary within a row costs: a whole vector runs under masks.
_FEW_TERMS = 4  # A reduction of no more is written out, in the order of its terms.
_FAST = frozenset("add sub mul neg abs max min eq ne lt le and or xor not shl shr sar select convert bitcast".split())  # noqa: SIM905


def is_expression(op: Op) -> bool:
    """Whether any one element of the result can be computed alone."""
    if isinstance(op, ops.Load):
        return not op.volatile
    if isinstance(op, ops.Concatenate):
        return _is_mostly_one_piece(op) or _is_two_long_halves(op)
    if isinstance(op, ops.Reduce):
        return op.source.size <= _FEW_TERMS * op.result.size
    return isinstance(op, ops.Index | ops.Elementwise | ops.Reindex)


def _is_mostly_one_piece(op: ops.Concatenate) -> bool:
    """As a roll or a halo is. The lanes of the other pieces are read under masks, so they must be few."""
    length, is_along_vectors = op.result.shape[op.axis], all(n == 1 for n in op.result.shape[op.axis + 1 :])
    others = length - max(x.shape[op.axis] for x in op.operands)
    return len(op.operands) <= 3 and (others + _EDGE_LANES * is_along_vectors) * _MAIN_SHARE <= length


def _is_two_long_halves(op: ops.Concatenate) -> bool:
    """Each then has a vector loop of its own."""
    lengths = [x.shape[-1] for x in op.operands]
    is_along_vectors = op.axis == len(op.result.shape) - 1 and len(lengths) == 2
    return is_along_vectors and all(n >= 2 * _EDGE_LANES and n % max(_EDGE_LANES, 1) == 0 for n in lengths)


class Placement:
    def __init__(self, body: Block) -> None:
        self._body = body
        self.stored: set[Value] = set()
        self.read_by_lanes: set[Value] = set()  # Those that more than dots read. Dots suit any layout.
        self.masked: set[Value] = set()  # Those computed from a select, so that whole stretches may be zero.
        # What this program or another writes.
        self.changing = effects(body.ops).writes | {x.source for x in traverse.walk(body) if isinstance(x, ops.Attach)}
        self._costs: dict[Value, int] = {}
        self._sizes: dict[Value, int] = {}  # The same, without the smaller tiles that are stretched over it.
        # Who evaluates each tile. Only whether there are several matters, so no set grows past two.
        self._readers: dict[Value, set[object]] = defaultdict(set)
        self._depths: dict[Value, int] = defaultdict(int)
        self._read_in_loop: set[Value] = set()
        self._stretched: set[Value] = set()
        self._gathered: set[Value] = set()  # Unless these are stored, each load in them is a gather.
        everything = list(traverse.walk(body))
        self._strides = Strides(integer_constants(everything))
        for op in everything:
            self._strides.learn(op)
        self._linear = self._linear_indices(everything)
        for op in everything:
            if is_expression(op):
                self._price(op)
            if isinstance(op, ops.Elementwise):
                tiles = [value for value in op.operands if value.shape == op.result.shape]
                if (op.function == "select" and op.operands[0].shape) or not self.masked.isdisjoint(tiles):
                    self.masked.add(op.result)
        self._place(body)

    def is_cheap(self, value: Value) -> bool:
        return self._cost(value) <= _CHEAP

    def is_light(self, value: Value) -> bool:
        """Whether several copies of its code would cost the C compiler little."""
        return self._sizes.get(value, 1) <= _CHEAP

    def needs_stored_source(self, op: ops.Reindex) -> bool:
        """Under guards, such as those of padding, each load of an expression would be masked."""
        return op.window.mask is not None or (bool(op.window.guards) and self._cost(op.source) > 2)

    def guards_of(self, condition: Value) -> list[Affine]:
        """The guards that all hold just where `condition` does, or none if there is more to it."""
        guards, others = self.facts.conjuncts(condition)
        return [] if others else list(map(tightened, guards))

    @property
    def facts(self) -> Facts:
        return facts_of(self._body)

    def _cost(self, value: Value) -> int:
        return min(self._costs.get(value, 1), _CHEAP + 1) if value.shape and value not in self._linear else 0

    def _price(self, op: Op) -> None:
        (result,), operands, own = traverse.results(op), set(traverse.operands(op)), self._own_cost(op)
        if result not in self._linear:
            combine = max if isinstance(op, ops.Concatenate) else sum  # A lane reads one piece.
            self._costs[result] = own + combine(map(self._cost, operands))
            parts = (self._sizes.get(value, 1) for value in operands if value.size == result.size)
            self._sizes[result] = min(own + sum(parts), _CHEAP + 1)

    def _linear_indices(self, everything: list[Op]) -> set[Value]:
        """The tiles that make up indices which are linear in runs. They cost nothing, unless they are stored."""
        found: set[Value] = set()
        for op in reversed(everything):
            if isinstance(op, ops.Access | ops.Reindex) and (used := window_values(op.window)):
                found.update(filter(self._is_linear, used))
            if isinstance(op, ops.Assert) or not found.isdisjoint(traverse.results(op)):
                found.update(filter(self._is_linear, traverse.operands(op)))
        return found

    def _is_linear(self, value: Value) -> bool:
        is_regular = self._strides.of(value) is not None or value in self._strides.clustered
        return is_regular and is_vector(value) and value.shape[-1] >= SHORTEST_RUN

    def _own_cost(self, op: Op) -> int:
        match op:
            case ops.Elementwise(function="convert") if dtypes.is_float(op.operands[0].dtype):
                return 1 if dtypes.bits(op.result.dtype) >= 32 and dtypes.is_float(op.result.dtype) else _CHEAP
            case ops.Elementwise():
                return 1 if op.function in _FAST else _CHEAP + 1
            case ops.Reduce():
                return _CHEAP + 1
            case ops.Concatenate():
                return 2  # The code of each piece is there, so a chain of them must be cut.
            case ops.Load() | ops.Reindex():
                return isinstance(op, ops.Load) + (not op.window.is_total) + _CHEAP * self._looks_up(op)
        return 0

    def _looks_up(self, op: ops.Load | ops.Reindex) -> bool:
        indices = (value for expression in op.window.index for value in expression.values)
        return any(is_vector(value) and value not in self._linear for value in indices)

    def _is_apart(self, op: Op, furthest: int) -> bool:
        """Whether it gathers, or takes lanes more than `furthest` apart. A dot reads strides in its own way."""
        if not isinstance(op, ops.Load | ops.Reindex) or not is_vector(op.result) or op.result in self._linear:
            return False
        source = op.buffer if isinstance(op, ops.Load) else op.source
        stride = self._strides.of_sum(linearize(op.window.index, source.shape), len(op.result.shape))
        return self._looks_up(op) or ((stride is None or abs(stride) > furthest) and op.result in self.read_by_lanes)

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
        is_often_read = result in self._read_in_loop or result in self._stretched
        regathers = (is_often_read or len(readers) > 1) and self._is_apart(op, 1 if is_often_read else SHORT_STRIDE)
        repeated = len(readers) > 1 and not self.is_cheap(result)
        looped = result in self._read_in_loop and self._cost(result) > 1
        if isinstance(op, ops.Reindex) and depth <= _DEEPEST and not regathers:
            # A view costs nothing, so its source is what may be worth storing.
            readers = {(op, reader) for reader in readers}
            if looped:
                self._read_in_loop.add(op.source)
        elif repeated or looped or depth > _DEEPEST or regathers or result in self._gathered:
            self.stored.add(result)
            readers, depth = {op}, 0
        if isinstance(op, ops.Reindex) and self._looks_up(op) and op.source.size <= _CHEAP * result.size:
            self._gathered.update([op.source] if self._cost(op.source) > 1 else [])
        for value in traverse.operands(op):
            is_stretched = value.size < result.size and not isinstance(op, ops.Concatenate)
            if is_stretched or (result in self._stretched and result not in self.stored):
                self._stretched.add(value)
            if is_stretched and is_vector(value) and dtypes.is_float(value.dtype):
                self._read_in_loop.add(value)  # Each row would compute these vectors again.
            self._read(value, {op, None} if is_stretched else readers, depth)

    def _read(self, value: Value, readers: set[object], depth: int = 0) -> None:
        if len(self._readers[value]) < 2:
            self._readers[value] |= readers
        self._depths[value] = max(self._depths[value], depth)
