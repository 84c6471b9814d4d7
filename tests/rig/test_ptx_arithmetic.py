"""The emulator's scalar instructions, against the PTX ISA's definitions in Python's integers and fractions."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import float16, float32, float64, inf, int16, int32, int64, nan, uint16, uint32, uint64

from rig.handwritten import evaluate, run

FLOATS = {"f16": float16, "bf16": bfloat16, "f32": float32, "f64": float64}
INTEGERS = {"s16": int16, "u16": uint16, "s32": int32, "u32": uint32, "s64": int64, "u64": uint64}


def integers(dtype, count):
    """`count` arrays, which hold every combination of some edges, and random values."""
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    edges = np.array(
        list(itertools.product([limits.min, limits.max, 0, 1, -1 if limits.min else 7], repeat=count)), dtype
    )
    return np.concatenate([edges, rng.integers(limits.min, limits.max, (100, count), dtype)]).T


def assert_integers(got, expected):
    assert [x % 256**got.itemsize for x in got.tolist()] == [x % 256**got.itemsize for x in expected]


def quotient(a, b):
    return int(Fraction(a, b))


@pytest.mark.parametrize("type", INTEGERS)
def test_integer_arithmetic(type):
    dtype, width = INTEGERS[type], int(type[1:])
    models = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max}
    models |= {"mul.hi": lambda a, b: a * b >> width, "div": quotient, "rem": lambda a, b: a - b * quotient(a, b)}
    a, b = integers(dtype, 2)
    a, b = a[b != 0], b[b != 0]
    for name, model in models.items():
        assert_integers(evaluate(f"{name}.{type}", dtype, a, b), map(model, a.tolist(), b.tolist()))
    if width < 64:
        wide = evaluate(f"mul.wide.{type}", INTEGERS[f"{type[0]}{2 * width}"], a, b)
        assert wide.tolist() == list(map(operator.mul, a.tolist(), b.tolist()))
    for name in "eq", "ne", "lt", "le", "gt", "ge":
        expected = list(map(getattr(operator, name), a.tolist(), b.tolist()))
        assert evaluate(f"setp.{name}.{type}", bool, a, b).tolist() == expected
    n = np.resize(uint32([0, 1, width - 1, width, width + 1, 256, 2**31]), a.size)
    assert_integers(evaluate(f"shr.{type}", dtype, a, n), (int(x) >> int(k) for x, k in zip(a, n, strict=True)))
    shifted = (int(x) << min(int(k), 64) for x, k in zip(a, n, strict=True))
    assert_integers(evaluate(f"shl.b{width}", dtype, a, n), shifted)


@pytest.mark.parametrize("type", ["u32", "s32", "u64", "s64"])
def test_bit_fields(type):
    dtype, top = INTEGERS[type], int(type[1:]) - 1
    a, b = integers(dtype, 2)
    start, length = np.random.default_rng(0).choice(uint32([0, 1, 5, 24, 31, 32, 33, 63, 64, 70, 257]), (2, a.size))

    def extract(x, start, length):
        sign = type[0] == "s" and length > 0 and x >> min(start + length - 1, top) & 1
        return sum((x >> start + i & 1 if i < length and start + i <= top else sign) << i for i in range(top + 1))

    def insert(x, y, start, length):
        return sum((x >> i - start if start <= i < start + length else y >> i) % 2 << i for i in range(top + 1))

    fields = (start % 256).tolist(), (length % 256).tolist()
    assert_integers(evaluate(f"bfe.{type}", dtype, a, start, length), map(extract, a.tolist(), *fields))
    inserted = evaluate(f"bfi.b{top + 1}", dtype, a, b, start, length)
    assert_integers(inserted, map(insert, a.tolist(), b.tolist(), *fields))


def test_a_chain_of_carries_makes_a_wide_product_and_difference():
    body = """
        ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%mine0];
        mad.lo.cc.u32 %r5, %r1, %r2, %r3;  madc.hi.cc.u32 %r6, %r1, %r2, %r4;  addc.u32 %r7, 0, 0;
        sub.cc.u32 %r5, %r5, %r2;  subc.cc.u32 %r6, %r6, %r1;  subc.u32 %r7, %r7, 0;
        st.global.v4.u32 [%mine0], {%r5, %r6, %r7, 0};
    """
    rows = integers(uint32, 4).T.copy()
    expected = [(a * b + c + (d << 32) - b - (a << 32)) % 2**96 for a, b, c, d in rows.tolist()]
    assert [int.from_bytes(row, "little") for row in run(body, rows, threads=len(rows))] == expected


def rounded(exact, dtype, mode):
    """The float that a nonzero fraction rounds to."""
    info, size = ml_dtypes.finfo(dtype), abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    ulp = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    direction = {"rn": round, "rz": math.floor, "rm": math.floor, "rp": math.ceil}
    if exact < 0:
        direction |= {"rm": math.ceil, "rp": math.floor}
    size = direction[mode](size / ulp) * ulp
    if size > Fraction(float(info.max)):
        size = info.max if direction[mode] is math.floor else inf
    return float(size) if exact > 0 else -float(size)


def floats(dtype, count, length=120):
    """Finite and not zero. Some are from anywhere in the range, and some are close enough to cancel and to tie."""
    rng, info = np.random.default_rng(1), ml_dtypes.finfo(dtype)
    anywhere = np.ldexp(
        rng.uniform(1, 1.9, (count, length)), rng.integers(info.minexp - 3, info.maxexp, (count, length))
    )
    close = 1 + rng.integers(0, 8, (count, length)) * 2.0 ** -rng.integers(1, info.nmant + 2, (count, length))
    return (np.hstack([anywhere, close]) * rng.choice([-1, 1], (count, 2 * length))).astype(dtype)


def assert_floats(got, expected):
    got, expected = got.astype(float64), np.array(list(expected), float64)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize(
    ("type", "mode"), [("f16", "rn"), ("bf16", "rn"), *itertools.product(["f32", "f64"], ["rn", "rz", "rm", "rp"])]
)
def test_float_arithmetic_is_correctly_rounded(type, mode):
    models = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "fma": lambda a, b, c: a * b + c}
    models |= {"div": operator.truediv} if type in ("f32", "f64") else {}
    dtype, zero = FLOATS[type], -0.0 if mode == "rm" else 0.0
    for name, model in models.items():
        operands = floats(dtype, 3 if name == "fma" else 2)
        exact = [model(*map(Fraction, row)) for row in operands.T.astype(float64).tolist()]
        expected = (rounded(x, dtype, mode) if x else zero for x in exact)
        assert_floats(evaluate(f"{name}.{mode}.{type}", dtype, *operands), expected)


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("to", FLOATS)
def test_conversions_to_floats_are_correctly_rounded(to, mode):
    ties = [1 + 2.0**-n + nudge for n in (8, 11, 24) for nudge in (0, 2.0**-50, -(2.0**-50))]
    doubles = np.concatenate([floats(float64, 1)[0], floats(float32, 1)[0], floats(float16, 1)[0], ties])
    longs = np.concatenate([integers(int64, 1)[0], [2**60 + 2 ** (60 - n) + 1 for n in (8, 24, 53)]])
    for source, x in ("f64", doubles), ("s64", longs), ("u64", longs.view(uint64)):
        expected = (rounded(Fraction(value), FLOATS[to], mode) if value else 0.0 for value in x.tolist())
        assert_floats(evaluate(f"cvt.{mode}.{to}.{source}", FLOATS[to], x), expected)


F, U, TINY = float32, uint32, 2.0**-126
CASES = [
    ("prmt.b32", U(0x7711_2244), U(0x3322_1100), U(0x7766_5544), U(0x7124)),
    ("prmt.b32", U(0xFF00_0080), U(0x0000_7F80), U(0), U(0x8990)),
    ("shf.l.wrap.b32", U(0xBCDE_F011), U(0x1234_5678), U(0xABCD_EF01), U(36)),
    ("shf.r.wrap.b32", U(0x1234_5678), U(0x1234_5678), U(0xABCD_EF01), U(32)),
    ("shf.r.clamp.b32", U(0xABCD_EF01), U(0x1234_5678), U(0xABCD_EF01), U(40)),
    ("popc.b64", U(33), uint64(2**64 - 2**31)),
    ("clz.b64", U(23), uint64(2**40 + 1)),
    ("clz.b32", U(32), U(0)),
    ("bfind.s32", U(2), int32(-6)),
    ("bfind.u32", U(0xFFFF_FFFF), U(0)),
    ("bfind.shiftamt.u32", U(27), U(17)),
    ("brev.b32", U(0x8000_004C), U(0x3200_0001)),
    ("abs.s32", int32(-(2**31)), int32(-(2**31))),
    ("add.sat.s32", int32(2**31 - 1), int32(2**31 - 2), int32(5)),
    ("add.s16x2", U(0x0003_0000), U(0x0001_FFFF), U(0x0002_0001)),
    ("max.relu.s32", int32(0), int32(-3), int32(-2)),
    ("dp4a.s32.u32", int32(-255 + 2 * 3 + 10), U(0x0000_02FF), U(0x0000_03FF), int32(10)),
    ("dp2a.hi.s32.s32", int32(-1 * 3 + 2 * 4 + 10), U(0x0002_FFFF), U(0x0403_0909), int32(10)),
    ("setp.eq.and.b32", False, U(1), U(1), np.False_),
    ("setp.lt.or.s32", True, int32(-1), int32(1), np.False_),
    ("setp.ne.f32", False, F(nan), F(1)),
    ("setp.neu.f32", True, F(nan), F(1)),
    ("setp.geu.bf16", False, bfloat16(-2), bfloat16(1)),
    ("setp.eq.ftz.f32", True, F(TINY / 2), F(0)),
    ("set.lt.u32.f32", U(0xFFFF_FFFF), F(-1), F(1)),
    ("testp.subnormal.f32", True, F(TINY / 2)),
    ("selp.f32", U(0xFFC0_1234), U(0xFFC0_1234), U(0), np.True_),
    ("sub.f32", U(0x7FFF_FFFF), F(inf), F(inf)),
    ("fma.rn.f32", F(1 + 2**-23), F(1 + 2**-23), F(2**-24 - 2**-47), F(1 + 2**-23)),
    ("fma.rn.f64", float64(-(2.0**-104)), float64(1 + 2**-52), float64(1 - 2**-52), float64(-1)),
    ("fma.rn.f64", float64(-inf), float64(1e300), float64(1e300), float64(-inf)),
    ("fma.rn.f16x2", U(0x4700_4000), U(0x4000_3C00), U(0x4200_3C00), U(0x3C00_3C00)),
    ("mul.f32", F(TINY / 2), F(TINY), F(0.5)),
    ("mul.ftz.f32", F(-0.0), F(-TINY), F(0.5)),
    ("mul.ftz.f32", F(0), F(TINY / 2), F(8)),
    ("add.sat.f32", F(0), F(nan), F(1)),
    ("max.f32", F(1), F(nan), F(1)),
    ("max.NaN.f32", U(0x7FFF_FFFF), F(nan), F(1)),
    ("max.f32", F(0), F(0), F(-0.0)),
    ("max.f32", F(0), F(-0.0), F(0)),
    ("min.bf16", bfloat16(-0.0), bfloat16(0), bfloat16(-0.0)),
    ("neg.f16x2", U(0x8000_3C00), U(0x0000_BC00)),
    ("copysign.f32", F(-3), F(-1), F(3)),
    ("sqrt.rp.f32", U(0x3FB5_04F4), F(2)),
    ("sqrt.rz.f64", uint64(0x3FF6_A09E_667F_3BCC), float64(2)),
    ("ex2.approx.f32", F(2.0**-130), F(-130)),
    ("ex2.approx.ftz.f32", F(0), F(-130)),
    ("lg2.approx.ftz.f32", F(-inf), F(TINY / 2)),
    ("rsqrt.approx.f32", F(0.25), F(16)),
    ("rcp.approx.ftz.f64", uint64(0x3FD5_5555_0000_0000), float64(3)),
    ("div.full.f32", F(0.5), F(2.0**126), F(2.0**127)),
    ("div.approx.f32", F(0), F(2.0**126), F(2.0**127)),
    ("cvt.rna.tf32.f32", F(1 + 2**-10), F(1 + 2**-11)),
    ("cvt.rn.tf32.f32", F(1), F(1 + 2**-11)),
    ("cvt.rna.tf32.f32", F(inf), np.finfo(F).max),
    ("cvt.rna.satfinite.tf32.f32", U(0x7F7F_E000), np.finfo(F).max),
    ("cvt.rna.tf32.f32", U(0x7FFF_E000), U(0x7FFF_FFFF)),
    ("cvt.rn.bf16x2.f32", U(0x3F80_4000), F(1), F(2)),
    ("cvt.rn.satfinite.e4m3x2.f32", uint16(0x7E7F), F(1e9), F(nan)),
    ("cvt.rn.satfinite.e5m2x2.f16x2", uint16(0xFB3C), U(0xFC00_3C00)),
    ("cvt.rn.f16x2.e4m3x2", U(0x5F00_1800), uint16(0x7E01)),
    ("cvt.rni.f32.f32", F(2), F(2.5)),
    ("cvt.rpi.f32.f32", F(-0.0), F(-0.5)),
    ("cvt.rmi.s32.f32", int32(-3), F(-2.5)),
    ("cvt.rzi.s32.f32", int32(2**31 - 1), F(2**31)),
    ("cvt.rzi.u64.f64", uint64(2**64 - 1), float64(inf)),
    ("cvt.rzi.u32.f32", U(0), F(-7)),
    ("cvt.rzi.s32.f32", int32(0), F(nan)),
    ("cvt.rzi.s64.f32", int64(-(2**63)), F(nan)),
    ("cvt.s32.s8", int32(-128), uint16(0x0180)),
    ("cvt.s8.s32", int16(-128), int32(0x0180)),
    ("cvt.u64.s32", uint64(2**64 - 1), int32(-1)),
    ("cvt.sat.u8.s32", uint16(255), int32(300)),
]


@pytest.mark.parametrize("case", CASES, ids=operator.itemgetter(0))
def test_known_answers(case):
    instruction, expected, *operands = case
    got = evaluate(instruction, type(expected), *(np.array([x]) for x in operands))
    assert got.tobytes().hex() == np.array(expected).tobytes().hex()


def test_operands_of_every_kind():
    body = """
        ld.global.s8 %r1, [%base0+1];
        lop3.b32 %r2, 0xF0, 0xCC, 0xAA, 0x6A;
        mov.b32 {%h1, _}, 0x12345678;  mov.b32 %r3, {-1, %h1};
        setp.lt.s32 %p1|%p2, 1, 2;  selp.f32 %r4, 0f40000000, 0f00000000, !%p2;  mul.f32 %r4, %r4, 1.5;
        st.global.v4.b32 [%base0], {%r1, %r2, %r3, %r4};
    """
    assert run(body, uint32([0xFE00, 0, 0, 0]), threads=1).tolist() == [2**32 - 2, 0x6A, 0x5678_FFFF, 0x4040_0000]
