"""Sliding windows: pooling and convolution."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from tilax.frontend.converter import Converter, Equation, expansion, rule
from tilax.frontend.rules.reductions import reduce_with
from tilax.ir import Shape, Value, Window, functions, lanes

Padding: TypeAlias = Sequence[tuple[int, int]]

_patches_p = Primitive("tilax_patches")
_patches_p.def_abstract_eval(lambda x, *, shape, **_: jax.core.ShapedArray(shape, x.dtype))


@rule("tilax_patches")
def _patches_rule(cx: Converter, eq: Equation, x: Value) -> Value:
    position, rank = lanes(eq.output.shape), len(x.shape)
    steps = zip(position[:rank], eq.params["strides"], position[rank:], eq.params["dilation"], strict=True)
    return cx.reindex(x, Window(eq.output.shape, tuple(i * int(m) + j * int(n) for i, m, j, n in steps)))


def _patches(
    x: jax.Array,
    fill: Any,
    *,
    window_dimensions: Shape,
    window_strides: Shape,
    padding: Padding,
    base_dilation: Shape = (),
    window_dilation: Shape = (),
    **_: Any,
) -> jax.Array:
    """An array of twice the rank: the position of a window, then the position within it."""
    spacing, dilation = base_dilation or (1,) * x.ndim, window_dilation or (1,) * x.ndim
    x = lax.pad(x, jnp.array(fill, x.dtype), [(*ends, n - 1) for ends, n in zip(padding, spacing, strict=True)])
    axes = zip(x.shape, window_dimensions, dilation, window_strides, strict=True)
    counts = [max(0, (size - (n - 1) * gap - 1) // stride + 1) for size, n, gap, stride in axes]
    return _patches_p.bind(x, shape=(*counts, *window_dimensions), strides=window_strides, dilation=dilation)


def _inner_axes(x: jax.Array) -> tuple[int, ...]:
    return tuple(range(x.ndim, 2 * x.ndim))


def _extreme(combiner: functions.Combiner, x: jax.Array) -> Any:
    return np.array(functions.identity(combiner, x.dtype)).astype(x.dtype)


@expansion("reduce_window_sum", kinds=["plain", "empty"])
def _window_sum(x: jax.Array, **window: Any) -> jax.Array:
    return lax.reduce_sum(_patches(x, 0, **window), _inner_axes(x))


@expansion("reduce_window_max", kinds=["plain", "empty"])
def _window_max(x: jax.Array, **window: Any) -> jax.Array:
    return lax.reduce_max(_patches(x, _extreme("max", x), **window), _inner_axes(x))


@expansion("reduce_window_min", kinds=["plain", "empty"])
def _window_min(x: jax.Array, **window: Any) -> jax.Array:
    return lax.reduce_min(_patches(x, _extreme("min", x), **window), _inner_axes(x))


@expansion("reduce_window", kinds=["plain", "empty", "complex"])
def _reduce_window(*operands: jax.Array, jaxpr: Any, **window: Any) -> list[jax.Array]:
    arrays, inits = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    patches = [_patches(x, init, **window) for x, init in zip(arrays, inits, strict=True)]
    return reduce_with(*patches, *inits, jaxpr=jaxpr, dimensions=_inner_axes(arrays[0]))


def _chosen(x: jax.Array, select_prim: Primitive, window: dict[str, Any]) -> jax.Array:
    """The row-major offset in `x` of each window's first maximum or minimum."""
    is_max = select_prim.name == "ge"
    values = _patches(x, _extreme("max" if is_max else "min", x), **window)
    offsets = _patches(lax.iota(np.int32, x.size).reshape(x.shape), x.size, **window)
    best = (jnp.max if is_max else jnp.min)(values, _inner_axes(x), keepdims=True)
    return jnp.where((values == best) | jnp.isnan(values), offsets, x.size).min(_inner_axes(x))


@expansion("select_and_gather_add")
def _pooled_tangent(tangent: jax.Array, x: jax.Array, *, select_prim: Primitive, **window: Any) -> jax.Array:
    return tangent.ravel().at[_chosen(x, select_prim, window)].get(mode="fill", fill_value=0)


@expansion("select_and_scatter_add", kinds=["plain", "empty"])
def _pooled_cotangent(cotangent: jax.Array, x: jax.Array, *, select_prim: Primitive, **window: Any) -> jax.Array:
    return jnp.zeros(x.size, x.dtype).at[_chosen(x, select_prim, window)].add(cotangent).reshape(x.shape)


@expansion("conv_general_dilated", kinds=["plain", "empty", "complex"])
def _convolve(lhs: jax.Array, rhs: jax.Array, **params: Any) -> jax.Array:
    """One dot of the patches with the filters, batched over the groups."""
    lhs_axes, rhs_axes, result_axes = params["dimension_numbers"]
    batch_groups, feature_groups = params["batch_group_count"], params["feature_group_count"]
    lhs, rhs = lhs.transpose(lhs_axes), rhs.transpose(rhs_axes)
    (filters, features, *taps), batch = rhs.shape, lhs.shape[0] // batch_groups
    groups, rank = batch_groups * feature_groups, len(taps)
    patches = _patches(
        lhs,
        0,
        window_dimensions=(1, 1, *taps),
        window_strides=(1, 1, *params["window_strides"]),
        padding=((0, 0), (0, 0), *params["padding"]),
        base_dilation=(1, 1, *params["lhs_dilation"]),
        window_dilation=(1, 1, *params["rhs_dilation"]),
    )
    places, depth = patches.shape[2 : 2 + rank], features * math.prod(taps)
    patches = patches.reshape(batch_groups, batch, feature_groups, features, math.prod(places), math.prod(taps))
    rows = patches.transpose(0, 2, 1, 4, 3, 5).reshape(groups, batch * math.prod(places), depth)
    result = lax.dot_general(
        rows,
        rhs.reshape(groups, filters // groups, depth),
        (((2,), (2,)), ((0,), (0,))),
        params["precision"],
        params["preferred_element_type"],
    )
    result = result.reshape(groups, batch, math.prod(places), filters // groups).transpose(1, 0, 3, 2)
    return result.reshape(batch, filters, *places).transpose(np.argsort(result_axes).tolist())
