"""Checking the grid, the specs and the aliases of a call."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax import _jax
from tilax.errors import LimitError, Location, SpecError
from tilax.language.params import CompilerParams, parallel_axes
from tilax.language.specs import BlockDim, Blocked, BlockSpec, Element, Squeezed, no_block_spec, squeezed
from tilax.tracing.program import Axis, Operand
from tilax.tracing.symbols import check_static

_MAX_AXIS_SIZE = 2**31 - 1
_MAX_GRID_SIZE = 2**40


def _as_int(x: Any) -> int | None:
    try:
        return operator.index(x)
    except TypeError:
        return None


def parse_grid(grid: Any, params: CompilerParams | None) -> tuple[tuple[Axis, ...], list[Any]]:
    """The grid's axes, and the sizes of those that are dynamic."""
    entries = () if grid is None else grid if isinstance(grid, Sequence) else (grid,)
    axes, dynamic = [], []
    for entry, parallel in zip(entries, parallel_axes(params, len(entries)), strict=True):
        name, given = entry if isinstance(entry, tuple) and len(entry) == 2 else (None, entry)
        is_scalar = isinstance(given, jax.Array) and given.size == 1 and jnp.issubdtype(given.dtype, jnp.integer)
        if is_scalar or jax.export.is_symbolic_dim(given):
            may_overflow = _may_overflow(given.dtype) if is_scalar else _jax.option("jax_enable_x64")
            axes.append(Axis(None, parallel, name, may_overflow, None if is_scalar else given))
            dynamic.append(given.reshape(()) if is_scalar else given)
        elif (size := _as_int(given)) is None:
            raise SpecError.here(
                f"Axis {len(axes)} of the grid is not an integer.",
                cause=f"It is {given!r}.",
                fix="Give an int or an integer scalar. pl.cdiv(n, block) counts blocks.",
            )
        elif size < 0:
            raise SpecError.here(
                f"Axis {len(axes)} of the grid has a negative size.",
                cause=f"It is {size}.",
                fix="Give the number of programs along it, which is 0 if none should run.",
            )
        elif size > _MAX_AXIS_SIZE:
            raise LimitError.here(
                f"Axis {len(axes)} of the grid is too long.",
                cause=f"It has {size} points, and program_id is an int32.",
                fix="Use larger blocks, or two axes.",
            )
        else:
            axes.append(Axis(size, parallel, name))
    check_grid_size([axis.size for axis in axes if axis.size is not None])
    return tuple(axes), dynamic


def _may_overflow(dtype: Any) -> bool:
    return jnp.iinfo(dtype).max > _MAX_AXIS_SIZE


def as_array(size: Any) -> jax.Array:
    """Outside the `enable_x64` that made it, `jnp.asarray` would wrap an array of 64 bits."""
    return size if isinstance(size, jax.Array) else jnp.asarray(size)


def narrow_size(size: Any, axis: Axis) -> jax.Array:
    """A dynamic size as an int32, without wrapping. If the axis may overflow, -1 stands for a size that does."""
    size = as_array(size)
    if not axis.may_overflow:
        return lax.convert_element_type(size, np.int32)
    with jax.enable_x64(True):
        narrowed = lax.convert_element_type(lax.max(size, lax.full_like(size, 0)), np.int32)
        if not _may_overflow(size.dtype):
            return narrowed
        return lax.select(lax.gt(size, lax.full_like(size, _MAX_AXIS_SIZE)), np.int32(-1), narrowed)


def check_grid_size(sizes: Sequence[int]) -> None:
    sizes = [size for size in sizes if not jax.export.is_symbolic_dim(size)]
    if math.prod(sizes) > _MAX_GRID_SIZE:
        cause = f"It has {math.prod(sizes)} points, and the limit is 2**40."
        raise LimitError.here("The grid is too large.", cause=cause, fix="Use larger blocks.")


def match_specs(argument: str, specs: Any, values: Any, loc: Location | None) -> list[BlockSpec]:
    """One spec for each leaf of `values`."""
    tree: Any = jax.tree.structure(values)
    if specs is no_block_spec:
        return [BlockSpec()] * tree.num_leaves
    leaves, given = jax.tree.flatten(tuple(specs) if isinstance(specs, list) else specs)
    if tree != given:
        subject = "the arguments" if argument == "in_specs" else "out_shape"
        raise SpecError(
            f"{argument} does not match {subject}.",
            loc,
            cause=f"The specs have the structure {_outline(given, 'spec')}, and the arrays {_outline(tree, 'array')}.",
            fix="Give one BlockSpec for each array, nested in the same way. pl.no_block_spec selects a whole array.",
        )
    for spec in leaves:
        if not (spec is no_block_spec or isinstance(spec, BlockSpec)):
            cause = f"It holds {spec!r}."
            raise SpecError(
                f"{argument} must hold BlockSpecs.", loc, cause=cause, fix="Write pl.BlockSpec(shape, map)."
            )
    return [BlockSpec() if spec is no_block_spec else spec for spec in leaves]


def _outline(tree: Any, leaf: str) -> str:
    return str(tree).removeprefix("PyTreeDef(").removesuffix(")").replace("*", leaf)


def parse_dims(name: str, spec: BlockSpec, shape: tuple[int, ...]) -> tuple[BlockDim, ...]:
    if spec.block_shape is None:
        if spec.index_map is not None:
            check_static(f"The block of {name}", shape, spec._loc)
        return tuple(map(Blocked, shape))
    if callable(spec.block_shape):
        raise SpecError(
            f"The BlockSpec of {name} has a function in place of its block shape.",
            spec._loc,
            cause="The shape comes first, and then the index map. Early versions of Pallas had the other order.",
            fix="Write pl.BlockSpec(block_shape, index_map).",
        )
    if not isinstance(spec.block_shape, Sequence) or len(spec.block_shape) != len(shape):
        raise SpecError(
            f"The block shape of {name} does not have the rank of its array.",
            spec._loc,
            cause=f"The block shape is {spec.block_shape!r}, and the array's shape is {shape}.",
            fix="Give BlockSpec(block_shape, index_map) a size for each axis, or None to drop the axis from the Ref.",
        )
    check_static(f"The block of {name}", [getattr(x, "block_size", x) for x in spec.block_shape], spec._loc)
    dims: list[BlockDim] = []
    for entry, length in zip(spec.block_shape, shape, strict=True):
        if entry is None or isinstance(entry, Squeezed):
            dims.append(squeezed)
            continue
        size = _as_int(entry.block_size if isinstance(entry, Blocked | Element) else entry)
        padding = tuple(map(_as_int, entry.padding)) if isinstance(entry, Element) else (0, 0)
        if size is None or size < int(length != 0) or len(padding) != 2 or any(n is None or n < 0 for n in padding):
            raise SpecError(
                f"The block shape of {name} has a bad entry.",
                spec._loc,
                cause=f"Axis {len(dims)} is {entry!r}.",
                fix="Use a positive static int, None, pl.Blocked(n) or pl.Element(n, (before, after)).",
            )
        dims.append(Element(size, (padding[0] or 0, padding[1] or 0)) if isinstance(entry, Element) else Blocked(size))
    return tuple(dims)


def parse_aliases(
    aliases: Mapping[int, int], inputs: Sequence[Operand], outputs: Sequence[Operand], loc: Location | None
) -> tuple[tuple[int, int], ...]:
    for i, o in aliases.items():
        summary = f"input_output_aliases cannot map input {i!r} to output {o!r}."
        if i not in range(len(inputs)) or o not in range(len(outputs)):
            cause = f"The call has {len(inputs)} inputs and {len(outputs)} outputs."
            raise SpecError(summary, loc, cause=cause, fix="Count the arrays from 0, prefetched ones included.")
        source, result = inputs[i], outputs[o]
        if (source.shape, source.dtype) != (result.shape, result.dtype):
            cause = (
                f"{source.name} is {source.dtype}{list(source.shape)}, "
                f"and {result.name} is {result.dtype}{list(result.shape)}."
            )
            raise SpecError(summary, loc, cause=cause, fix="Give the output the shape and dtype of the input.")
        if list(aliases.values()).count(o) > 1:
            cause = "Another input is mapped to the same output."
            raise SpecError(summary, loc, cause=cause, fix="Give each aliased input an output of its own.")
    return tuple(sorted((int(i), int(o)) for i, o in aliases.items()))
