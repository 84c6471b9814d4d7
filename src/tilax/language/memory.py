"""Memory spaces, and descriptions of the buffers to allocate in them."""

import enum
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from tilax import _jax
from tilax.errors import SpecError, UnsupportedError
from tilax.language.keywords import formerly


@dataclass(frozen=True)
class MemoryRef:
    """A buffer to allocate, for `scratch_shapes`, `run_scoped` or `out_shape`."""

    inner_aval: _jax.Aval
    memory_space: Hashable

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.inner_aval.shape)

    @property
    def dtype(self) -> Any:
        return self.inner_aval.dtype

    def get_array_aval(self) -> _jax.Aval:
        """The type of its contents."""
        return array_type(self.shape, self.dtype)

    def get_ref_aval(self) -> _jax.Aval:
        """The type of the Ref that it describes."""
        return scratch_type(self)


class semaphore:
    """The scalar type of a regular semaphore. Like the scalar types of `jnp`, it stands for its `dtype`."""

    dtype = np.dtype(np.int32)


class dma_semaphore:
    """The scalar type of a semaphore that counts the bytes of copies."""

    dtype = np.dtype(np.int32)


class SemaphoreType(enum.Enum):
    """One counter. A semaphore is an int32 Ref that has its kind as its memory space."""

    REGULAR = "regular"
    DMA = "dma"
    BARRIER = "barrier"

    def __call__(self, shape: Sequence[int] | int = ()) -> MemoryRef:
        """Describe an array of counters."""
        return MemoryRef(array_type(shape if isinstance(shape, Sequence) else (shape,), self.dtype), self)

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def dtype(self) -> Any:
        return np.dtype(np.int32)

    def get_array_aval(self) -> _jax.Aval:
        return self().get_array_aval()

    def get_ref_aval(self) -> _jax.Aval:
        return self().get_ref_aval()


@dataclass(frozen=True)
class CoreMemorySpace:
    """A space of the cores of one mesh, written `space @ mesh`."""

    memory_space: Hashable
    mesh: Hashable

    memory_kind = "device"

    @property
    def name(self) -> str:
        return f"{self.memory_space}@TC"

    def __call__(self, shape: Sequence[int], dtype: DTypeLike) -> MemoryRef:
        return MemoryRef(array_type(shape, dtype), self.memory_space)


class Space(enum.Enum):
    """The base of each dialect's spaces."""

    def __call__(self, shape: Sequence[int], dtype: Any) -> MemoryRef:
        """Describe a buffer in this space."""
        if dtype is semaphore or dtype is dma_semaphore:
            return (SemaphoreType.REGULAR if dtype is semaphore else SemaphoreType.DMA)(shape)
        return self.from_type(array_type(shape, dtype))

    @formerly(ty="aval type")  # Pallas has `ty` in one dialect and `type` in the other.
    def from_type(self, ty: _jax.Aval) -> MemoryRef:
        return MemoryRef(ty, self)

    @formerly(shape_dtype_like="x")
    def like(self, shape_dtype_like: Any) -> MemoryRef:
        return self(shape_dtype_like.shape, shape_dtype_like.dtype)

    @property
    def memory_kind(self) -> str:
        """The `memory_kind` of a sharding in this space."""
        return "pinned_host" if self is HOST else "device"

    def __matmul__(self, mesh: Hashable) -> CoreMemorySpace:
        return CoreMemorySpace(self, mesh)

    def __str__(self) -> str:
        return str(self.value)


class MemorySpace(Space):
    """The spaces that every dialect has. An operand in `ANY` or `HOST` stays in place."""

    ANY = "any"
    DEFAULT = "default"
    HOST = "host"
    ERROR = "error"
    INDEX = "index"
    KEY = "key"


class TpuMemorySpace(Space):
    """A TPU's spaces. `VMEM`, `SMEM` and `CMEM` are one kind of memory here, and an operand in `HBM` stays in place."""

    VMEM = "vmem"
    SMEM = "smem"
    HBM = "hbm"
    CMEM = "cmem"
    VMEM_SHARED = "vmem_shared"
    SEMAPHORE = "semaphore_mem"


ANY = MemorySpace.ANY
HOST = MemorySpace.HOST
GPU_GLOBAL = "gmem"  # The value of a GPU's GMEM.


def stays_in_place(space: Hashable) -> bool:
    is_gpus = isinstance(space, Space) and space.value == GPU_GLOBAL
    return is_gpus or space in (ANY, HOST, TpuMemorySpace.HBM, jax.memory.Space.Host)


def holds_semaphores(space: Hashable) -> bool:
    return isinstance(space, SemaphoreType) or space is TpuMemorySpace.SEMAPHORE


def array_type(shape: Sequence[int], dtype: Any) -> _jax.Aval:
    """An array's type, with no sharding, weak type or memory space."""
    try:
        sizes = tuple(map(operator.index, shape))
    except TypeError:
        sizes = (-1,)
    if any(n < 0 for n in sizes):
        raise SpecError.here(
            f"{shape!r} is not a valid shape.",
            cause="A shape is a sequence of static integers, none of them negative.",
            fix="Write it as a tuple of Python ints, such as (8, 128).",
        )
    return jax.core.ShapedArray(sizes, _jax.stated_dtype(dtype))


def ref_type(shape: Sequence[int], dtype: Any, space: Hashable) -> _jax.Aval:
    if space is TpuMemorySpace.VMEM_SHARED:
        raise UnsupportedError.here(
            "VMEM_SHARED is not supported.",
            cause="It is the memory of a TPU's SparseCore.",
            fix="Use VMEM, or HBM for memory that cores share.",
        )
    return jax.ref.AbstractRef(array_type(shape, dtype), space)


def scratch_type(description: Any) -> _jax.Aval:
    """The type of the Ref that one leaf of `scratch_shapes` asks for."""
    if isinstance(description, SemaphoreType):
        description = description()
    if not isinstance(description, MemoryRef):
        raise SpecError.here(
            f"{description!r} does not describe scratch memory.",
            cause="Scratch needs a memory space as well as a shape and a dtype.",
            fix="Write pltpu.VMEM(shape, dtype).",
        )
    return ref_type(description.shape, description.dtype, description.memory_space)
