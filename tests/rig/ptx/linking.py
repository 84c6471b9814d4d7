"""A kernel and the functions that it calls, as one list of basic blocks over one register file.

No function may recurse, so each has its registers and its local memory at fixed places, and a call is a jump.
"""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rig.ptx import instructions  # noqa: F401  It registers the decoders.
from rig.ptx.decoding import Barrier, Jump, Op, Operand, constant_array, decode
from rig.ptx.errors import Unsupported
from rig.ptx.formats import DTYPES, POISON
from rig.ptx.machine import SPECIAL_REGISTERS
from rig.ptx.memory import FIRST_SHARED, WINDOWS
from rig.ptx.syntax import Function, Instruction, Label, Register, Variable, parse

EXIT = -1  # In place of a block's number.


@dataclass(eq=False, slots=True)
class Block:
    barrier: Instruction | None = None  # At which all of a program's threads meet before they enter.
    ops: list[Op] = field(default_factory=list)
    group: int = 1  # How many threads should enter together.
    selector: Operand | None = None
    successors: tuple[int, ...] = ()


class Layout:
    """Gives variables their offsets in one state space."""

    def __init__(self, start=0):
        self.offsets, self.end = {}, start

    def place(self, variable):
        if variable not in self.offsets:
            self.offsets[variable] = -(-self.end // variable.alignment) * variable.alignment
            self.end = self.offsets[variable] + variable.size
        return self.offsets[variable]

    def filled(self, contents):
        data = np.zeros(-(-self.end // 16) * 16, np.uint8)
        for offset, content in zip(self.offsets.values(), contents, strict=True):
            data[offset : offset + len(content)] = np.frombuffer(content, np.uint8)
        return data


class Module:
    def __init__(self, text):
        names = parse(text).names.values()
        self.layout = Layout()
        variables = [x for x in names if isinstance(x, Variable) and x.space in ("global", "const")]
        for variable in variables:
            self.layout.place(variable)
        self.variables = self.layout.filled(variable.initial for variable in variables)
        self.entries = {x.name: Entry(x, self) for x in names if isinstance(x, Function) and x.is_entry}


class Entry:
    def __init__(self, function, module):
        self.function, self.module, self.name = function, module, function.name
        self.parameter_sizes = [parameter.size for parameter in function.parameters]
        self.required_block, self.most_threads = None, 1024
        for name, text in re.findall(r"\.(\w+)([^.]*)", function.directives):
            sizes = tuple(map(int, re.findall(r"\d+", text)))
            if name == "reqntid":
                self.required_block = (*sizes, 1, 1)[:3]
            elif name == "maxntid":
                self.most_threads = math.prod(sizes)
            elif name not in ("minnctapersm", "maxnreg"):  # Which only advise ptxas.
                raise Unsupported(f"unknown directive .{name}, on {self.name}")

    @cached_property
    def code(self):
        return Linker(self.function, self.module)


@dataclass(slots=True)
class Linkage:
    """How to call a function, and how it returns."""

    start: Label
    site: Operand  # Which call is in progress.
    returns: list[Label] = field(default_factory=list)  # By that number.
    callees: set[Function] = field(default_factory=set)


class Linker:
    def __init__(self, kernel, module):
        self.module, self.exit = module, Label()
        self.carry = Register("pred")
        self.initial = []  # What each slot holds at first.
        self.specials, self._registers, self._constants, self._linkages = {}, {}, {}, {}
        self.layouts = {"param": Layout(), "local": Layout(), "shared": Layout(FIRST_SHARED)}
        for parameter in kernel.parameters:
            self.address(parameter)
        self._functions, code = [], []
        start = self.linkage(kernel).start
        self._place_shared(kernel)
        for function in self._functions:  # Which grows as calls are decoded.
            # Early blocks run first. With callees in front, threads return before the others go far ahead.
            code[:0] = self._decode(function)
        self.blocks, self.start = _form_blocks(code, start, self.exit)
        _find_temporaries(self.blocks)

    def register(self, register):
        if register not in self._registers:
            if register.type not in DTYPES:
                raise Unsupported(f"unknown type .{register.type}")
            self._registers[register] = Operand(self._slot(POISON), DTYPES[register.type])
        return self._registers[register]

    def constant(self, bits, dtype):
        if (bits, dtype) not in self._constants:
            self._constants[bits, dtype] = Operand(self._slot(constant_array(bits, dtype)), dtype)
        return self._constants[bits, dtype]

    def special(self, name):
        if name not in SPECIAL_REGISTERS:
            raise Unsupported(f"unknown register {name}")
        if name not in self.specials:
            self.specials[name] = self._slot(POISON)
        return self.specials[name]

    def address(self, variable):
        if variable.space in ("global", "const"):
            return WINDOWS["const"] + self.module.layout.place(variable)
        if variable.space == "shared":
            if variable.size and variable not in self.layouts["shared"].offsets:
                raise Unsupported("a shared variable that the kernel itself does not mention")
            return self.layouts["shared"].offsets[variable] if variable.size else self.dynamic_shared
        return self.layouts[variable.space].place(variable)

    def linkage(self, function, caller=None):
        if function not in self._linkages:
            self._linkages[function] = Linkage(Label(), self.register(Register("u32")))
            self._functions.append(function)
        if caller:
            if self._reaches(function, caller):
                raise Unsupported("recursion")
            self._linkages[caller].callees.add(function)
        return self._linkages[function]

    def _reaches(self, function, other):
        return function is other or any(self._reaches(callee, other) for callee in self._linkages[function].callees)

    def _slot(self, value):
        self.initial.append(value)
        return len(self.initial) - 1

    def _place_shared(self, kernel):
        """The variables of fixed size, which come before the memory that the launch asks for."""
        layout = self.layouts["shared"]
        for instruction in (x for x in kernel.body if isinstance(x, Instruction)):
            if instruction.opcode in ("mov", "cvta") or "shared" in instruction.modifiers:
                names = [getattr(x, "base", x) for x in instruction.operands if not isinstance(x, tuple)]
                for found in map(instruction.scope.find, names):
                    if isinstance(found, Variable) and found.space == "shared" and found.size:
                        layout.place(found)
        self.dynamic_shared = -(-layout.end // 16) * 16

    def _decode(self, function):
        linkage = self._linkages[function]
        code = [linkage.start]
        for statement in function.body:
            code += [statement] if isinstance(statement, Label) else decode(statement, function, self)
        return [*code, self.leave(function)]

    def leave(self, function):
        linkage = self._linkages[function]
        return Jump([self.exit]) if function.is_entry else Jump(linkage.returns, linkage.site)


def _form_blocks(code, start, exit):
    """The blocks, and the number of the one at `start`."""
    wanted = {start, *(label for item in code if isinstance(item, Jump) for label in item.labels)}
    blocks, numbers, jumps = [Block()], {exit: EXIT}, {}
    for item in code:
        block = blocks[-1]
        if isinstance(item, Op):
            block.ops.append(item)
            block.group = max(block.group, item.group)
        elif isinstance(item, Jump):
            jumps[block] = item
            blocks.append(Block())
        elif isinstance(item, Barrier):
            blocks.append(Block(item.instruction))
        elif item in wanted:
            if block.ops or block.barrier:
                blocks.append(Block())
            numbers[item] = len(blocks) - 1
    for number, block in enumerate(blocks):
        jump = jumps.get(block)
        block.selector = jump and jump.selector
        block.successors = tuple(numbers[label] for label in jump.labels) if jump else (number + 1,)
    return blocks, numbers[start]


def _find_temporaries(blocks):
    """Liveness, for the registers that one block writes and then reads, and no other mentions.

    Writing one need not preserve the elements of idle threads, and freeing it keeps the working set in cache.
    """
    homes, last, live_in = defaultdict(set), {}, set()
    for block in blocks:
        written = set()
        for op in block.ops:
            reads = [*op.sources, op.guard, *op.targets] if op.guard else op.sources
            live_in.update(slot for slot, _ in reads if slot not in written)
            written.update(slot for slot, _ in op.targets)
            for slot, _ in (*reads, *op.targets):
                homes[slot].add(block)
                last[slot] = op
        if block.selector:
            homes[block.selector.slot].add(block)
            last[block.selector.slot] = None
            live_in.update({block.selector.slot} - written)
    temporaries = {slot for slot, found in homes.items() if len(found) == 1} - live_in
    for slot in temporaries:
        if last[slot]:
            last[slot].frees += (slot,)
    for block in blocks:
        for op in block.ops:
            op.escapes = any(slot not in temporaries for slot, _ in op.targets)
