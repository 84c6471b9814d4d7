"""State spaces: from addresses to the cells that hold their bytes, with every check that a GPU makes."""

import bisect
import ctypes
import threading
from typing import NamedTuple

import numpy as np

from rig.ptx.errors import Fault
from rig.ptx.formats import UINT

# Where each space appears among generic addresses. That of constants holds all of a module's variables.
_WINDOW_BITS = 56
WINDOWS = {space: n << _WINDOW_BITS for n, space in enumerate(("global", "shared", "local", "param", "const"))}
_SPACES = list(WINDOWS)
FIRST_SHARED = 1024  # The system reserves what lies below.

_CELLS = UINT | {16: np.dtype(np.complex128)}  # NumPy moves these much faster than rows of bytes.


class Memory:
    """A device's global memory. A device address is a host address, and only mapped ranges may be touched."""

    def __init__(self):
        self._ranges = []  # Sorted. It is replaced and never changed, since a launch may be reading it.
        self._lock = threading.Lock()

    def map(self, address, size):
        with self._lock:
            if any(start < address + size and address < end for start, end in self._ranges):
                raise ValueError(f"{size} bytes at {address:#x} overlap a range that is already mapped")
            self._ranges = sorted([*self._ranges, (address, address + size)])

    def unmap(self, address):
        with self._lock:
            kept = [found for found in self._ranges if found[0] != address]
            if len(kept) == len(self._ranges):
                raise ValueError(f"nothing is mapped at {address:#x}")
            self._ranges = kept

    def end_of(self, address):
        """Where the mapped range that holds `address` ends. If none does, that is no later than `address`."""
        ranges = self._ranges
        n = bisect.bisect_right(ranges, (address, 2**64))
        return ranges[n - 1][1] if n else 0

    def view(self, address, size):
        if address + size > self.end_of(address):
            raise Fault(f"illegal global address: {size} bytes at {address:#x}")
        return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class Part(NamedTuple):
    """Those accesses of an instruction that fall in one array."""

    which: np.ndarray | slice
    space: str
    cells: np.ndarray
    index: np.ndarray
    threads: np.ndarray
    addresses: np.ndarray
    low: int
    high: int


class Location:
    """`size` bytes at an address for each of some threads. `space` is None for generic addresses."""

    def __init__(self, machine, space, addresses, threads, size):
        self.machine, self.size, self.count = machine, size, len(addresses)
        if space == "shared":
            addresses = addresses.astype(np.uint32, copy=False)
        addresses = addresses.astype(np.int64)
        if np.bitwise_or.reduce(addresses) % size:
            n = np.argmax(addresses % size != 0)
            raise Fault(f"misaligned address {addresses[n]:#x} for {size} bytes, by {machine.describe(threads[n])}")
        self.parts = list(self._parts(space, addresses, threads, slice(None)))

    def load(self):
        """A row of bytes for each thread."""
        if len(self.parts) == 1:
            cells = self.parts[0].cells.take(self.parts[0].index)
        else:
            cells = np.empty(self.count, _CELLS[self.size])
            for part in self.parts:
                cells[part.which] = part.cells.take(part.index)
        return cells.view(np.uint8).reshape(self.count, self.size)

    def store(self, rows):
        cells = rows.view(_CELLS[self.size]).reshape(self.count)
        for part in self.parts:
            if part.space == "param":
                raise Fault("a store to a kernel's parameter")
            # Where threads collide, any may win. The first is the one that sequential code would not expect.
            part.cells[part.index[::-1]] = cells[part.which][::-1]
            self.machine.changes += part.space == "global"

    def record(self, kind, rows=None, instruction=None):
        """Tell the race detector."""
        for part in self.parts:
            if part.space in ("global", "shared"):
                data = None if rows is None else rows[part.which]
                span = part.low, part.high + self.size
                self.machine.races.record(
                    kind, part.space, part.addresses, part.threads, self.size, span, data, instruction
                )

    def _parts(self, space, addresses, threads, which):
        machine, size = self.machine, self.size
        low, high = int(addresses.min()), int(addresses.max())
        if space in (None, "global", "const"):
            window = low >> _WINDOW_BITS
            end = machine.memory.end_of(low) if window == 0 else (window + 1) << _WINDOW_BITS
            known = 0 <= window < len(_SPACES) and space in (None, _SPACES[window], "global" if window == 4 else None)
            if not known or low + size > end:
                raise Fault(f"illegal global address {low:#x}, by {machine.describe(threads[addresses.argmin()])}")
            if high + size > end:
                inside, positions = addresses + size <= end, np.arange(self.count)[which]
                for side in inside, ~inside:
                    yield from self._parts(space, addresses[side], threads[side], positions[side])
                return
            space = _SPACES[window]
            if window:
                addresses, low, high = (x - WINDOWS[space] for x in (addresses, low, high))
        if space == "global":
            array, offsets = machine.memory.view(low, high + size - low), addresses - low
        else:
            array, start, end, offsets = self._private(space, addresses, threads)
            if low < start or high + size > end:
                n = addresses.argmin() if low < start else addresses.argmax()
                raise Fault(f"illegal {space} address {addresses[n]:#x}, by {machine.describe(threads[n])}")
        index = offsets >> (size.bit_length() - 1)
        yield Part(which, space, array.view(_CELLS[size]), index, threads, addresses, low, high)

    def _private(self, space, addresses, threads):
        """The array that holds a space, the range of its addresses, and where these lie in the array."""
        m = self.machine
        if space == "shared":
            return m.shared, FIRST_SHARED, m.shared_end, addresses + m.program[threads] * m.shared_stride
        if space == "local":
            return m.local, 0, m.local_end, addresses + threads * m.local_stride
        array = m.parameters if space == "param" else m.variables
        return array, 0, array.size, addresses


def swizzled(addresses, width):
    """Where shared memory keeps these bytes of a tile with rows of `width` bytes. A width of 16 is no swizzle."""
    return addresses ^ ((addresses >> 7) & (width // 16 - 1)) << 4
