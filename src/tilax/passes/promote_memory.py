"""Scalar promotion (mem2reg) for tiles: a window that a loop or a branch revisits becomes a carried value.

    for %k                                  %0 = load @acc
      %a = load @acc                =>      %1 = for %k with %a = %0
      store @acc, (add %a, ...)               yield (add %a, ...)
                                            store @acc, %1

Sound when the window does not move and every other access there to its buffer is disjoint from it. Memory that other
programs can see is promoted only where the loop was sure to write it, so that no race is added.
"""

from dataclasses import replace
from typing import TypeAlias

from tilax.analysis.effects import accesses, defined_in, effects, holds_parallel_loop, impure_ops, is_parallel
from tilax.analysis.windows import disjoint, injective, unproven_range_guards, window_values
from tilax.ir import Block, Buffer, Kernel, Op, Value, Window, ops, traverse
from tilax.ir.builder import like
from tilax.ir.rewrite import Replacement, Rewriter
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
        threader = _Threader({slot: self.load(slot[0], window) for slot, window in outside.items()})
        self.emit(*threader.run(Block(ops=(op,))).ops)
        for slot, window in outside.items():
            self.store(slot[0], window, threader.state[slot])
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


class _Threader(Rewriter):
    """Turns the accesses to some slots into values, which loops carry and branches yield."""

    def __init__(self, state: dict[_Slot, Value]) -> None:
        super().__init__()
        self.state = state  # What each slot holds at the op at hand.
        self._yielded: list[_Slot] = []  # By the block that was last left.

    def rewrite_inner(self, op: Op, block: Block) -> Block:
        written = {(x.buffer, x.window) for x in impure_ops([op]) if isinstance(x, ops.Store)}
        outer, slots = self.state, [slot for slot in self.state if slot in written]
        params = () if isinstance(op, ops.If) else like([outer[slot] for slot in slots])
        self.state = outer | dict(zip(slots, params, strict=False))
        body = self.rewrite_block(block)
        last, self.state, self._yielded = self.state, outer, slots
        return Block((*body.params, *params), body.ops, (*body.yields, *(last[slot] for slot in slots)))

    def rewrite(self, op: Op) -> Replacement:
        match op:
            case ops.Store() if (op.buffer, op.window) in self.state:
                self.state[op.buffer, op.window] = self.broadcast(op.value, op.window.shape)
                return ()
            case ops.Load() if (op.buffer, op.window) in self.state:
                other = op.other or self.constant(0, op.buffer.dtype)
                return self.select(self.active(op.window), self.state[op.buffer, op.window], other)
            case ops.For() | ops.While() | ops.If():
                before = [self.state[slot] for slot in self._yielded]
                self.state.update(zip(self._yielded, after := like(before), strict=True))
                op = replace(op, results=(*op.results, *after))
                return op if isinstance(op, ops.If) else replace(op, inits=(*op.inits, *before))
        return None
