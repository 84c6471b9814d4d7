"""Which blocks of an array the grid selects, found by running its index map at all points at once in NumPy."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilax import _jax
from tilax.language.specs import BlockDim, Element, Squeezed
from tilax.tracing.jaxprs import called_jaxpr, run
from tilax.tracing.program import Operand, Program

Sizes: TypeAlias = tuple[int | None, ...]  # Of a grid. None is a traced size.
Region: TypeAlias = tuple[range, ...]  # Elements of an array.

_MOST_POINTS = 1 << 18  # An index that takes more values than this counts as unknown.

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "sign": np.sign,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "rem": np.fmod,
    "div": lambda x, y: (x - np.fmod(x, y)) // y,
    "select_n": lambda which, *cases: np.choose(which, cases),
    "convert_element_type": lambda x: x,
}


def uncovered(program: Program, operand: Operand, sizes: Sizes) -> Region | None:
    """Elements that are in no selected block. None if there are none, or if that is not certain."""
    gaps = _gaps(program, operand, sizes)
    return gaps[0] if gaps else None


def covering_grid(program: Program, operand: Operand, sizes: Sizes) -> Sizes | None:
    """A longer grid on which the same index map selects every block, if lengthening one axis at a time finds one."""
    counts = list(map(block_count, operand.dims, operand.shape))
    gaps = _gaps(program, operand, sizes)
    while gaps:
        # What would be right if an axis of the grid counted blocks, counted them all, or went on at its pace.
        ends = [(span.start, length) for gap in gaps for span, length in zip(gap, operand.shape, strict=True)]
        trials = [
            (*sizes[:k], longer, *sizes[k + 1 :])
            for k, size in enumerate(sizes)
            if size is not None
            for longer in sorted(
                {*counts, math.prod(counts), size + 1, *(-(-size * n // end) for end, n in ends if end)}
            )
            if longer > size
        ]
        for trial in trials:
            if (fewer := _gaps(program, operand, trial)) is not None and len(fewer) < len(gaps):
                sizes, gaps = trial, fewer
                break
        else:
            return None
    return sizes


def block_count(dim: BlockDim, length: int) -> int:
    return -(-length // _extent(dim))


def _extent(dim: BlockDim) -> int:
    return 1 if isinstance(dim, Squeezed) else dim.block_size


def _gaps(program: Program, operand: Operand, sizes: Sizes) -> list[Region] | None:
    """The first gap along each axis that has one. None if an index is unknown, or out of bounds and so an error."""
    indices = _indices(program, operand, sizes)
    if any(index is None for index in indices):
        return None
    whole, gaps = tuple(map(range, operand.shape)), []
    for axis, (dim, length, index) in enumerate(zip(operand.dims, operand.shape, indices, strict=True)):
        extent, chosen = _extent(dim), np.sort(index, axis=None).astype(np.int64)
        starts = chosen - dim.padding[0] if isinstance(dim, Element) else chosen * extent
        if starts[0] + extent <= 0 or starts[-1] >= length:
            return None
        lows, highs = np.append(0, starts + extent), np.append(starts, length)
        if (is_gap := lows < highs).any():
            first = is_gap.argmax()
            gaps.append((*whole[:axis], range(lows[first], highs[first]), *whole[axis + 1 :]))
    return gaps or _missed_combinations(operand, indices)


def _missed_combinations(operand: Operand, indices: Sequence[Any]) -> list[Region]:
    """Two indices that follow one axis of the grid may each take all their values and miss blocks, as on a diagonal."""
    points = math.prod(np.broadcast_shapes(*map(np.shape, indices)))
    are_independent = points == math.prod(map(np.size, indices))
    counts = list(map(block_count, operand.dims, operand.shape))
    has_windows = any(isinstance(dim, Element) for dim in operand.dims)
    if are_independent or has_windows or max(points, math.prod(counts)) > _MOST_POINTS:
        return []
    is_chosen = np.zeros(counts, bool)
    is_chosen[tuple(indices)] = True
    if is_chosen.all():
        return []
    first = map(int, np.unravel_index(is_chosen.argmin(), counts))
    places = zip(first, map(_extent, operand.dims), operand.shape, strict=True)
    return [tuple(range(n * extent, min((n + 1) * extent, length)) for n, extent, length in places)]


def _indices(program: Program, operand: Operand, sizes: Sizes) -> list[Any]:
    """For each axis of the array, its index with an axis for each of the grid that it follows, or None if unknown."""
    if operand.index_map is None:
        return [0] * len(operand.shape)
    ids = [
        np.arange(size, dtype=np.int32).reshape(-1, *[1] * (len(sizes) - k - 1))
        if size and size <= _MOST_POINTS
        else None
        for k, size in enumerate(sizes)
    ]
    named = {axis.name: index for axis, index in zip(program.grid, ids, strict=True)}

    def apply(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        if (called := called_jaxpr(eqn)) is not None:
            return run(called, operands, apply)
        if name == "tilax_program_id":
            return [ids[eqn.params["axis"]]]
        if name == "axis_index":
            return [named.get(eqn.params["axis_name"])]
        return [_result(eqn, operands)] if name in _FUNCTIONS else [None] * len(eqn.outvars)

    unknown = [None] * (len(operand.index_map.in_avals) - len(ids))
    return [x if _is_known(x) else None for x in run(operand.index_map, [*ids, *unknown], apply)]


def _is_known(x: Any) -> bool:
    """What an index map closes over is a JAX array or a tracer, and counts as data."""
    return x is not None and not hasattr(x, "at")


def _result(eqn: _jax.Eqn, operands: list[Any]) -> Any:
    name, types = eqn.primitive.name, [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if not all(map(_is_known, operands)) or any(x.shape or x.dtype.kind not in "biu" for x in types):
        return None
    arrays = [np.asarray(x).astype(aval.dtype) for x, aval in zip(operands, types, strict=False)]
    is_too_large = math.prod(np.broadcast_shapes(*(x.shape for x in arrays))) > _MOST_POINTS
    if (
        is_too_large
        or (name in ("div", "rem") and not arrays[1].all())
        or (name == "select_n" and arrays[0].dtype != bool)
    ):
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_FUNCTIONS[name](*arrays)).astype(types[-1].dtype)
