"""Prints the vector loads and stores of raw bits, each by the cheapest instructions that suit its address.

| The lanes are     | Load                              | Store                                              |
|-------------------|-----------------------------------|----------------------------------------------------|
| At one element    | A scalar, repeated                | As if anywhere                                     |
| Adjacent          | One vector, reversed if need be   | The same                                           |
| A few apart       | Whole vectors and shuffles        | The same if several stores fill the gaps           |
| Evenly spread     | Scalars at fixed distances        | The same                                           |
| In a small table  | Permutes of the table             | As if anywhere                                     |
| Mostly repeated   | A permute, if a test allows       | As if anywhere                                     |
| Anywhere          | Scalars, or AVX-512's gather      | Scalars                                            |

A load may read elements that it does not want, and discard them, as long as they are in its buffer. So where masks
have no instructions, one scalar test of the range lets a masked load run as a whole one. A store writes unwanted
elements back only to a buffer that no other thread can touch. A mask is a name, and lanes that are off load zero.
No such test passes for a buffer of symbolic size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tilax.backends.cpu.access_patterns import LONGEST_SHUFFLED, Table, in_words, is_short
from tilax.backends.cpu.c_elementwise import splat
from tilax.backends.cpu.c_shuffle import interleave, pick_lanes
from tilax.backends.cpu.c_writer import Writer, register_type, total
from tilax.ir import Affine, Buffer, DType, dtypes

_ALL = "splat_mask(-1)"


@dataclass(frozen=True)
class Address:
    buffer: Buffer
    first: Affine  # The offset of the first lane, if there is a stride.
    stride: int | None
    offsets: Callable[[DType], str]  # Prints those of all the lanes.

    @property
    def width(self) -> int:
        return 8 * self.buffer.dtype.itemsize

    @property
    def offset_type(self) -> DType:
        return dtypes.INT64 if self.buffer.size_bound >= 2**31 else dtypes.INT32


def bits_type(buffer: Buffer) -> str:
    return "vu64" if buffer.dtype.itemsize == 8 else "vu32"


def element(out: Writer, at: Address) -> str:
    """The first lane's."""
    if at.buffer in out.packed:
        return f"read_packed({out.name(at.buffer)}, {out.affine(at.first, at.buffer)}, {dtypes.bits(at.buffer.dtype)})"
    return f"{out.name(at.buffer)}[{out.affine(at.first, at.buffer)}]"


def each_lane(out: Writer, at: Address, mask: str | None, *, unrolled: bool) -> tuple[str, str]:
    """The header of a loop over each lane `l` that is on, and that lane's offset."""
    unrolled = unrolled and not mask and not out.compact
    header = f"EACH_ACTIVE(l, {mask}) " if mask else "EVERY_LANE(l) " if unrolled else "FOR_LANES(l) "
    if at.stride is not None:
        return header, total([(out.affine(at.first, at.buffer), 1), ("(i64)l", at.stride)])
    offsets = out.let(register_type(at.offset_type, True), at.offsets(at.offset_type))
    in_pairs = unrolled and at.offset_type == dtypes.INT32
    return header, f"LANE_OFFSET(l, (hu64){offsets})" if in_pairs else f"{offsets}[l]"


def _pointer(out: Writer, buffer: Buffer, offset: Affine) -> str:
    return f"&{out.name(buffer)}[{out.affine(offset, buffer)}]"


def _within(out: Writer, buffer: Buffer, start: Affine, count: int) -> str:
    return f"WITHIN({out.affine(start, buffer)}, {count}, {', '.join(out.extent(buffer))})"


def _masked(at: Address, bits: str, mask: str) -> str:
    return f"({bits} & (vu64)CONVERT({mask}, vi64))" if at.width == 64 else f"({bits} & (vu32){mask})"


def _backwards(out: Writer, at: Address, mask: str | None) -> tuple[Address, str | None]:
    """The same elements from the other end, for an access that needs no `offsets`."""
    assert at.stride is not None
    turned = replace(at, first=at.first + at.stride * (out.isa.lanes - 1), stride=-at.stride)
    return turned, mask and out.let("vmask", f"(vmask)REVERSE({mask})")


def _is_spread_evenly(out: Writer, at: Address) -> bool:
    """Whether it has a stride, and 32 bits hold the distance between any two lanes."""
    return at.stride is not None and 0 < abs(at.stride) * out.isa.lanes < 2**31


def _is_pixel(out: Writer, at: Address, fields: int) -> bool:
    """Whether `load_24` and `store_24` serve these records."""
    return (at.width, fields) == (8, 3) and out.isa.machine == "x86_64"


# Loads.


def load(out: Writer, at: Address, mask: str | None) -> str:
    """The result is safe to put beside an operator."""
    kind = bits_type(at.buffer)
    if at.stride == 0:
        repeated = f"(({kind}){splat(element(out, at), at.buffer.dtype if at.width >= 32 else dtypes.UINT32)})"
        return f"(any_lane({mask}) ? {_masked(at, repeated, mask)} : ({kind}){{0}})" if mask else repeated
    if at.buffer in out.packed:
        return _load_packed(out, at, mask)
    if at.stride == 1:
        return _load_adjacent(out, at, mask)
    if at.stride == -1 and at.width <= 32:
        return f"REVERSE({_load_adjacent(out, *_backwards(out, at, mask))})"
    if at.stride is None or not _is_spread_evenly(out, at):
        return _gather(out, at, mask)
    if is_short(at.stride, at.buffer.dtype.itemsize) and (shuffled := _load_shuffled(out, at, at.stride)):
        start, count, whole = shuffled
    elif not _gathers_inline(out, at):
        return _gather(out, at, mask)
    else:
        out.note_lane_by_lane(at.buffer, at.stride, writes=False)
        reach = at.stride * (out.isa.lanes - 1)
        start, count = at.first + min(0, reach), abs(reach) + 1
        whole = f"gather_every({at.width}, {_pointer(out, at.buffer, at.first)}, {at.stride})"
    careful = f"load_apart_if({at.width}, {_pointer(out, at.buffer, at.first)}, {at.stride}, {mask})"
    return _whole_if_within(out, at, start, count, whole, mask, lambda: careful)


def _whole_if_within(
    out: Writer, at: Address, start: Affine, count: int, whole: str, mask: str | None, careful: Callable[[], str]
) -> str:
    """`whole` reads `count` elements from `start`, which are all in the buffer unless there is a mask."""
    if mask is None:
        return whole
    if at.buffer.is_symbolic or count > at.buffer.size:
        return careful()
    return f"({_within(out, at.buffer, start, count)} ? {_masked(at, whole, mask)} : {careful()})"


def _load_adjacent(out: Writer, at: Address, mask: str | None) -> str:
    pointer = _pointer(out, at.buffer, at.first)
    whole, careful = f"load_{at.width}({pointer})", f"load_if_{at.width}({pointer}, {mask})"
    if mask and (at.width in out.isa.masked_widths or out.compact):
        return careful
    return _whole_if_within(out, at, at.first, out.isa.lanes, whole, mask, lambda: careful)


def _load_packed(out: Writer, at: Address, mask: str | None) -> str:
    name, bits = out.name(at.buffer), dtypes.bits(at.buffer.dtype)

    def careful() -> str:
        return f"gather_packed({name}, {at.offsets(dtypes.INT64)}, {mask or _ALL}, {bits})"

    if at.stride != 1:
        out.note_lane_by_lane(at.buffer, at.stride, writes=False)
        return careful()
    whole = f"load_packed({name}, {out.affine(at.first, at.buffer)}, {bits})"
    return _whole_if_within(out, at, at.first, out.isa.lanes, whole, mask, careful)


def _load_shuffled(out: Writer, at: Address, stride: int) -> tuple[Affine, int, str] | None:
    """Where the reading starts, how many elements it covers, and the lanes.

    If the buffer is made of records of `stride` elements, and each lane reads the same field, whole records are read.
    The loads of other fields are then the same ones. Otherwise the last vector is moved back to end at the last lane.
    """
    buffer, lanes, step = at.buffer, out.isa.lanes, abs(stride)
    lowest = at.first + min(0, stride) * (lanes - 1)
    records = range(lanes) if stride > 0 else range(lanes - 1, -1, -1)
    unit = buffer.size // buffer.shape[0] if buffer in out.in_strips else buffer.size_unit
    has_records = unit % step == 0 and all(n % step == 0 for _, n in lowest.terms)
    field = lowest.constant % step if has_records else 0
    start, count = lowest - field, step * lanes if has_records else step * (lanes - 1) + 1

    def picked(width: int, places: Sequence[int]) -> str:
        scale, picks = width // at.width, {}
        for n, place in enumerate(places):
            origin = min(place // lanes * lanes, count // scale - lanes)
            picks[n] = f"load_{width}({_pointer(out, buffer, start + origin * scale)})", place - origin
        return pick_lanes(picks, lanes)

    words, width = in_words(step, buffer.dtype.itemsize)
    if has_records and _is_pixel(out, at, step) and stride > 0:
        return start, count, f"(load_24({_pointer(out, buffer, start)}) >> {8 * field} & 0xffu)"
    if has_records and width > at.width:
        word, shift = divmod(field * at.width, width)
        found = picked(width, [record * words + word for record in records])
        return start, count, f"({found} >> {shift} & {2**at.width - 1:#x}u)"
    if step > LONGEST_SHUFFLED:
        return None
    return start, count, picked(at.width, [record * step + field for record in records])


def _gathers_inline(out: Writer, at: Address) -> bool:
    """Whether to build the vector from scalar loads in place. GCC 12 can crash on a 64-bit one that is built so."""
    return at.width <= (16 if out.isa.has_mask_registers else 32) and not out.compact


def _gather_active(out: Writer, at: Address, mask: str | None) -> str:
    far = "far_" * (at.offset_type == dtypes.INT64)
    return f"gather_{far}{at.width}({out.name(at.buffer)}, {at.offsets(at.offset_type)}, {mask or _ALL})"


def _gather(out: Writer, at: Address, mask: str | None) -> str:
    out.note_lane_by_lane(at.buffer, at.stride, writes=False)
    if not _gathers_inline(out, at) or at.offset_type == dtypes.INT64 or not at.buffer.size:
        return _gather_active(out, at, mask)
    offsets = at.offsets(dtypes.INT32)
    if mask:  # The lanes that are off read the first element, which costs less than a branch.
        offsets = f"select_vi32({mask}, {offsets}, splat_i32({out.extent(at.buffer)[0]}))"
    whole = f"gather_all({at.width}, {out.name(at.buffer)}, {offsets})"
    return _masked(at, whole, mask) if mask else whole


def look_up(out: Writer, at: Address, table: Table, index: str, mask: str | None) -> str:
    """A gather from `table`, whose last register is moved back to end with it."""
    lanes, index = out.isa.lanes, out.let("vi32", index)
    entries = replace(at, first=table.start, stride=1)
    if table.size < lanes:
        found = f"LOOK_UP({_load_adjacent(out, entries, f'first_lanes({table.size})')}, {index})"
    else:
        found = f"LOOK_UP({_load_adjacent(out, entries, None)}, {index})"
    for first in range(lanes, table.size, lanes):
        origin = min(first, table.size - lanes)
        register = _load_adjacent(out, replace(entries, first=table.start + origin), None)
        later = f"LOOK_UP({register}, {f'{index} - {origin}' if origin % lanes else index})"
        found = f"select_vu32({index} > {first - 1}, {later}, {found})"
    found = _masked(at, found, mask) if mask else found
    # With a mask, the row may be one that no lane reads. Strips hold only a part of their buffer.
    is_there = at.buffer not in out.in_strips if table.size == at.buffer.size_bound else mask is None
    if table.is_row and is_there:
        return found
    return f"({_within(out, at.buffer, table.start, table.size)} ? {found} : {_gather_active(out, at, mask)})"


def look_up_nearby(out: Writer, at: Address, mask: str | None, *, ascends: bool) -> str:
    """A gather as a permute of the vector that starts at its least lane, whenever that turns out to hold them all."""
    name, offsets = out.name(at.buffer), out.let("vi32", at.offsets(dtypes.INT32))
    start = out.let("i32", f"{offsets}[0]" if ascends else f"FOLD_32(min_vi32, {offsets})")
    position = out.let("vi32", f"{offsets} - {start}")
    far = f"({position} & -LANES) != 0"
    is_near = f"!any_lane({f'({far}) & {mask}' if mask else far})"
    within = f"WITHIN({start}, LANES, {', '.join(out.extent(at.buffer))})"
    found = f"LOOK_UP(load_{at.width}(&{name}[{start}]), {position})"
    careful = f"gather_{at.width}({name}, {offsets}, {mask or _ALL})"
    return f"(__builtin_expect({is_near}, 1) && {within} ? {_masked(at, found, mask) if mask else found} : {careful})"


# Stores.


def store(out: Writer, at: Address, values: Sequence[str], mask: str | None) -> None:
    """Store one vector, or as many as the stride, of which each goes one element after the one before."""
    kind, step = bits_type(at.buffer), abs(at.stride or 0)
    is_shuffled = len(values) == step or (out.isa.has_mask_registers and step <= LONGEST_SHUFFLED)
    if at.stride and (at.stride == 1 or (is_shuffled and at.width <= 32)):
        if at.stride < 0:
            values = [out.let(kind, f"REVERSE({value})") for value in values]
            at, mask = _backwards(out, at, mask)
        _store_interleaved(out, at, [*values, *[None] * (step - len(values))], mask)
        return
    (value,) = values
    out.note_lane_by_lane(at.buffer, at.stride, writes=True)
    far = "far_" * (at.offset_type == dtypes.INT64)
    if mask or far or out.compact:
        offsets = at.offsets(at.offset_type)
        out.line(f"scatter_{far}{at.width}({out.name(at.buffer)}, {offsets}, {value}, {mask or _ALL});")
    elif _is_spread_evenly(out, at):
        out.line(f"scatter_every({at.width}, {kind}, {_pointer(out, at.buffer, at.first)}, {at.stride}, {value});")
    else:
        out.line(f"scatter_all({at.width}, {kind}, {out.name(at.buffer)}, {at.offsets(dtypes.INT32)}, {value});")


def _store_interleaved(out: Writer, at: Address, values: Sequence[str | None], mask: str | None) -> None:
    lanes, width = out.isa.lanes, at.width
    if None not in values and mask is None and _is_pixel(out, at, len(values)):
        pixels = out.let("vu32", " | ".join(f"{value} << {8 * n}" for n, value in enumerate(values)))
        out.line(f"store_24({_pointer(out, at.buffer, at.first)}, {pixels});")
        return
    if None not in values and len(values) > 1:
        words, width = in_words(len(values), at.buffer.dtype.itemsize)
        each = width // at.width
        fields = [f"{value} << {n % each * at.width}" if n % each else f"{value}" for n, value in enumerate(values)]
        values = [out.let("vu32", " | ".join(fields[n * each : (n + 1) * each])) for n in range(words)]
    count, scale = len(values), width // at.width
    for part, bits in enumerate(interleave(values, lanes)):
        places = [divmod(part * lanes + n, count) for n in range(lanes)]
        tests = []
        if mask:
            spread = pick_lanes({n: (f"(vu32){mask}", lane) for n, (lane, _) in enumerate(places)}, lanes)
            tests.append(f"(vmask){spread}" if count > 1 else mask)
        if None in values:
            tests.append(f"(vmask){{{', '.join('0' if values[slot] is None else '-1' for _, slot in places)}}}")
        active = out.let("vmask", " & ".join(tests)) if tests else None
        _store_adjacent(out, at.buffer, at.first + part * lanes * scale, width, bits, active)


def _store_adjacent(out: Writer, buffer: Buffer, first: Affine, width: int, bits: str, mask: str | None) -> None:
    pointer, count = _pointer(out, buffer, first), out.isa.lanes * width // (8 * buffer.dtype.itemsize)
    if mask is None:
        out.line(f"store_{width}({pointer}, {bits});")
        return
    careful = f"store_if_{width}({pointer}, {bits}, {mask});"
    # In a shorter row, the load would wait for the store to the row before.
    may_blend = out.is_private(buffer) and buffer.shape and buffer.shape[-1] >= count
    if may_blend and not out.isa.has_mask_registers and not out.compact:
        blended = f"select_vu{max(width, 32)}({mask}, {bits}, load_{width}({pointer}))"
        out.line(f"if ({_within(out, buffer, first, count)}) store_{width}({pointer}, {blended}); else {careful}")
    else:
        out.line(careful)
