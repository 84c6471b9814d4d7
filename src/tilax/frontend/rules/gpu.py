"""The Mosaic GPU dialect: warps, allocations, barriers, and the notes for the checker."""

from dataclasses import replace

from tilax.frontend.converter import EVERY_KIND, Converter, Equation, Item, rule
from tilax.frontend.gpu.launch import team_of
from tilax.frontend.gpu.owners import allocate
from tilax.frontend.gpu.state import Level
from tilax.frontend.transforms import REARRANGING, views_and_values
from tilax.frontend.views import View
from tilax.ir import Affine, Block, Buffer, Value, Window, dtypes, ops, traverse
from tilax.ir.values import Space
from tilax.language.debug import poison_value
from tilax.language.gpu.memory import REGS, TMEM, BarrierMemory
from tilax.language.gpu.teams import WARPS
from tilax.language.memory import holds_semaphores


@rule("tilax_team", kinds=EVERY_KIND, compact=True)
def _warps(cx: Converter, eq: Equation, *operands: Item) -> None:
    point, levels, warp = cx.point, cx.gpu.levels, Level("warp", WARPS, Value((), dtypes.INT32))
    cx.point = replace(point, ids=(*point.ids, warp.index), names=(*point.names, eq.params["axis_name"]))
    cx.gpu.levels = levels and (*levels, warp)
    body = cx.block((), lambda: cx.inline(eq.params["jaxpr"], operands))
    cx.point, cx.gpu.levels = point, levels
    cx.emit(team_of(cx, warp, body))


@rule("tilax_allocate", kinds=EVERY_KIND)
def _allocate(cx: Converter, eq: Equation) -> View:
    aval, key, owner = eq.output, eq.params["key"], eq.params["owner"]
    if key in cx.gpu.keyed:
        return cx.gpu.keyed[key]
    view, home = allocate(cx, eq.params["name"], aval.shape, aval.dtype, _space(eq), owner)
    if key is not None:
        cx.gpu.keyed[key] = view
    if eq.params["tiling"]:
        cx.gpu.tilings[_buffer(view)] = eq.params["tiling"]
    if (eq.params["poison"] or aval.memory_space is REGS) and 0 not in aval.shape:
        first = poison_value(aval.dtype) if eq.params["poison"] else 0
        home += cx.block((), lambda: view.root.write(cx, view.root.whole(), cx.constant(first, aval.dtype))).ops
    return view


def _space(eq: Equation) -> Space:
    space = eq.output.memory_space
    if isinstance(space, BarrierMemory):
        return "barrier"
    if holds_semaphores(space):
        return "semaphore"
    if eq.params["zeroed"]:
        return "temporary"
    if space is REGS or eq.params["owner"] == "device":
        return "scratch"
    return "tmem" if space == TMEM else "smem"


def _buffer(view: View) -> Buffer:
    assert view.buffer_below
    return view.buffer_below


@rule("tilax_scope", kinds=EVERY_KIND)
def _scope(cx: Converter, eq: Equation, *refs: View) -> None:
    buffers = tuple(buffer for buffer in map(_buffer, refs) if buffer.size)
    cx.emit(ops.Scope(eq.params["is_entry"], buffers))
    if eq.params["meets"]:
        cx.gpu.meeting.add(cx.ops[-1])


@rule("tilax_overlay", kinds=EVERY_KIND)
def _overlay(cx: Converter, eq: Equation, *refs: View) -> None:
    buffers = iter(map(_buffer, refs))
    groups = [[(next(buffers), first, last) for first, last in spans] for spans in eq.params["spans"]]
    overlay = ops.Overlay(tuple(tuple(entry for entry in group if entry[0].size) for group in groups), loc=cx.loc)
    is_blocks = not traverse.scratch(Block(ops=tuple(cx.gpu.of_block))).isdisjoint(map(_buffer, refs))
    (cx.gpu.of_block if is_blocks else cx.ops).append(overlay)


def _barrier(cx: Converter, eq: Equation, leaves: tuple[Item, ...]) -> tuple[Buffer, Window, ops.Barrier]:
    (view,), _ = views_and_values(cx, eq, leaves)
    memory = eq.params["memory"]
    buffer, place = view.locate(cx, Window((), (Affine(),) * len(view.shape)))
    return buffer, place, ops.Barrier(view.name, memory.arrivals, memory.orders_tensor_core, memory.is_users)


@rule("tilax_arrive", compact=True)
def _arrive(cx: Converter, eq: Equation, *leaves: Item) -> None:
    cx.emit(ops.Arrive(*_barrier(cx, eq, leaves), eq.params["cause"], eq.params["is_half"]))


@rule("tilax_await", compact=True)
def _await(cx: Converter, eq: Equation, *leaves: Item) -> Value | None:
    result = Value((), dtypes.BOOL) if eq.outputs else None
    cx.emit(ops.Await(result, *_barrier(cx, eq, leaves)))
    return result


@rule("tilax_begin_asynchronous")
def _begin(cx: Converter, eq: Equation) -> None:
    cx.gpu.copy_starts.append(len(cx.ops))


@rule("tilax_end_asynchronous")
def _end(cx: Converter, eq: Equation, *blocks: Value) -> None:
    """What does not depend on the copy's reads stays outside it, where later code can use it too."""
    start, inner = cx.gpu.copy_starts.pop(), []
    issued, cx.ops[start:] = cx.ops[start:], []
    read: set[Value] = set()
    for op in issued:
        if isinstance(op, ops.PURE) and read.isdisjoint(traverse.operands(op)):
            cx.ops.append(op)
        else:
            inner.append(op)
            read.update(traverse.results(op))
    cx.emit(ops.Copy(eq.params["kind"], Block(ops=tuple(inner)), blocks))


@rule("tilax_fence")
def _fence(cx: Converter, eq: Equation) -> None:
    cx.emit(ops.Fence(eq.params["kind"], eq.params["count"]))


@rule("tilax_checker_rule", compact=True)
def _checker_rule(cx: Converter, eq: Equation, condition: Value) -> None:
    cx.require(condition, eq.params["summary"], (eq.params["cause"],), eq.params["fix"], kind="rule")


@rule("tilax_is_read_only", kinds=EVERY_KIND, compact=True)
def _is_read_only(cx: Converter, eq: Equation, *leaves: Item) -> Value:
    if not cx.gpu.levels:  # This conversion is finding that out, so it must assume neither answer.
        return Value((), dtypes.BOOL)
    (view,), _ = views_and_values(cx, eq, leaves)
    return cx.constant(view.buffer_below in cx.gpu.read_only, dtypes.BOOL)


@rule("tilax_reach_devices")
def _reach_devices(cx: Converter, eq: Equation) -> None:
    """Only its effect matters."""


@rule("tilax_check_tiling", kinds=EVERY_KIND, compact=True)
def _check_tiling(cx: Converter, eq: Equation, *leaves: Item) -> None:
    """Along each tiled axis of the buffer in SMEM, the copy's start in GMEM must be a multiple of the tile."""
    (_, whole_tile), steps, _ = eq.params["tree"].unflatten(leaves)
    tiling = cx.gpu.tilings.get(_buffer(whole_tile))
    if not tiling or any(isinstance(step, REARRANGING) for each in steps for step in each):
        return
    (array, tile), _ = views_and_values(cx, eq, leaves)
    if 0 in tile.shape:
        return
    outer, cx.bounds = cx.bounds, "unchecked"
    (_, in_array), (_, in_tile) = (view.locate(cx, view.whole()) for view in (array, tile))
    cx.bounds = outer
    for tiled, size in zip(reversed(in_tile.index), reversed(tiling), strict=False):
        for position in in_array.index:
            start = position.without_lanes()
            is_aligned = not any(n % size for n in (start.constant, *(n for _, n in start.terms)))
            if tiled.lanes and position.lanes == tiled.lanes and start.is_scalar and not is_aligned:
                cx.require(
                    cx.apply("eq", cx.apply("rem", cx.index(start), size), 0),
                    f"A copy between {array.name} and {tile.name} does not start on a tile.",
                    (f"{tile.name} has the tiling {tiling}, and ", cx.index(start), f" is not a multiple of {size}."),
                    f"Start at a multiple of {size}, or allocate {tile.name} with no tiling along that axis.",
                    kind="rule",
                )
