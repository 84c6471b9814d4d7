"""Making every tile fit a limit: choosing the axes to strip-mine, and the tiles to spill.

    %s: [128, 4096] = dot %q, %kt            %m = for %j in 0 .. 32, %top = -inf
    %m = reduce 'max', %s, (1)         =>      %s: [128, 128] = dot %q, (128 columns of %kt)
                                               yield max %top, (reduce 'max', %s, (1))

A tile that is too large is never built. Each round follows an axis of such a tile to the reductions and effects that it
reaches, and makes loops of them. What cannot be computed again there is spilled first. Sound as `strip_mine` and
`spill_tiles` are.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tilax.analysis.axes import operand_parts, reduces
from tilax.analysis.dataflow import Dataflow
from tilax.ir import Block, Kernel, Op, Value, Window, dtypes, ops, traverse
from tilax.ir.remarks import remark
from tilax.passes.remove_dead_code import remove_dead_code
from tilax.tiling.axis_graph import AxisGraph, Dimension, tile_shape
from tilax.tiling.chunks import next_power_of_two, padded_size
from tilax.tiling.cut import cut
from tilax.tiling.dimensions import ProgramBody
from tilax.tiling.roots import Root
from tilax.tiling.spill_tiles import spill, spill_rigid_tiles

_LEAST_DOT_SIDE = 32
_USUAL_DEPTH = 64  # What a long contracted axis is likely to be cut to.
_SPILL_OPERANDS_OVER = 3  # Times their limit. Below that, going through memory costs more than it saves.
_MANY_ROOTS = 16
_LONGEST_CHAIN = 16
_PATIENCE = 6  # Rounds of planning that end in a spill, before the kernel is taken for a long chain.
_MINOR_TILE = 8  # A tile this many times smaller than the one being cut does not draw its other users in.


@dataclass(frozen=True, slots=True)
class Limits:
    tile: int  # Lanes of any tile, with each axis rounded up to a power of two.
    operand_bytes: int  # What an operand of a dot should take at most.
    chained: int | None = None  # Lanes of an operand that is made from another dot, such as attention's weights.


def fit_tiles(kernel: Kernel, limits: Limits) -> Kernel:
    rounds_of_spills = 0
    while True:
        kernel = remove_dead_code(spill_rigid_tiles(kernel, limits.tile))
        program = ProgramBody(kernel.body)
        flow = program.graph
        plans = list(_Fitter(flow, limits).plans())
        spills = {value for plan in plans for value in plan.spills} if plans else _left_over(flow, limits.tile)
        if not plans and not spills:
            return kernel
        if spills:
            rounds_of_spills += 1
            if rounds_of_spills == _PATIENCE:
                remark("budget", "A long chain of large values goes through memory every few steps.", kernel.loc)
                spills |= _between_sections(flow, limits.tile)
            kernel = spill(kernel, spills)
        else:
            looped = cut(program, {plan.dimension: plan.size for plan in plans}, into="loop")
            kernel = replace(kernel, body=Block(ops=tuple(looped)))


def made_from_dots(in_order: Iterable[Op]) -> dict[Value, set[ops.Dot]]:
    """For each value that pure ops make from the results of dots, the nearest of those dots."""
    found: dict[Value, set[ops.Dot]] = {}
    for op in in_order:
        if isinstance(op, ops.Dot):
            found[op.result] = {op}
        elif isinstance(op, ops.PURE) and (dots := {x for y in traverse.operands(op) for x in found.get(y, ())}):
            found[op.result] = dots
    return found


def _left_over(flow: Dataflow, tile: int) -> set[Value]:
    """Large operands of dots and reductions that no cut reaches, as when a scan runs along the contracted axis."""
    operands = (x for op in flow.position if isinstance(op, ops.Dot | ops.Reduce) for x in traverse.operands(op))
    return {x for x in operands if padded_size(x.shape) > tile and not isinstance(flow.definitions.get(x), ops.Load)}


def _between_sections(flow: Dataflow, tile: int) -> set[Value]:
    """Tiles to spill so that a long chain falls into short sections, which are then planned side by side.

    A round of planning sees back only as far as the first tile that it spills, so a chain would take a round a link.
    """
    depths: dict[Value, int] = {}
    crossing: set[Value] = set()
    for op in flow.position:
        sources = [value for value in traverse.operands(op) if value in depths]
        is_link = isinstance(op, ops.Dot | ops.Cumulative | ops.Reduce)
        if is_link or sources:
            depth = is_link + max((depths[value] for value in sources), default=0)
            depths.update(dict.fromkeys(traverse.results(op), depth))
            crossing.update(value for value in sources if depths[value] // _PATIENCE < depth // _PATIENCE)
    return {value for value in crossing if padded_size(value.shape) > tile}


@dataclass(frozen=True, slots=True)
class _LoopCut:
    dimension: Dimension
    size: int
    spills: set[Value]  # What must go to scratch first.

    @property
    def cost(self) -> tuple[int, int, int]:
        """To minimise in this order: the lanes spilled, the misses, and the dots' operands that each chunk rereads."""
        dots = ((op, axis) for op, axis in self.dimension.axes if isinstance(op, ops.Dot))
        uncut = sum(value.size for dot in dots for value, n in (operand_parts(*dot) or [])[:2] if n is None)
        chunks = -(-self.dimension.extent // self.size)
        return sum(value.size for value in self.spills), self.dimension.misses, chunks * uncut


class _Fitter:
    def __init__(self, flow: AxisGraph, limits: Limits) -> None:
        self.flow = flow
        self.limits = limits
        self.products = made_from_dots(flow.position) if limits.chained else {}

    def plans(self) -> Iterator[_LoopCut]:
        """Cuts that do not meet each other. Later ops choose first, since their cuts change what they use."""
        places: set[Op] = set()
        taken: set[Op] = set()
        for op in reversed(self.flow.position):
            large = (value for value in traverse.results(op) if padded_size(value.shape) > self.limits.tile)
            if any(user in taken for value in large for user in self.flow.users[value]):
                taken.add(op)
            plan = None if op in taken else self.fit_tile(op) or self.fit_operands(op)
            if plan and places.isdisjoint(root.place for root in plan.dimension.roots):
                places.update(root.place for root in plan.dimension.roots)
                taken.update(op for op, _ in plan.dimension.axes)
                taken.update(step for root in plan.dimension.roots for step, _ in root.slice.steps)
                yield plan

    def fit_tile(self, op: Op) -> _LoopCut | None:
        shape = tile_shape(op)
        if padded_size(shape) <= self.limits.tile:
            return None
        plans = filter(None, (self.plan(op, axis, padded_size(shape)) for axis, n in enumerate(shape) if n > 1))
        return min(plans, key=lambda plan: plan.cost, default=None)

    def fit_operands(self, op: Op) -> _LoopCut | None:
        if not isinstance(op, ops.Dot) or op.lhs.shape[-1] <= _LEAST_DOT_SIDE:
            return None
        largest = max(op.lhs, op.rhs, key=lambda value: padded_size(value.shape) / self.operand_limit(value))
        excess = padded_size(largest.shape) / self.operand_limit(largest)
        plan = self.plan(op, len(op.result.shape), padded_size(largest.shape)) if excess > 1 else None
        return plan if plan and (excess > _SPILL_OPERANDS_OVER or not plan.spills) else None

    def operand_limit(self, value: Value) -> int:
        limit = self.limits.operand_bytes * 8 // max(8, dtypes.bits(value.dtype))
        return min(limit, self.limits.chained) if self.limits.chained and value in self.products else limit

    def plan(self, first: Op, axis: int, lanes: int) -> _LoopCut | None:
        least_tile = min(lanes, self.limits.tile) / _MINOR_TILE
        dimension = self.flow.dimension_through({first: axis}, least_tile, self.limits.tile)
        if checkpoints := self.checkpoints(dimension):
            return _LoopCut(replace(dimension, roots=()), dimension.extent, checkpoints)
        # When two reductions meet in one op, only one can take it in. The other waits for the next round.
        by_place = {root.place: root for root in dimension.roots}
        roots = tuple(root for root in by_place.values() if not self.is_stuck(root))
        spills = {value for root in roots for value in root.slice.blocked}
        useful = spills or any(first is root.op or (first, axis) in root.slice.steps for root in roots)
        return _LoopCut(replace(dimension, roots=roots), self.chunk_size(dimension), spills) if useful else None

    def checkpoints(self, dimension: Dimension) -> set[Value]:
        """Tiles to store along a long chain with many roots, each of which would compute it from its start."""
        if len(dimension.roots) <= _MANY_ROOTS:
            return set()
        links = {op for op, _ in dimension.axes} - {root.op for root in dimension.roots}
        depths: dict[Value, int] = {}
        chosen = set()
        for op in sorted(links, key=self.flow.position.__getitem__):
            depth = 1 + max((depths.get(value, 0) for value in traverse.operands(op)), default=0)
            for result in traverse.results(op):
                if depth >= _LONGEST_CHAIN and not all(isinstance(user, ops.Store) for user in self.flow.users[result]):
                    chosen.add(result)
                else:
                    depths[result] = depth
        return chosen

    def is_stuck(self, root: Root) -> bool:
        """Whether it stores a tile that cannot be cut this way, so that spilling the tile would lead back here."""
        op = root.op
        if not (isinstance(op, ops.Store) and op.value in root.slice.blocked and self.flow.users[op.value] == [op]):
            return False
        source = self.flow.definitions.get(op.value)
        if source is None or (isinstance(source, ops.Load) and not source.volatile):
            return False
        return op.window == Window.whole(op.value.shape) and self.flow.block[source] is self.flow.block[op]

    def chunk_size(self, dimension: Dimension) -> int:
        """The largest power of two at which all that the dimension passes through fits."""
        extent = next_power_of_two(dimension.extent)
        size, least = extent // 2, 1
        for op, axis in dimension.axes:
            if isinstance(op, ops.Dot):
                least = max(least, _LEAST_DOT_SIDE if axis >= len(op.result.shape) - 2 else 1)
                depth = next_power_of_two(op.lhs.shape[-1])
                shrinks = 1 if reduces(op, axis) else max(1, depth // _USUAL_DEPTH)
                for value, n in (operand_parts(op, axis) or [])[:2]:
                    if n is not None:
                        size = min(size, self.operand_limit(value) * shrinks * extent // padded_size(value.shape))
            if not reduces(op, axis) and not self.only_feeds_dots(op):
                size = min(size, self.limits.tile * extent // padded_size(tile_shape(op)))
        return max(size, min(least, extent // 2))

    def only_feeds_dots(self, op: Op) -> bool:
        """Whether the op makes an operand for dots, whose contracted axis can be cut later."""
        users = [user for result in traverse.results(op) for user in self.flow.users[result]]
        if isinstance(op, ops.Dot) or not users:
            return False
        return all(
            (isinstance(user, ops.Dot) and user.acc not in traverse.results(op))
            or (
                isinstance(user, ops.Reindex | ops.Elementwise)
                and len(traverse.operands(user)) == 1
                and self.only_feeds_dots(user)
            )
            for user in users
        )
