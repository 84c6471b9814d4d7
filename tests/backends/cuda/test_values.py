"""Every pure op, in every type and at odd shapes."""

import ml_dtypes
import numpy as np
import pytest

from tilax.ir import Affine, Window, dtypes, functions, lane

SMALL_FLOATS = [
    np.dtype(getattr(ml_dtypes, f"float{name}"))
    for name in ("8_e4m3fn", "8_e5m2", "8_e4m3fnuz", "8_e5m2fnuz", "8_e4m3b11fnuz", "8_e4m3", "8_e3m4", "4_e2m1fn")
]
INTEGERS = [dtypes.integer(width, signed=signed) for width in (4, 8, 16, 32, 64) for signed in (True, False)]
TYPES = [dtypes.BOOL, *INTEGERS, *SMALL_FLOATS[:2], dtypes.BFLOAT16, dtypes.FLOAT16, dtypes.FLOAT32, dtypes.FLOAT64]


def awkward(dtype):
    if dtypes.is_float(dtype):
        values = [0.0, -0.0, 0.5, 1, -1, 1.5, 2.5, -7.75, 127.5, 300, -1e5, 2.0**31, 2.0**63, 1e-40, 3e38, -90]
        with np.errstate(over="ignore"):
            return np.array([*values, np.inf, -np.inf, np.nan]).astype(dtype)
    low, high = dtypes.limits(dtype)
    values = [n for n in (0, 1, -1, 2, 3, -7, 31, 32, 33, 64, 200, low, low + 1, high) if low <= n <= high]
    return np.array(values, dtypes.widened(dtype)).astype(dtype)


def numbers(shape, dtype=np.float32, seed=0):
    low = 0 if np.dtype(dtype).name.startswith("u") else -4
    return np.random.default_rng(seed).integers(low, 5, shape).astype(dtype)


@pytest.mark.parametrize("dtype", sorted(dtypes.COMPUTE, key=str), ids=str)
def test_functions_at_awkward_values(check, dtype):
    def body(b, x, y):
        operands = b.load(x), b.load(y)
        usable = {name: s for name, s in functions.ARITHMETIC.items() if functions.kind(dtype) in s.kinds}
        return [b.apply(name, *operands[: signature.arity]) for name, signature in usable.items()]

    x = awkward(dtype)
    check(body, x[:, None], x[None, :], tolerance=4 * np.finfo(dtype).eps if dtypes.is_float(dtype) else 0)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_conversions_and_constants(check, dtype):
    def body(b, x):
        x = b.load(x)
        same_width = [t for t in TYPES if dtypes.bits(t) == dtypes.bits(dtype) and dtypes.BOOL not in (t, dtype)]
        constants = [b.constant(value, dtype) for value in awkward(dtype).astype(dtypes.widened(dtype)).tolist()]
        return [b.convert(x, t) for t in TYPES] + [b.bitcast(x, t) for t in same_width] + constants

    check(body, awkward(dtype))


@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, np.dtype(ml_dtypes.float8_e8m0fnu)], ids=str)
def test_small_floats_without_hardware_support(check, dtype):
    every = np.arange(2 ** dtypes.bits(dtype), dtype=np.uint8).view(dtype)
    exact = np.unique(every.astype(np.float32))
    with np.errstate(all="ignore"):
        ties = exact[:-1] / 2 + exact[1:] / 2
        near = np.concatenate([exact, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), exact * 1.04])
    near = np.concatenate([near, awkward(dtypes.FLOAT32)])

    def body(b, x, y):
        return b.convert(b.load(x), dtypes.FLOAT32), b.convert(b.load(y), dtype)

    check(body, every, near, capability=80)


@pytest.mark.parametrize("dtype", ["float32", "int32", "uint64", "bool"])
def test_padding_stays_out_of_reductions_and_scans(check, dtype):
    def body(b, x):
        x = b.apply("not" if dtype == "bool" else "abs", b.load(x))
        x = x if dtype == "bool" else b.apply("sub", b.apply("min", x, 1), 2)
        kind = functions.kind(x.dtype)
        names = [n for n in ("add", "mul", "max", "min", "and", "or", "xor") if kind in functions.ARITHMETIC[n].kinds]
        reduced = [b.reduce(name, x, axes) for name in names for axes in ([1], [0, 2])]
        return reduced + [b.cumulative(name, x, 1, reverse) for name in names for reverse in (False, True)]

    check(body, numbers((3, 5, 2), dtype))


@pytest.mark.parametrize("dtype", ["float32", "bool", "int4", "bfloat16", "float8_e4m3fn", "int64"])
def test_moves_that_stay_in_registers(check, dtype):
    def body(b, x, at):
        x, at = b.load(x), b.load(at)
        return [
            b.transpose(x, (2, 0, 1)),
            b.broadcast(x, (5, 2, 3, 16), (2, 0, 3)),
            b.slice(x, (at, 0, 0), (1, 5, 16)),
            b.reshape(b.slice(x, (2, at, 7), (1, 1, 1)), ()),
            b.slice(x, (0, 0, Affine.of(at) * 4), (3, 5, 4)),
            b.reindex(x, Window((3, 7, 16), (lane(0), lane(1), lane(2)), (4 - lane(1),)), b.constant(1, x.dtype)),
            b.reshape(x, (3, 5, 4, 4)),
            b.concatenate([x, b.broadcast(b.slice(x, (0, 0, 3), (3, 5, 1)), x.shape), x], 2),
        ]

    module = check(body, numbers((3, 5, 16), getattr(ml_dtypes, dtype, dtype)), np.array(2, np.int32))
    assert module.workspace.size == 0


@pytest.mark.parametrize("dtype", ["float32", "bool", "int4", "float8_e5m2"])
def test_moves_through_memory(check, dtype):
    def body(b, x, rows):
        x, rows = b.load(x), b.load(rows)
        return [
            b.slice(x, (1, 2), (4, 3)),
            b.reindex(x, Window((6, 10), (5 - lane(0), lane(1)))),
            b.reindex(x, Window((6,), (lane(0), lane(0)))),
            b.reindex(x, Window((3, 10), (Affine.of(rows), lane(1)))),
            b.reindex(x, Window((9, 10), (lane(0) - 2, lane(1)), (lane(0) - 2, 7 - lane(0)))),
            b.reshape(x, (4, 15)),
            b.concatenate([x, b.slice(x, (0, 0), (1, 10))], 0),
        ]

    check(body, numbers((6, 10), getattr(ml_dtypes, dtype, dtype)), np.array([[4], [0], [4]], np.int32))


DOT_TYPES = [
    *(("float32", name) for name in ("float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz")),
    *(("int32", name) for name in ("int8", "uint8", "int4", "uint4", "int16", "int32")),
    ("float64", "float64"),
    ("int64", "int8"),
]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("result", "operand"), DOT_TYPES)
def test_dots_of_every_type(check, result, operand, capability):
    def body(b, x, y):
        x, y = b.load(x), b.load(y)
        plus_one = b.apply("add", x, 1)  # Its padding is not zero.
        return [b.dot(plus_one, b.apply("add", y, 1), np.dtype(result), b.constant(3, np.dtype(result)))]

    operand = getattr(ml_dtypes, operand, operand)
    check(body, numbers((20, 40), operand), numbers((40, 24), operand, seed=1), capability=capability)


@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize(
    ("batch", "m", "k", "n"),
    [
        ((), 1, 70, 33),
        ((), 33, 70, 1),
        ((), 9, 1, 5),
        ((), 3, 4, 5),
        ((), 64, 3, 64),
        ((), 2, 128, 64),
        ((3, 2), 17, 20, 8),
    ],
)
def test_dots_of_every_shape(check, batch, m, k, n, precision):
    def body(b, x, y):
        return [b.dot(b.load(x), b.load(y), dtypes.FLOAT32, precision=precision)]

    module = check(body, numbers((*batch, m, k)), numbers((*batch, k, n), seed=1))
    assert precision == "default" or "tf32" not in module.functions[0].source


def test_unsigned_bytes_use_their_whole_range(check):
    x = np.random.default_rng(0).integers(0, 256, (2, 40, 40)).astype(np.uint8)
    check(lambda b, x, y: [b.dot(b.load(x), b.load(y), dtypes.INT32)], *x)


def test_indices_wrap_only_when_asked(check):
    def body(b, x):
        big = Affine.of(b.load(x)) * 2**31 + lane(0) * 2**30 - 5
        return [b.index(big, (5,), dtype) for dtype in (dtypes.INT32, dtypes.UINT32, dtypes.INT64, dtypes.UINT64)]

    check(body, np.array(3, np.int32))


def test_padding_is_masked_again_after_a_type_that_has_no_zero(check):
    def body(b, x):
        scales = b.convert(b.convert(b.load(x), np.dtype(ml_dtypes.float8_e8m0fnu)), dtypes.FLOAT32)
        return [b.reduce("add", scales, [0])]

    check(body, np.array([1, 2, 8], np.float32))


@pytest.mark.parametrize("length", [3, 4])
def test_a_sum_of_negative_zeros_is_positive(check, length):
    check(
        lambda b, x: [b.reduce("add", b.load(x), [0]), b.cumulative("add", b.load(x), 0)],
        np.full(length, -0.0, np.float32),
    )
