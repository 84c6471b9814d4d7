"""Sorting, and the largest elements. No algorithm here takes longer for one order of its input than for another."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from tilax.frontend.converter import Converter, Equation, Item, expansion, rule
from tilax.frontend.rules.bits import total_order
from tilax.ir import Affine, Value, Window, dtypes, lanes

_MAX_COUNTED = 256  # Up to this length, comparing every pair beats a sorting network.
_MAX_PAIRS = 1 << 22  # In one tile. An interpreter holds them all at once.
_MAX_UNGROUPED = 64  # A row this short gains nothing from groups.
_FEW, _SHORT = 8, 256  # So few picks from rows this short stay in a GPU's registers, which a tournament would leave.
_LEAST_GROUP = 16  # A whole vector on any CPU.
_PICKS_A_PASS = 8  # What one pass of the sorting network costs.
_NOWHERE = np.int32(np.iinfo(np.int32).max)

_shift_p = Primitive("tilax_shift")
_shift_p.def_abstract_eval(lambda x, distance, axis: x)


@rule(_shift_p.name)
def _shift(cx: Converter, eq: Equation, x: Value, distance: Value) -> Value:
    """`x[i + distance]`, or zero beyond the ends. JAX's spelling, a slice of a padded array, would make that array."""
    axis, index = eq.params["axis"], list(lanes(x.shape))
    index[axis] += Affine.of(distance)
    return cx.reindex(x, Window(x.shape, tuple(index), (index[axis], x.shape[axis] - 1 - index[axis])))


def _precedes(first: Sequence[jax.Array], second: Sequence[jax.Array]) -> jax.Array:
    """The lexicographic order."""
    is_less = first[-1] < second[-1]
    for one, other in zip(first[-2::-1], second[-2::-1], strict=True):
        is_less = (one < other) | ((one == other) & is_less)
    return is_less


def _ranking(keys: Sequence[jax.Array], axis: int) -> jax.Array:
    """The positions that put integer keys in lexicographic order, ties in their own."""
    n = keys[0].shape[axis]
    return (_counting if n <= _MAX_COUNTED and keys[0].size * n <= _MAX_PAIRS else _merging)(keys, axis)


def _counting(keys: Sequence[jax.Array], axis: int) -> jax.Array:
    """An enumeration sort: an element's rank is the number that precede it. It is quadratic, but has no loop."""
    place = lax.broadcasted_iota(np.int32, keys[0].shape, axis)
    others, own = ([jnp.expand_dims(x, new) for x in (*keys, place)] for new in (axis + 1, axis))
    rank = _precedes(others, own).sum(axis, np.int32)
    return jnp.where(jnp.expand_dims(rank, axis + 1) == own[-1], others[-1], 0).max(axis)


def _merging(keys: Sequence[jax.Array], axis: int) -> jax.Array:
    """A sorting network.

    It is Batcher's merge exchange (Knuth, 5.2.2M), which needs no padding to a power of two. All the comparators of
    a pass span one distance, so an element finds its partner in a shifted copy and nothing is gathered.
    """
    shape = keys[0].shape
    n, place = shape[axis], lax.broadcasted_iota(np.int32, shape, axis)
    levels = (n - 1).bit_length()
    shifted = functools.partial(_shift_p.bind, axis=axis)

    def exchange(columns: list[jax.Array], distance: jax.Array, bit: jax.Array, wanted: jax.Array) -> list[jax.Array]:
        """Order each pair `i, i + distance` for which `i & bit == wanted`."""
        is_first = place & bit == wanted
        partner = jnp.where(is_first, place + distance, place - distance)
        others = [lax.select(is_first, shifted(x, distance), shifted(x, -distance)) for x in columns]
        swaps = (_precedes(others, columns) == is_first) & (partner >= 0) & (partner < n)
        return [lax.select(swaps, theirs, own) for theirs, own in zip(others, columns, strict=True)]

    def merge(level: jax.Array, columns: list[jax.Array]) -> list[jax.Array]:
        bit = np.int32(1) << (levels - 1 - level)

        def step(k: jax.Array, columns: list[jax.Array]) -> list[jax.Array]:
            wanted = jnp.minimum(k, 1) * bit
            return exchange(columns, jnp.where(k == 0, bit, (np.int32(1) << (levels - k)) - bit), bit, wanted)

        return lax.fori_loop(np.int32(0), level + 1, step, columns)

    return lax.fori_loop(np.int32(0), np.int32(levels), merge, [*keys, place])[-1]


def _sort_keys(x: jax.Array) -> list[jax.Array]:
    """Zeros are equal, and every NaN comes last."""
    if x.dtype.kind == "c":
        return _sort_keys(x.real) + _sort_keys(x.imag)
    if dtypes.is_float(x.dtype):
        x = x.astype(dtypes.widened(x.dtype))
        x = jnp.where(jnp.isnan(x), jnp.nan, jnp.where(x == 0, 0, x))
    return [total_order(x)]


@expansion("sort", kinds=["plain", "complex", "key"])
def _sort(*arrays: jax.Array, dimension: int, num_keys: int, **_: Any) -> list[jax.Array]:
    order = _ranking([key for x in arrays[:num_keys] for key in _sort_keys(x)], dimension)
    return [jnp.take_along_axis(x, order.astype(np.uint32), dimension, mode="clip") for x in arrays]


class _Entry(NamedTuple):
    """Keys and their positions. Entries are ordered by key, and then by position, so no two are equal."""

    key: jax.Array
    position: jax.Array


def _least(entries: _Entry) -> _Entry:
    """The first in order along the last axis, which stays."""
    key = entries.key.min(-1, keepdims=True)
    return _Entry(key, jnp.where(entries.key == key, entries.position, _NOWHERE).min(-1, keepdims=True))


def _following(entries: _Entry, last: _Entry) -> _Entry:
    """The first that comes after `last`. If none does, one that comes after every real entry."""
    key = jnp.where(_precedes(last, entries), entries.key, _highest(entries.key)).min(-1, keepdims=True)
    is_next = (entries.key == key) & (entries.position > jnp.where(key == last.key, last.position, -1))
    return _Entry(key, jnp.where(is_next, entries.position, _NOWHERE).min(-1, keepdims=True))


def _places(x: jax.Array) -> jax.Array:
    return lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)


def _highest(key: jax.Array) -> np.ndarray:
    return np.array(dtypes.limits(key.dtype)[1], key.dtype)


def _picking(key: jax.Array, count: int) -> jax.Array:
    """The positions of the `count` least keys of each row, each found as the least that comes after the one before."""
    entries = _Entry(key, _places(key))

    def pick(n: jax.Array, state: tuple[_Entry, jax.Array]) -> tuple[_Entry, jax.Array]:
        picked = _following(entries, state[0])
        return picked, jnp.where(_places(state[1]) == n, picked.position, state[1])

    first = _least(entries)
    order = jnp.broadcast_to(first.position, (*key.shape[:-1], count))
    return lax.fori_loop(np.int32(1), np.int32(count), pick, (first, order))[1]


def _tournament(key: jax.Array, count: int) -> jax.Array:
    """The same by a tournament of two rounds, in `n + count * sqrt(n)` steps for a row of `n`.

    The row is cut into groups, and the head of a group is its least entry that has not been picked. A pick takes
    the least head, and searches only that group for the next. Padding comes after every real entry, so is never picked.
    """
    *rows, n = key.shape
    size = max(_LEAST_GROUP, 1 << (n.bit_length() // 2))
    groups = lax.pad(key, _highest(key), [(0, 0, 0)] * len(rows) + [(0, -n % size, 0)]).reshape(*rows, -1, size)

    def pick(k: jax.Array, state: tuple[_Entry, jax.Array]) -> tuple[_Entry, jax.Array]:
        heads, order = state
        picked = _least(heads)
        group = picked.position >> (size.bit_length() - 1)
        members = jnp.take_along_axis(groups, group[..., None].astype(np.uint32), -2, mode="clip")[..., 0, :]
        successor = _following(_Entry(members, group * size + _places(members)), picked)
        heads = jax.tree.map(lambda new, old: jnp.where(_places(old) == group, new, old), successor, heads)
        return heads, jnp.where(_places(order) == k, picked.position, order)

    least, offset = (x[..., 0] for x in _least(_Entry(groups, _places(groups))))
    start = _Entry(least, _places(offset) * size + offset), jnp.zeros((*rows, count), np.int32)
    return lax.fori_loop(np.int32(0), np.int32(count), pick, start)[1]


def _selecting(key: jax.Array, count: int) -> jax.Array:
    """The positions of the `count` least keys of each row, by the cheapest method."""
    n = key.shape[-1]
    if count == 1 or (count <= _FEW and n <= _SHORT) or (n <= _MAX_UNGROUPED and count <= n // 2):
        return _picking(key, count)
    passes = (n - 1).bit_length() ** 2 // 2
    if n > _MAX_UNGROUPED and count <= max(n // 8, _PICKS_A_PASS * passes):
        return _tournament(key, count)
    return _ranking([key], key.ndim - 1)[..., :count]


@expansion("top_k")
def _top_k(x: jax.Array, *, k: int, axis: int, largest: bool = True, **_: Any) -> tuple[jax.Array, jax.Array]:
    """The `k` largest or smallest elements, and their positions."""
    key = ~total_order(x) if largest else total_order(x)
    order = jnp.moveaxis(_selecting(jnp.moveaxis(key, axis, -1), k), -1, axis)
    return jnp.take_along_axis(x, order.astype(np.uint32), axis, mode="clip"), order


@rule("approx_top_k")
def _approximate_top_k(cx: Converter, eq: Equation, x: Value) -> list[Item]:
    """The answer is exact."""
    axis = eq.params["reduction_dimension"]
    return cx.expand(_top_k, eq.inputs, [x], k=eq.output.shape[axis], axis=axis, largest=eq.params["is_max_k"])
