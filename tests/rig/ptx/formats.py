"""PTX's types, and how registers hold them.

A register holds the array that was last written to it, and is reinterpreted as it is read. Floats narrower than 32 bits
are held as their bits.
"""

import numpy as np

PRED, F32, F64 = np.dtype(bool), np.dtype(np.float32), np.dtype(np.float64)
UINT = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}  # By their size in bytes.

BITS = ("b16", "b32", "b64")
UNSIGNED = ("u16", "u32", "u64")
SIGNED = ("s16", "s32", "s64")
INTEGERS = UNSIGNED + SIGNED
HALVES = ("f16", "bf16", "f16x2", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)

DTYPES = {f"{kind}{8 * size}": UINT[size] for kind in "bu" for size in UINT}
DTYPES |= {f"s{8 * size}": np.dtype(f"i{size}") for size in UINT}
DTYPES |= {"pred": PRED, "f32": F32, "f64": F64}
DTYPES |= dict.fromkeys(("f16", "bf16", "e4m3x2", "e5m2x2"), UINT[2])
DTYPES |= dict.fromkeys(("f16x2", "bf16x2", "u16x2", "s16x2", "tf32"), UINT[4])

POISON = np.array([0x7FFF_7FFF_7FFF_7FFF], np.uint64)  # A NaN in every float format, and far from any address.


def poison(size):
    """`size` bytes of what has never been written."""
    return np.full(-(-size // 8), POISON[0]).view(np.uint8)[:size]


def reinterpret(x, dtype):
    """The bits of `x` as `dtype`: the low ones if that is narrower, and extended by `x`'s sign if it is wider."""
    if x.dtype == dtype:
        return x
    if dtype == PRED:
        return x != 0
    if x.dtype == F32:
        # Moves and loads write integers, so this came from arithmetic, where a GPU has only one NaN.
        nan, x = np.isnan(x), x.view(np.uint32)
        if nan.any():
            x = np.where(nan, np.uint32(0x7FFF_FFFF), x)
    elif x.dtype == F64:
        x = x.view(np.uint64)
    if x.itemsize != dtype.itemsize:
        x = x.astype(UINT[dtype.itemsize])
    return x.view(dtype)


def split(x, dtype):
    """The parts of each element, lowest first, along a new last axis."""
    return np.ascontiguousarray(x)[..., None].view(dtype)


def join(parts):
    """The inverse of `split`, as unsigned integers."""
    return np.ascontiguousarray(parts).view(UINT[parts.shape[-1] * parts.itemsize])[..., 0]
