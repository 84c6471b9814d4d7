"""Closure conversion for parallel loops: no tile flows into one, since its iterations may run on other cores.

    %t = exp (load @x)                      parallel for ...
    parallel for ...                =>        %t = exp (load @x)
      ... %t ...                              ... %t ...

A tile is rematerialised if a few cheap ops make it from scalars and read-only operands, which is always sound.
Any other is stored to scratch before the nest, and loaded within it.
"""

from dataclasses import replace

from tilax.analysis.effects import is_parallel
from tilax.analysis.rematerialise import backward_slice, is_cheap
from tilax.ir import Block, Builder, Kernel, Op, Window, ops, traverse
from tilax.ir.rewrite import rewrite

_REMADE = 64  # The most ops that are repeated in each program to make one tile.


def confine_tiles(kernel: Kernel) -> Kernel:
    read_only = kernel.read_only
    cheap: list[Op] = []  # The ops so far that make tiles and may be repeated.

    def rule(b: Builder, op: Op) -> Op | None:
        if is_cheap(op, read_only) and any(value.shape for value in traverse.results(op)):
            cheap.append(op)
        prefix: list[Op] = []
        for tile in [value for value in traverse.free_values(op) if value.shape] if is_parallel(op) else ():
            steps = backward_slice(cheap, [tile])
            if len(steps) > _REMADE or any(x.shape for x in traverse.free_values(Block((), tuple(steps), (tile,)))):
                buffer = b.allocate("shared", tile.shape, tile.dtype, zeroed=False)
                b.store(buffer, None, tile)
                steps = [ops.Load(tile, buffer, Window.whole(tile.shape), loc=op.loc)]
            prefix += steps
        return _with_prefix(op, tuple(dict.fromkeys(prefix))) if prefix else None

    return rewrite(kernel, rule, enters=lambda op: not is_parallel(op))


def _with_prefix(loop: Op, prefix: tuple[Op, ...]) -> Op:
    def extend(body: Block) -> Block:
        if body.ops and is_parallel(body.ops[0]):
            return replace(body, ops=(_with_prefix(body.ops[0], prefix),))
        return traverse.clone(replace(body, ops=(*prefix, *body.ops)))

    return traverse.map_blocks(loop, extend)
