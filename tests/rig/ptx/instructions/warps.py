"""Instructions that the threads of a warp run together."""

import numpy as np

from rig.ptx.decoding import decodes
from rig.ptx.errors import Fault
from rig.ptx.formats import POISON, reinterpret
from rig.ptx.machine import WARP, one_or_all

_LANE = np.arange(WARP, dtype=np.uint32)
_REDUCTIONS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _ballot(mask):
    """For each thread, a bit for every lane of its warp."""
    return np.packbits(mask, bitorder="little").view(np.uint32).repeat(WARP)


def members_of(machine, lanes, named):
    """For each thread, the lanes that take part with it. Every living one that it names must, itself included."""
    if lanes.is_everyone and named.size == 1 and named[0] == 0xFFFF_FFFF:
        return named
    present = _ballot(lanes.mask)
    wrong = lanes.mask & ((named & _ballot(machine.alive) & ~present != 0) | (named >> machine.lane & 1 == 0))
    if wrong.any():
        raise Fault(f"the member mask of {machine.describe(wrong.argmax())} is not the lanes that are there")
    return named & present


def whole_groups(machine, lanes, width=WARP):
    """For an `.aligned` instruction, which every thread of a warp or a warpgroup must run."""
    if machine.width % width or (not lanes.is_everyone and np.ptp(lanes.mask.reshape(-1, width).view("u1"), 1).any()):
        raise Fault(f"only some of a group of {width} threads are there")


@decodes("shfl")
def shuffle(d):
    d.need("sync")
    mode, (target, *names) = d.need("up", "down", "bfly", "idx"), d.operands(5)
    targets = d.targets(target.split("|"))

    def compute(machine, lanes, x, b, c, named):
        members = members_of(machine, lanes, named)
        b, c = (v.view(np.int32).reshape(-1, min(v.size, WARP)) for v in (b, c))
        lane, b, segment = _LANE.view(np.int32), b & 31, c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        other = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lane & segment | b & ~segment}[mode]
        valid = other >= bound if mode == "up" else other <= bound
        other = np.where(valid, other, lane)
        result = machine.whole(x)[(np.arange(0, machine.size, WARP)[:, None] + other).ravel()]
        if members.size > 1:  # What comes from a lane that takes no part is undefined.
            absent = members.reshape(-1, WARP) >> other & 1 == 0
            result = np.where(absent.ravel(), reinterpret(POISON, x.dtype), result)
        return one_or_all([result, np.broadcast_to(valid, (machine.size // WARP, WARP)).ravel()][: len(targets)])

    d.effect(compute, d.sources(names, d.need("b32")), targets, group=WARP)


@decodes("vote")
def vote(d):
    d.need("sync")
    mode, (target, predicate, mask) = d.need("all", "any", "uni", "ballot"), d.operands(3)
    d.need("b32" if mode == "ballot" else "pred")

    def compute(machine, lanes, predicate, named):
        members = members_of(machine, lanes, named)
        ayes = _ballot(machine.whole(predicate)) & members
        return {"ballot": ayes, "any": ayes != 0, "all": ayes == members, "uni": (ayes == 0) | (ayes == members)}[mode]

    d.effect(compute, [d.source(predicate, "pred"), d.source(mask, "b32")], [d.target(target)], group=WARP)


@decodes("redux")
def reduce(d):
    d.need("sync")
    combine, (target, source, mask) = _REDUCTIONS[d.need(*_REDUCTIONS)], d.operands(3)

    def compute(machine, lanes, x, named):
        members, rows = members_of(machine, lanes, named), machine.whole(x).reshape(-1, WARP)
        start = {} if combine.identity is not None else {"initial": x.max() if combine is np.minimum else x.min()}
        result = np.zeros(machine.size, x.dtype)
        for group in np.unique(lanes.pick(members)):
            totals = combine.reduce(rows, axis=1, dtype=x.dtype, where=group >> _LANE & 1 != 0, **start)
            result = np.where(members == group, totals.repeat(WARP), result)
        return result

    sources = [d.source(source, d.need("u32", "s32", "b32")), d.source(mask, "b32")]
    d.effect(compute, sources, [d.target(target)], group=WARP)


@decodes("elect")
def elect(d):
    d.need("sync")
    targets, mask = d.operands(2)

    def compute(machine, lanes, named):
        members = members_of(machine, lanes, named)
        leader = np.bitwise_count((members & -members) - 1).astype(np.uint32)
        return leader, machine.lane == leader

    d.effect(compute, [d.source(mask, "b32")], d.targets(targets.split("|")), group=WARP)


@decodes("activemask")
def active_mask(d):
    d.need("b32")
    d.effect(lambda machine, lanes: _ballot(lanes.mask), [], d.targets(d.operands(1)))
