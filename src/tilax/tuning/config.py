"""A point of the search, and the space that holds it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tilax.backends.choices import DEFAULTS
from tilax.launch.options import compiler_choices

Space: TypeAlias = Mapping[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Config:
    """Values for a function's arguments, and the compiler's choices that are not at their defaults."""

    arguments: tuple[tuple[str, Any], ...]
    compiler: tuple[tuple[str, int], ...]

    @staticmethod
    def of(arguments: Mapping[str, Any], compiler: Mapping[str, int]) -> "Config":
        changed = [(name, value) for name, value in compiler.items() if value != getattr(DEFAULTS, name)]
        return Config(tuple((name, frozen(arguments[name])) for name in sorted(arguments)), tuple(sorted(changed)))

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with compiler_choices(self.compiler):
            return function(*args, **kwargs, **dict(self.arguments))

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.arguments + self.compiler) or "the defaults"


def frozen(value: Any) -> Any:
    """JSON has no tuples, and a static argument must be hashable."""
    return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value


def is_storable(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_storable, value))
    return value is None or type(value) in (bool, int, float, str)
