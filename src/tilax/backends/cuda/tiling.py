"""The tiler's policy for a GPU: tile sizes, warps and pipeline stages.

Dimensions are cut into programs until what a program holds fits in registers and there are programs for every SM.
Where that would leave too few, reductions are cut into partials first. What is still too large is cut into loops.
The tiles that remain then settle the warps and the stages.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilax.analysis.axes import space
from tilax.analysis.effects import holds_parallel_loop, is_parallel
from tilax.backends.choices import DEFAULTS, Choices
from tilax.backends.cuda.device import Device
from tilax.backends.cuda.epilogues import halve_epilogues
from tilax.backends.cuda.exponents import fold_exponents
from tilax.backends.cuda.repeats import load_repeats
from tilax.ir import Block, Kernel, Op, Value, dtypes, ops, to_text, traverse, verify
from tilax.passes.manager import PassManager
from tilax.passes.simplify import simplify
from tilax.passes.target import Target
from tilax.tiling.axis_graph import Cuts, Dimension
from tilax.tiling.chunks import next_power_of_two, padded_size
from tilax.tiling.cut import split_programs
from tilax.tiling.dimensions import ProgramBody
from tilax.tiling.fit_tiles import Limits, fit_tiles, made_from_dots
from tilax.tiling.join_tiles import join_tiles
from tilax.tiling.merge_loops import merge_loops
from tilax.tiling.order_programs import order_programs
from tilax.tiling.outline_programs import outline_programs
from tilax.tiling.share_reductions import Sharing, share_reductions
from tilax.tiling.skip_masked_tiles import skip_masked_tiles
from tilax.tiling.transpose_dots import dots_in, transpose_dots

_KIB = 1024
_WARP = 32
_DOT_SIDE = 64  # The rows of a warp group's matrix instruction. Programs are not cut below this to fill the device.
_LEAST_DOT_SIDE = 16
_LOOPED_SIDE = 128  # What a dot's axis that no program can share out comes to, once it is cut into a loop.
_ROW = 128  # Consecutive elements that keep a warp's accesses wide.
_STREAMING_TILE = 4096  # Lanes for a program with no dot: small, so that many are resident and hide each other's loads.
_LEAST_PART = 2**17  # The work that repays a part of a reduction.
_PARTS_IN_A_LAUNCH = 8  # One SM does the work of about so many in the time that a launch takes.
_MOST_STAGES = 4
_SHRINKS = (1, 2, 4, 16)
_CHAINED_DEPTHS = (64, 32)
_REGISTERS = 64 * _KIB  # Of an SM, in words.
_MOST_PADDING = 1 / 8  # Of a dimension, in its last chunk.


@dataclass(frozen=True, slots=True)
class TiledKernel:
    kernel: Kernel
    num_warps: int
    num_stages: int


def tilings(kernel: Kernel, target: Target, device: Device, choices: Choices = DEFAULTS) -> Iterator[TiledKernel]:
    """Ways to run an optimised kernel, best first. Each later one needs fewer registers or less shared memory."""
    seen = set()
    has_dot = bool(dots_in(kernel))
    for shrink, limits in _limits(kernel, device, has_dot, choices.tile_shrink):
        manager = PassManager("tiling", kernel)
        if manager.run(join_tiles):
            manager.run(simplify, target)
        manager.run(split_k, device, limits.tile)
        manager.run(split_programs, partial(_choose_cuts, device=device, lanes=limits.tile))
        manager.run(simplify, target)
        manager.run(load_repeats)
        manager.run(fit_tiles, limits)
        manager.run(simplify, target)
        manager.run(merge_loops)
        if shrink != _SHRINKS[-1] and _live_products(manager.result.body) >= _REGISTERS:
            continue
        manager.run(transpose_dots)
        manager.run(fold_exponents)
        manager.run(order_programs, device.sms)
        manager.run(simplify, target)
        cut = manager.result
        # After a failure, more warps share the registers out, and fewer stages leave shared memory.
        warps = choices.num_warps or (_warps(cut, has_dot) if shrink == choices.tile_shrink else _most_warps(cut))
        stages = max(1, (choices.num_stages or _stages(cut, device)) - shrink // choices.tile_shrink // 4)
        for form in _forms(manager, limits.tile if has_dot and shrink == 1 else None, target):
            if (key := (to_text(form), warps, stages)) not in seen:
                seen.add(key)
                verify(form)
                yield TiledKernel(form, warps, stages)


def split_k(kernel: Kernel, device: Device, lanes: int) -> Kernel:
    """Share the reductions of programs that would leave most SMs idle. A later launch adds up the parts."""

    def available(program: ProgramBody) -> int:
        return program.count_after(_choose_cuts(program, device, lanes))

    overhead = _PARTS_IN_A_LAUNCH * _LEAST_PART
    policy = Sharing(available, device.sms // 3, 2 * device.sms, _LEAST_PART, as_tile=True, overhead=overhead)
    outlined = outline_programs(kernel, policy)
    shared = share_reductions(outlined, policy)
    # Within a loop or a branch, the new nests might all be left to one program.
    are_launches = all(is_parallel(op) or not holds_parallel_loop(op) for op in shared.body.ops)
    return shared if shared is not outlined and are_launches else kernel


def _limits(kernel: Kernel, device: Device, has_dot: bool, first: int) -> Iterator[tuple[int, Limits]]:
    """Limits on tiles, largest first, each with the factor by which it is smaller than the device allows."""
    operand_bytes = next_power_of_two(device.shared_bytes // 6) // 2  # Three stages of two operands fit.
    for shrink in _SHRINKS[_SHRINKS.index(first) :]:
        limits = Limits(
            tile=(device.accumulator if has_dot else 4 * _STREAMING_TILE) // shrink,
            operand_bytes=max(operand_bytes // shrink, 4 * _KIB),
        )
        yield shrink, limits
        if shrink == 2 and _chained_dots(kernel):  # Take fewer keys a step, before fewer rows than `wgmma` needs.
            yield from ((shrink, replace(limits, chained=_DOT_SIDE * depth)) for depth in _CHAINED_DEPTHS)


def _forms(manager: PassManager[Kernel], accumulator: int | None, target: Target) -> Iterator[Kernel]:
    """The same tiles, in forms that need fewer and fewer registers."""
    skipping = PassManager("masked tiles", manager.result)
    if skipping.run(skip_masked_tiles, target):
        skipping.run(simplify, target)
        yield skipping.result
    yield manager.result
    if accumulator:  # One that fills the registers is worth keeping, even if it must be finished in halves.
        manager.run(halve_epilogues, accumulator)
        manager.run(simplify, target)
        yield manager.result


def _choose_cuts(program: ProgramBody, device: Device, lanes: int) -> Cuts:
    has_dot = any(isinstance(op, ops.Dot) for op in program.costs)
    goal = lanes if has_dot else min(lanes, _STREAMING_TILE)
    footprint = partial(_footprint, program)
    cuts: Cuts = {}
    for side, row in ((_DOT_SIDE, _ROW), (_LEAST_DOT_SIDE, _WARP)):
        cuts = program.shrink(cuts, partial(_halve, side=side, row=row), footprint, goal)
        goal = lanes
    is_long = any(isinstance(op, ops.For | ops.While) for op in program.costs)  # Then even a row repays a program.
    least = _ROW if is_long else _STREAMING_TILE // 4

    def is_done(cuts: Cuts) -> bool:
        """Stop short of the last few SMs, which would cost a second wave."""
        return 4 * program.count_after(cuts) >= 3 * device.sms or footprint(cuts) <= least

    return program.refine_until(cuts, partial(_halve, side=_DOT_SIDE, row=_ROW), is_done)


def _halve(dimension: Dimension, size: int, side: int, row: int) -> int:
    least = side if dimension.spans_dot else row if dimension.is_contiguous else 1
    finer = max(next_power_of_two(size) // 2, least)
    while finer > least and -dimension.extent % finer > dimension.extent * _MOST_PADDING:
        finer //= 2
    return min(size, finer)


def _footprint(program: ProgramBody, cuts: Cuts) -> int:
    """The lanes that a program keeps in registers: its accumulators, or with no dot its largest tile."""
    everything = list(program.costs)

    def lanes(value: Value) -> int:
        return padded_size(program.shape(value, cuts))

    def result_lanes(dot: ops.Dot) -> int:
        shape = program.shape(dot.result, cuts)
        shared = {axis for dimension in program.dimensions for axis in dimension.versions.get(dot, ())}
        return padded_size(tuple(n if axis in shared else min(n, _LOOPED_SIDE) for axis, n in enumerate(shape)))

    if not any(isinstance(op, ops.Dot) for op in everything):
        return max((padded_size(program.shape(op, cuts)) for op in everything), default=1)
    held = [1]
    for block in (program.body, *(block for op in everything for block in traverse.blocks(op))):
        dots = [op for op in block.ops if isinstance(op, ops.Dot)]
        continued = {dot.acc for dot in dots}
        held.append(sum(sorted(result_lanes(dot) for dot in dots if dot.result not in continued)[-2:]))
        held.append(sum(lanes(value) for value in block.params if math.prod(sorted(value.shape)[:-1]) > 1))
    return max(held)


def _live_products(body: Block) -> int:
    """The most words of dots' results, and of what is made from them, that one block needs just after a dot.

    They cannot wait in shared memory, so a tiling in which they fill the registers is not worth compiling.
    """
    products: set[Value] = set()
    blocks = [body]
    for op in traverse.walk(body):
        blocks += traverse.blocks(op)
        if isinstance(op, ops.Dot):
            products.update(filter(None, (op.result, op.acc)))
        elif isinstance(op, ops.Elementwise) and not products.isdisjoint(op.operands):
            products.add(op.result)
    most = 0
    for block in blocks:
        live = products.intersection(block.yields)
        for op in reversed(block.ops):
            if isinstance(op, ops.Dot):
                most = max(most, sum(map(_bytes, live)) // 4)
            live.difference_update(traverse.results(op))
            live.update(products.intersection(traverse.operands(op)))
    return most


def _warps(kernel: Kernel, has_dot: bool) -> int:
    everything = list(traverse.walk(kernel.body))
    if has_dot:
        largest = max((padded_size(op.result.shape) for op in everything if isinstance(op, ops.Dot)), default=1)
        others = (padded_size(space(op)) for op in everything if isinstance(op, ops.Reduce | ops.Store))
        return _most_warps(kernel) if max((largest, *others)) >= 128 * 128 else 4
    largest = max((padded_size(space(op)) for op in everything), default=1)
    return min(16, max(1, largest // (_WARP * 32), min(4, largest // _WARP)))


def _most_warps(kernel: Kernel) -> int:
    """Triton gives whole rows of a chain of dots to each warp. Warps beyond the rows would repeat the others' work.

    A chain with fewer rows than a warp group's is shared out by columns.
    """
    return 4 if any(next_power_of_two(dot.result.shape[-2]) == _DOT_SIDE for dot in _chained_dots(kernel)) else 8


def _chained_dots(kernel: Kernel) -> set[ops.Dot]:
    """The dots that make an operand of another, and those others."""
    sources, found = made_from_dots(traverse.walk(kernel.body)), set[ops.Dot]()
    for dot in dots_in(kernel):
        if earlier := [*sources.get(dot.lhs, ()), *sources.get(dot.rhs, ())]:
            found.update(earlier, [dot])
    return found


def _stages(kernel: Kernel, device: Device) -> int:
    """As many copies of what a loop loads for its dots as fit beside the operands that stay."""
    definitions = traverse.definitions(kernel.body)
    stages = []
    for loop in traverse.walk(kernel.body):
        if isinstance(loop, ops.For) and not is_parallel(loop):
            dots = [op for op in loop.body.ops if isinstance(op, ops.Dot)]
            loads = {load for dot in dots for x in (dot.lhs, dot.rhs) if (load := _load_behind(x, definitions))}
            # Triton also loads ahead the masks and biases that reach a dot by way of other tiles.
            ahead = [op.result for op in loop.body.ops if isinstance(op, ops.Load) and len(op.result.shape) > 1]
            streamed = sum(map(_bytes, ahead)) if dots else 0
            resident = sum(_bytes(load.result) for load in loads if load not in loop.body.ops)
            if streamed:
                alone, paired = ((device.shared_bytes // programs - resident) // streamed for programs in (1, 2))
                # A second program on the SM hides more than a fourth stage does.
                registers_allow = 2 * sum(padded_size(dot.result.shape) for dot in dots) <= device.accumulator
                stages.append(paired if registers_allow and paired >= _MOST_STAGES - 1 else alone)
    return max(1, min([_MOST_STAGES, *stages])) if stages else 2


def _load_behind(value: Value, definitions: dict[Value, Op]) -> ops.Load | None:
    op = definitions.get(value)
    while isinstance(op, ops.Reindex | ops.Elementwise):
        op = definitions.get(max(traverse.operands(op), key=lambda operand: operand.size))
    return op if isinstance(op, ops.Load) else None


def _bytes(value: Value) -> int:
    return padded_size(value.shape) * dtypes.bits(value.dtype) // 8
