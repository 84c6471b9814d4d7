"""The elementwise functions, and the ways to combine elements. Results follow XLA."""

import math
from functools import cache
from typing import Literal, NamedTuple, TypeAlias

from tilax.ir import dtypes
from tilax.ir.dtypes import DType

Kind: TypeAlias = Literal["bool", "integer", "float"]
Combiner: TypeAlias = Literal["add", "mul", "max", "min", "and", "or", "xor"]
Scalar: TypeAlias = bool | int | float


class Signature(NamedTuple):
    """Operands share one compute type of one of `kinds`. The result has that type, or is bool for a comparison."""

    arity: int
    kinds: tuple[Kind, ...]
    compares: bool = False


def _each(names: str, arity: int, *kinds: Kind, compares: bool = False) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), Signature(arity, kinds, compares))


ARITHMETIC: dict[str, Signature] = {
    # Integers wrap. `div` truncates, and `rem` has the sign of the dividend. For integers, x / 0 has all bits set,
    # x % 0 is x, MIN / -1 is MIN and MIN % -1 is 0. `max` and `min` return NaN if either operand is.
    **_each("add sub mul div rem max min", 2, "integer", "float"),
    **_each("neg abs", 1, "integer", "float"),
    **_each("eq ne", 2, "bool", "integer", "float", compares=True),
    **_each("lt le", 2, "integer", "float", compares=True),
    **_each("and or xor", 2, "bool", "integer"),
    **_each("not", 1, "bool", "integer"),
    # `shr` shifts zeros in and `sar` the top bit, whatever the signedness. The count is unsigned and may be long.
    **_each("shl shr sar", 2, "integer"),
    **_each("popcount clz", 1, "integer"),
    **_each("floor ceil round_even sqrt rsqrt cbrt", 1, "float"),
    **_each("exp exp2 expm1 log log1p logistic erf erfc", 1, "float"),
    **_each("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", 1, "float"),
    **_each("pow atan2", 2, "float"),
}

# These three also take storage types.
#   select(condition, if_true, if_false)
#   convert(x): to an integer it wraps from an integer, and truncates and saturates from a float (NaN gives 0);
#               to a float it rounds to nearest even; to bool it tests `x != 0`.
#   bitcast(x): the same bits, in another type of the same width. Neither is bool.
MOVES = frozenset({"select", "convert", "bitcast"})


@cache
def kind(dtype: DType) -> Kind:
    return "float" if dtypes.is_float(dtype) else "integer" if dtypes.is_integer(dtype) else "bool"


def identity(combiner: Combiner, dtype: DType) -> Scalar:
    """The element that `combiner` ignores."""
    lowest, highest = (-math.inf, math.inf) if dtypes.is_float(dtype) else dtypes.limits(dtype)
    ones = -1 if dtypes.is_signed(dtype) else highest
    return {"add": 0, "mul": 1, "max": lowest, "min": highest, "and": ones, "or": 0, "xor": 0}[combiner]
