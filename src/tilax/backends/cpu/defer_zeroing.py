"""Lazy initialisation: scratch that copies pass through is cleared a slot at a time, when a slot is first used.

    allocate @s[64, 4096] zeroed            allocate @s[64, 4096]
                                            allocate @cleared[64] zeroed
    ...                             =>      ...
                                            if not @cleared[%i]: store @s[%i, l0], 0; store @cleared[%i], true
    store @s[%i, l0 if ...], %x             store @s[%i, l0 if ...], %x

A kernel for a TPU declares scratch for its largest case, and a call then pays for the slots that it uses.

It is sound if each access stays within one slot, and no parallel loop shares the buffer. It is done only if all that
is read from the buffer is stored again: the tests would keep arithmetic on it from being fused or hoisted.
"""

import math

from tilax.analysis.effects import accesses, is_parallel
from tilax.ir import Block, Buffer, Builder, Kernel, Op, Window, dtypes, lanes, ops, traverse
from tilax.ir.rewrite import rewrite, update

_LEAST_SLOTS = 8
_LEAST_SLOT_BYTES = 1024


def defer_zeroing(kernel: Kernel) -> Kernel:
    cleared = {buffer: Buffer("cleared", buffer.shape[:1], dtypes.BOOL) for buffer in _deferrable(kernel.body)}

    def rule(b: Builder, op: Op) -> Op | None:
        if isinstance(op, ops.Allocate) and op.buffer in cleared:
            b.emit(ops.Allocate(cleared[op.buffer]))
            return update(op, zeroed=False)
        if isinstance(op, ops.Access) and op.buffer in cleared:
            _clear_once(b, op, cleared[op.buffer])
        return None

    return rewrite(kernel, rule) if cleared else kernel


def _deferrable(body: Block) -> list[Buffer]:
    everything = list(traverse.walk(body))
    found = [op.buffer for op in everything if isinstance(op, ops.Allocate) and op.zeroed and _has_slots(op.buffer)]
    if not found:
        return []
    uses = accesses(body.ops)
    shared = {x for loop in filter(is_parallel, everything) for x in accesses([loop]).keys() - traverse.scratch(loop)}
    computed_with = {x for op in everything if not isinstance(op, ops.Store) for x in traverse.operands(op)}
    computed_with.update(x for op in everything for block in traverse.blocks(op) for x in block.yields)

    def copies_within_a_slot(op: ops.Access) -> bool:
        is_copy = isinstance(op, ops.Store) or (isinstance(op, ops.Load) and op.result not in computed_with)
        return is_copy and op.window.index[0].is_scalar

    return [x for x in found if x not in shared and all(map(copies_within_a_slot, uses.get(x, ())))]


def _has_slots(buffer: Buffer) -> bool:
    slot_bytes = math.prod(buffer.shape[1:]) * buffer.dtype.itemsize
    return bool(buffer.shape) and buffer.shape[0] >= _LEAST_SLOTS and slot_bytes >= _LEAST_SLOT_BYTES


def _clear_once(b: Builder, access: ops.Access, cleared: Buffer) -> None:
    buffer, slot = access.buffer, access.window.index[0]
    shape = buffer.shape[1:]

    def clear() -> None:
        b.store(buffer, Window(shape, (slot, *lanes(shape))), b.full(shape, 0, buffer.dtype))
        b.store(cleared, Window((), (slot,)), true)

    # An access with no active lane may name a slot that does not exist.
    exists = () if access.window.is_total else (slot, cleared.size - 1 - slot)
    true = b.constant(True, dtypes.BOOL)
    b.branch(b.load(cleared, Window((), (slot,), exists), true if exists else None), tuple, clear)
