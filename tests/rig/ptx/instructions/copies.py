"""Asynchronous copies: `cp.async`, and the copy engine's boxes (TMA).

A copy takes as long as it may. Its target in shared memory holds poison from when it starts until it is waited for,
and its source there must not change meanwhile.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rig.ptx.decoding import decodes, immediate
from rig.ptx.errors import Fault, Unsupported
from rig.ptx.formats import poison
from rig.ptx.instructions import mbarriers
from rig.ptx.instructions.accesses import SHARED, take_hints
from rig.ptx.memory import Location, swizzled
from rig.ptx.queues import decode_commit, decode_wait, queue_of
from rig.ptx.races import READ, REFILL, WRITE
from rig.ptx.tensor_map import TensorMap

_CHUNK = 16  # The copy engine moves, and swizzles, this many bytes as one.


@decodes("cp")
def copy(d):
    d.need("async")
    bulk = d.take("bulk")
    kinds = ["bulk reads", "bulk writes"] if bulk else ["cp.async"]
    if d.take("commit_group"):
        decode_commit(d, *kinds)
    elif d.take("wait_group"):
        decode_wait(d, *(kinds[:1] if bulk and d.take("read") else kinds))
    elif bulk:
        _box_copy(d)
    elif d.take("wait_all"):
        decode_commit(d, *kinds)
        decode_wait(d, *kinds, allowed=0)
    else:
        _thread_copy(d)


def _thread_copy(d):
    d.need("shared", "shared::cta")
    d.need("global")
    hints, instruction = take_hints(d), d.instruction
    target, source, size, *rest = d.operands(3 + hints, 4 + hints)
    given, size = rest[0] if rest[-1] else size, immediate(size)
    if size not in (4, 8, 16):
        raise Unsupported(f"a copy of {size} bytes")

    def compute(machine, lanes, target, source, given):
        threads, target, source, given = lanes.threads, lanes.pick(target), lanes.pick(source), lanes.pick(given)
        if given.max() > size:
            raise Fault("the source is larger than the copy")
        rows = np.zeros((lanes.count, size), np.uint8)  # What the source lacks is filled with zeros.
        for count in np.flatnonzero(np.bincount(given)[1:]) + 1:
            which = np.flatnonzero(given == count)
            step = size if count == size else 1
            for offset in range(0, count, step):
                origin = Location(machine, "global", source[which] + offset, threads[which], step)
                origin.record(READ)
                rows[which, offset : offset + step] = origin.load()
        location = Location(machine, "shared", target, threads, size)
        location.store(poison(rows.size))
        location.record(WRITE)

        def land(which):
            everything = isinstance(which, slice)
            landing = location if everything else Location(machine, "shared", target[which], threads[which], size)
            landing.store(rows[which])
            landing.record(WRITE, rows[which], instruction)

        queue_of(machine, "cp.async").add(threads, land)

    d.effect(compute, [d.address(target), d.address(source), d.source(str(given), "u32")])


def _box_copy(d):
    d.need("tensor")
    rank = int(d.need("1d", "2d", "3d", "4d", "5d")[0])
    d.take("tile")
    loads = d.need("global", *SHARED) != "global"
    d.need(*(["global"] if loads else SHARED))
    d.need("mbarrier::complete_tx::bytes" if loads else "bulk_group")
    operands = d.operands(2 + loads + take_hints(d))
    tile, tensor = operands[:2] if loads else operands[1::-1]
    sources = [d.address(tile), d.address(tensor), d.address(operands[2]) if loads else d.constant(0, "u32")]
    if len(tensor.coordinates) != rank:
        raise Unsupported("the coordinates have another rank")

    def compute(machine, lanes, tile, tensor, barrier, *start):
        keys = mbarriers.keys_of(machine, lanes, barrier).tolist() if loads else None
        tiles, starts = lanes.pick(tile).tolist(), np.stack([lanes.pick(x) for x in start], axis=1).tolist()
        for n, tensor_map in enumerate(_tensor_maps(machine, lanes, tensor)):
            box = _Box(machine, lanes.threads[n], tensor_map, starts[n], tiles[n])
            if loads:
                mbarriers.find(machine, keys[n]).copies.append(box.start_load())
            else:
                box.start_store()

    d.effect(compute, sources + d.sources(tensor.coordinates, "s32"))


def _tensor_maps(machine, lanes, address):
    address = lanes.pick(address)
    if (address % 64).any():
        raise Fault("misaligned tensor map")
    chunks = (address[:, None] + np.arange(0, 128, _CHUNK, dtype=np.uint64)).ravel()
    rows = Location(machine, None, chunks, lanes.threads.repeat(128 // _CHUNK), _CHUNK).load().reshape(-1, 128)
    return [TensorMap.decode(row.tobytes()) for row in rows]


class _Box:
    """A box of an array in global memory, and its tile in shared memory. Both are bytes, outermost axis first."""

    def __init__(self, machine, thread, tensor_map, start, tile):
        self.machine, self.thread, self.start, self.instruction = machine, thread, start, machine.instruction
        width = tensor_map.element_bytes
        if len(start) != len(tensor_map.sizes):
            raise Fault("the tensor map has another rank")
        if tile % 128 or start[0] * width % _CHUNK:
            raise Fault(f"misaligned box: it starts at {start}, and its tile at {tile:#x}")
        if tensor_map.swizzle and tensor_map.box[0] * width != _CHUNK << tensor_map.swizzle:
            raise Unsupported("a box whose rows are shorter than its swizzle")

        start, sizes, box = (np.array([x[0] * width, *x[1:]])[::-1] for x in (start, tensor_map.sizes, tensor_map.box))
        strides = (*tensor_map.strides[::-1], 1)
        low, high = np.maximum(start, 0), np.minimum(start + box, sizes)
        self.shape, self.inside, self.array = tuple(box), tuple(map(slice, low - start, high - start)), None
        if (low < high).all():
            span = machine.memory.view(tensor_map.address + int(low @ strides), int((high - low - 1) @ strides) + 1)
            self.array = as_strided(span, high - low, strides)

        chunks = swizzled(np.arange(tile, tile + math.prod(self.shape), _CHUNK), _CHUNK << tensor_map.swizzle)
        self.tile = Location(machine, "shared", chunks, np.full(chunks.size, thread), _CHUNK)

    def start_load(self):
        """Returns the function that lands it."""
        data = np.zeros(self.shape, np.uint8)
        if self.array is not None:
            data[self.inside] = self.array
        self.tile.store(poison(data.size))
        self.tile.record(REFILL)

        def land():
            self.tile.store(data.ravel())
            return data.size

        return land

    def start_store(self):
        if min(self.start) < 0:
            raise Fault(f"a box is stored at {self.start}, before the array's start")
        data = self.tile.load()
        self.tile.record(READ)

        def finish_reading(_):
            if not np.array_equal(data, self.tile.load()):
                raise Fault(f"race: shared memory changed while {self.instruction} was reading it")
            self.tile.record(READ, instruction=self.instruction)

        def finish_writing(_):
            if self.array is not None:
                self.array[...] = data.reshape(self.shape)[self.inside]
            self.machine.changes += 1

        queue_of(self.machine, "bulk reads").add([self.thread], finish_reading)
        queue_of(self.machine, "bulk writes").add([self.thread], finish_writing)
