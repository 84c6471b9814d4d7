"""The checker's quick first look: the kernel itself, rewritten to compute whether it may have a fault.

The rewritten kernel is compiled like any other. It sounds its alarm whenever the interpreter in `checker` would report
something, and now and then when it would not. It knows no lines or causes, so after an alarm the interpreter runs.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from tilax.backends.checker.promises import assert_promises
from tilax.backends.checker.screen.marks import Marks
from tilax.backends.checker.screen.order import Copies, Steps
from tilax.backends.checker.screen.visits import Visits
from tilax.backends.checker.shadow import Roles
from tilax.backends.checks import Checks
from tilax.ir import Block, Buffer, Builder, Kernel, Op, Order, Value, dtypes, ops, traverse, verify
from tilax.ir.semaphores import as_counter

_MOST_OPS = 800  # Past this, compiling takes longer than interpreting is likely to.


def can_screen(kernel: Kernel, checks: Checks) -> bool:
    if kernel.team or checks.nans or checks.recorder or checks.seed is not None:
        return False
    everything = list(traverse.walk(kernel.body))
    copies = sum(isinstance(op, ops.Copy) and op.kind == "async" for op in everything)
    ends = [op.ends for op in everything if isinstance(op, ops.Signal) and op.ends]
    if len(everything) > _MOST_OPS or ends != ["landed"] * copies:
        return False
    unfollowed = (ops.Atomic, ops.Print, ops.HostCall, ops.Assembly, ops.Team)
    return not any(isinstance(op, unfollowed) or (isinstance(op, ops.Load) and op.volatile) for op in everything)


def screen(kernel: Kernel, checks: Checks) -> Kernel:
    """The kernel without its asserts, and with one more output, which says whether it may have a fault."""
    kernel = assert_promises(kernel)
    rewriter = _Screener(kernel, checks)
    b = rewriter.b
    b.store(rewriter.flag, None, b.constant(False, dtypes.BOOL))
    outputs = [buffer for buffer in kernel.outputs if buffer.size]
    for buffer in outputs:
        rewriter.watch(buffer, is_fresh=buffer not in kernel.inputs)
    rewriter.inline(kernel.body)
    for buffer in outputs:
        if buffer in rewriter.shadows and buffer not in rewriter.roles.private:
            rewriter.alarm(b.load(rewriter.shadows[buffer].marks))
    screened = replace(kernel, outputs=(*kernel.outputs, rewriter.flag), body=Block(ops=tuple(b.ops)))
    verify(screened)
    return screened


@dataclass(frozen=True, slots=True)
class _Shadow:
    """By the kind of access, `steps` and `copies` hold the number of the one that last made it to each element."""

    marks: Buffer
    steps: dict[type, Buffer]
    copies: dict[type, Buffer]


class _Screener:
    def __init__(self, kernel: Kernel, checks: Checks) -> None:
        self.b = b = Builder(kernel.loc)
        self.roles, self.flag = Roles(kernel, checks), Buffer("alarm", (), dtypes.BOOL)
        self.marks, self.steps, self.copies = Marks(b), Steps(b), Copies(b, self.alarm)
        self.visits = Visits(b, kernel.body if checks.revisits else Block())
        self.shadows: dict[Buffer, _Shadow] = {}
        self._copied: set[tuple[Buffer, type]] = set()
        self._beside_others: set[Buffer] = set()  # Those that outlast a parallel loop in which they are accessed.
        for op in traverse.walk(kernel.body):
            if isinstance(op, ops.Copy) and op.kind == "async":
                self._copied |= {(x.buffer, type(x)) for x in traverse.walk(op) if isinstance(x, ops.Access)}
            elif isinstance(op, ops.For) and op.order is Order.DECLARED and checks.races != "ignore":
                accessed = {inner.buffer for inner in traverse.walk(op) if isinstance(inner, ops.Access)}
                self._beside_others |= accessed - traverse.scratch(op)

    def alarm(self, lanes: Value | None) -> None:
        if lanes is not None:
            b = self.b
            anywhere = b.reshape(b.reduce("or", lanes, range(len(lanes.shape))), ())
            b.store(self.flag, None, b.apply("or", b.load(self.flag), anywhere))

    def watch(self, buffer: Buffer, *, is_fresh: bool) -> None:
        if buffer in self.roles.semaphores:
            return
        b, kinds = self.b, (ops.Store, ops.Load)
        stamped = (ops.Store,) if buffer in self.roles.private else kinds
        steps = [kind for kind in stamped if buffer in self._beside_others and buffer in self.roles.raced]
        copies = [kind for kind in kinds if (buffer, kind) in self._copied]
        marks = b.allocate("marks", buffer.shape, dtypes.BOOL, zeroed=False)
        b.store(marks, None, b.constant(is_fresh or buffer in self.roles.scratch, dtypes.BOOL))
        stamps: Iterator[dict[type, Buffer]] = (
            {kind: b.allocate("stamps", buffer.shape, dtypes.INT32) for kind in each} for each in (steps, copies)
        )
        self.shadows[buffer] = _Shadow(marks, *stamps)

    def inline(self, block: Block) -> None:
        b, marks = self.b, self.marks
        for op in block.ops:
            match op:
                case ops.For() | ops.While() | ops.If():
                    self._control(op)
                case ops.Copy():
                    with self.copies.copy() if op.kind == "async" else nullcontext():
                        self.inline(op.body)
                case ops.Signal() | ops.Wait():
                    self.inline(b.block((), functools.partial(as_counter, b, op)))
                    self.copies.follow(op)
                case ops.Assert():
                    failed = b.apply("not", op.condition)
                    self.alarm(b.apply("and", failed, op.where) if op.where else failed)
                case ops.Visit():
                    self.alarm(self.visits.returns(op))
                case ops.Undefined():
                    spoilt = b.apply("and", b.active(op.wanted), b.apply("not", b.active(op.defined)))
                    b.emit(ops.Elementwise(op.result, "select", (spoilt, b.constant(0, op.source.dtype), op.source)))
                    marks.set(op.result, marks.either([marks.get(op.source), spoilt]))
                case _:
                    b.emit(op)
                    self._follow(op)

    def _follow(self, op: Op) -> None:
        b, marks = self.b, self.marks
        if isinstance(op, ops.Allocate):
            self.watch(op.buffer, is_fresh=False)
        elif isinstance(op, ops.Load):
            shadow, found = self.shadows.get(op.buffer), [marks.of_window(op.window), marks.get(op.other)]
            if shadow:
                found += [b.load(shadow.marks, op.window), self._order(op, shadow)]
            marks.set(op.result, marks.either(found))
        elif isinstance(op, ops.Store) and (shadow := self.shadows.get(op.buffer)):
            self._order(op, shadow)
            unsure = marks.of_window(op.window) or marks.least(None)
            b.store(shadow.marks, op.window, b.apply("or", marks.least(op.value), unsure))
        elif isinstance(op, ops.PURE):
            marks.follow(op)

    def _order(self, op: ops.Load | ops.Store, shadow: _Shadow) -> Value | None:
        """Compare an access with those before it. Returns the lanes of scratch that another program wrote."""
        b, is_read, leftover = self.b, isinstance(op, ops.Load), None
        for kind, stamps in shadow.steps.items():
            conflicts = self.steps.conflicts(earlier := b.load(stamps, op.window))
            if is_read and kind is ops.Load:  # Whatever races with this read races with that one too.
                b.store(stamps, op.window, b.select(conflicts, earlier, self.steps.now()))
            elif op.buffer in self.roles.private:
                leftover = conflicts
            else:
                self.alarm(conflicts)
        if not is_read and shadow.steps:
            b.store(shadow.steps[ops.Store], op.window, self.steps.now())
        for kind, stamps in shadow.copies.items():
            if self.copies.current or not (is_read and kind is ops.Load):
                self.alarm(self.copies.in_flight(b.load(stamps, op.window)))
        if self.copies.current:
            b.store(shadow.copies[type(op)], op.window, self.copies.current)
        return leftover

    def _control(self, op: ops.For | ops.While | ops.If) -> None:
        """The marks of each value that crosses a block's edge go with it."""
        b, marks = self.b, self.marks
        self.alarm(marks.either(map(marks.get, traverse.deciding(op))))
        new = replace(op, results=(*op.results, *self._receive(op.results)))
        if not isinstance(new, ops.If):
            new = replace(new, inits=(*new.inits, *map(marks.whole, new.inits)))
        if isinstance(new, ops.For):
            new = replace(new, order=Order.SEQUENTIAL)
        b.emit(traverse.map_blocks(new, functools.partial(self._block, op)))

    def _receive(self, values: Sequence[Value]) -> list[Value]:
        received = [Value(value.shape, dtypes.BOOL) for value in values]
        for value, marks in zip(values, received, strict=True):
            self.marks.set(value, marks)
        return received

    def _block(self, op: ops.For | ops.While | ops.If, block: Block) -> Block:
        is_parallel = isinstance(op, ops.For) and op.order is Order.DECLARED
        step = self.steps.step(self.steps.next()) if is_parallel else nullcontext()
        decides = isinstance(op, ops.While)  # Then the first yield says whether to go on.

        def body(*_: Value) -> list[Value]:
            if isinstance(op, ops.For) and op.grid_axis is None:
                self.visits.forget(block)
            with step:
                self.inline(block)
            self.alarm(self.marks.get(block.yields[0]) if decides else None)
            return [*block.yields, *map(self.marks.whole, block.yields[decides:])]

        carried = () if isinstance(op, ops.If) else op.carried
        return self.b.block((*block.params, *self._receive(carried)), body)
