"""Turning JAX's transforms of a Ref into views."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from tilax import _jax
from tilax.errors import LimitError, SpecError
from tilax.frontend.bitcasts import bitcast_view
from tilax.frontend.converter import Converter, Equation, Item
from tilax.frontend.gpu.views import Guarded, Multicast, Windows, on_block
from tilax.frontend.indexed import Indexed
from tilax.frontend.peers import on_peer, require_in_range
from tilax.frontend.views import FAR, Clipped, Reshaped, Transposed, View, WriteThrough
from tilax.ir import Affine, Shape, Value, dtypes
from tilax.ir.lengths import is_symbolic
from tilax.language.access import Slice
from tilax.language.gpu.devices import OnDevice, OnDevices
from tilax.language.gpu.views import Direct, Im2col, OnBlock, Overhang, Unswizzle, Untile
from tilax.language.views import Mirror, Pad, Relabel

# Past the edge of these views lies no element of the array, so a copy takes each of them for its whole array.
REARRANGING = (_jax.ReshapeTransform, _jax.BitcastTransform, Pad, Im2col)
_ON_SYMBOLIC = (_jax.NDIndexer, _jax.TransposeTransform, _jax.MemorySpaceCast, Relabel, Direct)


def views_and_values(cx: Converter, eq: Equation, leaves: Sequence[Item]) -> tuple[list[View], Any]:
    """What was given to `language.views.bind_views`."""
    refs, transforms, values = jax.tree.unflatten(eq.params["tree"], leaves)
    return [transformed(cx, ref, steps) for ref, steps in zip(refs, transforms, strict=True)], values


def transformed(cx: Converter, view: View, transforms: Sequence[Any]) -> View:
    """Apply JAX's transforms, whose leaves have been replaced by compact frontend values."""
    end, mode = max(((n, x.mode) for n, x in enumerate(transforms) if isinstance(x, Overhang)), default=(0, None))
    if mode is not None:
        view = Guarded(view.name, view.shape, view.dtype, view, mode)
    for position, transform in enumerate(transforms):
        name, shape, dtype, is_loose = view.name, view.shape, view.dtype, position < end
        if any(map(is_symbolic, shape)) and (is_loose or not isinstance(transform, _ON_SYMBOLIC)):
            raise cx.unsupported(f"This view of {name}, whose shape is symbolic,", "Take a slice of fixed size first.")
        match transform:
            case _jax.NDIndexer():
                array_shape: Any = tuple(transform.int_indexer_shape)
                view = _indexed(cx, view, tuple(transform.indices), array_shape, is_loose)
            case _jax.ReshapeTransform():
                view = Reshaped(name, tuple(transform.shape), dtype, view)
            case _jax.TransposeTransform():
                permutation = tuple(transform.permutation)
                view = Transposed(name, tuple(shape[axis] for axis in permutation), dtype, view, permutation)
            case _jax.BitcastTransform():
                view = bitcast_view(cx, view, np.dtype(transform.dtype))
            case Pad():
                view = _padded(cx, view, transform.shape)
            case Mirror():
                view = WriteThrough(name, shape, dtype, transform.buffer, view, cx.loc)
            case OnBlock():
                view = _on_block(cx, view, transform)
            case OnDevice():
                view = on_peer(cx, view, transform.peer)
            case OnDevices():
                view = Multicast(name, shape, dtype, view, tuple(on_peer(cx, view, x) for x in transform.peers))
            case Im2col() if is_loose:
                view = Windows(name, transform.shape_from(shape), dtype, view, transform)
            case Im2col():
                cause, fix = "It was indexed for a value.", "Pass it to copy_gmem_to_smem."
                raise SpecError("Only a copy can read an im2col_ref.", cx.loc, cause=cause, fix=fix)
            case Relabel() | _jax.MemorySpaceCast() | Overhang() | Direct() | Untile() | Unswizzle():
                pass
            case _:
                what = f"A view made by {type(transform).__name__}"
                raise cx.unsupported(what, "Use .at, .reshape, .transpose or .bitcast.")
        if mode is not None and is_loose and isinstance(transform, REARRANGING):
            view = Guarded(name, view.shape, view.dtype, view, mode)
    return view


def _on_block(cx: Converter, view: View, transform: OnBlock) -> View:
    require_in_range(cx, transform.indices, transform.limits)
    last = next((level.size - 1 for level in cx.gpu.levels if level.name == "block"), 0)
    # Safety never rests on an assert.
    return on_block(cx, view, Affine.of(cx.apply("min", cx.apply("max", transform.block, 0), last)))


def _padded(cx: Converter, view: View, shape: Shape) -> View:
    for axis, (size, length) in enumerate(zip(view.sizes(cx), shape, strict=True)):
        if not size.is_constant:
            cx.require(
                cx.all_hold(size, length - size),
                f"A slice of {view.name} does not fit its block.",
                ("It has size ", cx.index(size), f" along axis {axis}, where the block has size {length}."),
                "Keep the size between 0 and the bound.",
            )
    return Clipped(view.name, shape, view.dtype, view, (Affine(),) * len(shape), (True,) * len(shape))


def _indexed(cx: Converter, view: View, indices: tuple[Any, ...], array_shape: Shape, is_loose: bool) -> View:
    indices = tuple(i.read(cx, i.whole()) if isinstance(i, View) else i for i in indices)
    for index in indices:
        start = index.start if isinstance(index, Slice) else index
        if isinstance(start, Value) and start.dtype == dtypes.BOOL and start.shape:
            raise SpecError(
                f"A boolean mask is used as an index of {view.name}.",
                cx.loc,
                cause="It is not an integer, and how many elements it selects depends on the data.",
                fix="Keep the shape: use jnp.where(mask, ref[...], 0), or pass mask= to load or store.",
            )
        if isinstance(start, Value) and not dtypes.is_integer(start.dtype):
            raise SpecError(
                f"An index of {view.name} is not an integer.",
                cx.loc,
                cause=f"It has dtype {start.dtype}.",
                fix="Divide with //, or convert it with .astype(jnp.int32).",
            )
    indices = tuple(
        _slice(cx, view, i, size) if isinstance(i, Slice) else i for i, size in zip(indices, view.shape, strict=True)
    )
    slices = [(i.size, size) for i, size in zip(indices, view.shape, strict=True) if isinstance(i, Slice)]
    step = Indexed(view.name, (), view.dtype, view, indices, array_shape, is_loose)
    return replace(step, shape=step.arrange([bound if isinstance(n, Value) else n for n, bound in slices]))


def _slice(cx: Converter, view: View, given: Slice, axis_size: int) -> Slice:
    """The slice in plain integers, which are small enough that its positions cannot wrap."""
    start, size = (x if isinstance(x, Value) else int(x) for x in (given.start, given.size))
    length = axis_size if isinstance(size, Value) else size
    stride = int(given.stride)
    if abs(stride) * max(length, 1) <= FAR // 2:
        return Slice(start, size, stride)
    if length <= 1 and not isinstance(size, Value):
        return Slice(start, size, 1)
    raise LimitError(
        f"A slice of {view.name} spans too many elements.",
        cx.loc,
        cause=f"It takes up to {length:,} at a stride of {stride:,}, and may span at most {FAR // 2:,}.",
        fix=f"Keep the slice within its axis, which has size {axis_size:,}.",
    )
