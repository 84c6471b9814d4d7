"""The ops that combine many elements: reductions, scans, dots and atomic updates."""

import numpy as np

from tilax.ir import DType, dtypes, numerics
from tilax.ir.functions import Combiner
from tilax.ir.numerics import COMBINERS, Array
from tilax.ir.ops import AtomicKind


def _accumulator(combiner: Combiner, dtype: DType) -> DType:
    """A backend may add in any order, so the judge's sums are the most exact that it can make."""
    return dtypes.FLOAT64 if combiner == "add" and dtypes.is_float(dtype) else dtype


def reduce(combiner: Combiner, x: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(COMBINERS[combiner].reduce(x, axes, _accumulator(combiner, x.dtype), keepdims=True), x.dtype)


def cumulative(combiner: Combiner, x: Array, axis: int, reverse: bool) -> Array:
    if reverse:
        return np.flip(cumulative(combiner, np.flip(x, axis), axis, False), axis)
    totals = COMBINERS[combiner].accumulate(x, axis, _accumulator(combiner, x.dtype)).astype(x.dtype)
    return totals + np.zeros((), x.dtype) if combiner == "add" else totals  # XLA's sum starts at +0.


def dot(lhs: Array, rhs: Array, dtype: DType) -> Array:
    if dtypes.is_integer(dtype) and lhs.shape[-1] * 4 ** dtypes.bits(lhs.dtype) <= 2**53:
        # NumPy multiplies floats far faster than integers, and these sums are exact in float64.
        return dot(lhs, rhs, dtypes.FLOAT64).astype(np.int64).astype(dtype)
    return numerics.convert(lhs, dtype) @ numerics.convert(rhs, dtype)


def atomic(kind: AtomicKind, memory: Array, offsets: Array, values: Array, expected: Array) -> Array:
    """Update the flat `memory` at each offset in turn, and return what each update found there."""
    found = np.empty_like(values)
    for turn in _turns(offsets):
        found[turn] = old = memory[offsets[turn]]
        memory[offsets[turn]] = _updated(kind, old, values[turn], expected[turn])
    return found


def _turns(offsets: Array) -> list[Array]:
    """The positions of each offset's first use, then those of its second use, and so on."""
    order = np.argsort(offsets, kind="stable")
    repeats = np.arange(offsets.size) - np.searchsorted(offsets[order], offsets[order])
    return np.split(order[np.argsort(repeats, kind="stable")], np.cumsum(np.bincount(repeats))[:-1])


def _updated(kind: AtomicKind, old: Array, value: Array, expected: Array) -> Array:
    if kind == "xchg":
        return value
    if kind == "cas":
        return np.where(numerics.bit_pattern(old) == numerics.bit_pattern(expected), value, old)
    wide = dtypes.widened(old.dtype)
    combined = numerics.evaluate(kind, [numerics.convert(old, wide), numerics.convert(value, wide)], wide)
    return numerics.convert(combined, old.dtype)
