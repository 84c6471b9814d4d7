"""Blocks as the fuser sees them, and their conversion to and from a `BlockSpec`.

A block keeps every axis of its array, the squeezed ones too, so that no rule has to renumber axes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tilax.errors import SpecError, caller_location
from tilax.fuser._positions import MapArguments, always_equal, is_multiple, mapped, quotient, value_at
from tilax.ir import Affine
from tilax.language.specs import Blocked, BlockSpec, BoundedSlice, Element, Indirect, Squeezed, no_block_spec


@dataclass(frozen=True)
class Span:
    """`size` elements from `start`. `window` is the author's entry, if it counts in something other than blocks."""

    size: int
    start: Affine = field(default_factory=Affine)
    window: Element | BoundedSlice | Indirect | None = None
    squeezed: bool = field(default=False, compare=False)

    @property
    def is_numeric(self) -> bool:
        """Whether `start` is a number. If it stands for a slice or a vector, it can only be passed on."""
        return not isinstance(self.window, BoundedSlice | Indirect)

    @property
    def is_plain(self) -> bool:
        """Whether it starts at an element of the array."""
        return self.window is None or (isinstance(self.window, Element) and not any(self.window.padding))

    @property
    def is_aligned(self) -> bool:
        return self.is_plain and is_multiple(self.start, max(self.size, 1))

    @property
    def index(self) -> Affine:
        """The block index of an aligned span."""
        return quotient(self.start, max(self.size, 1))

    def covers(self, length: int) -> bool:
        return self.is_plain and self.size == length and self.start == Affine()


Block: TypeAlias = tuple[Span, ...]


def whole(shape: Sequence[int]) -> Block:
    return tuple(Span(int(length)) for length in shape)


def full_shape(block: Block) -> tuple[int, ...]:
    return tuple(span.size for span in block)


def kernel_shape(block: Block) -> tuple[int, ...]:
    return tuple(span.size for span in block if not span.squeezed)


def same_blocks(a: Block, b: Block, *, strict: bool = True) -> bool:
    return full_shape(a) == full_shape(b) and (
        not strict or all(always_equal(x.start, y.start) for x, y in zip(a, b, strict=True))
    )


def block_dims(block: Block) -> tuple[Any, ...]:
    return tuple(None if x.squeezed else x.window or (x.size if x.is_aligned else Element(x.size)) for x in block)


def block_indices(block: Block, point: MapArguments) -> tuple[Any, ...]:
    indices = []
    for span, dim in zip(block, block_dims(block), strict=True):
        start = span.start + dim.padding[0] if isinstance(dim, Element) else span.start
        indices.append(value_at(span.index if isinstance(dim, int) else start, point))
    return tuple(indices)


@dataclass(frozen=True, eq=False)
class IndexMap:
    """An index map from which the block can be recovered."""

    block: Block

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        return block_indices(self.block, args)


def to_spec(block: Block, like: Any = None) -> BlockSpec:
    mode, space = getattr(like, "pipeline_mode", None), getattr(like, "memory_space", None)
    return BlockSpec(block_dims(block), IndexMap(block), mode, memory_space=space)


def from_spec(spec: Any, shape: Sequence[int]) -> Block:
    if spec is no_block_spec:
        return whole(shape)
    if not isinstance(spec, BlockSpec):
        fix = "Give a BlockSpec or no_block_spec for each array."
        raise SpecError("The fuser expects a block spec.", caller_location(), cause=f"It got {spec!r}.", fix=fix)
    dims = tuple(shape if spec.block_shape is None else spec.block_shape)
    if len(dims) != len(shape):
        cause = f"Its block_shape is {dims}, and the array has shape {tuple(shape)}."
        raise SpecError("A block spec has the wrong rank.", spec._loc, cause=cause, fix="Give an entry for each axis.")
    given = getattr(spec.index_map, "index_map", None)
    if isinstance(given, IndexMap) and block_dims(given.block) == dims:
        return given.block
    return tuple(
        _span(dim, length, spec.index_map, axis) for axis, (dim, length) in enumerate(zip(dims, shape, strict=True))
    )


def _span(dim: Any, length: int, index_map: Any, axis: int) -> Span:
    if isinstance(dim, Element | BoundedSlice | Indirect):
        index = mapped(index_map, axis) if index_map else Affine()
        return Span(dim.block_size, index - dim.padding[0] if isinstance(dim, Element) else index, dim)
    squeezed = dim is None or isinstance(dim, Squeezed)
    size = 1 if squeezed else int(dim.block_size if isinstance(dim, Blocked) else dim)
    if index_map is None or not 0 < size < length:  # An axis of one block has one valid index.
        return Span(size, squeezed=squeezed)
    return Span(size, mapped(index_map, axis, (length - 1) // size) * size, squeezed=squeezed)
