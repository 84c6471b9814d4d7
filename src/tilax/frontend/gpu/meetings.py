"""The entry of a scope whose memory is the block's: the threads meet, and within a loop the memory is renewed."""

from dataclasses import replace
from functools import partial

from tilax.frontend.converter import Converter
from tilax.frontend.gpu.owners import allocate
from tilax.ir import Affine, Block, Buffer, Op, Window, dtypes, lanes, ops, traverse


def with_meetings(cx: Converter, thread: Block) -> Block:
    """`thread` is all that a thread does. Only then is it known what may come before each scope."""
    return _Meetings(cx, thread).visit(thread, in_loop=False)


class _Meetings:
    def __init__(self, cx: Converter, thread: Block) -> None:
        self.cx, self.thread = cx, cx.gpu.levels[-1]
        self.written = {op.buffer for op in traverse.walk(thread) if isinstance(op, ops.Store | ops.Atomic)}
        # Another block may already be using this one's part for the next round. A GPU too reuses that memory as it is.
        self.renewable = traverse.scratch(Block(ops=tuple(cx.gpu.of_block))) - cx.gpu.reached
        self.has_acted = False

    def visit(self, block: Block, *, in_loop: bool) -> Block:
        return replace(block, ops=self.cx.block((), lambda: self._emit(block, in_loop)).ops)

    def _emit(self, block: Block, in_loop: bool) -> None:
        for op in block.ops:
            if isinstance(op, ops.Scope) and op.is_entry:
                with self.cx.at(op.loc):
                    self._enter(op, in_loop)
            repeats = in_loop or isinstance(op, ops.For | ops.While)
            self.cx.ops.append(traverse.map_blocks(op, partial(self.visit, in_loop=repeats)))
            self.has_acted |= self._needs_order(op)

    def _needs_order(self, op: Op) -> bool:
        if isinstance(op, ops.Load):
            return op.buffer in self.written or op.buffer.space != "operand" or self.cx.talks
        return isinstance(op, (ops.Store, ops.Atomic, ops.Print, *ops.TEAMWORK))

    def _enter(self, scope: ops.Scope, in_loop: bool) -> None:
        cx, meets = self.cx, scope in self.cx.gpu.meeting
        stale = [buffer for buffer in scope.buffers if in_loop and buffer in self.renewable]

        def renew() -> None:
            for buffer in stale:
                cx.emit(ops.Renew(buffer, self._own_part(buffer)))

        if not meets:
            renew()
        elif in_loop or self.has_acted:
            view, _ = allocate(cx, "the entry of run_scoped", (), dtypes.INT32, "barrier", "block")
            place = view.locate(cx, view.whole())
            barrier = ops.Barrier(view.name, self.thread.size, orders_tensor_core=True, is_users=False)

            def meet() -> None:
                cx.emit(ops.Arrive(*place, barrier))
                cx.emit(ops.Await(None, *place, barrier))

            meet()
            if stale:
                cx.branch(cx.apply("eq", self.thread.index, 0), renew)
                meet()

    def _own_part(self, buffer: Buffer) -> Window:
        owners = [Affine.of(level.index) for level in self.cx.gpu.levels if level.name in buffer.owners]
        shape = buffer.shape[len(owners) :]
        return Window(shape, (*owners, *lanes(shape)))
