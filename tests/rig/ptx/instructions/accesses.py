"""Loads, stores, atomics, and conversions between kinds of address."""

import numpy as np

from rig.ptx.decoding import decodes, vector
from rig.ptx.errors import Unsupported
from rig.ptx.formats import BITS, DTYPES, FLOATS, INTEGERS, UINT, reinterpret
from rig.ptx.instructions.floats import FloatType
from rig.ptx.instructions.moves import as_bits, columns
from rig.ptx.machine import one_or_all
from rig.ptx.memory import WINDOWS, Location
from rig.ptx.races import READ, WRITE
from rig.ptx.rounding import flush
from rig.ptx.syntax import Address, Variable

SHARED = ("shared", "shared::cta", "shared::cluster")  # A cluster is one program here.
SCOPES = ("cta", "cluster", "gpu", "sys")
_SPACES = (*SHARED, "global", "local", "const", "param", "param::entry", "param::func")
_TYPES = ("b8", "u8", "s8", *BITS, *INTEGERS, "f32", "f64")
_EVICTIONS = ("normal", "unchanged", "first", "last")
_CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"L1::evict_{name}" for name in _EVICTIONS),
)

_UPDATES = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


def take_hints(d):
    """Hints to caches change no value. Returns the number of operands that they add."""
    while d.take(*_CACHE_HINTS):
        pass
    return 1 if d.take("L2::cache_hint") else 0


def _space_and_address(d, operand):
    space, address = d.take(*_SPACES), d.address(operand)
    if space == "param::func" or (space == "param" and not d.function.is_entry):
        space = "local"  # Where ptxas puts a function's parameter if its address is taken.
    space = space and space.partition("::")[0]
    variable = isinstance(operand, Address) and d.instruction.scope.find(operand.base)
    return variable.space if isinstance(variable, Variable) else space, address


def _elements(d, operand):
    names = vector(operand)
    if len(names) != int((d.take("v2", "v4", "v8") or "v1")[1:]):
        raise Unsupported("the vector has another length")
    return names


def _size(names, type):
    if (size := len(names) * DTYPES[type].itemsize) > 16:
        raise Unsupported("an access of more than 16 bytes")
    return size


def _synchronises(d):
    d.take(*SCOPES)
    return d.take("weak", "volatile", "relaxed", "acquire", "release", "acq_rel") not in (None, "weak")


@decodes("ld")
def load(d):
    target, place, *_ = d.operands(2 + take_hints(d))
    (space, address), names = _space_and_address(d, place), _elements(d, target)
    type, synchronises = d.need(*_TYPES), _synchronises(d)
    size, dtype = _size(names, type), DTYPES[type if type[0] == "s" else as_bits(type)]

    def compute(machine, lanes, address):
        if address.size == 1 and space in ("param", "const"):
            return one_or_all(Location(machine, space, address, lanes.threads[:1], size).load().view(dtype).T)
        location = Location(machine, space, lanes.pick(address), lanes.threads, size)
        if synchronises:
            machine.polled = True
        else:
            location.record(READ)
        return one_or_all(lanes.spread(location.load().view(dtype).T))

    d.effect(compute, [address], d.targets(names))


@decodes("st")
def store(d):
    place, source, *_ = d.operands(2 + take_hints(d))
    (space, address), names = _space_and_address(d, place), _elements(d, source)
    type, synchronises = as_bits(d.need(*_TYPES)), _synchronises(d)
    size = _size(names, type)

    def compute(machine, lanes, address, *values):
        location = Location(machine, space, lanes.pick(address), lanes.threads, size)
        rows = columns([lanes.pick(x) for x in values]).view(np.uint8)
        location.store(rows)
        if not synchronises:
            location.record(WRITE, rows)

    d.effect(compute, [address, *d.sources(names, type)])


@decodes("atom", "red")
def atomic(d):
    kind, type = d.need(*_UPDATES), d.need(*BITS, *INTEGERS, *FLOATS)
    returns, count = d.opcode == "atom", 2 if kind == "cas" else 1
    operands = d.operands(returns + 1 + count + take_hints(d))
    space, address = _space_and_address(d, operands[returns])
    names = [name for x in operands[returns + 1 :][:count] for name in _elements(d, x)]
    _synchronises(d)
    size, bits = _size(names[: len(names) // count], type), DTYPES[as_bits(type)]
    update = _float_update(d, kind, type) if type in FLOATS else lambda space, *xs: _UPDATES[kind](*xs)

    def compute(machine, lanes, address, *values):
        location = Location(machine, space, lanes.pick(address), lanes.threads, size)
        # It conflicts with other warps' stores, but not with their atomics, nor with the load that starts a CAS loop.
        location.record(READ)
        machine.polled = True
        given = columns([lanes.pick(x) for x in values]).reshape(lanes.count, count, -1)
        found = np.empty_like(given[:, 0])
        for part in location.parts:
            cells = part.cells.view(given.dtype).reshape(len(part.cells), -1)
            positions = np.arange(lanes.count)[part.which]
            for turn in _turns(part.index):
                index, position = part.index[turn], positions[turn]
                old = found[position] = cells[index]
                new = cells[index] = reinterpret(update(part.space, old, *given[position].swapaxes(0, 1)), old.dtype)
                machine.changes += old.tobytes() != new.tobytes()
        return one_or_all(lanes.spread(found.view(bits).T))

    sources = d.sources(names, as_bits(type) if type in FLOATS else type)
    d.effect(compute, [address, *sources], d.targets(operands[0]) if returns else [])


def _float_update(d, kind, name):
    if kind != "add":
        raise Unsupported(f"unknown modifier .{kind} for floats")
    d.take("noftz")
    type = FloatType(d, name)

    def update(space, *xs):
        a, b = (type.values(x.view(DTYPES[name])) for x in xs)
        if name == "f32" and space == "global":  # That adder has no subnormal numbers.
            return flush(flush(a, name) + flush(b, name), name)
        return type.register(a + b)

    return update


def _turns(index):
    """Groups of positions, in none of which an index repeats. The last thread goes first."""
    order = np.argsort(index, kind="stable")[::-1]
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    lengths = np.diff(starts, append=index.size)
    for turn in range(lengths.max()):
        starts, lengths = starts[lengths > turn], lengths[lengths > turn]
        yield order[starts + turn]


@decodes("cvta")
def convert_address(d):
    from_generic, space = d.take("to"), d.need(*_SPACES).partition("::")[0]
    window = UINT[8].type(0 if space == "const" else WINDOWS[space])  # A constant's address is generic already.
    d.elementwise((lambda x: x - window) if from_generic else (lambda x: x + window), d.need("u64"))


@decodes("createpolicy")
def create_policy(d):
    """The result is only ever a hint to a cache."""
    d.need("fractional")
    d.need(*(f"L2::evict_{name}" for name in _EVICTIONS))
    d.pure(lambda x: x, [d.constant(0, d.need("b64"))], [d.target(d.operands(1, 2)[0])])


@decodes("prefetch")
def prefetch(d):
    d.take("global", "param", "const")
    d.need("L1", "L2", "tensormap")
    d.address(*d.operands(1))
