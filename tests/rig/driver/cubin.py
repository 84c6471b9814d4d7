"""Reading a cubin, which is an ELF file."""

import ctypes
import re
import struct
from typing import NamedTuple

_HEADER = struct.Struct("<8xB11xI16xQI8xHH")
_SECTION = struct.Struct("<II16xQQI20x")
_SYMBOL = struct.Struct("<I2xHQQ")
_SYMBOL_TABLE, _ZEROS = 2, 8


class Section(NamedTuple):
    name: int
    kind: int
    start: int
    size: int
    link: int


class Cubin:
    def __init__(self, address):
        """The driver is given no size, so the headers say where the image ends."""
        abi, version, table, flags, count, names = _HEADER.unpack(ctypes.string_at(address, _HEADER.size))
        rows = ctypes.string_at(address + table, count * _SECTION.size)
        self._sections = [Section(*row) for row in _SECTION.iter_unpack(rows)]
        self._image = ctypes.string_at(address, max(s.start + s.size for s in self._sections if s.kind != _ZEROS))
        self._names = self._sections[names]
        if abi >= 8:
            self.capability = flags >> 8 & 0xFF
            release = re.search(rb"release (\d+)\.(\d+)", self._named(".note.nv.tkinfo"))
            self.toolkit = int(release[1]), int(release[2])
        else:
            self.capability = flags & 0xFF
            self.toolkit = divmod(version, 10)
        self.ptx = self._named(".nv_debug_ptx_txt").replace(b"\0", b"\n").decode()

    def runs_on(self, capability):
        if re.search(r"\.target\s+sm_\d+a", self.ptx):
            return capability == self.capability
        return capability // 10 == self.capability // 10 and capability >= self.capability

    def variable(self, name):
        """The initial bytes of a global, or None if there is none of that name."""
        for table in self._sections:
            symbols = _SYMBOL.iter_unpack(self._contents(table)) if table.kind == _SYMBOL_TABLE else ()
            for position, section, start, size in symbols:
                if self._string(self._sections[table.link], position) == name:
                    return self._contents(self._sections[section])[start : start + size]
        return None

    def _contents(self, section):
        if section.kind == _ZEROS:
            return bytes(section.size)
        return self._image[section.start : section.start + section.size]

    def _string(self, table, position):
        start = table.start + position
        return self._image[start : self._image.index(b"\0", start)].decode()

    def _named(self, prefix):
        found = [s for s in self._sections if self._string(self._names, s.name).startswith(prefix)]
        return b"\0".join(map(self._contents, found))
