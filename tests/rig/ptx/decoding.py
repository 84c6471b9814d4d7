"""What the files in `instructions` use to turn an instruction into ops, which are functions of arrays.

A decoder takes each modifier that it understands. Any that it leaves is an error, so none is ever ignored.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rig.ptx.errors import Unsupported
from rig.ptx.formats import DTYPES, PRED, UINT, reinterpret
from rig.ptx.syntax import Address, Instruction, Label, Register, Variable, number

_DECODERS = defaultdict(list)


class Operand(NamedTuple):
    slot: int  # In the register file, which holds constants and special registers too.
    dtype: np.dtype  # As which a source is read, or a target was declared.


@dataclass(eq=False, slots=True)
class Op:
    """`compute` takes an array for each source, and returns one for a single target or a sequence for several.

    An array has an element for each thread, or only one if they all agree. A pure op is computed for idle threads too.
    One with an effect takes the machine and the active lanes before its sources.
    """

    compute: Callable
    sources: list[Operand]
    targets: list[Operand]
    guard: Operand | None
    instruction: Instruction
    has_effect: bool = False
    group: int = 1  # How many threads run it together.
    escapes: bool = True  # Whether another block may read a target.
    frees: tuple[int, ...] = ()  # The slots that are dead after it.


@dataclass(frozen=True, slots=True)
class Jump:
    labels: list[Label]
    selector: Operand | None = None  # An index into the labels.


@dataclass(frozen=True, slots=True)
class Barrier:
    instruction: Instruction


def decodes(*opcodes, having=()):
    """Register a decoder for these opcodes, or only for their instructions that have one of these modifiers."""

    def register(decoder):
        for opcode in opcodes:
            _DECODERS[opcode].append((frozenset(having), decoder))
        return decoder

    return register


def decode(instruction, function, linker):
    """A list of ops, jumps, barriers and labels."""
    try:
        for having, decoder in _DECODERS.get(instruction.opcode, ()):
            if not having or not having.isdisjoint(instruction.modifiers):
                d = Decoder(instruction, function, linker)
                decoder(d)
                if d.modifiers:
                    raise Unsupported(f"unknown modifier .{d.modifiers[0]}")
                return d.code
        raise Unsupported("unknown instruction")
    except Unsupported as error:
        raise Unsupported(f"{error}, in {instruction}") from None


class Decoder:
    def __init__(self, instruction, function, linker):
        self.instruction, self.function, self.linker = instruction, function, linker
        self.opcode, self.modifiers = instruction.opcode, list(instruction.modifiers)
        self.code = []
        self.guard = instruction.guard and self.source(instruction.guard, "pred")

    def take(self, *choices):
        """Remove and return the first modifier that is among `choices`, if there is one."""
        for n, modifier in enumerate(self.modifiers):
            if modifier in choices:
                return self.modifiers.pop(n)
        return None

    def need(self, *choices):
        if found := self.take(*choices):
            return found
        raise Unsupported(f"expected one of .{' .'.join(choices)}")

    def operands(self, least, most=None):
        """The operands, with None for each optional one that is absent."""
        given, most = self.instruction.operands, most or least
        if not least <= len(given) <= most:
            raise Unsupported(f"unknown form with {len(given)} operands")
        return [*given, *[None] * (most - len(given))]

    def find(self, name, kind):
        found = self.instruction.scope.find(name) if isinstance(name, str) else None
        if not isinstance(found, kind):
            raise Unsupported(f"`{name}` is not a known {kind.__name__.lower()}")
        return found

    def source(self, name, type):
        if not isinstance(name, str):
            raise Unsupported("unknown form of operand")
        dtype, found = DTYPES[type], self.instruction.scope.find(name)
        if isinstance(found, Register):
            slot, declared = self.linker.register(found)
            if declared.itemsize < dtype.itemsize or (declared == PRED) != (dtype == PRED):
                raise Unsupported(f"`{name}` does not hold a .{type}")
            return Operand(slot, dtype)
        if isinstance(found, Variable):
            return self.constant(self.linker.address(found), type)
        if name[0] == "!":
            return self.temporary(np.logical_not, [self.source(name[1:], "pred")], "pred")
        if name[0] == "%":
            return Operand(self.linker.special(name), dtype)
        if dtype.kind == "f" and re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", name):
            return self.constant(int(dtype.type(name).view(UINT[dtype.itemsize])), type)
        literal = {"0f": 4, "0d": 8}.get(name[:2].lower())
        if literal not in (None, dtype.itemsize) or (dtype.kind == "f" and not literal):
            raise Unsupported(f"`{name}` is not a .{type}")
        return self.constant(number(name), type)

    def sources(self, names, type):
        return [self.source(name, type) for name in vector(names)]

    def constant(self, bits, type):
        return self.linker.constant(bits % 2**64, DTYPES[type])

    def target(self, name):
        return self.linker.register(Register("b64") if name == "_" else self.find(name, Register))

    def targets(self, names):
        return [self.target(name) for name in vector(names)]

    def address(self, operand):
        """A source that holds the address, which wraps as the register that it starts from does."""
        if not isinstance(operand, Address):
            raise Unsupported("expected an address")
        found = self.instruction.scope.find(operand.base)
        if isinstance(found, Variable):
            return self.constant(self.linker.address(found) + operand.offset, "u64")
        type = "u32" if isinstance(found, Register) and DTYPES[found.type].itemsize == 4 else "u64"
        base = self.source(operand.base, type)
        return self.temporary(np.add, [base, self.constant(operand.offset, type)], type) if operand.offset else base

    def temporary(self, compute, sources, type):
        result = self.linker.register(Register(type))
        self.code.append(Op(compute, sources, [result], None, self.instruction))
        return result

    def pure(self, compute, sources, targets):
        self.code.append(Op(compute, sources, targets, self.guard, self.instruction))

    def elementwise(self, compute, *types):
        """The commonest form: a target, and then a source of each of these types."""
        target, *names = self.operands(1 + len(types))
        self.pure(compute, list(map(self.source, names, types)), [self.target(target)])

    def effect(self, compute, sources=(), targets=(), *, group=1):
        self.code.append(Op(compute, list(sources), list(targets), self.guard, self.instruction, True, group))

    @contextlib.contextmanager
    def guard_as_branch(self):
        """Jump over the code that is added inside, unless the guard holds."""
        guard, self.guard = self.guard, None
        before, after = Label(), Label()
        if guard:
            self.code += [Jump([after, before], guard), before]
        yield
        self.code.append(after)


def vector(operand):
    return operand if isinstance(operand, tuple | list) else (operand,)


def immediate(operand):
    if not isinstance(operand, str):
        raise Unsupported("expected a number")
    return number(operand)


def constant_array(bits, dtype):
    return reinterpret(np.array([bits], UINT[8]), dtype)
