"""Blackwell's tensor memory: its loads and stores, the copies to it, and the product that sums in it."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tilax.errors import SpecError
from tilax.language.control import when
from tilax.language.gpu import operand_formats as formats
from tilax.language.gpu.barriers import arrive, require_barrier
from tilax.language.gpu.layouts import TMEMLayout
from tilax.language.gpu.memory import SMEM, TMEM, MemorySpace, require_space, tensor_memory_of
from tilax.language.gpu.notes import asynchronous, fence
from tilax.language.gpu.products import add_product, check_product, check_shapes
from tilax.language.gpu.teams import block_index, cluster_axes
from tilax.language.gpu.views import directly, on_block
from tilax.language.views import describe

_SCALE_TYPES = (np.dtype(jnp.float8_e8m0fnu), np.dtype(jnp.float8_e4m3fn))
_REDUCTIONS: dict[str, Any] = {"max": jnp.max, "min": jnp.min, "absmax": jnp.max, "absmin": jnp.min}


def async_load_tmem(src: Any, *, layout: Any = None, reduce: str | None = None) -> Any:
    """The value of a `TMEM` Ref, which is usable at once. `wait_load_tmem` must come before the Ref is overwritten.

    With `reduce`, one of "max", "min", "absmax" and "absmin", it is a pair: the value, and its reduction over the last
    axis. `layout` is a hint.
    """
    require_space("async_load_tmem", src, TMEM)
    if reduce is not None and (reduce not in _REDUCTIONS or src.dtype.itemsize != 4):
        raise SpecError.here(
            f"async_load_tmem cannot reduce {src.dtype} by {reduce!r}.",
            cause="It reduces types of 32 bits, in one of four ways.",
            fix=f"Choose one of {', '.join(map(repr, _REDUCTIONS))}, or reduce the value with jax.numpy.",
        )
    value = directly(src)[...]
    if reduce is None:
        return value
    return value, _REDUCTIONS[reduce](jnp.abs(value) if reduce.startswith("abs") else value, axis=-1)


def wait_load_tmem() -> None:
    """Await the thread's loads from `TMEM`, so that their sources may be overwritten."""
    fence("wait_load_tmem")


def async_store_tmem(ref: Any, value: ArrayLike) -> None:
    """Start to write `value` to a `TMEM` Ref. `commit_tmem` awaits it."""
    require_space("async_store_tmem", ref, TMEM)
    directly(ref)[...] = value


def commit_tmem() -> None:
    """Await the thread's writes to `TMEM`."""
    fence("commit_tmem")


def tcgen05_mma(
    acc: Any,
    a: Any,
    b: Any,
    barrier: Any = None,
    *,
    a_scale: Any = None,
    b_scale: Any = None,
    a_sparse_metadata: Any = None,
    accumulate: ArrayLike = True,
    collective_axis: Hashable = None,
) -> None:
    """Start `acc += a @ b`, or `acc = a @ b` if `accumulate` is false.

    Args:
        acc: A `TMEM` Ref of shape `[M, N]`.
        a: An `SMEM` or `TMEM` Ref of shape `[M, K]`.
        b: An `SMEM` Ref of shape `[K, N]`.
        barrier: Gets a `tcgen05_commit_arrive` after the product.
        a_scale: In `TMEM`, a factor for each row of `a` and each group of places along `K`.
        b_scale: The same for the columns of `b`. Give both or neither.
        a_sparse_metadata: In `TMEM`, the places of the elements of `a`, which then holds two of each four.
        accumulate: It may be traced. If it is false, the old contents of `acc` are not read.
        collective_axis: A cluster axis of size 2, whose block 0 multiplies for both. Each block has its own `a` and
            `acc`, and half of the columns of `b`.
    """
    _require_matrix("tcgen05_mma", acc, TMEM)
    _require_matrix("tcgen05_mma", a, SMEM, TMEM)
    _require_matrix("tcgen05_mma", b, SMEM)
    check_product("tcgen05_mma", acc, a, b)
    sparsity, count = 1 if a_sparse_metadata is None else 2, 1 if collective_axis is None else 2
    check_shapes("tcgen05_mma", acc, a, b, sparsity=sparsity, blocks=count)
    _check_scales(acc, b, a_scale, b_scale)
    if a_sparse_metadata is not None:
        _check_metadata(a, a_sparse_metadata)
    if np.ndim(accumulate):
        cause, fix = f"It has shape {np.shape(accumulate)}.", "Give one boolean for the whole product."
        raise SpecError.here("accumulate must be a scalar.", cause=cause, fix=fix)
    is_traced = isinstance(accumulate, jax.core.Tracer)

    def clear(blocks: Sequence[Any]) -> None:
        with asynchronous("tcgen05"):
            for block in blocks:
                _on(acc, block)[...] = jnp.zeros(acc.shape, acc.dtype)

    def multiply(blocks: Sequence[Any]) -> None:
        if is_traced:  # As a TPU kernel clears its accumulator, which the compiler knows how to take out of a loop.
            lax.cond(accumulate, lambda: None, functools.partial(clear, blocks))
        rows, width = acc.shape[0], b.shape[1]
        with asynchronous("tcgen05"):
            for block in blocks:
                left = _on(a, block)[...]
                if a_sparse_metadata is not None:
                    left = formats.densify(left, _on(a_sparse_metadata, block)[...])
                if a_scale is not None:
                    left = formats.scaled(left, _on(a_scale, block)[:rows], 1)
                for half, owner in enumerate(blocks):
                    right = _on(b, owner)[...]
                    if b_scale is not None:
                        right = formats.scaled(right, _column_scales(b_scale, block, half, width, count), 0)
                    target = _on(acc, block).at[:, half * width : (half + 1) * width]
                    target[...] = add_product(target[...] if is_traced or accumulate else None, left, right, acc.dtype)

    _issue("tcgen05_mma", collective_axis, multiply)
    if barrier is not None:
        tcgen05_commit_arrive(barrier, collective_axis)


def _column_scales(scales: Any, block: Any, half: int, width: int, count: int) -> jax.Array:
    """The scales of the `width` columns that one of `count` blocks holds."""
    view = _on(scales, block)
    if not _is_split(scales):
        return view[half * width : (half + 1) * width]
    if count == 2:
        return view[half * formats.ROWS : half * formats.ROWS + width]
    return jnp.concatenate([view[start : start + width // 2] for start in (0, formats.ROWS)])


def _is_split(scales: Any) -> bool:
    layout = tensor_memory_of(scales).layout
    return getattr(layout, "layout_cls", layout) is TMEMLayout.SCALES_M64_COLLECTIVE_LAYOUT


def _check_scales(acc: Any, b: Any, a_scale: Any, b_scale: Any) -> None:
    if (a_scale is None) != (b_scale is None):
        cause, fix = "A scaled product scales both operands.", "Give a_scale and b_scale, or neither."
        raise SpecError.here("tcgen05_mma got only one of its scales.", cause=cause, fix=fix)
    if a_scale is None:
        return
    for name, scales, rows in zip(("a_scale", "b_scale"), (a_scale, b_scale), acc.shape, strict=True):
        _require_matrix("tcgen05_mma", scales, TMEM)
        if name == "b_scale" and _is_split(scales):
            rows = max(rows, formats.ROWS + rows // 2)
        if scales.dtype not in _SCALE_TYPES or scales.shape[0] < rows or b.shape[0] % scales.shape[1]:
            raise SpecError.here(
                f"The {name} of tcgen05_mma has the wrong type.",
                cause=f"It is {describe(scales)}.",
                fix=f"Give float8_e8m0fnu or float8_e4m3fn, {rows} rows, and columns that divide K = {b.shape[0]}.",
            )
    if not jnp.issubdtype(b.dtype, jnp.floating):
        cause, fix = f"The operands are {b.dtype}.", "Use a float8 or float4 type."
        raise SpecError.here("A scaled product takes floats.", cause=cause, fix=fix)


def _check_metadata(a: Any, meta: Any) -> None:
    _require_matrix("tcgen05_mma", meta, TMEM)
    if meta.dtype != jnp.uint2 or tuple(meta.shape) != tuple(a.shape) or a.shape[1] % 2:
        raise SpecError.here(
            "The a_sparse_metadata of tcgen05_mma does not match a.",
            cause=f"It is {describe(meta)}, and a is {describe(a)}.",
            fix="Give a uint2 for each element of a, which has two for each four places along K.",
        )


def tcgen05_commit_arrive(
    barrier: Any,
    collective_axis: Hashable = None,
    *,
    predicate: ArrayLike | None = None,
    commit_a_read_only: bool = False,
) -> None:
    """Arrive at `barrier` when the earlier products and copies to `TMEM` of this thread or warp have ended.

    With `collective_axis`, block 0 arrives in both blocks, and block 1 does nothing. With `commit_a_read_only` the
    arrival promises only that the products have read `a`.
    """
    if not require_barrier("tcgen05_commit_arrive", barrier).orders_tensor_core:
        raise SpecError.here(
            "A tcgen05 call was given a barrier that does not order the tensor core.",
            cause="Whoever awaited it might not see the work on TMEM.",
            fix="Allocate it with plgpu.Barrier(orders_tensor_core=True).",
        )

    def commit(blocks: Sequence[Any]) -> None:
        for block in blocks:
            arrive(barrier, cause="tcgen05 read" if commit_a_read_only else "tcgen05", block=block, predicate=predicate)

    _issue("tcgen05_commit_arrive", collective_axis, commit)


def async_copy_smem_to_tmem(smem_ref: Any, tmem_ref: Any, collective_axis: Hashable = None) -> None:
    """Start a copy between Refs of one type. A later product of the same thread or warp needs no wait for it.

    With `collective_axis`, block 0 copies the `SMEM` of each block to its own `TMEM`, and block 1 does nothing.
    """
    _copy("async_copy_smem_to_tmem", smem_ref, tmem_ref, collective_axis, lambda *shape: shape, lambda x, *shape: x)


def async_copy_scales_to_tmem(smem_ref: Any, tmem_ref: Any, collective_axis: Hashable = None) -> None:
    """As `async_copy_smem_to_tmem`, from scales in tiles of `[R / 128, C / 4, 32, 16]` to a matrix `[R, C]`.

    `tmem[r, c]` gets `smem[r // 128, c // 4, r % 32, 4 * (r % 128 // 32) + c % 4]`. For
    `TMEMLayout.SCALES_M64_COLLECTIVE_LAYOUT`, the two bands of 128 rows share the third axis, of length 64.
    """

    def shape(rows: int, columns: int) -> tuple[int, ...]:
        return formats.scales_shape(rows, columns, is_split=_is_split(tmem_ref))

    _copy("async_copy_scales_to_tmem", smem_ref, tmem_ref, collective_axis, shape, formats.unshuffle_scales)


def async_copy_sparse_metadata_to_tmem(smem_ref: Any, tmem_ref: Any, collective_axis: Hashable = None) -> None:
    """As `async_copy_smem_to_tmem`, from the result of `format_tcgen05_sparse_metadata` to a matrix `[M, K / 2]`."""
    name = "async_copy_sparse_metadata_to_tmem"
    _copy(name, smem_ref, tmem_ref, collective_axis, formats.metadata_shape, formats.untile_metadata)


def _copy(
    function: str,
    source: Any,
    target: Any,
    axis: Hashable,
    source_shape: Callable[..., tuple[int, ...]],
    rearrange: Callable[..., jax.Array],
) -> None:
    """Both functions take the rows and the columns of `target` last."""
    require_space(function, source, SMEM)
    _require_matrix(function, target, TMEM)
    if (tuple(source.shape), source.dtype) != (shape := source_shape(*target.shape), target.dtype):
        raise SpecError.here(
            f"The Refs of {function} do not match.",
            cause=f"The source is {describe(source)}, and the target {describe(target)}.",
            fix=f"Make the source {target.dtype}{list(shape)}.",
        )

    def copy(blocks: Sequence[Any]) -> None:
        with asynchronous("tcgen05"):
            for block in blocks:
                _on(target, block)[...] = rearrange(_on(source, block)[...], *target.shape)

    _issue(function, axis, copy)


def _issue(function: str, axis: Hashable, work: Callable[[Sequence[Any]], None]) -> None:
    """Call `work` with the blocks that it acts for, in the block that acts. `None` stands for the caller's own."""
    if axis is None:
        work([None])
        return
    if list(cluster_axes(function, axis).values()) != [2]:
        raise SpecError.here(
            f"The collective_axis of {function} does not pair the blocks.",
            cause=f"{axis!r} has size {lax.axis_size(axis)}.",
            fix="Name a cluster axis of size 2.",
        )
    (name,) = cluster_axes(function, axis)
    when(lax.axis_index(name) == 0)(lambda: work([block_index({name: k}) for k in range(2)]))


def _on(ref: Any, block: Any) -> Any:
    return directly(ref if block is None else on_block(ref, block))


def _require_matrix(function: str, ref: Any, *spaces: MemorySpace) -> None:
    require_space(function, ref, *spaces)
    if len(ref.shape) != 2:
        cause, fix = f"It was given a Ref of type {describe(ref)}.", "Index the leading axes with .at."
        raise SpecError.here(f"{function} takes matrices.", cause=cause, fix=fix)
