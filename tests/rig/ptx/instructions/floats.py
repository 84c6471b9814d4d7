"""Floating-point arithmetic. An approximate function is computed in float64, so it is better than a GPU's."""

import numpy as np

from rig.ptx import rounding
from rig.ptx.decoding import decodes
from rig.ptx.errors import Unsupported
from rig.ptx.formats import DTYPES, FLOATS, HALVES, UINT, join, split
from rig.ptx.rounding import FORMATS, MODES, flush, narrow, sum_to_odd, widen

# Each has its number of operands, and is computed in three ways: to nearest in the operands' own format, to odd in
# float64 for narrower operands, and as the error of a result `r` in fractions.
_EXACT = {
    "add": (2, np.add, sum_to_odd, lambda r, a, b: a + b - r),
    "sub": (2, np.subtract, lambda a, b: sum_to_odd(a, -b), lambda r, a, b: a - b - r),
    "mul": (2, np.multiply, np.multiply, lambda r, a, b: a * b - r),
    "div": (2, np.divide, np.divide, lambda r, a, b: a / b - r),
    "rcp": (1, np.reciprocal, np.reciprocal, lambda r, a: 1 / a - r),
    "sqrt": (1, np.sqrt, np.sqrt, lambda r, a: a - r * r),
    "fma": (3, None, lambda a, b, c: sum_to_odd(a * b, c), lambda r, a, b, c: a * b + c - r),
}
_APPROXIMATE = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


class FloatType:
    """An instruction's type, with its `.ftz`."""

    def __init__(self, d, name=None):
        self.name = name or d.need(*FLOATS)
        self.format, self.flushes = self.name.removesuffix("x2"), d.take("ftz")

    def values(self, x):
        """A register's numbers. Halves become float64, and a pair has an axis of its own."""
        if self.name in HALVES:
            x = widen(x if self.name == self.format else split(x, UINT[2]), self.format)
        return flush(x, self.format) if self.flushes else x

    def register(self, x, mode="rn"):
        """The inverse, which rounds."""
        if x.dtype != FORMATS[self.format]:
            x = narrow(x, self.format, mode)
        if self.flushes and self.name in HALVES:
            x = narrow(flush(widen(x, self.format), self.format), self.format)
        elif self.flushes:
            x = flush(x, self.format)
        return x if self.name == self.format else join(x)


def saturate(x):
    """Clamp to [0, 1]. A NaN becomes 0."""
    return np.where(x > 0, np.minimum(x, 1), 0)


def rectify(x):
    return np.where(x <= 0, 0, x)


@decodes(*_EXACT, "mad", having=FLOATS)
def arithmetic(d):
    if {"approx", "full"} & set(d.modifiers):
        approximate(d)
        return
    opcode = "fma" if d.opcode == "mad" else d.opcode
    type, mode = FloatType(d), d.take(*MODES) or "rn"
    clamp = {"sat": saturate, "relu": rectify}.get(d.take("sat", "relu"))
    count, native, to_odd, residual = _EXACT[opcode]
    native = native or (rounding.fma32 if type.name == "f32" else rounding.fma64)

    def compute(*xs):
        xs = list(map(type.values, xs))
        if mode == "rn" and type.name not in HALVES:
            result = native(*xs)
        elif type.name == "f64":
            result = native(*xs)
            result = rounding.redirect(result, rounding.error_signs(residual, result, *xs), mode)
        else:
            result = to_odd(*(x.astype(np.float64) for x in xs))
        if mode == "rm" and opcode in ("add", "sub", "fma"):
            result = np.where(result == 0, _zero_rounded_down(opcode, *xs), result)
        return type.register(clamp(result) if clamp else result, mode)

    is_plain = mode == "rn" and type.name not in HALVES and not type.flushes and not clamp
    d.elementwise(native if is_plain else compute, *[type.name] * count)


def _zero_rounded_down(opcode, a, b, c=None):
    """Terms that cancel give -0 in this mode, and +0 in every other."""
    first, second = (a * b, c) if opcode == "fma" else (a, b if opcode == "add" else -b)
    return np.where((first == -second) & (np.signbit(first) | np.signbit(second)), -0.0, 0.0)


@decodes("rsqrt", "ex2", "lg2", "sin", "cos", "tanh")
def approximate(d):
    type = FloatType(d)
    if d.opcode == "div":
        is_full = d.need("approx", "full") == "full"

        def divide(a, b):
            a, b = type.values(a), type.values(b)
            # The quick form multiplies by a reciprocal, which is zero where it would be subnormal.
            return type.register(a / b if is_full else np.where(np.abs(b) > 2.0**126, a * (0 / b), a / b))

        d.elementwise(divide, type.name, type.name)
        return
    if d.opcode not in _APPROXIMATE:
        raise Unsupported("it has no approximate form")
    d.need("approx")
    function = _APPROXIMATE[d.opcode]

    def compute(x):
        result = type.register(function(type.values(x).astype(np.float64)))
        # These forms only start an iteration, and give the upper word alone.
        return result.view(np.uint64) >> 32 << 32 if type.name == "f64" and type.flushes else result

    d.elementwise(compute, type.name)


@decodes("min", "max", having=FLOATS)
def extremum(d):
    type, is_min = FloatType(d), d.opcode == "min"
    least, greatest = (np.minimum, np.maximum) if d.take("NaN") else (np.fmin, np.fmax)
    choose, of_ties = (least, np.bitwise_or) if is_min else (greatest, np.bitwise_and)

    def compute(a, b):
        a, b = type.values(a), type.values(b)
        result = choose(a, b)
        if not result.all():  # -0 is less than +0.
            bits = UINT[a.itemsize]
            result = np.where(a == b, of_ties(a.view(bits), b.view(bits)).view(a.dtype), result)
        return type.register(result)

    d.elementwise(compute, type.name, type.name)


@decodes("abs", "neg", having=FLOATS)
def change_sign(d):
    type, function = FloatType(d), np.abs if d.opcode == "abs" else np.negative
    d.elementwise(lambda x: type.register(function(type.values(x))), type.name)


@decodes("copysign")
def copy_sign(d):
    type = "b" + d.need("f32", "f64")[1:]
    sign = DTYPES[type].type(1 << int(type[1:]) - 1)
    d.elementwise(lambda a, b: a & sign | b & ~sign, type, type)


@decodes("testp")
def classify(d):
    type = d.need("f32", "f64")
    tiny = np.finfo(FORMATS[type]).tiny
    tests = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: x == x,
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ((np.abs(x) >= tiny) | (x == 0)),
        "subnormal": lambda x: (np.abs(x) < tiny) & (x != 0),
    }
    d.elementwise(tests[d.need(*tests)], type)
