"""The types and sizes of a kernel's buffers, as text that ffi_buffers.h compares with those of each call."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np


class Array(Protocol):
    @property
    def dtype(self) -> np.dtype[Any]: ...

    @property
    def size(self) -> int: ...


def signature(operands: Iterable[Array], results: Iterable[Array]) -> str:
    return "".join(f"{word} " for word in (*map(_word, operands), "->", *map(_word, results)))


def _word(array: Array) -> str:
    name = array.dtype.name if array.dtype.name in _named_types() else "other"
    return f"{name}[{array.size}]"


@cache
def _named_types() -> frozenset[str]:
    """Those in the handlers' table. They call any other type "other"."""
    return frozenset(re.findall(r'\] = \{"(\w+)"', Path(__file__).with_name("ffi_buffers.h").read_text()))
