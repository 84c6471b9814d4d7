"""Allocating within a GPU's kernel: who owns each buffer, and which buffers share memory."""

import abc
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, TypeAlias, TypeVar

import jax
import numpy as np

from tilax import _jax
from tilax.errors import SpecError, UnsupportedError
from tilax.language.debug import enable_poison_buffers, is_poisonable
from tilax.language.gpu.memory import (
    GMEM,
    REGS,
    SMEM,
    TMEM,
    BarrierMemory,
    GpuMemoryRef,
    MemorySpace,
    TensorMemory,
    TilingTransform,
    bit_width,
    space_of,
)
from tilax.language.gpu.notes import note_primitive
from tilax.language.gpu.teams import as_axes, place_for
from tilax.language.gpu.views import showing
from tilax.language.memory import ANY, MemoryRef, SemaphoreType, holds_semaphores, ref_type
from tilax.language.names import leaf_names
from tilax.language.views import memory_space_of

T = TypeVar("T")
# A buffer is the calling thread's or warp's, or its block's, or its device's. The last two last for the whole kernel.
Owner: TypeAlias = Literal["caller", "block", "device"]

_SMEM_ALIGNMENT = 1024  # Bytes.
_TMEM_ALIGNMENT = 4  # Columns of 32 bits.
_TMEM_ROWS = 128

allocate_p = _jax.allocating_primitive("tilax_allocate")
scope_p = note_primitive("tilax_scope")  # The operands of these two are Refs.
overlay_p = note_primitive("tilax_overlay")


def allocate(description: Any, name: str, owner: Owner = "caller", key: Hashable = None, zeroed: bool = False) -> Any:
    """A Ref for one buffer. Within a kernel, allocations with equal keys other than None give the same memory.

    Numbers start undefined, unless they are `zeroed` or in an accumulator.
    """
    place_for("An allocation")
    description = description.buffer() if isinstance(description, OneBuffer) else description
    description = description() if isinstance(description, SemaphoreType) else description
    if isinstance(description, jax.ref.AbstractRef):
        description = MemoryRef(description.inner_aval, description.memory_space)
    space = _space_in(description)
    space = GMEM if space is ANY else space
    is_known = isinstance(space, MemorySpace | TensorMemory | BarrierMemory) or holds_semaphores(space)
    if not isinstance(description, MemoryRef) or not is_known:
        raise SpecError.here(
            f"{description!r} does not describe scratch memory of a GPU.",
            cause="Scratch needs one of this dialect's memory spaces, as well as a shape and a dtype.",
            fix="Write plgpu.SMEM(shape, dtype), or plgpu.Barrier().",
        )
    transforms = description.transforms if isinstance(description, GpuMemoryRef) else ()
    tiling = next((x.tiling for x in transforms if isinstance(x, TilingTransform)), ())
    if isinstance(description, GpuMemoryRef) and space is TMEM:
        space = TensorMemory(description.layout, description.packed, description.collective)
    aval = ref_type(description.shape, description.dtype, space)
    poison = enable_poison_buffers.value and space in (SMEM, TMEM) and not zeroed and is_poisonable(aval)
    ref = allocate_p.bind(aval=aval, name=name, owner=owner, key=key, tiling=tiling, zeroed=zeroed, poison=poison)
    return showing(ref, transforms) if _jax.SHOWS_GPU_TRANSFORMS else ref


def _space_in(description: Any) -> Hashable:
    """None for what describes no buffer."""
    if isinstance(description, MemoryRef | jax.ref.AbstractRef):
        return description.memory_space
    return description if isinstance(description, SemaphoreType) else None


def block_state(key: Hashable, description: Any, name: str = "", *, zeroed: bool = True) -> Any:
    """A Ref that the block's threads share for the whole kernel, and the same for equal keys.

    If it is `zeroed` it counts as the compiler's own, and the checker does not look for races on it.
    """
    return allocate(description, name or str(key), "block", key, zeroed)


class Allocatable(abc.ABC):
    """A description, for `scratch_types` or `run_scoped`, of something other than a plain buffer."""

    @abc.abstractmethod
    def allocate(self, scope: "Scope", name: str) -> Any:
        """What the user's function gets, made from `scope.new`."""


class OneBuffer(Allocatable):
    """A description that becomes that of a plain buffer once the kernel's mesh is known."""

    @abc.abstractmethod
    def buffer(self) -> MemoryRef: ...

    def allocate(self, scope: "Scope", name: str) -> Any:
        return scope.new(self.buffer(), name)


class Scope:
    """The allocations of one `run_scoped`, or the kernel's own scratch."""

    def __init__(self, *, is_collective: bool, is_kernels: bool = False) -> None:
        self.place = place_for("run_scoped")
        self.is_collective, self.is_kernels = is_collective, is_kernels
        self.refs: list[Any] = []

    def new(self, description: Any, name: str) -> Any:
        if isinstance(description, Allocatable):
            return description.allocate(self, name)
        space = _space_in(description)
        view = allocate(description, name, self._owner(space, name))
        self.refs.append(_jax.split_view(view)[0])
        return view

    def _owner(self, space: Hashable, name: str) -> Owner:
        place = self.place
        if space is REGS:
            if self.is_collective and not self.is_kernels and place.threads > 1:
                raise SpecError.here(
                    f"The threads of a block cannot share {name}.",
                    cause="An accumulator is held in the registers of one thread.",
                    fix="Allocate it in a run_scoped of its own, with no collective_axes.",
                )
            return "caller"
        if self.is_kernels:
            return "block"
        if place.is_warp or space is None or (holds_semaphores(space) and not self.is_collective):
            return "caller"
        if place.threads > 1 and not self.is_collective:
            raise SpecError.here(
                f"One thread of several cannot allocate {name} for itself.",
                cause="Shared memory, tensor memory and barriers belong to the block.",
                fix=f"Pass collective_axes={place.thread_name!r} to run_scoped, and let every thread call it.",
            )
        return "block" if place.threads * place.blocks > 1 else "caller"


def run_scoped(f: Callable[..., T], types: tuple[Any, ...], kw_types: dict[str, Any], collective_axes: Any) -> T:
    axes = as_axes(collective_axes)
    scope = Scope(is_collective=bool(axes))
    place = scope.place
    if axes and (place.is_warp or place.thread_name is None or axes != (place.thread_name,)):
        raise SpecError.here(
            f"run_scoped cannot be collective over {collective_axes!r} here.",
            cause="Only the threads of a block can share an allocation, and only outside warp_map.",
            fix="Pass the kernel's thread_name as collective_axes, or leave it out.",
        )
    leaves, tree = jax.tree.flatten((types, kw_types))
    args, kwargs = jax.tree.unflatten(tree, list(map(scope.new, leaves, leaf_names(f, types, kw_types))))
    shared = [ref for ref in scope.refs if space_of(ref) is not REGS]
    meets = scope.is_collective and place.threads > 1
    if shared or meets:
        scope_p.bind(*shared, is_entry=True, meets=meets)
    result = f(*args, **kwargs)
    if shared or meets:
        scope_p.bind(*shared, is_entry=False, meets=False)
    return result


class RefUnion(Allocatable):
    """Groups of buffers, all in SMEM or all in TMEM, that share memory. A write to one makes the others undefined.

    Each group is a pytree. The kernel gets an object that unpacks and indexes like the tuple of them.
    """

    def __init__(self, *refs: Any) -> None:
        self.refs = refs
        spaces = set(map(_space_in, jax.tree.leaves(refs)))
        if spaces not in ({SMEM}, {TMEM}):
            raise UnsupportedError.here(
                "The buffers of a RefUnion must be all in SMEM or all in TMEM.",
                cause=f"It was given {', '.join(sorted(map(str, spaces))) or 'none'}.",
                fix="Make a union for each space, and allocate barriers outside it.",
            )
        (self.memory_space,) = spaces
        self._spans = tuple(tuple(_spans(jax.tree.leaves(group))) for group in refs)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the memory which the groups share on a GPU: its bytes, or in TMEM its rows and columns."""
        size = 1 + max(last for group in self._spans for _, last in group)
        return (size,) if self.memory_space is SMEM else (_TMEM_ROWS, size)

    @property
    def dtype(self) -> Any:
        return np.dtype(np.int8 if self.memory_space is SMEM else np.int32)

    def allocate(self, scope: Scope, name: str) -> Any:
        paths, tree = jax.tree.flatten_with_path(self.refs)
        refs = [scope.new(leaf, name + jax.tree_util.keystr(path)) for path, leaf in paths]
        overlay_p.bind(*(_jax.split_view(ref)[0] for ref in refs), spans=self._spans)
        return UnionRefs(jax.tree.unflatten(tree, refs))


def _spans(group: Sequence[GpuMemoryRef]) -> Iterator[tuple[int, int]]:
    """The first and the last byte of each buffer, or column in TMEM."""
    start = 0
    for x in group:
        if x.memory_space is SMEM:
            size, alignment = -(-math.prod(x.shape) * bit_width(x.dtype) // 8), _SMEM_ALIGNMENT
        else:
            width = 32 if x.packed is False else bit_width(x.dtype)
            size, alignment = -(-math.prod((*x.shape[:-2], x.shape[-1])) * width // 32), _TMEM_ALIGNMENT
        yield start, start + size - 1
        start += -(-size // alignment) * alignment


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class UnionRefs:
    """What a kernel gets for a `RefUnion`."""

    groups: tuple[Any, ...]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.groups)

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: Any) -> Any:
        return self.groups[index]

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        cause, fix = "It stands for several Refs.", "Unpack it, and assign to one of them."
        raise SpecError.here("A RefUnion cannot be assigned to.", cause=cause, fix=fix)

    @property
    def memory_space(self) -> Hashable:
        return memory_space_of(jax.tree.leaves(self.groups)[0])
