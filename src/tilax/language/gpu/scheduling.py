"""Dealing the tiles of a problem to the blocks of a kernel."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.errors import SpecError
from tilax.language.gpu.barriers import barrier_arrive
from tilax.language.gpu.loops import as_size, carrying_loop, is_static, unravel
from tilax.language.gpu.memory import MemorySpace, require_space
from tilax.language.scoped import run_scoped

_RESULT_BYTES = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class NDLoopInfo:
    """A step of a scheduling loop: its point of the grid, and how many steps this member has made and will make."""

    index: tuple[Any, ...]
    local_index: Any
    num_local_steps: Any


def nd_loop(
    grid: Sequence[Any], *, collective_axes: Any, tiling: Sequence[int] | None = None, init_carry: Any = None
) -> Callable[[Callable[..., Any]], Any]:
    """Run the decorated `body(info)` on the spot, on this member's share of the points of `grid`.

    The points go in row-major order to the members of `collective_axes` in turn. `tiling` must divide `grid`: the order
    is then by tile, and within each tile. With `init_carry` the body also takes the keyword `carry` and returns the
    next, and the decorated name is bound to the last.
    """
    sizes = [as_size("nd_loop", n, lowest=0) for n in grid]
    nest = sizes if tiling is None else _tiled(sizes, tiling)
    axes = _names(collective_axes)

    def run(body: Callable[..., Any]) -> Any:
        members, total = math.prod(map(lax.axis_size, axes)), math.prod(nest)
        member = lax.axis_index(axes) if axes else jnp.int32(0)
        is_even = is_static(total) and total % members == 0
        steps = total // members if is_even else lax.div(total + (members - 1) - member, np.int32(members))

        def step(number: jax.Array, carry: Any) -> Any:
            index = unravel(member + number * members, nest)
            if tiling is not None:
                index = tuple(index[k] * size + index[len(sizes) + k] for k, size in enumerate(tiling))
            return _call(body, NDLoopInfo(index, number, jnp.int32(steps)), carry, init_carry is not None)

        return carrying_loop(steps, step, init_carry)

    return run


def _tiled(sizes: Sequence[Any], tiling: Sequence[int]) -> list[Any]:
    """The number of tiles along each axis, then the shape of one."""
    pairs = list(zip(sizes, tiling, strict=False))
    if len(sizes) != len(tiling) or any(tile < 1 or (is_static(n) and n % tile) for n, tile in pairs):
        raise SpecError.here(
            "The tiling of nd_loop does not divide its grid.",
            cause=f"The grid is {tuple(n if is_static(n) else '?' for n in sizes)}, and the tiling {tuple(tiling)}.",
            fix="Give each axis of the grid a tile size that divides it.",
        )
    return [*(n // tile if is_static(n) else lax.div(n, np.int32(tile)) for n, tile in pairs), *map(int, tiling)]


def _names(axes: Any) -> tuple[Hashable, ...]:
    return tuple(axes) if isinstance(axes, tuple | list) else (axes,)


def _call(body: Callable[..., Any], info: NDLoopInfo, carry: Any, has_carry: bool) -> Any:
    if has_carry:
        return body(info, carry=carry)
    body(info)
    return None


def dynamic_scheduling_loop(
    grid_names: Sequence[Hashable],
    thread_axis: Hashable = None,
    cluster_axes: Sequence[Hashable] = (),
    init_carry: Any = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Run the decorated `body(info)` on the spot, for this cluster's own point of the grid.

    A GPU may go on to points that it steals from clusters which have not started. Tilax never steals. The threads along
    `thread_axis` meet on entry. `init_carry` is as in `nd_loop`, and `cluster_axes` is a hint.
    """

    def run(body: Callable[..., Any]) -> Any:
        def step() -> Any:
            info = NDLoopInfo(tuple(map(lax.axis_index, _names(grid_names))), jnp.int32(0), None)
            carry = jax.tree.map(lambda x: jnp.asarray(x) if np.isscalar(x) else x, init_carry)
            return _call(body, info, carry, init_carry is not None)

        return step() if thread_axis is None else run_scoped(step, collective_axes=thread_axis)

    return run


def TryClusterCancelResult(num_buffers: int | None = None) -> Any:
    """Describe the `SMEM` that receives an answer to `try_cluster_cancel`, or `num_buffers` answers."""
    return MemorySpace.SMEM((_RESULT_BYTES,) if num_buffers is None else (num_buffers, _RESULT_BYTES), np.int8)


def try_cluster_cancel(result_ref: Any, barrier: Any, *, collective_axes: Any = ()) -> None:
    """Ask to steal a cluster that has not started, and arrive at `barrier`. Tilax always declines."""
    require_space("try_cluster_cancel", result_ref, MemorySpace.SMEM)
    barrier_arrive(barrier)


def query_cluster_cancel(result_ref: Any, grid_names: Sequence[Hashable]) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The point of the grid that was stolen, and whether there is one: always zeros, and false."""
    require_space("query_cluster_cancel", result_ref, MemorySpace.SMEM)
    return tuple(jnp.int32(0) for _ in _names(grid_names)), jnp.bool_(False)


def planar_snake(lin_idx: Any, shape: Sequence[Any], minor_dim: int, tile_width: Any) -> tuple[jax.Array, jax.Array]:
    """The `lin_idx`-th point of a walk over a 2-D `shape`, which keeps neighbouring points close together.

    Axis `minor_dim` is cut into bands of `tile_width`, and the last may be narrower. Within a band the index along that
    axis moves fastest. The other index rises in even bands, and falls in odd ones.
    """
    if len(shape) != 2 or minor_dim not in (0, 1):
        cause = f"The shape has {len(shape)} axes, and minor_dim is {minor_dim}."
        raise SpecError.here("planar_snake walks a plane.", cause=cause, fix="Give two sizes, and 0 or 1.")
    sizes = shape[minor_dim], shape[1 - minor_dim], tile_width
    minor_size, major_size, width = (as_size("planar_snake", n, lowest=1) for n in sizes)
    band, within = unravel(jnp.asarray(lin_idx, np.int32), [None, width * major_size])
    start = band * width
    if not (is_static(minor_size) and is_static(width) and minor_size % width == 0):
        width = jnp.clip(minor_size - start, 1, width)
    major, offset = unravel(within, [None, width])
    if not is_static(width):
        major = lax.rem(major, jnp.int32(major_size))  # It changes no point, and shows the compiler their range.
    major = lax.select(lax.rem(band, np.int32(2)) == 0, major, major_size - 1 - major)
    return (start + offset, major) if minor_dim == 0 else (major, start + offset)
