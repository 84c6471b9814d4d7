"""Moves, comparisons and selections."""

import numpy as np

from rig.ptx.decoding import decodes, vector
from rig.ptx.errors import Unsupported
from rig.ptx.formats import BITS, DTYPES, FLOATS, INTEGERS, UINT, join, split
from rig.ptx.instructions.floats import FloatType

_ORDERED = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED = _ORDERED | {"lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal}
_FLOAT = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
_COMBINE = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def as_bits(type):
    """The type in which to move a value, so that not even a NaN changes."""
    return type if type == "pred" else f"b{8 * DTYPES[type].itemsize}"


@decodes("mov")
def move(d):
    type = as_bits(d.need("pred", *BITS, *INTEGERS, "f32", "f64"))
    targets, sources = map(vector, d.operands(2))
    size, remainder = divmod(DTYPES[type].itemsize, len(targets) * len(sources))
    if remainder or min(len(targets), len(sources)) > 1:
        raise Unsupported("unknown form of operand")
    if len(sources) > 1:
        d.pure(pack, d.sources(sources, f"b{8 * size}"), d.targets(targets))
    elif len(targets) > 1:
        d.pure(lambda x: split(x, UINT[size]).T.copy(), d.sources(sources, type), d.targets(targets))
    else:
        d.pure(lambda x: x, d.sources(sources, type), d.targets(targets))


def pack(*parts):
    return join(columns(parts))


def columns(registers):
    """A row for each thread."""
    rows = np.empty((max(x.size for x in registers), len(registers)), registers[0].dtype)
    for n, x in enumerate(registers):
        rows[:, n] = x
    return rows


@decodes("selp")
def select(d):
    type = as_bits(d.need(*BITS, *INTEGERS, "f32", "f64"))
    d.elementwise(lambda a, b, condition: np.where(condition, a, b), type, type, "pred")


def _comparison(d):
    """The type that is compared, and the function that does it."""
    d.modifiers.reverse()  # In `set`, the type of the result comes first.
    type = d.need(*BITS, *INTEGERS, *FLOATS)
    if type in FLOATS:
        values, test = FloatType(d, type).values, _FLOAT[d.need(*_FLOAT)]
        return type, lambda a, b: test(values(a), values(b))
    tests = _ORDERED if type[0] == "s" else _UNSIGNED
    return type, tests[d.need(*tests)]


@decodes("setp")
def set_predicate(d):
    type, compare = _comparison(d)
    combine = _COMBINE.get(d.take(*_COMBINE))
    names, a, b, *other = d.operands(4 if combine else 3)
    targets, sources = d.targets(names.split("|")), d.sources([a, b], type) + d.sources(other, "pred")

    def general(a, b, *other):
        result = compare(a, b)
        results = result.T if type.endswith("x2") else [result, ~result]
        results = [combine(x, *other) for x in results] if combine else results
        return results if len(targets) == 2 else results[0]

    d.pure(general if combine or len(targets) == 2 else compare, sources, targets)


@decodes("set")
def set_value(d):
    type, compare = _comparison(d)
    ones = {"u32": 0xFFFF_FFFF, "s32": 0xFFFF_FFFF, "f32": 0x3F80_0000}
    if type.endswith("x2"):
        ones = {"u32": 0xFFFF, "s32": 0xFFFF, "f16x2": 0x3C00, "bf16x2": 0x3F80}
        one = np.uint16(ones[d.need(*ones)])
        d.elementwise(lambda a, b: join(compare(a, b) * one), type, type)
    else:
        one = np.uint32(ones[d.need(*ones)])
        d.elementwise(lambda a, b: compare(a, b) * one, type, type)
