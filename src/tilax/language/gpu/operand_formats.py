"""The orders in which Blackwell keeps the scales and the sparsity of an operand, as plain functions of arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from tilax.errors import SpecError, UnsupportedError
from tilax.language.views import describe

ROWS = 128  # Of tensor memory, and so of a tile of scales or of metadata.
METADATA_COLUMNS = 64


def scales_shape(rows: int, columns: int, *, is_split: bool) -> tuple[int, ...]:
    """The shape in `SMEM` of scales that have this one in `TMEM`. `is_split` is `SCALES_M64_COLLECTIVE_LAYOUT`."""
    return (1, -(-columns // 4), 64, 16) if is_split else (-(-rows // ROWS), -(-columns // 4), 32, 16)


def unshuffle_scales(tiles: jax.Array, rows: int, columns: int) -> jax.Array:
    bands, quads, lanes, _ = tiles.shape
    parts = tiles.reshape(bands, quads, lanes // 32, 32, 4, 4).transpose(0, 2, 4, 3, 1, 5)
    return parts.reshape(-1, 4 * quads)[:rows, :columns]


def scaled(x: jax.Array, scales: jax.Array, axis: int) -> jax.Array:
    """A matrix times its scales, which have a row for each index of the other axis, and divide `axis` into groups."""
    factors = jnp.repeat(scales.astype(np.float32), x.shape[axis] // scales.shape[1], axis=1)
    product = x.astype(np.float32) * (factors if axis == 1 else factors.T)
    # Two floats of 8 bits have at most 4 significant bits each, so bfloat16 holds their product.
    return product.astype(jnp.bfloat16) if jax.dtypes.itemsize_bits(x.dtype) <= 8 else product


def metadata_shape(rows: int, columns: int) -> tuple[int, ...]:
    return -(-rows // ROWS), -(-columns // METADATA_COLUMNS), ROWS, METADATA_COLUMNS


def untile_metadata(tiles: jax.Array, rows: int, columns: int) -> jax.Array:
    return tiles.transpose(0, 2, 1, 3).reshape(len(tiles) * ROWS, -1)[:rows, :columns]


def _exchanged(meta: jax.Array, operand_dtype: DTypeLike) -> jax.Array:
    """For operands of 16 bits, the row and the column exchange their bits of value 8. It is its own inverse."""
    bits = jax.dtypes.itemsize_bits(np.dtype(operand_dtype))
    if bits not in (8, 16):
        raise UnsupportedError.here(
            f"A sparse product of {np.dtype(operand_dtype)} is not supported.",
            cause="Its metadata has a defined order only for operands of 8 and 16 bits.",
            fix="Convert the operands to such a type.",
        )
    if bits == 8:
        return meta
    rows, columns = meta.shape
    if rows % 16 or columns % 16:
        cause = f"It is {describe(meta)}, and is ordered in squares of 16."
        fix = "Make M a multiple of 16, and K of 32."
        raise SpecError.here("The metadata of a 16-bit sparse operand has a ragged shape.", cause=cause, fix=fix)
    return meta.reshape(rows // 16, 2, 8, columns // 16, 2, 8).swapaxes(1, 4).reshape(rows, columns)


def format_tcgen05_sparse_metadata(meta: ArrayLike, operand_dtype: DTypeLike) -> jax.Array:
    """Arrange the places of a sparse operand for `async_copy_sparse_metadata_to_tmem`. It is plain JAX.

    `meta` is `uint2[M, K / 4, 2]`: for each four elements of a row, the two that are kept. The result has the shape
    `[M / 128, K / 128, 128, 64]`.
    """
    meta = jnp.asarray(meta)
    is_tiled = meta.ndim == 3 and meta.shape[2] == 2 and not (len(meta) % ROWS or 2 * meta.shape[1] % METADATA_COLUMNS)
    if not is_tiled or meta.dtype != jnp.uint2:
        raise SpecError.here(
            "Sparse metadata has the wrong type.",
            cause=f"It is {describe(meta)}.",
            fix="Give uint2[M, K / 4, 2], where M and K are multiples of 128.",
        )
    places = _exchanged(meta.astype(np.uint8).reshape(len(meta), -1), operand_dtype)
    return places.reshape(len(meta) // ROWS, ROWS, -1, METADATA_COLUMNS).transpose(0, 2, 1, 3).astype(meta.dtype)


def densify(a: jax.Array, meta: Any) -> jax.Array:
    """The whole of a matrix, from two of each four elements of its rows and their places."""
    rows, groups = len(a), a.shape[1] // 2
    places = _exchanged(meta.astype(np.int32), a.dtype).reshape(rows, groups, 2)
    pairs, shape = a.reshape(rows, groups, 2), (rows, groups, 4)
    dense, column = jnp.zeros(shape, a.dtype), lax.broadcasted_iota(np.int32, shape, 2)
    for k in range(2):
        dense = lax.select(places[..., k : k + 1] == column, jnp.broadcast_to(pairs[..., k : k + 1], shape), dense)
    return dense.reshape(rows, 4 * groups)
