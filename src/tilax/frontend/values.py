"""What stands for a JAX array in the frontend.

A plain array is one IR `Value`. The IR has no empty tiles, complex numbers or random keys, so an array of one of
those kinds is a `Bundle` of plain parts. Either may be compact: a scalar, or of size 1 along the axes where the
array is constant.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import jax
import numpy as np

from tilax._jax import Aval
from tilax.ir import DType, Shape, Value

Kind: TypeAlias = Literal["plain", "empty", "complex", "key"]


@dataclass(frozen=True, slots=True)
class Bundle:
    """The parts that `part_types` lists."""

    parts: tuple[Value, ...] = ()


Array: TypeAlias = Value | Bundle


def kind_of(aval: Aval) -> Kind:
    """The kind of an array, or of what a Ref holds."""
    if 0 in aval.shape:
        return "empty"
    if not isinstance(aval.dtype, np.dtype):
        return "key"
    return "complex" if aval.dtype.kind == "c" else "plain"


def part_types(aval: Aval) -> list[tuple[Shape, DType]]:
    """Nothing for an empty array, the real and imaginary parts of a complex one, and the data of a key."""
    match kind_of(aval):
        case "empty":
            return []
        case "complex":
            return [(aval.shape, np.finfo(aval.dtype).dtype)] * 2
        case "key":
            data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(aval.shape, aval.dtype))
            return [(data.shape, data.dtype)]
    return [(aval.shape, aval.dtype)]


def parts(array: Array) -> tuple[Value, ...]:
    return array.parts if isinstance(array, Bundle) else (array,)


def assemble(avals: Sequence[Aval], values: Iterable[Value]) -> list[Array]:
    """Arrays of the types `avals`, from all their parts in order."""
    rest = iter(values)
    return [
        next(rest) if kind_of(aval) == "plain" else Bundle(tuple(next(rest) for _ in part_types(aval)))
        for aval in avals
    ]
