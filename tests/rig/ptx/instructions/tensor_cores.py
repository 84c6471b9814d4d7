"""Matrix instructions: `ldmatrix`, `stmatrix`, `mma` and `wgmma`.

Every fragment is made of tiles of 8 rows. Lane `4 * i + j` of a warp holds the `j`th quarter of row `i` of each.
Products are summed in float64, and rounded once for each instruction.
"""

import re

import numpy as np

from rig.ptx.decoding import decodes, immediate, vector
from rig.ptx.errors import Fault, Unsupported
from rig.ptx.formats import DTYPES, UINT, join
from rig.ptx.instructions.accesses import SHARED
from rig.ptx.instructions.warps import whole_groups
from rig.ptx.machine import WARP, one_or_all
from rig.ptx.memory import Location, swizzled
from rig.ptx.queues import decode_commit, decode_wait, queue_of
from rig.ptx.races import READ, WRITE
from rig.ptx.rounding import FORMATS, narrow

_WARPGROUP = 4 * WARP
_ELEMENTS = FORMATS | {"tf32": FORMATS["f32"]} | {name: DTYPES[name] for name in ("s8", "u8", "s32")}
_OPERANDS = ("f16", "bf16", "tf32", "f64", "e4m3", "e5m2", "s8", "u8")
_TOTALS = ("f16", "f32", "f64", "s32")


@decodes("ldmatrix", "stmatrix")
def move_matrices(d):
    for modifier in "sync", "aligned", "m8n8", "b16":
        d.need(modifier)
    count, transposes, space = int(d.need("x1", "x2", "x4")[1]), d.take("trans"), d.take(*SHARED) and "shared"
    names, place = d.operands(2) if d.opcode == "ldmatrix" else d.operands(2)[::-1]
    if len(vector(names)) != count:
        raise Unsupported("the vector has another length")

    def rows_of(machine, lanes, address):
        """The first lanes give the address of a row each."""
        whole_groups(machine, lanes)
        address, threads = (x.reshape(-1, WARP)[:, : 8 * count].ravel() for x in (lanes.pick(address), lanes.threads))
        return Location(machine, space, address, threads, 16)

    def transposed(words):
        tiles = words.view(np.uint16).reshape(-1, 8, 8)
        return np.ascontiguousarray(tiles.swapaxes(1, 2)).view(np.uint32) if transposes else words

    def load(machine, lanes, address):
        location = rows_of(machine, lanes, address)
        location.record(READ)
        words = transposed(location.load().view(np.uint32)).reshape(-1, count, WARP)
        return one_or_all(lanes.spread(words.swapaxes(0, 1).reshape(count, -1)))

    def store(machine, lanes, address, *values):
        location = rows_of(machine, lanes, address)
        words = np.stack([lanes.pick(x).reshape(-1, WARP) for x in values], axis=1)
        rows = transposed(words).view(np.uint8).reshape(-1, 16)
        location.store(rows)
        location.record(WRITE, rows)

    if d.opcode == "ldmatrix":
        d.effect(load, [d.address(place)], d.targets(names), group=WARP)
    else:
        d.effect(store, [d.address(place), *d.sources(names, "b32")], group=WARP)


def _shape(d):
    for modifier in d.modifiers:
        if match := re.fullmatch(r"m(\d+)n(\d+)k(\d+)", modifier):
            d.take(modifier)
            return map(int, match.groups())
    raise Unsupported("expected a shape")


def _fragment(d, names, type, elements):
    """The sources for a matrix of so many elements that a warp holds."""
    word = max(4, _ELEMENTS[type].itemsize)
    if len(vector(names)) * word * WARP != elements * _ELEMENTS[type].itemsize:
        raise Unsupported("a fragment has another length")
    return d.sources(names, f"b{8 * word}")


def _numbers(words, type):
    if type == "tf32":  # Tensor cores ignore the other bits. They do not round.
        words = words.view(np.uint32) & 0xFFFF_E000
    return words.view(_ELEMENTS[type]).astype(np.float64)


def _operand(lanes, registers, type, rows):
    """A matrix of `rows` by K for each warp. Its tiles go down first, and then along K."""
    tiles = _numbers(np.array([lanes.pick(x) for x in registers]), type)
    warps = lanes.count // WARP
    return (
        tiles.reshape(len(registers) * 8 // rows, rows // 8, warps, 8, -1)
        .transpose(2, 1, 3, 0, 4)
        .reshape(warps, rows, -1)
    )


def _accumulate(lanes, product, addends, type, saturates, keeps=np.True_):
    """The registers of `product` plus the addends. A lane holds two adjacent columns of each 8 by 8 tile."""
    warps, rows, columns = product.shape
    total = product.reshape(warps, rows // 8, 8, columns // 8, 4, 2)
    total = total.transpose((3, 1, 0, 2, 4, 5) if type == "f16" else (3, 1, 5, 0, 2, 4)).reshape(len(addends), -1)
    if keeps.any():
        addends = np.array([lanes.pick(x) for x in addends]).view(_ELEMENTS[type])
        total += addends if keeps.all() else np.where(keeps.repeat(2 if type == "f16" else 1), addends, 0)
    if type == "s32":
        total = (total.clip(-(2**31), 2**31 - 1) if saturates else total).astype(np.int64).astype(np.int32)
    elif type == "f16":
        total = join(narrow(total, type).reshape(len(total), -1, 2))
    else:
        total = narrow(total, type)
    return one_or_all(lanes.spread(total))


@decodes("mma")
def warp_product(d):
    for modifier in "sync", "aligned", "row", "col":
        d.need(modifier)
    (m, n, k), saturates, (targets, a, b, c) = _shape(d), d.take("satfinite"), d.operands(4)
    total, left, right = d.need(*_TOTALS), d.need(*_OPERANDS), d.need(*_OPERANDS)
    d.need(total)
    if m not in (8, 16) or n != 8 or (m == 8 and left == "f16"):
        raise Unsupported("unknown shape")
    a, b, c = _fragment(d, a, left, m * k), _fragment(d, b, right, n * k), _fragment(d, c, total, m * n)

    def compute(machine, lanes, *values):
        whole_groups(machine, lanes)
        lhs = _operand(lanes, values[: len(a)], left, m)
        rhs = _operand(lanes, values[len(a) : -len(c)], right, n)
        return _accumulate(lanes, lhs @ rhs.swapaxes(1, 2), values[-len(c) :], total, saturates)

    d.effect(compute, a + b + c, d.targets(targets), group=WARP)


@decodes("wgmma")
def warpgroup(d):
    action = d.need("mma_async", "fence", "commit_group", "wait_group")
    d.need("sync")
    d.need("aligned")
    if action == "mma_async":
        _warpgroup_product(d)
    elif action == "commit_group":
        decode_commit(d, "wgmma")
    elif action == "wait_group":
        decode_wait(d, "wgmma")
    else:
        d.operands(0)  # It orders accesses to registers, and those get their results at once here.


def _warpgroup_product(d):
    (m, n, k), saturates = _shape(d), d.take("satfinite")
    total, left, right = d.need(*_TOTALS), d.need(*_OPERANDS), d.need(*_OPERANDS)
    if m != 64 or k * _ELEMENTS[left].itemsize != 32:
        raise Unsupported("unknown shape")
    in_registers = isinstance(d.operands(4, 8)[1], tuple)
    signs, flags = 0 if total == "s32" else 2, 0 if k != 16 else 1 if in_registers else 2
    accumulator, a, b, keeps, *options = d.operands(4 + signs + flags)
    options = list(map(immediate, options))
    sign, (a_transposed, b_transposed) = np.prod(options[:signs]), [0, 0, *options[signs:]][-2:]
    a = _fragment(d, a, left, 16 * k) if in_registers else [d.source(a, "b64")]

    def compute(machine, lanes, b, keeps, *values):
        whole_groups(machine, lanes, _WARPGROUP)
        if in_registers:
            lhs = _operand(lanes, values[: len(a)], left, 16).reshape(-1, m, k)
        else:
            lhs = _tile(machine, lanes, values[0], left, m, a_transposed, shared_out=True)
        rhs = _tile(machine, lanes, b, right, n, b_transposed, shared_out=False)
        product = ((lhs if sign > 0 else -lhs) @ rhs.swapaxes(1, 2)).reshape(-1, 16, n)
        return _accumulate(lanes, product, values[len(a) :], total, saturates, lanes.pick(keeps))

    sources = [d.source(b, "b64"), d.source(keeps, "pred"), *a, *_fragment(d, accumulator, total, 16 * n)]
    d.effect(compute, sources, d.targets(accumulator), group=_WARPGROUP)


def _tile(machine, lanes, descriptors, type, rows, transposed, shared_out):
    """A matrix of `rows` by K in shared memory, for each warpgroup. If `shared_out`, a warp reads a quarter of it."""
    descriptors = lanes.pick(descriptors).view(np.int64).reshape(-1, _WARPGROUP)
    if (descriptors != descriptors[:, :1]).any():
        raise Fault("the threads of a warpgroup have different descriptors")
    addresses = _chunks(descriptors[:, 0, None, None], rows, transposed)
    groups, warps = len(addresses), lanes.threads[::WARP].reshape(-1, 4, 1)
    location = Location(machine, "shared", addresses.ravel(), warps[:, 0].repeat(2 * rows), 16)
    data, instruction, (part,) = location.load(), machine.instruction, location.parts
    read = addresses.reshape(groups, 4 if shared_out else 1, -1)

    def record(which):
        span = part.low, part.high + 16
        machine.races.record(READ, "shared", read[which], warps[which], 16, span, instruction=instruction)

    def finish(which):
        then, now = (x.view(UINT[8]).reshape(groups, -1)[which] for x in (data, location.load()))
        if not np.array_equal(then, now):
            raise Fault(f"race: shared memory changed while {instruction} was reading it")
        record(which)

    record(slice(None))
    queue_of(machine, "wgmma").add(warps[:, 0, 0], finish)
    numbers = _numbers(data, type)
    if transposed:
        numbers = numbers.reshape(groups, rows // 8, 16, 8).swapaxes(2, 3)
    return numbers.reshape(groups, rows, -1)


def _chunks(descriptor, rows, transposed):
    """The address of each 16 bytes of a matrix. They run along K, or if it is transposed along 8 of its rows."""
    start, leading, stride = ((descriptor >> n & 0x3FFF) << 4 for n in (0, 16, 32))
    width = np.array([16, 128, 64, 32])[descriptor >> 62 & 3]
    # The base offset is a phase of the swizzle. With no swizzle it means nothing, and Triton leaves bits in it.
    if ((descriptor >> 49 & 7) * (width > 16)).any():
        raise Unsupported("a swizzled matrix with a base offset")
    if transposed:
        along, k = 16 * np.arange(rows // 8)[:, None], np.arange(16)
        across, down = np.where(width == 16, stride, leading), np.where(width == 16, leading, stride)
        offsets = along % width + along // width * across + (k % 8 * width + k // 8 * down)
    else:
        row, half = np.arange(rows)[:, None], np.arange(2)
        offsets = row // 8 * stride + row % 8 * width + half * np.where(width == 16, leading, 16)
    return swizzled(start + offsets, width)
