"""Keeping tiles from flowing into parallel loops, whose iterations may run where those tiles are not."""

from __future__ import annotations

from dataclasses import replace

from tilax.ir import Block, Kernel, Op, Order, Value, Window, ops, traverse
from tilax.passes.rewriter import Rewriter

_REMADE = 64  # The most ops that are repeated in each program to make one tile.


def confine_tiles(kernel: Kernel) -> Kernel:
    """Make each tile that a parallel nest uses again inside it, or else hand it over in scratch."""
    return _Confiner(kernel).run(kernel)


class _Confiner(Rewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._read_only = set(kernel.inputs) - set(kernel.outputs)

    def rewrite(self, op: Op) -> None:
        if not _is_parallel(op) or (self.around and _is_parallel(self.around[-1][0])):
            return self.emit(op)
        prefix: dict[Value, Op] = {}
        for tile in [value for value in traverse.free_values(op) if value.shape]:
            self.changed = True
            recipe: dict[Value, Op] = {}
            if not self._remake(tile, recipe, _REMADE):
                buffer = self.allocate("shared", tile.shape, tile.dtype, zeroed=False)
                self.store(buffer, None, tile)
                recipe = {tile: ops.Load(tile, buffer, Window.whole(tile.shape), loc=op.loc)}
            prefix = prefix | {value: step for value, step in recipe.items() if value not in prefix}
        return self.emit(_with_prefix(op, tuple(prefix.values())) if prefix else op)

    def _remake(self, tile: Value, recipe: dict[Value, Op], depth: int) -> bool:
        if tile in recipe:
            return True
        op = self.facts.definitions.get(tile)
        is_cheap = isinstance(op, ops.PURE) and not isinstance(op, ops.Dot)
        is_input = isinstance(op, ops.Load) and op.buffer in self._read_only and not op.volatile
        if op is None or not (is_cheap or is_input) or len(recipe) >= depth:
            return False
        if not all(self._remake(value, recipe, depth - 1) for value in traverse.operands(op) if value.shape):
            return False
        recipe[tile] = op
        return True


def _is_parallel(op: Op) -> bool:
    return isinstance(op, ops.For) and op.order is Order.PARALLEL


def _with_prefix(loop: Op, prefix: tuple[Op, ...]) -> Op:
    def extend(body: Block) -> Block:
        if body.ops and _is_parallel(body.ops[0]):
            return replace(body, ops=(_with_prefix(body.ops[0], prefix),))
        return traverse.clone(replace(body, ops=(*prefix, *body.ops)))

    return traverse.map_blocks(loop, extend)
