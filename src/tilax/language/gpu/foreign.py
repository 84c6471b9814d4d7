"""`inline_mgpu` and the other calls that need the Mosaic compiler.

A function under `inline_mgpu` emits MLIR for single lanes, and is never run. `compat/` may tell this module what the
functions of a library mean, in terms of whole arrays.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

from tilax.errors import UnsupportedError, is_user_code

# From a decorated function and its `return_type` to a function of its arguments but the first, or None if unknown.
Translator: TypeAlias = Callable[[Callable[..., Any], Any], Callable[..., Any] | None]

_translators: dict[str, Translator] = {}  # By the name of a top-level package.


def know_library(package: str, translate: Translator) -> None:
    _translators[package] = translate


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def is_called_by_known_library() -> bool:
    frame = sys._getframe().f_back
    while frame and not is_user_code(frame.f_code):
        frame = frame.f_back
    return frame is not None and _package(frame.f_globals.get("__name__")) in _translators


@dataclass(frozen=True)
class RefType:
    """Describes a Ref among the arguments of an `inline_mgpu` function."""

    transforms: Sequence[Any] = ()
    read: bool = field(default=True, kw_only=True)
    write: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class ShapeDtypeStruct:
    """Describes an array that an `inline_mgpu` function returns."""

    shape: tuple[int, ...]
    dtype: Any
    layout: Any


def inline_mgpu(*, arg_types: Any = (), return_type: Any = None) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function that emits MLIR. A module may do so as it loads, and a call of the result is refused.

    After `tilax.install()`, the helpers of Tokamax's attention kernels are known by name, and work.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any) -> Any:
            translate = _translators.get(_package(getattr(function, "__module__", "")))
            if translate and (meaning := translate(function, return_type)):
                return meaning(*args)
            name = getattr(getattr(function, "func", function), "__name__", repr(function))
            raise UnsupportedError.here(
                f"{name} is an inline_mgpu function, which is not supported.",
                cause="It emits MLIR for single lanes of a GPU, and Tilax does not use the Mosaic compiler.",
                fix=f"Write {name} with jax.numpy and the dialect's own calls, on whole arrays.",
            )

        return call

    return decorate


def as_torch_kernel(fn: Callable[..., Any]) -> NoReturn:
    """Refused: it extracts a binary that the Mosaic compiler made."""
    raise UnsupportedError.here(
        "as_torch_kernel is not supported.",
        cause="It extracts a binary of the Mosaic compiler, which Tilax does not use.",
        fix="Call the kernel from JAX, and pass tensors to it with jax.dlpack.",
    )


def transform_ref(ref: Any, transform: Any) -> NoReturn:
    """Refused: it shows the order of a buffer's bytes. JAX 0.11 removed it."""
    raise UnsupportedError.here(
        "transform_ref is not supported.",
        cause="It shows the order of a buffer's bytes on a GPU, and Tilax chooses its own.",
        fix="Give the transforms where the buffer is allocated, and use .reshape or .transpose for a view.",
    )
