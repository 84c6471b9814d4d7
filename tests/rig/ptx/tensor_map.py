"""The copy engine's description of an array, which a kernel takes as 128 opaque bytes."""

import struct
from dataclasses import dataclass

from rig.ptx.errors import Fault

# Address, a word in which a launcher may change bits, a mark, element bytes, rank, swizzle, sizes, strides, box.
_LAYOUT = struct.Struct("<Q8x4s3I5Q4Q5I4x")
_MARK = b"TMAP"


@dataclass(frozen=True)
class TensorMap:
    """As `cuTensorMapEncodeTiled` takes it: the innermost axis is first, and has no stride."""

    address: int
    element_bytes: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # In bytes.
    box: tuple[int, ...]
    swizzle: int  # 0 for none, or 1, 2 or 3 for rows of 32, 64 or 128 bytes.

    def encode(self):
        """Raises ValueError for what the driver refuses."""
        rank, row = len(self.sizes), self.box[0] * self.element_bytes
        rules = {
            "have 1 to 5 axes": 1 <= rank <= 5 and len(self.box) == rank == len(self.strides) + 1,
            "start at a multiple of 16 bytes": self.address % 16 == 0,
            "have sizes of 1 to 2**32": all(0 < size <= 2**32 for size in self.sizes),
            "have strides that are multiples of 16, below 2**40": all(s % 16 == 0 <= s < 2**40 for s in self.strides),
            "have a box with sides of 1 to 256": all(0 < side <= 256 for side in self.box),
            "have a box whose rows are multiples of 16 bytes": row % 16 == 0,
            "have a box whose rows fit its swizzle": self.swizzle == 0 or row <= 16 << self.swizzle <= 128,
        }
        for rule, holds in rules.items():
            if not holds:
                raise ValueError(f"A tensor map must {rule}: {self}")
        unused = [0] * (5 - rank)
        axes = [*self.sizes, *unused, *self.strides, *unused, *self.box, *unused]
        return _LAYOUT.pack(self.address, _MARK, self.element_bytes, rank, self.swizzle, *axes)

    @classmethod
    def decode(cls, data):
        address, mark, element_bytes, rank, swizzle, *axes = _LAYOUT.unpack(data)
        if mark != _MARK:
            raise Fault("not a tensor map")
        sizes, strides, box = axes[:rank], axes[5 : 4 + rank], axes[9 : 9 + rank]
        return cls(address, element_bytes, tuple(sizes), tuple(strides), tuple(box), swizzle)
