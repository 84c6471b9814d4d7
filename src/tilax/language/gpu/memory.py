"""A GPU's memory spaces, and descriptions of the buffers to allocate in them."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilax.errors import SpecError
from tilax.language.memory import ANY, GPU_GLOBAL, MemoryRef, Space, array_type, holds_semaphores
from tilax.language.views import describe, memory_space_of, require_ref


class Transform:
    """A rearrangement of a buffer's bytes. Shapes, indices and values stay as they are, so it is a hint."""


@dataclass(frozen=True)
class TilingTransform(Transform):
    """Stores the last axes in tiles of this shape. A copy must then start at a multiple of it."""

    tiling: tuple[int, ...]

    def __post_init__(self) -> None:
        sizes = self.tiling
        if not isinstance(sizes, Sequence) or not all(hasattr(n, "__index__") and n > 0 for n in sizes):
            cause, fix = f"It is {sizes!r}.", "Give a tuple of positive ints, such as (8, 64)."
            raise SpecError.here("A tiling is the shape of a tile.", cause=cause, fix=fix)
        object.__setattr__(self, "tiling", tuple(map(operator.index, sizes)))


@dataclass(frozen=True)
class SwizzleTransform(Transform):
    """Permutes rows of `swizzle` bytes among the banks of shared memory."""

    swizzle: int

    def __post_init__(self) -> None:
        if self.swizzle not in (32, 64, 128):
            cause, fix = f"It is {self.swizzle!r}.", "Give 32, 64 or 128."
            raise SpecError.here("A swizzle is a number of bytes that a GPU supports.", cause=cause, fix=fix)


@dataclass(frozen=True)
class GpuMemoryRef(MemoryRef):
    """A buffer to allocate in one of a GPU's spaces."""

    transforms: tuple[Transform, ...] = ()
    layout: Any = None
    packed: bool | None = None
    collective: bool | None = None


class MemorySpace(Space):
    """`GMEM` belongs to everyone, `SMEM` and `TMEM` to a block, and `REGS` to a thread."""

    GMEM = GPU_GLOBAL
    SMEM = "smem"
    TMEM = "tmem"
    REGS = "regs"

    def __call__(
        self,
        shape: Sequence[int],
        dtype: Any,
        *,
        transforms: Sequence[Transform] = (),
        packed: bool | None = None,
        collective: bool | None = None,
        layout: Any = None,
    ) -> GpuMemoryRef:
        """Describe a buffer in this space. The last three arguments are for `TMEM`, which takes no `transforms`."""
        aval = array_type(shape, dtype)
        if not isinstance(transforms, Sequence) or not all(isinstance(x, Transform) for x in transforms):
            cause, fix = f"It is {transforms!r}.", "Give a tuple of TilingTransform and SwizzleTransform."
            raise SpecError.here("`transforms` must hold transforms.", cause=cause, fix=fix)
        if self is TMEM:
            _check_tensor_memory(aval, transforms, packed, layout)
        elif any(x is not None for x in (packed, collective, layout)):
            cause = f"This buffer is in {self.name}."
            raise SpecError.here("packed, collective and layout are for TMEM.", cause=cause, fix="Leave them out.")
        return GpuMemoryRef(aval, self, tuple(transforms), layout, packed, collective)


GMEM, SMEM, TMEM, REGS = MemorySpace


def _check_tensor_memory(aval: Any, transforms: Sequence[Transform], packed: bool | None, layout: Any) -> None:
    summary = "These arguments do not describe a buffer in TMEM."
    if transforms:
        raise SpecError.here(summary, cause="TMEM takes no transforms.", fix="Leave them out.")
    if len(aval.shape) < 2:
        cause = f"The shape is {aval.shape}, and TMEM has rows and columns."
        raise SpecError.here(summary, cause=cause, fix="Give it at least two axes.")
    if packed is not None and layout is not None:
        raise SpecError.here(summary, cause="It has both `packed` and `layout`.", fix="Give one.")
    if packed is None and layout is None and bit_width(aval.dtype) < 32:
        cause = f"Elements of {aval.dtype} may share a column of 32 bits, or have one each."
        raise SpecError.here(summary, cause=cause, fix="Give packed=True, packed=False or a layout.")


def bit_width(dtype: Any) -> int:
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).bits)
    return int(jnp.finfo(dtype).bits) if jnp.issubdtype(dtype, jnp.floating) else 8 * np.dtype(dtype).itemsize


@dataclass(frozen=True, eq=False)
class TensorMemory:
    """The memory space of a Ref in `TMEM`. It equals `TMEM`, and lets the Ref's type carry its layout through calls."""

    layout: Any
    packed: bool | None
    collective: bool | None

    name = "TMEM"

    def __eq__(self, other: object) -> bool:
        return other is TMEM or (isinstance(other, TensorMemory) and vars(self) == vars(other))

    def __hash__(self) -> int:
        return hash(TMEM)

    def __repr__(self) -> str:
        return "tmem"


@dataclass(frozen=True)
class BarrierMemory:
    """The memory space of a Ref of barriers, which says how they count."""

    arrivals: int  # That complete a phase, from all blocks together.
    orders_tensor_core: bool = False
    is_users: bool = True  # If not, the checker lets its phases run ahead of their waits.
    neighbours: tuple[tuple[Hashable, ...], ...] = ()  # The `collective_axes` of a `ClusterBarrier`.
    leader_tracked: bool = False
    is_inert: bool = False  # Whether arrivals do nothing, and waits return at once.

    def __repr__(self) -> str:
        return "barrier"


def space_of(ref: Any) -> Hashable:
    """A `MemorySpace` for any Ref of numbers that a GPU's kernel can have. One with no space of its own is in GMEM."""
    space = memory_space_of(ref)
    return TMEM if space == TMEM else GMEM if space in (None, ANY, jax.memory.Space.Device) else space


def require_space(function: str, ref: Any, *spaces: MemorySpace) -> None:
    """`function` says who asks, or for what, as in "The source of copy_gmem_to_smem"."""
    require_ref(function, ref)
    if (space := space_of(ref)) in spaces:
        return
    given = f"a Ref of type {describe(ref)} in {getattr(space, 'name', space)}"
    if isinstance(space, BarrierMemory) or holds_semaphores(space):
        given = "a barrier" if isinstance(space, BarrierMemory) else "a semaphore"
    elif not isinstance(space, MemorySpace):
        given += " of another dialect"
    names = " or ".join(x.name for x in spaces)
    raise SpecError.here(
        f"{function} needs a Ref in {names}.",
        cause=f"It was given {given}.",
        fix=f"Check the order of the arguments, or move the data to {names} first.",
    )


def tensor_memory_of(ref: Any) -> TensorMemory:
    """The `layout`, `packed` and `collective` with which a Ref in TMEM was allocated."""
    space = memory_space_of(ref)
    return space if isinstance(space, TensorMemory) else TensorMemory(None, None, None)
