"""Grids, and the blocks of each operand that their points see."""

import dataclasses
import enum
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from tilax.errors import Location, SpecError, caller_location
from tilax.language.annotations import Grid, Scratch, Tree


@dataclass(frozen=True)
class Blocked:
    """An axis cut into blocks. The index map returns which block."""

    block_size: int


@dataclass(frozen=True)
class Squeezed:
    """An axis that the Ref drops. The index map returns which element."""


@dataclass(frozen=True)
class Element:
    """A window that starts at the element which the index map returns, counting the `padding` before the array."""

    block_size: int
    padding: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class BoundedSlice:
    """For pipelines: the index map returns `ds(start, size)` in elements, with `size <= block_size`."""

    block_size: int


@dataclass(frozen=True)
class Indirect:
    """For pipelines: the index map returns `block_size` indices, to gather an input or scatter an output."""

    block_size: int


BlockDim: TypeAlias = Blocked | Squeezed | Element | BoundedSlice | Indirect
squeezed = Squeezed()


class RevisitMode(enum.Enum):
    """Whether a kernel returns to an output block after leaving it. Only `InterpretParams` tells the two apart."""

    IMMEDIATE = "immediate"
    ANY = "any"


@dataclass(frozen=True)
class Buffered:
    """How a TPU would prefetch a block. It is a hint."""

    buffer_count: int | tuple[int, int]
    use_lookahead: bool = False
    revisit: RevisitMode | None = None
    prefetched_count: int = 0

    def __post_init__(self) -> None:
        inputs = self.buffer_count[0] if isinstance(self.buffer_count, tuple) else self.buffer_count
        if self.use_lookahead and inputs < 2:
            cause, fix = f"buffer_count is {self.buffer_count}.", "Give two or more, or turn lookahead off."
            raise SpecError.here("Lookahead needs two input buffers.", cause=cause, fix=fix)


class TupleIndexMap:
    """An index map that returns a tuple, where the user's `index_map` may return a list or a lone index."""

    def __init__(self, index_map: Callable[..., Any]) -> None:
        self.index_map = index_map

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.index_map, follow_wrapped=False)

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        result = self.index_map(*args, **kwargs)
        return result if isinstance(result, tuple) else tuple(result) if isinstance(result, list) else (result,)

    def __eq__(self, other: object) -> bool:
        return self.index_map == (other.index_map if isinstance(other, TupleIndexMap) else other)

    def __hash__(self) -> int:
        return hash(self.index_map)

    def __repr__(self) -> str:
        return repr(self.index_map)


# By the id of the function. Specs that share a function share its wrapper, and so its trace.
_tuple_maps: weakref.WeakValueDictionary[int, TupleIndexMap] = weakref.WeakValueDictionary()


@dataclass(unsafe_hash=True)
class BlockSpec:
    """The part of an array that each grid point sees.

    `block_shape` has an int, `None` or a `BlockDim` for each axis, and by default is the whole array. `index_map`
    takes the grid indices, then any prefetched Refs, and returns an index for each axis: by default, zeros.
    The attribute `index_map` always returns a tuple.
    """

    block_shape: Sequence[BlockDim | int | None] | None = None
    index_map: Callable[..., Any] | None = None
    pipeline_mode: Buffered | None = None
    memory_space: Hashable = dataclasses.field(default=None, kw_only=True)
    _loc: Location | None = dataclasses.field(default_factory=caller_location, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if callable(self.index_map) and not isinstance(self.index_map, TupleIndexMap):
            self.index_map = _tuple_maps.setdefault(id(self.index_map), TupleIndexMap(self.index_map))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


class NoBlockSpec:
    """The type of `no_block_spec`, which selects whole arrays."""

    def __repr__(self) -> str:
        return "no_block_spec"


no_block_spec = NoBlockSpec()
OutSpecs: TypeAlias = "Tree[BlockSpec | NoBlockSpec]"
InSpecs: TypeAlias = "Sequence[OutSpecs] | NoBlockSpec"


@dataclass(init=False)
class GridSpec:
    """The four arguments of `pallas_call` with these names, as one value.

    It keeps lists of specs and of scratch as tuples. The names of the grid's axes move to `grid_names`.
    """

    grid: Any = ()
    in_specs: Any = no_block_spec
    out_specs: Any = no_block_spec
    scratch_shapes: Any = ()
    grid_names: tuple[Hashable, ...] | None = dataclasses.field(default=None, kw_only=True)

    def __init__(
        self,
        grid: Grid = (),
        in_specs: InSpecs = no_block_spec,
        out_specs: OutSpecs = no_block_spec,
        scratch_shapes: Scratch = (),
        *,
        grid_names: tuple[Hashable, ...] | None = None,
    ) -> None:
        self.grid, self.grid_names = grid, grid_names
        self.in_specs, self.out_specs, self.scratch_shapes = in_specs, out_specs, scratch_shapes
        self.__post_init__()

    def __post_init__(self) -> None:
        for name in ("in_specs", "out_specs", "scratch_shapes"):
            if isinstance(entries := getattr(self, name), list):
                setattr(self, name, tuple(entries))
        if not isinstance(self.grid, Sequence):
            self.grid = () if self.grid is None else (self.grid,)
        if self.grid and all(isinstance(axis, tuple) and len(axis) == 2 for axis in self.grid):
            self.grid_names, self.grid = zip(*self.grid, strict=True)


@dataclass(init=False)
class PrefetchScalarGridSpec(GridSpec):
    """A grid whose first `num_scalar_prefetch` arguments arrive whole, in the kernel and in every index map."""

    num_scalar_prefetch: int = 0

    def __init__(
        self,
        num_scalar_prefetch: int,
        grid: Grid = (),
        in_specs: InSpecs = no_block_spec,
        out_specs: OutSpecs = no_block_spec,
        scratch_shapes: Scratch = (),
        *,
        grid_names: tuple[Hashable, ...] | None = None,
    ) -> None:
        super().__init__(grid, in_specs, out_specs, scratch_shapes, grid_names=grid_names)
        self.num_scalar_prefetch = num_scalar_prefetch


def named_grid(spec: GridSpec) -> Any:
    """The grid as `pallas_call` takes it, with `(name, size)` for each axis if they have names."""
    if spec.grid_names is None:
        return spec.grid
    if len(spec.grid_names) != len(spec.grid):
        cause = f"The grid has {len(spec.grid)} axes, and the names are {spec.grid_names}."
        raise SpecError.here("grid_names does not match the grid.", cause=cause, fix="Change both together.")
    return tuple(zip(spec.grid_names, spec.grid, strict=True))
