"""Branches, calls, barriers and fences."""

from rig.ptx.decoding import Barrier, Jump, decodes, immediate, vector
from rig.ptx.errors import Fault, Unsupported
from rig.ptx.instructions.warps import members_of
from rig.ptx.machine import WARP
from rig.ptx.syntax import Function, Label, Variable


@decodes("bra")
def branch(d):
    d.take("uni")
    target, following = d.find(*d.operands(1), Label), Label()
    d.code += [Jump([following, target], d.guard), following] if d.guard else [Jump([target])]


@decodes("brx")
def indexed_branch(d):
    d.need("idx")
    d.take("uni")
    index, table = d.operands(2)
    with d.guard_as_branch():
        d.code.append(Jump([d.find(name, Label) for name in d.find(table, Label).targets], d.source(index, "u32")))


@decodes("ret", "exit")
def leave(d):
    d.take("uni")
    d.operands(0)
    with d.guard_as_branch():
        d.code.append(d.linker.leave(d.function) if d.opcode == "ret" else Jump([d.linker.exit]))


@decodes("call")
def call(d):
    d.take("uni")
    operands = d.operands(1, 3)
    results, name, arguments = operands if isinstance(operands[0], tuple) else ((), *d.operands(1, 2))
    callee = d.find(name, Function)
    linkage, back = d.linker.linkage(callee, d.function), Label()
    arguments, results = ([d.find(x, Variable) for x in vector(names or ())] for names in (arguments, results))
    with d.guard_as_branch():
        _copy(d, arguments, callee.parameters)
        d.pure(lambda site: site, [d.constant(len(linkage.returns), "u32")], [linkage.site])
        linkage.returns.append(back)
        d.code += [Jump([linkage.start]), back]
        _copy(d, callee.results, results)


def _copy(d, sources, targets):
    if [x.size for x in sources] != [x.size for x in targets]:
        raise Unsupported("the call does not match the function")
    moves = [(d.linker.address(a), d.linker.address(b), a.size) for a, b in zip(sources, targets, strict=True)]

    def copy(machine, lanes):
        frames = machine.local.reshape(machine.size, machine.local_stride)
        for source, target, size in moves:
            frames[lanes.threads, target : target + size] = frames[lanes.threads, source : source + size]

    d.effect(copy)


@decodes("bar", "barrier")
def barrier(d):
    if d.take("warp"):
        d.need("sync")
        d.effect(members_of, d.sources(d.operands(1), "b32"), group=WARP)
        return
    d.take("cta")
    d.need("sync")
    d.take("aligned")
    number, count = d.operands(1, 2)
    immediate(number)
    with d.guard_as_branch():
        if count:
            d.effect(_check_count, [d.source(count, "u32")])
        d.code.append(Barrier(d.instruction))


def _check_count(machine, lanes, count):
    if (lanes.pick(count) != machine.width).any():
        raise Unsupported("a barrier for only some of a program's warps")


@decodes("trap")
def trap(d):
    def stop(machine, lanes):
        raise Fault(f"trap, by {machine.describe(lanes.threads[0])}")

    d.operands(0)
    d.effect(stop)


@decodes("fence", "membar")
def fence(d):
    """Memory is sequentially consistent here, so a fence has nothing to do."""
    d.operands(0)
    if d.take("proxy"):
        d.need("async")
        d.take("global", "shared::cta", "shared::cluster")
    else:
        d.take("mbarrier_init")
        d.take("sc", "acq_rel", "acquire", "release")
        d.need("cta", "cluster", "gpu", "gl", "sys")


@decodes("nanosleep")
def sleep(d):
    """It may sleep for no time at all."""
    d.sources(d.operands(1), d.need("u32"))


@decodes("griddepcontrol")
def overlap_launches(d):
    """A launch starts here only when the last has ended."""
    d.need("wait", "launch_dependents")
    d.operands(0)
