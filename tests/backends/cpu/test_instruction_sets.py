"""The C for each instruction set computes exactly what the interpreter does."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from backends.cpu.standalone import build, every_machine

from tilax.errors import KernelError
from tilax.ir import Affine, Window, dtypes, functions, lane, ops

pytestmark = every_machine

SMALL_FLOATS = [np.dtype(getattr(ml_dtypes, n)) for n in dir(ml_dtypes) if n.startswith(("float", "bfloat"))] + [
    dtypes.FLOAT16
]
INTEGERS = [dtypes.integer(width, signed=signed) for width in (4, 8, 16, 32, 64) for signed in (True, False)]
EXACT = [name for name, signature in functions.ARITHMETIC.items() if "integer" in signature.kinds]


def small(shape, dtype, seed=0):
    """Whole numbers whose sums and products are exact."""
    dtype = np.dtype(dtype)
    low, high = dtypes.limits(dtype) if dtypes.bits(dtype) <= 8 and dtypes.is_integer(dtype) else (-4, 4)
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype)


def awkward(dtype):
    if dtypes.is_float(dtype):
        values = [0, -0.0, 1, -2.5, 2.5, 127.9, 300, -1e5, 2**31, -(2**31), 2**32, 2**63, 1e30, np.inf, -np.inf, np.nan]
        return np.array([*values, 1e-3], dtype)
    low, high = dtypes.limits(dtype)
    values = [0, 1, -1, 2, 3, -7, 7, 31, 32, 33, 63, 64, 100, low, low + 1, high, high - 1]
    return (
        np.array([min(max(value, low), high) for value in values]).astype(dtype)
        if high < 2**63
        else np.array([v % 2**64 for v in values], dtype)
    )


@pytest.mark.parametrize("kind", ["integer", "float"])
def test_arithmetic_on_vectors_and_scalars(machine, kind):
    types = sorted((dtype for dtype in dtypes.COMPUTE if functions.kind(dtype) == kind), key=str)

    def body(b, *buffers):
        results = {}
        for buffer, name in itertools.product(buffers, EXACT):
            signature = functions.ARITHMETIC[name]
            if kind in signature.kinds:
                x, y = (b.load(buffer, Window((17, 17), (lane(axis),))) for axis in (0, 1))
                results[name, buffer.dtype] = b.apply(name, *(y, x)[: signature.arity])
                results[name, buffer.dtype, "scalar"] = b.apply(name, *(x, x)[: signature.arity])
        return results

    inputs = [awkward(dtype) for dtype in types]
    machine.agrees(build(body, inputs), inputs)


def test_shifts_and_divisions_by_constants(machine):
    inputs = [awkward(np.dtype(dtype)) for dtype in ("int32", "uint32", "int64")]

    def body(b, *buffers):
        results = {}
        for x in map(b.load, buffers):
            cases = [(name, n) for name in ("div", "rem") for n in (0, 7, 8, *[-1, -3] * dtypes.is_signed(x.dtype))]
            cases += [(name, dtypes.bits(x.dtype) - n) for name in ("shl", "shr", "sar") for n in (0, 1)]
            results |= {(name, n, x.dtype): b.apply(name, x, b.constant(n, x.dtype)) for name, n in cases}
        return results

    machine.agrees(build(body, inputs), inputs)


def test_conversions_wrap_and_saturate(machine):
    inputs = [awkward(np.dtype(dtype)) for dtype in ("float32", "float64", "int32", "uint64", "int8", ml_dtypes.int4)]
    inputs.append(np.arange(17) % 3 == 0)
    targets = [*INTEGERS, dtypes.BOOL, dtypes.FLOAT32, dtypes.FLOAT64, dtypes.BFLOAT16]

    def body(b, *buffers):
        return {(x.dtype, dtype): b.convert(b.load(x), dtype) for x, dtype in itertools.product(buffers, targets)}

    machine.agrees(build(body, inputs), inputs)


def test_every_small_float_decodes_and_rounds_to_nearest_even(machine):
    inputs = []
    for dtype in SMALL_FLOATS:
        every = np.arange(2 ** dtypes.bits(dtype), dtype=f"u{dtype.itemsize}").view(dtype)
        with np.errstate(all="ignore"):
            exact = np.sort(every.astype(np.float32))
            exact = exact[np.isfinite(exact) & ((abs(exact) > 1e-37) | (exact == 0))]
            ties = exact[1:] / 2 + exact[:-1] / 2
            ends = np.float32([np.inf, -np.inf, np.nan, 3e38, exact[-1] * 1.01, exact[-1] * 1.2, 0])
        inputs += [every, np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), ends])]

    def body(b, *buffers):
        results = {}
        for every, singles in zip(buffers[::2], buffers[1::2], strict=True):
            results["from", every.dtype] = b.convert(b.load(every), dtypes.FLOAT32)
            results["to", every.dtype] = b.convert(b.load(singles), every.dtype)
        return results

    machine.agrees(build(body, inputs), inputs)


def test_strided_masked_and_gathered_access_at_every_width(machine):
    inputs = [small((9, 41), dtype) for dtype in (ml_dtypes.int4, "int8", "float16", "float32", "int64")]
    inputs.append(np.random.default_rng(1).integers(0, 41, (1, 37), np.int32))

    def body(b, *buffers):
        picks = b.load(buffers[-1])
        keep = b.apply("lt", picks, 25)
        results = {}
        for x in buffers[:-1]:
            windows = {
                "whole": Window.whole(x.shape),
                "transposed": Window((41, 9), (lane(1), lane(0))),
                "shifted": Window((12, 50), (lane(0), lane(1) - 3), (8 - lane(0), lane(1) - 3, 43 - lane(1))),
                "triangle": Window((9, 41), (lane(0), lane(1)), (lane(0) * 5 - lane(1),)),
                "gathered": Window((9, 37), (lane(0), Affine.of(picks)), mask=keep),
            }
            results |= {(name, x.dtype): b.load(x, w, b.constant(5, x.dtype)) for name, w in windows.items()}
            scratch = b.allocate("scratch", x.shape, x.dtype)
            b.store(scratch, windows["gathered"], b.load(x, Window((9, 37), (lane(0), lane(1)))))
            results["scattered", x.dtype] = b.load(scratch)
        return results

    machine.agrees(build(body, inputs), inputs)


def test_reductions_and_scans_along_each_axis(machine):
    inputs = [small((3, 5, 21), dtype) for dtype in ("float32", "int64")]
    inputs[0][1, 2, 20] = np.nan

    def body(b, *buffers):
        results = {}
        for x, combiner in itertools.product(map(b.load, buffers), ("add", "max", "min")):
            results |= {
                (combiner, axes, x.dtype): b.reduce(combiner, x, axes) for axes in ((0,), (2,), (0, 2), (0, 1, 2))
            }
            results |= {(combiner, axis, x.dtype): b.cumulative(combiner, x, axis, axis == 1) for axis in (1, 2)}
        return results

    machine.agrees(build(body, inputs), inputs)


@pytest.mark.parametrize(
    "types",
    [("float32", "float64"), (ml_dtypes.bfloat16, "float16"), ("int8", "uint8"), (ml_dtypes.int4, "int16", "int32")],
    ids=["float", "half", "byte", "integer"],
)
def test_dots_of_odd_sizes_and_either_layout(machine, types):
    shapes = (19, 67), (67, 83), (83, 67)
    inputs = [small(shape, dtype, seed) for dtype in types for seed, shape in enumerate(shapes)]

    def body(b, *buffers):
        results = {}
        for n in range(0, len(buffers), 3):
            x, y, z = map(b.load, buffers[n : n + 3])
            dtype = dtypes.widened(x.dtype) if dtypes.is_float(x.dtype) else dtypes.INT32
            results["plain", x.dtype] = product = b.dot(x, y, dtype)
            results["transposed", x.dtype] = b.dot(x, b.transpose(z, (1, 0)), dtype, product)
            results["one row", x.dtype] = b.dot(b.slice(x, (2, 0), (1, 67)), y, dtype)
            results["few columns", x.dtype] = b.dot(x, b.slice(y, (0, 5), (67, 3)), dtype)
        return results

    machine.agrees(build(body, inputs), inputs)


def test_a_dot_too_large_for_the_cache_is_cut_along_k_and_columns(machine):
    inputs = [small((2, 13, 1100), "float32"), small((2, 1100, 700), "float32", 1)]
    kernel = build(lambda b, x, y: {"product": b.dot(b.load(x), b.load(y), dtypes.FLOAT32)}, inputs)
    machine.agrees(kernel, inputs)


def test_a_fault_reports_the_first_bad_lane_in_the_users_own_text(machine):
    inputs = [np.int32([1] * 20 + [7, 9])]
    text = 'a "quote", %n, \\, ??/, */ and é'

    def body(b, x):
        tile = b.load(x)
        b.emit(ops.Assert(b.apply("lt", tile, 5), None, text, ("the index is ", tile), "mend it"))
        return {"tile": tile}

    with pytest.raises(KernelError) as raised:
        machine.run(build(body, inputs), inputs)
    assert str(raised.value) == f"{text}\nCause: the index is 7\nFix: mend it"
