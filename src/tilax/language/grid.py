"""A program's place in the grid."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive

from tilax.errors import SpecError, UnsupportedError

# The sizes of the grid being traced, with None for a dynamic one. JAX makes this part of its cache keys, so a
# function that two kernels share is traced again for each grid.
current_grid = jax.make_user_context(default_value=None)
_is_enclosing = jax.make_user_context(default_value=False)
_renumbering = jax.make_user_context(default_value=None)

program_id_p = Primitive("tilax_program_id")
num_programs_p = Primitive("tilax_num_programs")
for _primitive in (program_id_p, num_programs_p):
    _primitive.def_abstract_eval(lambda *, axis: jax.core.ShapedArray((), np.int32))

# The same two, of the grid around the innermost pipeline. `what` is "index" or "size".
enclosing_grid_p = Primitive("tilax_enclosing_grid")
enclosing_grid_p.def_abstract_eval(lambda *, what, axis: jax.core.ShapedArray((), np.int32))


@contextmanager
def pipeline_grid(sizes: tuple[int | None, ...], *, is_enclosing: bool) -> Iterator[None]:
    """Within a pipeline, let `program_id` and `num_programs` describe its own grid, or the one around it."""
    with current_grid(sizes), _is_enclosing(is_enclosing), _renumbering(None):
        yield


@dataclass(frozen=True, eq=False)
class _Renumbering:
    sizes: tuple[Any, ...]
    indices: tuple[Any, ...]


@contextmanager
def renumbered_grid(sizes: Sequence[Any], indices: Sequence[Any]) -> Iterator[None]:
    """Let `program_id` and `num_programs` describe a grid that the kernel walks in part by itself."""
    static = tuple(None if isinstance(n, jax.Array) else n for n in sizes)
    with current_grid(static), _is_enclosing(False), _renumbering(_Renumbering(tuple(sizes), tuple(indices))):
        yield


def present_grid() -> Callable[[], AbstractContextManager[None]]:
    """A way to let `program_id` and `num_programs` mean later what they mean now."""
    sizes, is_enclosing = current_grid.value, _is_enclosing.value
    return lambda: pipeline_grid(sizes, is_enclosing=is_enclosing)


def program_id(axis: int) -> jax.Array:
    """This program's index along an axis of the grid, as an int32 scalar."""
    axis = _checked_axis("program_id", axis)
    if _renumbering.value is not None:
        return _renumbering.value.indices[axis]
    return enclosing_grid_p.bind(what="index", axis=axis) if _is_enclosing.value else program_id_p.bind(axis=axis)


def num_programs(axis: int) -> int | jax.Array:
    """The size of an axis of the grid: a Python int, or an int32 scalar if the axis is dynamic."""
    axis = _checked_axis("num_programs", axis)
    if (size := current_grid.value[axis]) is not None:
        return size
    if _renumbering.value is not None:
        return _renumbering.value.sizes[axis]
    return enclosing_grid_p.bind(what="size", axis=axis) if _is_enclosing.value else num_programs_p.bind(axis=axis)


@dataclass(frozen=True)
class DynamicSize:
    """What JAX is told is the size of a named dynamic axis. It refuses when `lax.axis_size` multiplies it."""

    axis: int

    def __mul__(self, factor: Any) -> NoReturn:
        raise UnsupportedError.here(
            "A dynamic axis of the grid has no size that JAX can use.",
            cause="lax.axis_size returns a Python int.",
            fix=f"Use num_programs({self.axis}).",
        )

    __rmul__ = __mul__


def _checked_axis(function: str, axis: int) -> int:
    grid, axis = current_grid.value, operator.index(axis)
    if grid is None:
        raise SpecError.here(
            f"{function} was called outside a kernel.",
            cause="Only a kernel has a grid.",
            fix="Use it in a kernel, and do not call that kernel yourself: run pl.pallas_call(kernel, out_shape)(x).",
        )
    if not -len(grid) <= axis < len(grid):
        raise SpecError.here(
            f"{function}({axis}) names an axis that the grid lacks.",
            cause=f"The grid has {len(grid)} axes.",
            fix="Number the axes from 0, or add one to `grid`.",
        )
    return axis % len(grid)
