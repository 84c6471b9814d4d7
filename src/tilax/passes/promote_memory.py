"""Scalar promotion (mem2reg) for tiles: a window that a loop or a branch revisits becomes a carried value.

    for %k                                  %0 = load @acc
      %a = load @acc                =>      %1 = for %k with %a = %0
      store @acc, (add %a, ...)               yield (add %a, ...)
                                            store @acc, %1

Sound when the window does not move and every other access there to its buffer is disjoint from it. Memory that other
programs can see is promoted only where the loop was sure to write it, so that no race is added.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from tilax.analysis.effects import accesses, defined_in, effects, holds_parallel_loop, is_parallel
from tilax.analysis.windows import disjoint, injective, unproven_range_guards, window_values
from tilax.ir import Block, Buffer, Kernel, Op, Value, Window, ops, traverse
from tilax.ir.builder import like
from tilax.ir.rewrite import Replacement
from tilax.passes.rewriter import RewriterWithFacts

_Slot: TypeAlias = tuple[Buffer, Window]
_WINDOWS = 16  # A buffer that is seen through more stays in memory.


def promote_memory(kernel: Kernel) -> Kernel:
    return _Promoter(kernel).run(kernel)


class _Promoter(RewriterWithFacts):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._depths: dict[Buffer, int] = {}  # How many parallel loops lie around each allocation.
        groups = accesses(kernel.body.ops).values()
        self._one_window = {first.buffer for first, *rest in groups if all(x.window == first.window for x in rest)}

    def rewrite(self, op: Op) -> Replacement:
        if isinstance(op, ops.Allocate):
            self._depths[op.buffer] = self._depth()
        slots = self._slots(op) if traverse.blocks(op) and not holds_parallel_loop(op) else []
        if not slots:
            return None
        outside = {slot: self._window_outside(op, *slot) for slot in slots}
        state = {slot: self.load(slot[0], window) for slot, window in outside.items()}
        self._thread_op(op, state, {})
        for slot, window in outside.items():
            self.store(slot[0], window, state[slot])
        return ()

    def _window_outside(self, region: Op, buffer: Buffer, window: Window) -> Window:
        """The accesses that move out may have relied on checks, or on a loop running at all."""
        guards = unproven_range_guards(window, buffer.shape, self.facts)
        if isinstance(region, ops.For) and not self._is_private(buffer):
            runs = region.trips - 1
            guards += [] if self.facts.proves(runs) else [runs]
        return replace(window, guards=(*window.guards, *guards))

    def _depth(self) -> int:
        return sum(is_parallel(op) for op, _ in self.around)

    def _is_private(self, buffer: Buffer) -> bool:
        return self._depths.get(buffer) == self._depth()

    def _slots(self, region: Op) -> list[_Slot]:
        inner, local = defined_in(region), traverse.scratch(region)
        certain = set(region.body.ops if isinstance(region, ops.For) else ())
        synchronises = effects([region]).synchronises
        slots = []
        for buffer, group in accesses([region]).items():
            private, windows = self._is_private(buffer), dict.fromkeys(op.window for op in group)
            if buffer in local or len(windows) > _WINDOWS or (synchronises and not private):
                continue
            if any(isinstance(op, ops.Atomic) or ops.synchronises(op) for op in group):
                continue
            for window in windows:
                mine = [op for op in group if op.window == window]
                stores = [op for op in mine if isinstance(op, ops.Store) and (private or op in certain)]
                # A branch gains only if the scratch goes away, and a loop only if it reads what it wrote.
                gains = (private and buffer in self._one_window) or (
                    not isinstance(region, ops.If) and any(isinstance(op, ops.Load) for op in mine)
                )
                stays = inner.isdisjoint(window_values(window)) and injective(window)
                others = (other for other in windows if other != window)
                if stores and gains and stays and all(disjoint(window, x, self.facts) for x in others):
                    slots.append((buffer, window))
        return slots

    def _thread_op(self, op: Op, state: dict[_Slot, Value], renamed: dict[Value, Value]) -> None:
        """Emit `op` with its accesses to the slots of `state` turned into values."""
        slot = (op.buffer, op.window) if isinstance(op, ops.Access) else None
        op = traverse.map_operands(op, lambda value: renamed.get(value, value))
        if isinstance(op, ops.Load | ops.Store) and slot in state:
            if isinstance(op, ops.Store):
                state[slot] = self.broadcast(op.value, op.window.shape)
            else:
                other = op.other or self.constant(0, op.buffer.dtype)
                renamed[op.result] = self.select(self.active(op.window), state[slot], other)
            return
        if not isinstance(op, ops.For | ops.While | ops.If):
            return self.emit(op)
        written = {(x.buffer, x.window) for x in traverse.walk(op) if isinstance(x, ops.Store)}
        slots = [slot for slot in state if slot in written]
        before = tuple(state[slot] for slot in slots)

        def thread_block(block: Block) -> Block:
            params = () if isinstance(op, ops.If) else like(before)
            current = state | dict(zip(slots, params or before, strict=True))

            def body(*_: Value) -> Sequence[Value]:
                for inner in block.ops:
                    with self.at(inner.loc):
                        self._thread_op(inner, current, renamed)
                return *(renamed.get(value, value) for value in block.yields), *(current[slot] for slot in slots)

            with self.facts.inside(op, block):
                return self.block((*block.params, *params), body)

        after = like(before)
        widened = replace(op, results=(*op.results, *after))
        if not isinstance(widened, ops.If):
            widened = replace(widened, inits=(*widened.inits, *before))
        self.emit(traverse.map_blocks(widened, thread_block))
        state.update(zip(slots, after, strict=True))
