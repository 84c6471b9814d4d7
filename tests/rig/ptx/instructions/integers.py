"""Integer arithmetic."""

from functools import partial

import numpy as np

from rig.ptx.decoding import decodes
from rig.ptx.formats import DTYPES, INTEGERS, SIGNED, join, split

_PAIRS = ("u16x2", "s16x2")
_WORDS = ("u32", "s32", "u64", "s64")


def _on_pairs(compute, type):
    if type not in _PAIRS:
        return compute
    return lambda *xs: join(compute(*(split(x, DTYPES[type[:3]]) for x in xs)))


def _high_product(a, b):
    if a.itemsize < 8:
        wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}")
        return (np.multiply(a, b, dtype=wide) >> 8 * a.itemsize).astype(a.dtype)
    (a0, a1), (b0, b1) = (split(x, np.uint32).T.astype(np.uint64) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    high = (a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFF_FFFF) >> 32)).view(a.dtype)
    return high - (a < 0) * b - (b < 0) * a


@decodes("add", "sub", having=INTEGERS + _PAIRS)
def add(d):
    compute = np.add if d.opcode == "add" else np.subtract
    if "cc" in d.modifiers:
        with_carry(d)
    elif d.take("sat"):
        type = d.need("s32")
        d.elementwise(lambda a, b: compute(a, b, dtype=np.int64).clip(-(2**31), 2**31 - 1).astype(np.int32), type, type)
    else:
        type = d.need(*INTEGERS, *_PAIRS)
        d.elementwise(_on_pairs(compute, type), type, type)


@decodes("mul", "mad", having=INTEGERS)
def multiply(d):
    if "cc" in d.modifiers:
        with_carry(d)
        return
    half = d.need("lo", "hi", "wide")
    type = result = d.need(*(t for t in INTEGERS if half != "wide" or t[1:] != "64"))
    if half == "wide":
        result = f"{type[0]}{2 * int(type[1:])}"
    product = _high_product if half == "hi" else partial(np.multiply, dtype=DTYPES[result])
    if d.opcode == "mul":
        d.elementwise(product, type, type)
    else:
        d.elementwise(lambda a, b, c: product(a, b) + c, type, type, result)


@decodes("addc", "subc", "madc")
def with_carry(d):
    type, sets_carry, multiplies = d.need(*_WORDS), d.take("cc"), d.opcode.startswith("mad")
    product = multiplies and (_high_product if d.need("lo", "hi") == "hi" else np.multiply)
    target, *names = d.operands(4 if multiplies else 3)
    flag = d.linker.register(d.linker.carry)
    unsigned = DTYPES[f"u{type[1:]}"]

    def compute(carry, *xs):
        a, b = (x.view(unsigned) for x in ((product(*xs[:2]), xs[2]) if multiplies else xs))
        if d.opcode.startswith("sub"):
            result, carry = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            result = a + b + carry
            carry = (result < a) | ((result == a) & carry)
        return (result, carry) if sets_carry else result

    carry = flag if d.opcode.endswith("c") else d.constant(0, "pred")
    d.pure(compute, [carry, *d.sources(names, type)], [d.target(target), flag] if sets_carry else [d.target(target)])


@decodes("div", "rem", having=INTEGERS)
def divide(d):
    def compute(a, b):
        remainder = np.fmod(a, b)
        result = remainder if d.opcode == "rem" else (a - remainder) // b
        return np.where(b == 0, ~a.dtype.type(0), result)  # The ISA leaves that value open.

    type = d.need(*INTEGERS)
    d.elementwise(compute, type, type)


@decodes("abs", "neg", having=SIGNED)
def change_sign(d):
    d.elementwise(np.abs if d.opcode == "abs" else np.negative, d.need(*SIGNED))


@decodes("min", "max", having=INTEGERS + _PAIRS)
def extremum(d):
    choose, type = np.minimum if d.opcode == "min" else np.maximum, d.need(*INTEGERS, *_PAIRS)
    compute = (lambda a, b: np.maximum(choose(a, b), 0)) if d.take("relu") else choose
    d.elementwise(_on_pairs(compute, type), type, type)


@decodes("dp4a", "dp2a")
def dot_product(d):
    bytes_used = slice(4) if d.opcode == "dp4a" else slice(2) if d.need("lo", "hi") == "lo" else slice(2, 4)
    left = DTYPES[d.need("u32", "s32")[0] + ("8" if d.opcode == "dp4a" else "16")]
    right = DTYPES[d.need("u32", "s32")[0] + "8"]

    def compute(a, b, c):
        return (split(a, left).astype(np.int32) * split(b, right)[:, bytes_used]).sum(axis=1, dtype=np.int32) + c

    d.elementwise(compute, "b32", "b32", "s32")
