"""Layouts, which say which lane of a GPU holds which element. Tilax chooses its own, so all of them are hints."""

import enum
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from tilax.errors import SpecError, UnsupportedError
from tilax.language.gpu.foreign import is_called_by_known_library

_SWIZZLES = (128, 64, 32, 16)


class SomeLayout:
    """The base of all layouts, for annotations. JAX keeps it in a private module."""

    def reduce(self, axes: int | Sequence[int]) -> "SomeLayout":
        """The layout of what is left when `axes` are reduced."""
        return ReducedLayout(self, tuple(axes) if isinstance(axes, Sequence) else (axes,))

    def to_mgpu(self, *args: Any, **kwargs: Any) -> Any:
        """Refused: only a function that emits MLIR has a use for it."""
        if is_called_by_known_library():  # It prepares such a function, which is never run.
            return self
        raise UnsupportedError.here(
            "Layout.to_mgpu is not supported.",
            cause="It gives a layout of the Mosaic compiler, for code that emits MLIR through inline_mgpu.",
            fix="Write that code with jax.numpy on whole arrays.",
        )


@dataclass(frozen=True)
class ReducedLayout(SomeLayout):
    layout: SomeLayout
    axes: tuple[int, ...]


@dataclass(frozen=True)
class ParameterizedLayout(SomeLayout):
    layout_cls: SomeLayout
    args: tuple[Hashable, ...]
    kwargs: tuple[tuple[str, Hashable], ...]


class _Family(SomeLayout):
    def __call__(self, *args: Any, **kwargs: Any) -> SomeLayout:
        """The member of this family of layouts that the arguments select."""
        return ParameterizedLayout(self, _frozen(args), _frozen(sorted(kwargs.items())))


def _frozen(x: Any) -> Any:
    """`x` in a form that hashes, and that is equal for two spellings of a shape or of a dtype."""
    if isinstance(x, list | tuple):
        return tuple(map(_frozen, x))
    is_scalar_type = isinstance(x, type) and (issubclass(x, np.generic) or isinstance(x, type(jax.numpy.float32)))
    return np.dtype(x) if is_scalar_type else x


class Layout(_Family, enum.Enum):
    """How a GPU would spread an array over its lanes. It is a hint. Calling a member gives a layout too."""

    WGMMA = enum.auto()
    WGMMA_8BIT = enum.auto()
    WGMMA_UPCAST_2X = enum.auto()
    WGMMA_UPCAST_4X = enum.auto()
    WGMMA_TRANSPOSED = enum.auto()
    WG_SPLAT = enum.auto()
    WG_STRIDED = enum.auto()
    TILED = enum.auto()
    TCGEN05 = enum.auto()
    TCGEN05_TRANSPOSED = enum.auto()
    TCGEN05_M64_COLLECTIVE = enum.auto()
    TCGEN05_TMEM_NATIVE = enum.auto()
    TCGEN05_M64_COLLECTIVE_NATIVE = enum.auto()
    SMEM_GMEM_COPY = enum.auto()
    TMA_INDICES = enum.auto()
    TMA_INDICES_4 = enum.auto()
    _WGMMA_ACC_32BIT = enum.auto()
    MMA_LHS = enum.auto()
    MMA_RHS = enum.auto()
    MMA_ACC = enum.auto()


class TMEMLayout(_Family, enum.Enum):
    """How a buffer lies in tensor memory. All are hints but the last, which changes the order of the scales in it."""

    SCALES_LAYOUT = enum.auto()
    SPARSE_METADATA_LAYOUT = enum.auto()
    M64_COLLECTIVE_LAYOUT = enum.auto()
    SCALES_M64_COLLECTIVE_LAYOUT = enum.auto()


@dataclass(frozen=True)
class Tiling:
    """The nested tiles of a `Layout.TILED`."""

    tiles: tuple[tuple[int, ...], ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "tiles", _frozen(self.tiles))


@dataclass(frozen=True)
class Replicated:
    """In a `Layout.TILED`, an axis of lanes or warps that all hold the same elements."""

    times: int


def find_swizzle(minor_dim_bits: int, what: str = "") -> int:
    """The largest of 128, 64, 32 and 16 bytes that divides a row of this many bits. `what` names it in an error."""
    for swizzle in _SWIZZLES:
        if minor_dim_bits % (8 * swizzle) == 0:
            return swizzle
    raise SpecError.here(
        f"No swizzle fits {what or 'this buffer'}.",
        cause=f"Its last axis has {minor_dim_bits} bits, which is not a multiple of 128.",
        fix="Pad the last axis to a multiple of 16 bytes.",
    )
