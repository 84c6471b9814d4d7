"""The types and sizes of a kernel's buffers, as text that ffi_buffers.h compares with those of each call."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np


class Array(Protocol):
    """A kernel's own buffers also have a `space` and a `size_formula`, which tell of symbolic sizes."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def size(self) -> int: ...


def signature(operands: Sequence[Array], results: Iterable[Array]) -> str:
    tables = [f"sizes={n}" for n, array in enumerate(operands) if getattr(array, "space", None) == "sizes"]
    return "".join(f"{word} " for word in (*tables, *map(_word, operands), "->", *map(_word, results)))


def _word(array: Array) -> str:
    name = array.dtype.name if array.dtype.name in named_types() else "other"
    return f"{name}[{getattr(array, 'size_formula', None) or array.size}]"


@cache
def named_types() -> frozenset[str]:
    """Those in the handlers' table. They call any other type "other"."""
    return frozenset(re.findall(r'\] = \{"(\w+)"', Path(__file__).with_name("ffi_buffers.h").read_text()))
