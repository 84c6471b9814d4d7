"""Logic, shifts and bit fields."""

import numpy as np

from rig.ptx.decoding import decodes, immediate
from rig.ptx.formats import BITS, DTYPES, INTEGERS, UINT, join, split

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_WORDS = ("u32", "s32", "u64", "s64")


def _amount(n, x):
    """A count of bits to shift `x` by. NumPy, like PTX, shifts everything out at the full width."""
    return np.minimum(n, 8 * x.itemsize).astype(x.dtype)


def _low_bits(n, x):
    return ~(~x.dtype.type(0) << _amount(n, x))


def _bit_length(x):
    for n in 1, 2, 4, 8, 16, 32:
        x = x | x >> n
    return np.bitwise_count(x).astype(np.uint32)


@decodes(*_LOGIC)
def logic(d):
    type = d.need("pred", *BITS)
    d.elementwise(_LOGIC[d.opcode], type, type)


@decodes("not")
def invert(d):
    d.elementwise(np.invert, d.need("pred", *BITS))


@decodes("lop3")
def truth_table(d):
    target, *names, table = d.operands(5)
    rows = [row for row in range(8) if immediate(table) >> row & 1]

    def compute(a, b, c):
        result = np.zeros(1, np.uint32)
        for row in rows:
            result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    d.pure(compute, d.sources(names, d.need("b32")), [d.target(target)])


@decodes("shl")
def shift_left(d):
    d.elementwise(lambda x, n: x << _amount(n, x), d.need(*BITS), "u32")


@decodes("shr")
def shift_right(d):
    d.elementwise(lambda x, n: x >> _amount(n, x), d.need(*BITS, *INTEGERS), "u32")


@decodes("shf")
def funnel_shift(d):
    left, clamps, type = d.need("l", "r") == "l", d.need("clamp", "wrap") == "clamp", d.need("b32")

    def compute(low, high, n):
        n = np.minimum(n, 32) if clamps else n & 31
        return high << n | low >> 32 - n if left else high << 32 - n | low >> n

    d.elementwise(compute, type, type, "u32")


@decodes("bfe")
def extract_field(d):
    def compute(x, start, length):
        start, length = start & 255, length & 255
        mask = _low_bits(length, x)
        field = x >> _amount(start, x) & mask
        if x.dtype.kind == "u":
            return field
        sign = x >> _amount(start + length - 1, x) & (length != 0)
        return field | -sign & ~mask

    d.elementwise(compute, d.need(*_WORDS), "u32", "u32")


@decodes("bfi")
def insert_field(d):
    def compute(field, x, start, length):
        start = _amount(start & 255, x)
        mask = _low_bits(length & 255, x) << start
        return x & ~mask | field << start & mask

    type = d.need("b32", "b64")
    d.elementwise(compute, type, type, "u32", "u32")


@decodes("prmt")
def permute_bytes(d):
    def compute(a, b, selectors):
        pool, result = b.astype(np.uint64) << 32 | a, 0
        for n in range(4):
            selector = selectors >> 4 * n
            byte = (pool >> 8 * (selector & 7)).astype(np.uint32) & 255
            if (signs := selector & 8).any():
                byte = np.where(signs, (byte >> 7) * 255, byte)
            result = result | byte << 8 * n
        return result

    type = d.need("b32")
    d.elementwise(compute, type, type, type)


@decodes("popc")
def count_ones(d):
    d.elementwise(lambda x: np.bitwise_count(x).astype(np.uint32), d.need("b32", "b64"))


@decodes("clz")
def count_leading_zeros(d):
    d.elementwise(lambda x: 8 * x.itemsize - _bit_length(x), d.need("b32", "b64"))


@decodes("bfind")
def find_top_bit(d):
    as_shift, type = d.take("shiftamt"), d.need(*_WORDS)

    def compute(x):
        length = _bit_length(np.where(x < 0, ~x, x).view(UINT[x.itemsize]))
        return np.where(length != 0, 8 * x.itemsize - length, length - 1) if as_shift else length - 1

    d.elementwise(compute, type)


@decodes("brev")
def reverse_bits(d):
    def compute(x):
        return join(np.packbits(np.unpackbits(split(x, DTYPES["u8"])[:, ::-1], axis=1), axis=1, bitorder="little"))

    d.elementwise(compute, d.need("b32", "b64"))
