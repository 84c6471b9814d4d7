"""`cvt`: between integers and floats of every width."""

import ml_dtypes
import numpy as np

from rig.ptx.decoding import decodes
from rig.ptx.formats import DTYPES, FLOATS, INTEGERS, UINT, join, split
from rig.ptx.instructions.floats import rectify, saturate
from rig.ptx.instructions.moves import columns
from rig.ptx.rounding import FORMATS, MODES, flush, integer_to_odd, narrow, redirect, widen

_INTEGERS = ("u8", "s8", *INTEGERS)
_FLOATS = (*FLOATS, "e4m3x2", "e5m2x2")
_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@decodes("cvt")
def convert(d):
    to, source = d.need(*_INTEGERS, *_FLOATS, "tf32"), d.need(*_INTEGERS, *_FLOATS)
    if to == "tf32":
        d.elementwise(_to_tf32(d), source)
    elif to in _INTEGERS:
        d.elementwise((_between_integers if source in _INTEGERS else _to_integer)(d, to, source), source)
    elif source in _INTEGERS:
        d.elementwise(_from_integer(d, to), source)
    elif to.endswith("x2") and not source.endswith("x2"):
        each = _between_floats(d, to[:-2], source)
        d.elementwise(lambda high, low: join(each(columns([low, high]))), source, source)
    elif to.endswith("x2"):
        each, part = _between_floats(d, to[:-2], source[:-2]), UINT[DTYPES[source].itemsize // 2]
        d.elementwise(lambda pair: join(each(split(pair, part))), source)
    else:
        d.elementwise(_between_floats(d, to, source), source)


def _between_integers(d, to, source):
    dtype = DTYPES[to]
    if not d.take("sat"):
        return lambda x: x.astype(dtype)
    ours, theirs = np.iinfo(dtype), np.iinfo(DTYPES[source])
    return lambda x: x.clip(max(ours.min, theirs.min), min(ours.max, theirs.max)).astype(dtype)


def _to_integer(d, to, source):
    to_integral, flushes, dtype = _TO_INTEGRAL[d.need(*_TO_INTEGRAL)], d.take("ftz"), DTYPES[to]
    d.take("sat")  # It always saturates.
    limits = np.iinfo(dtype)
    # A NaN becomes 0, unless either side has 64 bits.
    of_nan = UINT[dtype.itemsize].type(1 << limits.bits - 1 if "64" in to + source else 0).view(dtype)

    def compute(x):
        x = widen(x, source)
        x = to_integral(flush(x, source) if flushes else x)
        too_large = x >= float(limits.max + 1)
        result = np.where(too_large | np.isnan(x), 0, np.maximum(x, limits.min)).astype(dtype)
        return np.where(too_large, dtype.type(limits.max), np.where(np.isnan(x), of_nan, result))

    return compute


def _from_integer(d, to):
    mode = d.need(*MODES)

    def compute(x):
        if to != "f64":
            return narrow(integer_to_odd(x), to, mode)
        nearest = x.astype(np.float64)
        if mode == "rn":
            return nearest
        return redirect(nearest, np.array([int(a) - int(b) for a, b in zip(x, nearest, strict=True)]), mode)

    return compute


def _between_floats(d, to, source):
    to_integral, mode = _TO_INTEGRAL.get(d.take(*_TO_INTEGRAL)), d.take(*MODES) or "rn"
    flushes, clamp = d.take("ftz"), {"sat": saturate, "relu": rectify}.get(d.take("sat", "relu"))
    largest = d.take("satfinite") and float(ml_dtypes.finfo(FORMATS[to]).max)

    def compute(x):
        x = widen(x, source)
        if flushes and source == "f32":
            x = flush(x, source)
        if to_integral:
            x = to_integral(x)
        if clamp:
            x = clamp(x)
        if largest:
            x = x.clip(-largest, largest)
        x = narrow(x, to, mode)
        return flush(x, to) if flushes and to == "f32" else x

    return compute


def _to_tf32(d):
    mode, rectifies, saturates = d.need("rna", "rn", "rz"), d.take("relu"), d.take("satfinite")

    def compute(x):
        bits = (rectify(x) if rectifies else x).view(np.uint32)
        half = {"rna": 0x1000, "rn": 0xFFF + (bits >> 13 & 1), "rz": 0}[mode]
        bits = bits + half & 0xFFFF_E000
        if saturates:
            bits = np.where(np.isinf(bits.view(np.float32)), bits - 0x2000, bits)
        return np.where(np.isnan(x), np.uint32(0x7FFF_E000), bits)

    return compute
