"""The buffers of a pipeline. Tilax needs none, so they only matter where a subclass makes its own copies."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp

from tilax import _jax
from tilax.errors import SpecError, UnsupportedError
from tilax.language.access import Slice, ds
from tilax.language.memory import SemaphoreType, TpuMemorySpace
from tilax.language.specs import BlockSpec, BoundedSlice, Element, Indirect, Squeezed
from tilax.language.tpu.copies import AsyncCopy, make_async_copy
from tilax.language.views import pad_ref


class BufferType(enum.Enum):
    """Whether a block is loaded before the body, written back after it, or both."""

    INPUT = 1
    OUTPUT = 2
    ACCUMULATOR = 3
    INPUT_OUTPUT = 4
    MANUAL = 5


class BufferedRefBase:
    """What `allocations` holds. Only `BufferedRef` may be subclassed."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BufferedRef(BufferedRefBase):
    """One operand of a pipeline. It goes through `run_scoped` into `allocations`.

    A subclass may override `copy_in` and `wait_in`, which run before the first step of each block, and `copy_out` and
    `wait_out`, which run after its last. Every copy ends before the next begins, so the slot is always 0.
    """

    spec: BlockSpec = field(metadata={"static": True})
    buffer_type: BufferType = field(metadata={"static": True})
    buffer_count: int = field(metadata={"static": True})
    window_ref: Any
    sem_recvs: Any
    sem_sends: Any

    current_copy_in_slot = current_wait_in_slot = current_copy_out_slot = current_wait_out_slot = property(lambda _: 0)
    current_ref = property(lambda self: self.window_ref.at[0])
    is_buffered = property(lambda self: self.buffer_count > 0)
    block_shape = property(lambda self: self.spec.block_shape)
    is_input = property(lambda self: self.buffer_type in (BufferType.INPUT, BufferType.INPUT_OUTPUT))
    is_output = property(lambda self: self.buffer_type is not BufferType.INPUT)
    is_input_output = property(lambda self: self.buffer_type is BufferType.INPUT_OUTPUT)

    @classmethod
    def create(
        cls, spec: BlockSpec, dtype_or_type: Any, buffer_type: BufferType, buffer_count: Any = 2, *_: Any, **hints: Any
    ) -> Self:
        if buffer_type is BufferType.MANUAL:
            raise UnsupportedError.here(
                "BufferType.MANUAL is not supported.",
                cause="A pipeline has no schedule for a kernel to drive.",
                fix="Copy with make_async_copy in the body, or override copy_in and wait_in.",
            )
        is_array = isinstance(getattr(dtype_or_type, "shape", None), tuple) and hasattr(dtype_or_type, "dtype")
        dtype, whole = (dtype_or_type.dtype, dtype_or_type.shape) if is_array else (dtype_or_type, ())
        count = max(buffer_count) if isinstance(buffer_count, tuple) else buffer_count
        window = TpuMemorySpace.VMEM((count, *block_shape(spec, whole)), dtype)
        return cls(spec, buffer_type, count, window, SemaphoreType.DMA((count,)), SemaphoreType.DMA((count,)))

    @classmethod
    def input(cls, spec: BlockSpec, dtype_or_type: Any, buffer_count: Any = 2, **hints: Any) -> Self:
        return cls.create(spec, dtype_or_type, BufferType.INPUT, buffer_count, **hints)

    @classmethod
    def output(cls, spec: BlockSpec, dtype_or_type: Any, buffer_count: Any = 2, **hints: Any) -> Self:
        return cls.create(spec, dtype_or_type, BufferType.OUTPUT, buffer_count, **hints)

    @classmethod
    def input_output(cls, spec: BlockSpec, dtype_or_type: Any, buffer_count: Any = 2, **hints: Any) -> Self:
        return cls.create(spec, dtype_or_type, BufferType.INPUT_OUTPUT, buffer_count, **hints)

    @classmethod
    def accumulator(cls, spec: BlockSpec, dtype_or_type: Any, buffer_count: Any = 2, **hints: Any) -> Self:
        return cls.create(spec, dtype_or_type, BufferType.ACCUMULATOR, buffer_count, **hints)

    def copy_in(self, src_ref: Any, grid_indices: Sequence[Any]) -> None:
        self._inward(src_ref, grid_indices).start()

    def wait_in(self, src_ref: Any, grid_indices: Sequence[Any]) -> None:
        self._inward(src_ref, grid_indices).wait()

    def copy_out(self, dst_ref: Any, grid_indices: Sequence[Any]) -> None:
        self._outward(dst_ref, grid_indices).start()

    def wait_out(self, dst_ref: Any, grid_indices: Sequence[Any]) -> None:
        self._outward(dst_ref, grid_indices).wait()

    def _inward(self, ref: Any, point: Sequence[Any]) -> AsyncCopy:
        return make_async_copy(block_of(ref, self.spec, point), self.current_ref, self.sem_recvs.at[0])

    def _outward(self, ref: Any, point: Sequence[Any]) -> AsyncCopy:
        return make_async_copy(self.current_ref, block_of(ref, self.spec, point), self.sem_sends.at[0])


def makes_own_copies(buffer: BufferedRef | None) -> bool:
    hooks = "copy_in", "wait_in", "copy_out", "wait_out"
    return buffer is not None and any(getattr(type(buffer), hook) is not getattr(BufferedRef, hook) for hook in hooks)


def block_shape(spec: BlockSpec, whole: Sequence[int]) -> tuple[int, ...]:
    dims: Sequence[Any] = whole if spec.block_shape is None else spec.block_shape
    return tuple(getattr(dim, "block_size", dim) for dim in dims if not (dim is None or isinstance(dim, Squeezed)))


def block_index(spec: BlockSpec, point: Sequence[Any], rank: int) -> list[Any]:
    """What the index map returns at a grid point, with any Ref of indices read."""
    result: Any = (0,) * rank if spec.index_map is None else spec.index_map(*point)
    return [x[...] if _jax.is_ref(x) else x for x in (result if isinstance(result, tuple | list) else [result])]


def checked_block_index(spec: BlockSpec, rank: int, point: Sequence[Any]) -> list[Any]:
    entries = block_index(spec, point, rank)
    dims = [None] * rank if spec.block_shape is None else spec.block_shape
    if not len(entries) == len(dims) == rank:
        raise SpecError(
            "A BlockSpec of the pipeline does not have the rank of its Ref.",
            spec._loc,
            cause=f"The Ref has {rank} axes, the block has {len(dims)}, and the index_map returns {len(entries)}.",
            fix="Give a size and an index for each axis of the Ref.",
        )
    for dim, entry in zip(dims, entries, strict=True):
        _check_entry(spec, dim, entry)
    return entries


def block_of(ref: Any, spec: BlockSpec, point: Sequence[Any]) -> Any:
    """The block at a grid point, as a view of its full shape."""
    if spec.block_shape is None:
        return ref
    entries = checked_block_index(spec, len(ref.shape), point)
    index: list[Any] = []
    for dim, entry, length in zip(spec.block_shape, entries, ref.shape, strict=True):
        if isinstance(dim, Element) and any(dim.padding):
            summary = "Element padding is not supported beside BoundedSlice, Indirect or custom copies."
            raise UnsupportedError(summary, spec._loc, fix="Pad the array instead.")
        if isinstance(dim, Indirect):
            ref = ref.at[(*[slice(None)] * len(index), entry)]
            index.append(slice(None))
        elif dim is None or isinstance(dim, Squeezed | BoundedSlice):
            index.append(entry)
        else:
            size: Any = getattr(dim, "block_size", dim)
            start = jnp.int32(entry if isinstance(dim, Element) else entry * size)
            may_overhang = isinstance(dim, Element) or length % size
            index.append(ds(start, jnp.minimum(size, length - start) if may_overhang else size))
    return pad_ref(ref.at[tuple(index)], block_shape(spec, ()))


def _is_integer_scalar(x: Any) -> bool:
    return isinstance(x, int) or (getattr(x, "shape", None) == () and jnp.issubdtype(x.dtype, jnp.integer))


def _check_entry(spec: BlockSpec, dim: Any, entry: Any) -> None:
    if isinstance(dim, BoundedSlice):
        is_valid, wanted = isinstance(entry, Slice), "pl.ds(start, size)"
    elif isinstance(dim, Indirect):
        is_valid, wanted = getattr(entry, "shape", None) == (dim.block_size,), f"{dim.block_size} indices"
    else:
        is_valid, wanted = _is_integer_scalar(entry), "an integer scalar"
    if not is_valid:
        raise SpecError(
            "The index_map returns the wrong kind of index.",
            spec._loc,
            cause=f"For an axis of {dim!r} it returns {entry!r}.",
            fix=f"Return {wanted}.",
        )
