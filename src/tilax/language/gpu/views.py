"""The views that a GPU adds: a copy's bounds, another block's memory, and the windows of a convolution."""

import enum
import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from tilax import _jax
from tilax.errors import SpecError
from tilax.language.gpu.memory import GMEM, SMEM, SwizzleTransform, TilingTransform, Transform, require_space
from tilax.language.gpu.teams import block_index, cluster_axes
from tilax.language.views import Choice, bind_views, describe, view_primitive, with_transform

is_read_only_p = view_primitive("tilax_is_read_only")


class OOBFillMode(enum.IntEnum):
    """What a copy reads outside its array. It gets zeros in each mode, and the checker holds it to the first two."""

    UNDEFINED = 0
    PROMISE_IN_BOUNDS = 1
    ZEROS = 2


class SameType:
    """The base of the transforms that leave a Ref's type as it is."""

    def transform_type(self, aval: _jax.Aval) -> _jax.Aval:
        return aval

    def pretty_print(self, context: Any) -> Any:
        return _jax.pretty_text(f"{{{type(self).__name__}}}")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Overhang(SameType):
    """Gives the transforms before it the bounds of a copy."""

    mode: OOBFillMode = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Direct(SameType):
    """Marks an access that one of the dialect's own calls makes."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Untile(SameType):
    """Shows that a Ref was allocated with a `TilingTransform`."""

    tiling: tuple[int, ...] = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unswizzle(SameType):
    """Shows that a Ref was allocated with a `SwizzleTransform`."""

    swizzle: int = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class OnBlock(SameType):
    """The same memory of another block of the cluster."""

    block: Any
    indices: list[Any]  # What the user gave. `limits` has a description and a size for each.
    limits: tuple[tuple[str, int], ...] = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Im2col(SameType):
    """Each position of a window on the middle axes becomes a row."""

    window: tuple[int, ...] = field(metadata={"static": True})
    padding: tuple[tuple[int, int], ...] = field(metadata={"static": True})

    def positions(self, shape: Sequence[int]) -> tuple[int, ...]:
        axes = zip(shape[1:-1], self.padding, self.window, strict=True)
        return tuple(size + low + high - length + 1 for size, (low, high), length in axes)

    def shape_from(self, shape: Sequence[int]) -> tuple[int, ...]:
        return shape[0] * math.prod(self.positions(shape)), *self.window, shape[-1]

    def transform_type(self, aval: _jax.Aval) -> _jax.Aval:
        if isinstance(aval, jax.ref.AbstractRef):
            return aval.update(inner_aval=self.transform_type(aval.inner_aval))
        return jax.core.ShapedArray(self.shape_from(aval.shape), aval.dtype)


def _with(view: Any, transform: Any) -> Any:
    if isinstance(view, Choice):
        return view.map(lambda each: _with(each, transform))
    return with_transform(view, transform)


def showing(ref: Any, transforms: Sequence[Transform]) -> Any:
    """The same Ref, as a view whose `.transforms` undo those of its allocation, last first. Libraries read them."""
    for transform in reversed(transforms):
        if isinstance(transform, TilingTransform):
            ref = with_transform(ref, Untile(transform.tiling))
        elif isinstance(transform, SwizzleTransform):
            ref = with_transform(ref, Unswizzle(transform.swizzle))
    return ref


def overhanging(view: Any, mode: OOBFillMode = OOBFillMode.ZEROS) -> Any:
    """`view` with the bounds of its whole array, outside which a read gives zero and a write is dropped.

    Its chained `.at` calls only add offsets. Those that follow are checked as usual.
    """
    return _with(view, Overhang(mode))


def directly(view: Any) -> Any:
    """`view`, to index with no error if it is in TMEM, and with no wait if it is an accumulator."""
    return _with(view, Direct())


def is_read_only(view: Any) -> jax.Array:
    """Whether the Ref under a view is an input of the kernel that nothing writes. It is a constant in the IR."""
    return bind_views(is_read_only_p, [view], results=(jax.core.ShapedArray((), np.bool_),))[0]


def on_block(view: Any, block: Any) -> Any:
    """The same view in the block of the cluster that has this row-major number, which must be in range."""
    return _with(view, OnBlock(jnp.asarray(block, np.int32), [], ()))


def on_neighbour(function: str, view: Any, indices: Mapping[Hashable, Any]) -> Any:
    """`on_block` for the user's own indices along some axes of the cluster, which are checked."""
    sizes = cluster_axes(function, tuple(indices))
    for name, index in indices.items():
        if np.ndim(index) or not jnp.issubdtype(jnp.result_type(index), jnp.integer):
            cause, fix = f"The index along {name!r} is {index!r}.", "Pass a Python int or an int32 scalar."
            raise SpecError.here(f"{function} names a block by integer scalars.", cause=cause, fix=fix)
    limits = tuple((f"index of a block along {name!r}", size) for name, size in sizes.items())
    return _with(view, OnBlock(block_index(indices), [jnp.asarray(x, np.int32) for x in indices.values()], limits))


def cluster_ref(ref: Any, block_id: Mapping[Hashable, Any]) -> Any:
    """The same SMEM in the block of the cluster at `{axis: index}`. Omitted axes keep the caller's index."""
    require_space("cluster_ref", ref, SMEM)
    if not isinstance(block_id, Mapping):
        cause, fix = f"It is {block_id!r}.", "Write {axis_name: index}."
        raise SpecError.here("cluster_ref names a block by a dict.", cause=cause, fix=fix)
    return on_neighbour("cluster_ref", ref, block_id)


def im2col_ref(ref: Any, *, window_shape: Sequence[int], padding: Sequence[Sequence[int]] | None = None) -> Any:
    """A view of `[N, *spatial, C]` in GMEM as `[N * positions, *window_shape, C]`, which only a copy may read.

    Row `r` is the window at the `r`-th position, row-major, of the array with `(low, high)` zeros around each axis.
    """
    require_space("im2col_ref", ref, GMEM)

    def refuse(cause: str, fix: str) -> NoReturn:
        raise SpecError.here(f"im2col_ref cannot make this view of {describe(ref)}.", cause=cause, fix=fix)

    rank = len(ref.shape) - 2
    if isinstance(ref, Choice) or _jax.split_view(ref)[1]:
        refuse("The Ref is a view.", "Pass the whole Ref, and index the result.")
    if not 1 <= rank <= 3:
        refuse("It needs a batch axis, one to three spatial axes, and channels.", "Reshape the array outside.")
    window = tuple(map(operator.index, window_shape))
    pairs = tuple(tuple(map(operator.index, pair)) for pair in ([(0, 0)] * rank if padding is None else padding))
    if len(window) != rank or len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        cause = f"window_shape is {window_shape!r}, and padding is {padding!r}."
        refuse(cause, f"Give a size and a pair (low, high) for each of the {rank} spatial axes.")
    transform = Im2col(window, tuple((low, high) for low, high in pairs))
    if min(*window, *transform.positions(ref.shape)) < 1:
        refuse(f"A window of shape {window} has no position in it.", "Shrink the window, or add padding.")
    return with_transform(ref, transform)


def transpose_ref(ref: Any, permutation: Sequence[int]) -> Any:
    """An older spelling of `ref.transpose(permutation)`."""
    return ref.transpose(tuple(permutation))
