"""Names of Pallas that a module can import and build on, and that raise `UnsupportedError` in a kernel."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from tilax.errors import UnsupportedError
from tilax.language.grid import current_grid
from tilax.language.memory import MemoryRef
from tilax.language.specs import BlockSpec


class Refused:
    """Stands for a function, class or constant, and for whatever a module makes of it outside a kernel.

    Nothing that should compute may return one of these in silence. So it raises within a kernel, when it is given
    an array or taken for a value, and when a function that it has decorated is called.
    """

    def __init__(self, name: str, cause: str, fix: str, *, is_decorated: bool = False) -> None:
        self.__name__, self._cause, self._fix, self._is_decorated = name, cause, fix, is_decorated

    def __call__(self, *args: Any, **kwargs: Any) -> "Refused":
        given = jax.tree.leaves((args, list(kwargs.values())))
        decorates = any(inspect.isroutine(x) or isinstance(x, functools.partial) for x in given)
        has_data = any(isinstance(x, jax.Array | jax.Ref | np.ndarray) for x in given)
        if has_data or (self._is_decorated and not decorates):
            raise self.error()
        return Refused(self._derived().__name__, self._cause, self._fix, is_decorated=decorates)

    def __getattr__(self, name: str) -> "Refused":
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, Refused(f"{self.__name__}.{name}", self._cause, self._fix))

    def _derived(self, *operands: object) -> Any:
        """For annotations and constants, such as `plgpu.Barrier | None` and `2 * info.num_lanes`."""
        if current_grid.value is not None:
            raise self.error()
        return self

    __or__ = __ror__ = __getitem__ = __matmul__ = __rmatmul__ = _derived
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __rfloordiv__ = _derived
    __truediv__ = __rtruediv__ = __neg__ = _derived

    def __iter__(self) -> Iterator[Any]:
        """An enum has no members."""
        if self._derived()._is_decorated:
            raise self.error()
        return iter(())

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error()

    __array__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = __rmod__ = _refuse

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, Refused) and instance.__name__ == self.__name__

    def __mro_entries__(self, bases: object) -> tuple[type]:
        """A subclass and its instances can be made. All that they inherit is refused."""
        members = {
            "__init__": lambda instance, *args, **kwargs: None,
            "__init_subclass__": lambda cls, **kwargs: None,
            "__call__": self._refuse,
            "__getattr__": lambda instance, name: getattr(self, name),
        }
        return (type(self.__name__, (), members),)

    def __repr__(self) -> str:
        return f"<unsupported {self.__name__}>"

    def error(self) -> UnsupportedError:
        summary = f"{self.__name__} is not supported."
        return UnsupportedError.here(summary, cause=self._cause, fix=self._fix)


def refusing_call(*arguments: Any) -> Callable[..., NoReturn] | None:
    """A call that raises, if a refused name is among its mesh, specs or scratch. A module may build one on import."""
    for leaf in jax.tree.leaves(arguments):
        found = leaf.memory_space if isinstance(leaf, BlockSpec | MemoryRef) else leaf
        if isinstance(found, Refused):
            return found._refuse
    return None
