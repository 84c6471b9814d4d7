"""From an address in a compiled library to a line of its C source, by the library's DWARF."""

import io
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from elftools.dwarf.ranges import BaseAddressEntry
from elftools.elf.elffile import ELFFile

DEBUG_FLAGS = ("-gdwarf-4", "-g1", "-fasynchronous-unwind-tables")  # They change no instruction.


def lines_at(library: bytes, symbol: str, offsets: np.ndarray, first_line: int) -> np.ndarray:
    """The line of each address, which is an offset from `symbol`, or 0. Only lines from `first_line` on count.

    Code that was inlined from an earlier line has that of its call.
    """
    elf: Any = ELFFile(io.BytesIO(library))
    [origin] = elf.get_section_by_name(".dynsym").get_symbol_by_name(symbol)
    addresses, positions = np.unique(offsets + origin["st_value"], return_inverse=True)
    lines, dwarf = np.zeros(len(addresses), np.int64), elf.get_dwarf_info()
    for unit in dwarf.iter_CUs():
        for start, stop, line in (*_rows(dwarf, unit), *_inlined_calls(dwarf, unit)):
            if line >= first_line:
                lines[slice(*addresses.searchsorted((start, stop)))] = line
    return lines[positions].reshape(offsets.shape)


def _rows(dwarf: Any, unit: Any) -> Iterator[tuple[int, int, int]]:
    program = dwarf.line_program_for_CU(unit)
    rows = [entry.state for entry in program.get_entries() if entry.state] if program else []
    for row, following in pairwise(rows):
        if not row.end_sequence and row.address < following.address:
            yield row.address, following.address, row.line


def _inlined_calls(dwarf: Any, unit: Any) -> Iterator[tuple[int, int, int]]:
    for entry in unit.iter_DIEs():
        if entry.tag == "DW_TAG_inlined_subroutine" and (line := entry.attributes.get("DW_AT_call_line")):
            yield from ((start, stop, line.value) for start, stop in _ranges(dwarf, unit, entry.attributes))


def _ranges(dwarf: Any, unit: Any, attributes: Any) -> Iterator[tuple[int, int]]:
    if "DW_AT_high_pc" in attributes:
        start = attributes["DW_AT_low_pc"].value
        yield start, start + attributes["DW_AT_high_pc"].value
    elif "DW_AT_ranges" in attributes:
        base = unit.get_top_DIE().attributes["DW_AT_low_pc"].value
        for part in dwarf.range_lists().get_range_list_at_offset(attributes["DW_AT_ranges"].value, unit):
            if isinstance(part, BaseAddressEntry):
                base = part.base_address
            else:
                yield base + part.begin_offset, base + part.end_offset
