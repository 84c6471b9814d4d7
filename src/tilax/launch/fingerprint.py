"""Telling whether two kernels are the same."""

import dataclasses
import hashlib
import struct

from tilax.errors import Location
from tilax.ir import Buffer, Kernel, Value


def fingerprint(kernel: Kernel) -> bytes:
    """A digest of everything in `kernel`, source locations included, that does not depend on its objects' identity."""
    numbers: dict[object, int] = {}
    words: list[str] = []

    def visit(item: object) -> None:
        if isinstance(item, Value | Buffer | Location):
            if item not in numbers:
                numbers[item] = len(numbers)
                words.append(repr((item.shape, item.dtype.name) if isinstance(item, Value) else item))
                words.append(item.excerpt() if isinstance(item, Location) else "")  # Reports quote the source.
            words.append(f"%{numbers[item]}")
        elif isinstance(item, tuple):
            words.append(f"({len(item)}")
            for part in item:
                visit(part)
        elif dataclasses.is_dataclass(item):
            words.append(type(item).__name__)
            for field in dataclasses.fields(item):
                visit(getattr(item, field.name))
        elif isinstance(item, float):  # The `repr` of a NaN leaves out its sign and its payload.
            words.append(f"float {struct.pack('d', item).hex()}")
        else:
            words.append(repr(item))

    visit(kernel)
    return hashlib.sha256(" ".join(words).encode(errors="backslashreplace")).digest()
