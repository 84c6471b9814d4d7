"""Asynchronous copies between a GPU's spaces. Each happens when it is issued."""

import abc
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from tilax.errors import ArgumentTypeError, SpecError
from tilax.language.control import when
from tilax.language.gpu.atomics import ATOMIC_KINDS, REDUCTIONS, combine, require_reduction
from tilax.language.gpu.barriers import arrive, require_barrier
from tilax.language.gpu.devices import each_target
from tilax.language.gpu.memory import GMEM, SMEM, require_space
from tilax.language.gpu.notes import asynchronous, fence
from tilax.language.gpu.teams import block_index, blocks_along, cluster_axes, place_for
from tilax.language.gpu.views import OOBFillMode, on_neighbour, overhanging
from tilax.language.views import bind_views, describe, may_match, view_primitive

check_tiling_p = view_primitive("tilax_check_tiling", reads=[0, 1])  # Its views are in GMEM and in SMEM.


class CopyPartition(abc.ABC):
    """How two blocks share a leader-tracked copy: `REPLICATED`, or `PARTITIONED(axis)` into halves."""

    REPLICATED: ClassVar["CopyPartition"]
    PARTITIONED: ClassVar[type["_Partitioned"]]


@dataclass(frozen=True)
class _Replicated(CopyPartition):
    pass


@dataclass(frozen=True)
class _Partitioned(CopyPartition):
    axis: int


CopyPartition.REPLICATED, CopyPartition.PARTITIONED = _Replicated(), _Partitioned


def _require_alike(src: Any, dst: Any) -> None:
    if not may_match(src, dst) or any(isinstance(n, jax.Array) for n in (*src.shape, *dst.shape)):
        raise SpecError.here(
            "The two sides of a copy must have one static shape and one dtype.",
            cause=f"The source is {describe(src)}, and the destination {describe(dst)}.",
            fix="A copy neither broadcasts nor converts. Make the views agree with .at or .reshape.",
        )


def _own_half(src: Any, axis: int, name: Hashable) -> Any:
    if not -len(src.shape) <= axis < len(src.shape) or src.shape[axis] % 2:
        cause, fix = f"The source is {describe(src)}.", "Name an axis that is twice as long as the destination's."
        raise SpecError.here(f"A copy cannot be partitioned along axis {axis}.", cause=cause, fix=fix)
    half = src.shape[axis] // 2
    return src.at[*[slice(None)] * (axis % len(src.shape)), jax.ds(lax.axis_index(name) * half, half)]


def copy_gmem_to_smem(
    src: Any,
    dst: Any,
    barrier: Any = None,
    *,
    collective_axes: Any = None,
    leader_tracked: CopyPartition | None = None,
    oob_mode: OOBFillMode | None = None,
    predicate: ArrayLike | None = None,
    impl: Any = None,
) -> None:
    """Copy, and make one arrival at `barrier`. With none, `wait_gmem_to_smem` awaits it. Outside `src` it reads zeros.

    All blocks along `collective_axes` must issue the same copy. With `leader_tracked` there are two, and block 0 gets
    one arrival for both. A false `predicate` skips the copy and its arrival. `impl` is a hint.
    """
    require_space("The source of copy_gmem_to_smem", src, GMEM)
    require_space("The destination of copy_gmem_to_smem", dst, SMEM)
    axes = cluster_axes("A collective copy", collective_axes)
    if barrier is not None:
        require_barrier("copy_gmem_to_smem", barrier)
    elif axes:
        cause = "The other blocks learn through their barriers that it has landed."
        raise SpecError.here("A collective copy needs a barrier.", cause=cause, fix="Pass one.")
    if leader_tracked is not None and (not isinstance(leader_tracked, CopyPartition) or list(axes.values()) != [2]):
        raise SpecError.here(
            "A leader-tracked copy is shared by two blocks.",
            cause=f"leader_tracked is {leader_tracked!r}, and the collective axes have the sizes {axes}.",
            fix="Pass a CopyPartition, and name one axis of size 2 in collective_axes.",
        )
    if isinstance(leader_tracked, _Partitioned):
        src = _own_half(src, leader_tracked.axis, *axes)
    _require_alike(src, dst)
    source = overhanging(src, OOBFillMode.ZEROS if oob_mode is None else OOBFillMode(oob_mode))

    @when(True if predicate is None else predicate)
    def _() -> None:
        bind_views(check_tiling_p, [source, dst])
        # Each half of a partitioned copy goes to its own block alone.
        blocks = blocks_along(axes) if axes and not isinstance(leader_tracked, _Partitioned) else ()
        with asynchronous("grouped fetch" if barrier is None else "fetch", blocks if len(blocks) > 1 else ()):
            dst[...] = source[...]
        if leader_tracked is not None:
            arrive(barrier, cause="landed", block=block_index(dict.fromkeys(axes, 0)), is_half=True)
        elif barrier is not None:
            arrive(barrier, cause="landed")


def wait_gmem_to_smem(n: int) -> None:
    """Await all of the thread's copies to SMEM that have no barrier, but the last `n`."""
    fence("wait_gmem_to_smem", n)


def copy_smem_to_gmem(
    src: Any, dst: Any, predicate: ArrayLike | None = None, *, commit_group: bool = True, reduction_op: Any = None
) -> None:
    """Copy as part of the thread's open group, which `commit_group` then closes. Writes outside the array are dropped.

    `reduction_op` combines into `dst` atomically: "add", "min", "max", "and", "or", "xor", "smin", "smax", "umin",
    "umax", "inc" or "dec". A false `predicate` skips the copy, and the group is closed all the same.
    """
    require_space("The source of copy_smem_to_gmem", src, SMEM)
    require_space("The destination of copy_smem_to_gmem", dst, GMEM)
    _require_alike(src, dst)
    if reduction_op is not None:
        require_reduction("copy_smem_to_gmem", reduction_op, dst.dtype, REDUCTIONS)

    @when(True if predicate is None else predicate)
    def _() -> None:
        targets = list(map(overhanging, each_target(dst)))
        bind_views(check_tiling_p, [targets[0], src])
        with asynchronous("send"):
            value = src[...]
            for target in targets:
                _put(target, value, reduction_op)

    if commit_group:
        commit_smem_to_gmem_group()


def _put(view: Any, value: jax.Array, reduction: str | None) -> None:
    if reduction is None:
        view[...] = value
    else:
        combine(reduction, view, value)


def commit_smem_to_gmem_group() -> None:
    """Close the thread's open group of copies to GMEM, even if it is empty."""
    fence("commit_group")


def wait_smem_to_gmem(n: int, wait_read_only: bool = False) -> None:
    """Await all of the thread's closed groups but the last `n`: with `wait_read_only`, only their reads."""
    fence("wait_smem_to_gmem_read" if wait_read_only else "wait_smem_to_gmem", n)


def async_store_smem(
    src: ArrayLike,
    ref: Any,
    barrier: Any,
    *,
    cluster_idx: ArrayLike,
    cluster_dim: Hashable,
    optimized: bool = True,
    atomic: str | None = None,
) -> None:
    """Write an array to `ref` in block `cluster_idx` along `cluster_dim`, and arrive at that block's barrier."""
    require_space("async_store_smem", ref, SMEM)
    require_barrier("async_store_smem", barrier)
    value = jnp.asarray(src)
    if not may_match(value, ref):
        raise ArgumentTypeError.here(
            "The value of async_store_smem does not match its Ref.",
            cause=f"The value is {describe(value)}, and the Ref takes {describe(ref)}.",
            fix="A store neither broadcasts nor converts. Use jnp.broadcast_to and .astype.",
        )
    if atomic is not None:
        require_reduction("async_store_smem", atomic, ref.dtype, ATOMIC_KINDS)
    names = [name for name, _ in place_for("async_store_smem").cluster]
    is_position = cluster_dim not in names and cluster_dim in range(len(names))
    where = {names[cluster_dim] if is_position and isinstance(cluster_dim, int) else cluster_dim: cluster_idx}
    target = on_neighbour("async_store_smem", ref, where)
    with asynchronous("cluster store"):
        _put(target, value, atomic)
    arrive(barrier, cause="landed", block=block_index(where))
