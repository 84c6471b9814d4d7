"""Names of Pallas that import, and raise `UnsupportedError` when they are used."""

from typing import Any, NoReturn

from tilax.errors import UnsupportedError


class Refused:
    """Stands for a function, class or constant. Its attributes do too, so that modules which name them can load."""

    def __init__(self, name: str, cause: str, fix: str) -> None:
        self.__name__, self._cause, self._fix = name, cause, fix

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self.error()

    def __getattr__(self, name: str) -> "Refused":
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, Refused(f"{self.__name__}.{name}", self._cause, self._fix))

    def __or__(self, other: object) -> Any:
        """For annotations, such as `plgpu.Barrier | None`."""
        return self

    __ror__ = __getitem__ = __or__
    __iter__ = None

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (type(self.__name__, (), {"__new__": self.__call__}),)

    def __repr__(self) -> str:
        return f"<unsupported {self.__name__}>"

    def error(self) -> UnsupportedError:
        summary = f"{self.__name__} is not supported."
        return UnsupportedError.here(summary, cause=self._cause, fix=self._fix)
