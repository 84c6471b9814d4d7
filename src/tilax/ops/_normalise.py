"""Softmax, layer norm and RMS norm. Each program takes whole rows, and computes in float32."""

import math
import operator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

import tilax as pl
from tilax.ops._checks import check_shape, floats

_BLOCK_ELEMENTS = 1 << 15


def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """`jax.nn.softmax` along one axis."""
    x = floats("softmax", "x", x)
    try:
        axis = operator.index(axis)
    except TypeError:
        raise TypeError(f"softmax takes one integer as axis, not {axis!r}.") from None
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(f"softmax has no axis {axis} in an array of shape {list(x.shape)}.")
    return _softmax(x, axis % x.ndim)


def layer_norm(
    x: ArrayLike, scale: ArrayLike | None = None, bias: ArrayLike | None = None, *, epsilon: float = 1e-5
) -> Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis, which `scale` and `bias` match."""
    return _norm(*_checked("layer_norm", x, scale=scale, bias=bias), float(epsilon), True)


def rms_norm(x: ArrayLike, scale: ArrayLike | None = None, *, epsilon: float = 1e-6) -> Array:
    """`x / sqrt(mean(x * x) + epsilon) * scale` over the last axis, which `scale` matches."""
    return _norm(*_checked("rms_norm", x, scale=scale), float(epsilon), False)


def _checked(op: str, x: ArrayLike, **vectors: ArrayLike | None) -> tuple[Array, dict[str, Array]]:
    x = floats(op, "x", x)
    if x.ndim == 0:
        raise ValueError(f"{op} takes x of shape [..., d], not a scalar.")
    given = {name: floats(op, name, vector) for name, vector in vectors.items() if vector is not None}
    for name, vector in given.items():
        check_shape(op, name, vector, x.shape[-1:])
    return x, given


def _fit(count: int, each: int) -> int:
    """How many of `count` things, of `each` elements, go in a block."""
    return min(count, pl.next_power_of_2(pl.cdiv(_BLOCK_ELEMENTS, each)))


@partial(jax.jit, static_argnums=1)
def _softmax(x: Array, axis: int) -> Array:
    if x.size == 0:
        return x
    outer, width, inner = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    columns = min(inner, 64)
    rows = _fit(outer, width * columns)
    spec = pl.BlockSpec((rows, width, columns if inner > 1 else None), lambda i, j: (i, 0, j))
    stacked, grid = x.reshape(outer, width, inner), (pl.cdiv(outer, rows), pl.cdiv(inner, columns))
    call = pl.pallas_call(_softmax_kernel, stacked, grid=grid, in_specs=[spec], out_specs=spec, name="softmax")
    return call(stacked).reshape(x.shape)


def _softmax_kernel(x_ref: Any, out_ref: Any) -> None:
    x = x_ref[...].astype(jnp.float32)
    weights = jnp.exp(x - lax.stop_gradient(x.max(1, keepdims=True)))
    out_ref[...] = (weights * (1 / weights.sum(1, keepdims=True))).astype(out_ref.dtype)


@partial(jax.jit, static_argnums=(2, 3))
def _norm(x: Array, vectors: dict[str, Array], epsilon: float, centred: bool) -> Array:
    if x.size == 0:
        return x
    matrix = x.reshape(-1, x.shape[-1])
    rows = _fit(*matrix.shape)
    spec = pl.BlockSpec((rows, x.shape[-1]), lambda i: (i, 0))
    return pl.pallas_call(
        partial(_norm_kernel, epsilon=epsilon, centred=centred),
        out_shape=matrix,
        grid=pl.cdiv(len(matrix), rows),
        in_specs=[spec, dict.fromkeys(vectors, pl.no_block_spec)],
        out_specs=spec,
        name="layer_norm" if centred else "rms_norm",
    )(matrix, vectors).reshape(x.shape)


def _norm_kernel(x_ref: Any, refs: dict[str, Any], out_ref: Any, *, epsilon: float, centred: bool) -> None:
    x = x_ref[...].astype(jnp.float32)
    if centred:
        x -= x.mean(1, keepdims=True)
    x *= lax.rsqrt((x * x).mean(1, keepdims=True) + epsilon)
    if "scale" in refs:
        x *= refs["scale"][...].astype(jnp.float32)[None]
    if "bias" in refs:
        x += refs["bias"][...].astype(jnp.float32)[None]
    out_ref[...] = x.astype(out_ref.dtype)
