"""Types for a checker such as mypy: that of a kernel's parameters, and those of the arguments of a call."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, SupportsIndex, TypeAlias, TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from tilax import _jax
from tilax.language.memory import MemoryRef, SemaphoreType
from tilax.language.views import Choice

if TYPE_CHECKING:
    from tilax.language.gpu.scopes import Allocatable

Leaf = TypeVar("Leaf")


class Shaped(Protocol):
    """An array, a `jax.ShapeDtypeStruct` or a `MemoryRef`."""

    @property
    def shape(self) -> Sequence[Any]: ...

    @property
    def dtype(self) -> Any: ...


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _Flattens(Protocol):
    def tree_flatten(self) -> Any: ...


class _FlattensWithKeys(Protocol):
    def tree_flatten_with_keys(self) -> Any: ...


# A checker cannot see which classes are registered as pytrees, so it takes any class that looks like one.
_Node: TypeAlias = _Dataclass | _Flattens | _FlattensWithKeys
Tree: TypeAlias = "Leaf | Sequence[Tree[Leaf]] | Mapping[Any, Tree[Leaf]] | _Node | None"

Size: TypeAlias = SupportsIndex | _jax.SymbolicSize
Grid: TypeAlias = Size | Sequence[Size | tuple[Hashable, Size]] | None
Shapes: TypeAlias = "Tree[Shaped]"
Scratch: TypeAlias = "Tree[MemoryRef | SemaphoreType | Allocatable]"


class _Views(Protocol):
    def __getitem__(self, index: Any, /) -> "Ref": ...


class _AnyRef(type(Protocol)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return _jax.is_ref(instance) or isinstance(instance, Choice)


class Ref(Protocol, metaclass=_AnyRef):
    """The type of a kernel's parameters and of their views, for annotations: `def kernel(x_ref: pl.Ref)`.

    `ref[index]` reads an array, and assigning to that writes one. `isinstance` holds for every Ref and view.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def ndim(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def at(self) -> _Views:
        """`ref.at[index]` is a view of those elements. It reads nothing."""

    @property
    def T(self) -> "Ref": ...

    def __getitem__(self, index: Any, /) -> jax.Array: ...

    def __setitem__(self, index: Any, value: ArrayLike, /) -> None: ...

    def __len__(self) -> int: ...

    def get(self, idx: Any = ()) -> jax.Array: ...

    def set(self, value: ArrayLike, idx: Any = ()) -> None: ...

    def swap(self, value: ArrayLike, idx: Any = ()) -> jax.Array: ...

    def addupdate(self, value: ArrayLike, idx: Any = ()) -> None: ...

    def reshape(self, *shape: int | Sequence[int]) -> "Ref": ...

    def transpose(self, permutation: Sequence[int]) -> "Ref": ...

    def bitcast(self, dtype: DTypeLike) -> "Ref": ...

    def memory_space_cast(self, memory_space: Hashable) -> "Ref": ...
