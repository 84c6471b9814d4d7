"""How far a kernel's stores reach into an output that it sees whole, by interval arithmetic on their indices.

Masks and conditions are ignored, so the reach is an upper bound, and what lies past it is certain to be unwritten.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tilax import _jax
from tilax.language.access import Slice
from tilax.tracing.jaxprs import called_jaxpr, run
from tilax.tracing.outputs.blocks import Region, Sizes
from tilax.tracing.program import Program

_OUTPUT = object()  # Stands for the Ref whose stores are followed.
_KEEPS_RANGE = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze")


@dataclass(frozen=True)
class _Interval:
    low: int
    high: int


class _Unknown(Exception):
    """The output is used in a way that is not followed, such as a copy or an atomic update."""


def unreached(program: Program, position: int, sizes: Sizes) -> Region | None:
    """The end of the first axis of an operand that no store reaches, and that a longer grid would reach further in."""
    axes = _short_axes(program, position, sizes)
    if not axes:
        return None
    axis, reach = next(iter(axes.items()))
    shape = program.operands[position].shape
    return tuple(range(reach if n == axis else 0, length) for n, length in enumerate(shape))


def reaching_grid(program: Program, position: int, sizes: Sizes) -> Sizes | None:
    """The shortest grid on which the stores reach the end of each such axis."""
    shape = program.operands[position].shape
    for axis in _short_axes(program, position, sizes):
        for k, size in enumerate(sizes):
            if size is None:
                continue

            def reach(longer: int, k: int = k, axis: int = axis, sizes: Sizes = sizes) -> int:
                return _reach(program, position, _resized(sizes, k, longer))[axis]

            lengths = range(size, size + shape[axis] + 1)
            if reach(lengths[-1]) >= shape[axis]:
                sizes = _resized(sizes, k, lengths[bisect.bisect_left(lengths, shape[axis], key=reach)])
                break
        else:
            return None
    return sizes


def _resized(sizes: Sizes, axis: int, size: int) -> Sizes:
    return (*sizes[:axis], size, *sizes[axis + 1 :])


def _short_axes(program: Program, position: int, sizes: Sizes) -> dict[int, int]:
    """By axis, the reach of those that fall short and follow the grid."""
    shape = program.operands[position].shape
    if not sizes or (reach := _reach(program, position, sizes)) == shape:
        return {}
    further = _reach(program, position, tuple(size and size + max(shape) for size in sizes))
    return {axis: reach[axis] for axis in range(len(shape)) if reach[axis] < further[axis]}


def _reach(program: Program, position: int, sizes: Sizes) -> tuple[int, ...]:
    """For each axis, a number of elements past which nothing is stored."""
    shape = program.operands[position].shape
    ids = [_Interval(0, size - 1) if size else None for size in sizes]
    named = {axis.name: index for axis, index in zip(program.grid, ids, strict=True)}
    reach = [0] * len(shape)

    def store(transforms: Sequence[Any]) -> None:
        if not transforms or not all(isinstance(x, _jax.NDIndexer) for x in transforms):
            raise _Unknown
        for axis, (index, length) in enumerate(zip(transforms[0].indices, shape, strict=True)):
            reach[axis] = max(reach[axis], min(length, _end(index) or length))
        if tuple(reach) == shape:
            raise _Unknown  # There is no more to learn.

    def apply(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name == "tilax_program_id":
            return [ids[params["axis"]]]
        if name == "axis_index":
            return [named.get(params["axis_name"])]
        if not any(x is _OUTPUT for x in operands):
            return [_interval(eqn, operands)] if len(eqn.outvars) == 1 else [None] * len(eqn.outvars)
        if name == "swap" and operands[0] is _OUTPUT:
            store(_unflatten(params["tree"], operands[2:]))
        elif name == "tilax_swap" and operands[0] is _OUTPUT:
            store(_unflatten(params["tree"], operands)[1][0])
        elif name == "cond":
            for branch in params["branches"]:
                run(branch, operands[1:], apply)
        elif name == "scan":
            count, _ = _jax.scan_counts(params)
            if any(x is _OUTPUT for x in operands[count:]):
                raise _Unknown
            run(params["jaxpr"], [*operands[:count], *[None] * (len(operands) - count)], apply)
        elif (called := called_jaxpr(eqn)) is not None:
            run(called, operands, apply)
        elif name not in ("get", "tilax_load"):
            raise _Unknown
        return [None] * len(eqn.outvars)

    try:
        run(program.body, [_OUTPUT if n == position else None for n in range(len(program.body.in_avals))], apply)
    except _Unknown:
        return shape
    return tuple(reach)


def _unflatten(tree: Any, operands: Sequence[Any]) -> Any:
    """In a transform, None would mean that a part is absent."""
    return jax.tree.unflatten(tree, [object() if x is None else x for x in operands])


def _end(index: Any) -> int | None:
    """One more than the last position of an index. A negative one counts from the end, and so is unknown."""
    start = _as_interval(index.start if isinstance(index, Slice) else index)
    if start is None or start.low < 0:
        return None
    if not isinstance(index, Slice):
        return start.high + 1
    size = _as_interval(index.size)
    return start.high + max(size.high - 1, 0) * index.stride + 1 if size and index.stride > 0 else None


def _as_interval(x: Any) -> _Interval | None:
    if isinstance(x, _Interval):
        return x
    is_literal = isinstance(x, int | np.integer) or (isinstance(x, np.ndarray) and not x.ndim and x.dtype.kind in "iu")
    return _Interval(int(x), int(x)) if is_literal else None


def _interval(eqn: _jax.Eqn, operands: list[Any]) -> _Interval | None:
    """The range of an integer result. It is unknown if it could wrap."""
    dtype = getattr(eqn.outvars[0].aval, "dtype", None)
    if not (isinstance(dtype, np.dtype) and dtype.kind in "iu"):
        return None
    match eqn.primitive.name, list(map(_as_interval, operands)):
        case "iota", _:
            ends = [0, eqn.params["shape"][eqn.params["dimension"]] - 1]
        case name, [_Interval(low, high)] if name in _KEEPS_RANGE:
            ends = [low, high]
        case "add", [_Interval(a, b), _Interval(c, d)]:
            ends = [a + c, b + d]
        case "sub", [_Interval(a, b), _Interval(c, d)]:
            ends = [a - d, b - c]
        case "mul", [_Interval(a, b), _Interval(c, d)]:
            ends = [a * c, a * d, b * c, b * d]
        case _:
            return None
    limits = np.iinfo(dtype)
    return _Interval(min(ends), max(ends)) if limits.min <= min(ends) and max(ends) <= limits.max else None
