"""The block of a Ref that a pipeline's `BlockSpec` selects at a grid point."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from tilax import _jax
from tilax.errors import SpecError, UnsupportedError
from tilax.language.access import Slice, ds
from tilax.language.specs import BlockSpec, BoundedSlice, Element, Indirect, Squeezed
from tilax.language.views import pad_ref


def block_shape(spec: BlockSpec, whole: Sequence[int]) -> tuple[int, ...]:
    dims: Sequence[Any] = whole if spec.block_shape is None else spec.block_shape
    return tuple(getattr(dim, "block_size", dim) for dim in dims if not (dim is None or isinstance(dim, Squeezed)))


def block_index(spec: BlockSpec, point: Sequence[Any], rank: int) -> list[Any]:
    """What the index map returns at a grid point, with any Ref of indices read."""
    result: Any = (0,) * rank if spec.index_map is None else spec.index_map(*point)
    return [x[...] if _jax.is_ref(x) else x for x in (result if isinstance(result, tuple | list) else [result])]


def checked_block_index(spec: BlockSpec, rank: int, point: Sequence[Any]) -> list[Any]:
    entries = block_index(spec, point, rank)
    dims = [None] * rank if spec.block_shape is None else spec.block_shape
    if not len(entries) == len(dims) == rank:
        raise SpecError(
            "A BlockSpec of the pipeline does not have the rank of its Ref.",
            spec._loc,
            cause=f"The Ref has {rank} axes, the block has {len(dims)}, and the index_map returns {len(entries)}.",
            fix="Give a size and an index for each axis of the Ref.",
        )
    for dim, entry in zip(dims, entries, strict=True):
        _check_entry(spec, dim, entry)
    return entries


def block_slices(spec: BlockSpec, point: Sequence[Any], shape: Sequence[int] | None) -> tuple[Any, ...]:
    """The block at a grid point, as an index for each axis. It stops at the end of an array of `shape`, if given."""
    if spec.block_shape is None:
        return tuple(ds(0, length) for length in shape or ())
    lengths = [None] * len(spec.block_shape) if shape is None else shape
    entries = checked_block_index(spec, len(lengths), point)
    slices = []
    for dim, entry, length in zip(spec.block_shape, entries, lengths, strict=True):
        if isinstance(dim, Element) and any(dim.padding):
            summary = "Element padding is not supported beside BoundedSlice, Indirect or custom copies."
            raise UnsupportedError(summary, spec._loc, fix="Pad the array instead.")
        if dim is None or isinstance(dim, Squeezed | BoundedSlice | Indirect):
            slices.append(entry)
            continue
        size: Any = getattr(dim, "block_size", dim)
        start = jnp.int32(entry if isinstance(dim, Element) else entry * size)
        may_overhang = length is not None and (isinstance(dim, Element) or length % size)
        slices.append(ds(start, jnp.minimum(size, length - start) if may_overhang else size))
    return tuple(slices)


def sliced(ref: Any, slices: Sequence[Any]) -> Any:
    """`ref.at[slices]`, except that an array of indices keeps its place among the axes."""
    index: list[Any] = []
    for entry in slices:
        is_gather = not isinstance(entry, Slice) and getattr(entry, "ndim", 0) > 0
        if is_gather:
            ref = ref.at[(*[slice(None)] * len(index), entry)]
        index.append(slice(None) if is_gather else entry)
    return ref.at[tuple(index)]


def block_of(ref: Any, spec: BlockSpec, point: Sequence[Any]) -> Any:
    """The block at a grid point, as a view of its full shape."""
    if spec.block_shape is None:
        return ref
    return pad_ref(sliced(ref, block_slices(spec, point, ref.shape)), block_shape(spec, ()))


def _is_integer_scalar(x: Any) -> bool:
    return isinstance(x, int) or (getattr(x, "shape", None) == () and jnp.issubdtype(x.dtype, jnp.integer))


def _check_entry(spec: BlockSpec, dim: Any, entry: Any) -> None:
    if isinstance(dim, BoundedSlice):
        is_valid, wanted = isinstance(entry, Slice), "pl.ds(start, size)"
    elif isinstance(dim, Indirect):
        is_valid, wanted = getattr(entry, "shape", None) == (dim.block_size,), f"{dim.block_size} indices"
    else:
        is_valid, wanted = _is_integer_scalar(entry), "an integer scalar"
    if not is_valid:
        raise SpecError(
            "The index_map returns the wrong kind of index.",
            spec._loc,
            cause=f"For an axis of {dim!r} it returns {entry!r}.",
            fix=f"Return {wanted}.",
        )
