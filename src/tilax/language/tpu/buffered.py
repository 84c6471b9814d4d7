"""The buffers of a pipeline. Tilax needs none, so they only matter where a kernel makes its own copies."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.errors import ArgumentTypeError, SpecError, UnsupportedError
from tilax.language.access import ds
from tilax.language.memory import ANY, SemaphoreType, TpuMemorySpace
from tilax.language.specs import BlockSpec, Indirect
from tilax.language.tpu.blocks import block_of, block_shape, block_slices, sliced
from tilax.language.tpu.copies import AsyncCopy, make_async_copy


class BufferType(enum.Enum):
    """Whether a block is loaded before the body, written back after it, or both."""

    INPUT = 1
    OUTPUT = 2
    ACCUMULATOR = 3
    INPUT_OUTPUT = 4
    MANUAL = 5

    @property
    def is_input(self) -> bool:
        return self in (BufferType.INPUT, BufferType.INPUT_OUTPUT)

    @property
    def is_output(self) -> bool:
        return self not in (BufferType.INPUT, BufferType.MANUAL)


class Tiling(enum.Enum):
    """How a TPU would lay out the buffers. It is a hint."""

    COMPACT = "compact"
    SPARSE_CORE = "sparse_core"

    @property
    def shape(self) -> tuple[int, ...]:
        return (8, 128) if self is Tiling.COMPACT else (8,)


class BufferedRefBase:
    """What `allocations` holds. Only `BufferedRef` may be subclassed."""

    spec: BlockSpec
    buffer_type: BufferType

    block_shape = property(lambda self: self.spec.block_shape)
    has_indirect = property(lambda self: any(isinstance(dim, Indirect) for dim in self.block_shape or ()))
    is_input = property(lambda self: self.buffer_type.is_input)
    is_output = property(lambda self: self.buffer_type.is_output)
    is_input_output = property(lambda self: self.buffer_type is BufferType.INPUT_OUTPUT)
    is_manual = property(lambda self: self.buffer_type is BufferType.MANUAL)

    @property
    def compute_index(self) -> Callable[..., Any]:
        """The index map."""
        return self.spec.index_map or (lambda *point: (0,) * len(self.block_shape or ()))

    def get_dma_slice(self, src_ty: Any, grid_indices: Sequence[Any]) -> tuple[Any, ...]:
        """The index of the block at a grid point, which stops at the end of an array of the shape of `src_ty`."""
        return block_slices(spec_of(self), grid_indices, src_ty.shape)


_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, init=False)
class BufferedRef(BufferedRefBase):
    """One operand of a pipeline. It goes through `run_scoped` into `allocations`.

    A subclass may override `copy_in` and `wait_in`, which run before the first step of each block, and `copy_out` and
    `wait_out`, which run after its last. Successive blocks take the slots of `window_ref` in turn, from slot 0.
    """

    spec: BlockSpec = field(metadata=_STATIC)
    buffer_type: BufferType = field(metadata=_STATIC)
    buffer_count: int = field(metadata=_STATIC)  # 0 if the body works on the operand itself.
    window_ref: Any
    sem_recvs: Any
    sem_sends: Any
    _: KW_ONLY
    # Each of these four counts blocks, and does not wrap at `buffer_count`.
    copy_in_slot: Any = None
    wait_in_slot: Any = None
    copy_out_slot: Any = None
    wait_out_slot: Any = None
    next_fetch: Any = None
    tiling: Tiling | None = field(default=None, metadata=_STATIC)
    is_trivial_windowing: bool = field(default=False, metadata=_STATIC)  # Then the window has no slots.
    has_allocated_buffer: bool = field(default=False, metadata=_STATIC)
    prefetched_count: int = field(default=0, metadata=_STATIC)  # The first blocks, which it does not load.
    await_prefetch: bool = field(default=False, metadata=_STATIC)  # Whether it waits for those.
    output_wait_read_only: bool = field(default=False, metadata=_STATIC)
    _grid_rank: int | None = field(default=None, metadata=_STATIC)  # Set only for lookahead.
    _out_buffer_count: int = field(default=1, metadata=_STATIC)  # Of a buffer that is both an input and an output.

    def __init__(self, *args: Any, **fields: Any) -> None:
        """Take the fields in the order above, or as Pallas orders and spells them."""
        given = _parse_fields(args, fields)
        for each in dataclasses.fields(BufferedRef):
            if each.name not in given and each.default is dataclasses.MISSING:
                raise ArgumentTypeError.here(f"A BufferedRef needs {each.name}.", fix="Use BufferedRef.create.")
            object.__setattr__(self, each.name, given.pop(each.name, each.default))
        if given:
            raise ArgumentTypeError.here(f"A BufferedRef has no field {min(given)}.", fix="Use BufferedRef.create.")
        self.__post_init__()

    def __post_init__(self) -> None:
        """For subclasses, which call it. Any number of slots will do for any type of buffer."""

    @classmethod
    def create(
        cls,
        spec: BlockSpec,
        dtype_or_type: Any,
        buffer_type: BufferType,
        buffer_count: Any = 2,
        grid_rank: int | None = None,
        use_lookahead: bool = False,
        source_memory_space: Hashable = ANY,
        tiling: Tiling | None = None,
        is_trivial_windowing: bool = False,
        prefetched_count: int = 0,
        *_: Any,
        **hints: Any,
    ) -> Self:
        """Describe the window and the semaphores. `buffer_count` may be a pair, for the inputs and the outputs."""
        if buffer_type is BufferType.MANUAL:
            raise UnsupportedError.here(
                "BufferType.MANUAL is not supported.",
                cause="A pipeline has no schedule for a kernel to drive.",
                fix="Copy with make_async_copy in the body, or override copy_in and wait_in.",
            )
        space: Any = spec.memory_space if isinstance(spec.memory_space, TpuMemorySpace) else TpuMemorySpace.VMEM
        if space in (source_memory_space, TpuMemorySpace.HBM):
            return cls(spec, buffer_type, 0, None, None, None)
        is_array = isinstance(getattr(dtype_or_type, "shape", None), tuple) and hasattr(dtype_or_type, "dtype")
        dtype, whole = (dtype_or_type.dtype, dtype_or_type.shape) if is_array else (dtype_or_type, ())
        count, out_count = _slot_counts(buffer_count, buffer_type)
        block = block_shape(spec, whole)
        is_flat = len(block) == 1 and tiling is not Tiling.SPARSE_CORE
        shape = block if is_trivial_windowing else (count * block[0],) if is_flat else (count, *block)
        semaphores = SemaphoreType.DMA((count,))
        return cls(
            spec,
            buffer_type,
            count,
            None if prefetched_count else space(shape, dtype),  # Whoever prefetches owns the window.
            semaphores if buffer_type.is_input else None,
            semaphores if buffer_type.is_output else None,
            tiling=tiling,
            is_trivial_windowing=is_trivial_windowing,
            has_allocated_buffer=True,
            prefetched_count=prefetched_count,
            _grid_rank=grid_rank if use_lookahead else None,
            _out_buffer_count=out_count,
        )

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

    is_buffered = property(lambda self: self.buffer_count > 0)
    use_lookahead = property(lambda self: self._grid_rank is not None)

    @property
    def in_buffer_count(self) -> int:
        return self.buffer_count - self._out_buffer_count + 1 if self.is_input and self.is_buffered else 0

    @property
    def out_buffer_count(self) -> int:
        if self.is_input_output and self.is_buffered:
            return self._out_buffer_count
        return self.buffer_count if self.is_output else 0

    def with_spec(self, spec: BlockSpec) -> Self:
        return replace(self, spec=spec)

    # The window.

    def with_window_ref(self, window_ref: Any) -> Self:
        return replace(self, window_ref=window_ref)

    def bind_existing_ref(self, window_ref: Any, indices: Sequence[Any]) -> Self:
        """If it is not buffered, make its window the block of `window_ref` at a grid point."""
        return self if self.is_buffered else self.with_window_ref(block_of(window_ref, spec_of(self), indices))

    def unbind_refs(self) -> Self:
        return self if self.is_buffered else self.with_window_ref(None)

    def compute_slice(self, grid_indices: Sequence[Any]) -> tuple[Any, ...]:
        """The index of the block at a grid point."""
        return block_slices(spec_of(self), grid_indices, None)

    @property
    def current_ref(self) -> Any:
        """What the body gets."""
        return self._window_ref_at(self.current_wait_in_slot if self.is_input else self.current_copy_out_slot)

    def _window_ref_at(self, slot: Any, window_slice: Any = None) -> Any:
        """One slot of the window. Libraries call it by this name."""
        window = self.window_ref
        if window is None:
            cause = "It is not buffered, or was made with a prefetched_count."
            raise SpecError.here("This BufferedRef has no window.", cause=cause, fix="Call with_window_ref.")
        if self.is_buffered and not self.is_trivial_windowing:
            # The slots of a block with one axis lie end to end.
            is_flat = len(window.shape) == 1 and (self.block_shape is None or block_shape(self.spec, ()) != ())
            size = window.shape[0] // self.buffer_count
            window = window.at[ds(slot * size, size) if is_flat else slot]
        return window if window_slice is None else window.at[window_slice]

    # The slots.

    cumulative_copy_in = property(lambda self: _count(self.copy_in_slot))
    cumulative_wait_in = property(lambda self: _count(self.wait_in_slot))
    cumulative_copy_out = property(lambda self: _count(self.copy_out_slot))
    cumulative_wait_out = property(lambda self: _count(self.wait_out_slot))
    current_copy_in_slot = property(lambda self: self._slot(self.cumulative_copy_in))
    current_wait_in_slot = property(lambda self: self._slot(self.cumulative_wait_in))
    current_copy_out_slot = property(lambda self: self._slot(self.cumulative_copy_out))
    current_wait_out_slot = property(lambda self: self._slot(self.cumulative_wait_out))

    def _slot(self, count: Any) -> Any:
        return lax.rem(jnp.uint32(count), np.uint32(self.buffer_count)) if self.buffer_count > 1 else np.uint32(0)

    def initialize_slots(self) -> Self:
        """Start each count that it has at 0, and its lookahead at the first grid point."""
        inward, outward = (np.uint32(0) if is_used else None for is_used in (self.is_input, self.is_output))
        first = None if self._grid_rank is None else (np.int32(0),) * self._grid_rank
        return self.with_slot_index(inward, outward, inward, outward).with_next_fetch(first)

    def with_slot_index(
        self, copy_in_slot: Any = None, copy_out_slot: Any = None, wait_in_slot: Any = None, wait_out_slot: Any = None
    ) -> Self:
        """Replace the counts that are given."""
        counts = {"copy_in_slot": copy_in_slot, "copy_out_slot": copy_out_slot}
        counts |= {"wait_in_slot": wait_in_slot, "wait_out_slot": wait_out_slot}
        return replace(self, **{name: count for name, count in counts.items() if count is not None})

    def advance_copy_in_slot(self, predicate: Any = True) -> Self:
        return self._advanced("copy_in_slot", predicate) if self.is_input else self

    def advance_wait_in_slot(self, predicate: Any = True) -> Self:
        return self._advanced("wait_in_slot", predicate) if self.is_input else self

    def advance_copy_out_slot(self, predicate: Any = True) -> Self:
        return self._advanced("copy_out_slot", predicate) if self.is_output else self

    def advance_wait_out_slot(self, predicate: Any = True) -> Self:
        return self._advanced("wait_out_slot", predicate) if self.is_output else self

    def _advanced(self, name: str, predicate: Any) -> Self:
        return self.with_slot_index(**{name: _count(getattr(self, name)) + jnp.uint32(predicate)})

    # Lookahead, which is a grid point.

    def with_next_fetch(self, next_fetch: Any = None) -> Self:
        return replace(self, next_fetch=next_fetch)

    @property
    def next_fetch_indices(self) -> tuple[Any, ...]:
        if self.next_fetch is None:
            fix = "Create it with use_lookahead=True and a grid_rank, and call initialize_slots."
            raise SpecError.here("This BufferedRef does not look ahead.", fix=fix)
        return self.next_fetch

    def advance_next_fetch(self, grid: Sequence[Any]) -> Self:
        """Move the lookahead to the next point of `grid`, or from the last to the first."""
        if self.next_fetch is None:
            return self
        point: list[Any] = []
        carries: Any = True
        for index, size in zip(self.next_fetch[::-1], grid[::-1], strict=True):
            moved = index + jnp.int32(carries)
            carries = moved == size
            point.insert(0, jnp.where(carries, 0, moved))
        return self.with_next_fetch(tuple(point))

    # The copies.

    def copy_in(self, src_ref: Any, grid_indices: Sequence[Any]) -> None:
        if self.is_buffered:
            self._inward(src_ref, grid_indices, self.current_copy_in_slot).start()

    def wait_in(self, src_ref: Any, grid_indices: Sequence[Any]) -> None:
        if self.is_buffered:
            self._inward(src_ref, grid_indices, self.current_wait_in_slot).wait()

    def copy_out(self, dst_ref: Any, grid_indices: Sequence[Any]) -> None:
        if self.is_buffered:
            self._outward(dst_ref, grid_indices, self.current_copy_out_slot).start()

    def wait_out(self, dst_ref: Any, grid_indices: Sequence[Any]) -> None:
        if self.is_buffered:
            self._outward(dst_ref, grid_indices, self.current_wait_out_slot).wait()

    def wait_out_write(self, dst_ref: Any, grid_indices: Sequence[Any]) -> None:
        """Wait until the destination is written, which `wait_out` has already done."""

    def _inward(self, ref: Any, point: Sequence[Any], slot: Any) -> AsyncCopy:
        return make_async_copy(*self._sides(ref, point, slot), self.sem_recvs.at[slot])

    def _outward(self, ref: Any, point: Sequence[Any], slot: Any) -> AsyncCopy:
        block, window = self._sides(ref, point, slot)
        return make_async_copy(window, block, self.sem_sends.at[slot])

    def _sides(self, ref: Any, point: Sequence[Any], slot: Any) -> tuple[Any, Any]:
        """The block in `ref`, and as much of the slot."""
        block = sliced(ref, self.get_dma_slice(ref, point))
        return block, self._window_ref_at(slot, tuple(ds(0, size) for size in block.shape))


def _count(blocks: Any) -> Any:
    return np.uint32(0) if blocks is None else blocks


def _slot_counts(buffer_count: Any, buffer_type: BufferType) -> tuple[int, int]:
    """All the slots, and those of them for outputs if there are inputs too. The body's slot counts for both."""
    if not isinstance(buffer_count, tuple):
        return buffer_count, 1
    inputs, outputs = buffer_count
    if buffer_type is BufferType.INPUT_OUTPUT:
        return inputs + outputs - 1, outputs
    return inputs if buffer_type.is_input else outputs, 1


def _parse_fields(args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `BufferedRef`, by the names of its fields."""
    order = [each.name for each in dataclasses.fields(BufferedRef) if not each.kw_only]
    if len(args) > len(order):
        # Where Pallas has one count its 14th field is a flag. Where it has two, that is the tiling.
        has_two_counts = len(args) > 13 and not isinstance(args[13], bool)
        counts = "_in_buffer_count _out_buffer_count" if has_two_counts else "buffer_count"
        order = f"""spec buffer_type {counts} _grid_rank window_ref copy_in_slot wait_in_slot copy_out_slot
            wait_out_slot next_fetch sem_recvs sem_sends tiling is_trivial_windowing has_allocated_buffer
            prefetched_count await_prefetch output_wait_read_only""".split()
    given = dict(zip(order[: len(args)], args, strict=True)) | named
    for name in ("spec", "buffer_type", "buffer_count"):
        if f"_{name}" in given:
            given[name] = given.pop(f"_{name}")
    if "_in_buffer_count" in given:
        pair = given.pop("_in_buffer_count"), given.get("_out_buffer_count", 0)
        count, given["_out_buffer_count"] = _slot_counts(pair, given["buffer_type"])
        given["buffer_count"] = max(count, 0)
    return given


def spec_of(buffer: BufferedRefBase) -> BlockSpec:
    """Its spec, with what a subclass has changed."""
    spec = copy.copy(buffer.spec)  # `replace` would forget the line that made it.
    if buffer.block_shape is not None:
        spec.block_shape, spec.index_map = buffer.block_shape, buffer.compute_index
    return spec


def makes_own_copies(buffer: BufferedRef) -> bool:
    """Whether the body may see anything else than the block that the spec selects."""
    hooks = "copy_in", "wait_in", "copy_out", "wait_out", "get_dma_slice", "current_ref", "bind_existing_ref"
    is_prefetched = buffer.prefetched_count > 0 and buffer.window_ref is not None
    return is_prefetched or any(getattr(type(buffer), hook) is not getattr(BufferedRef, hook) for hook in hooks)
