"""One member's interpreter, which also keeps the marks of its values and the order of its accesses."""

import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilax.backends.checker import places, reports, undefined
from tilax.backends.checker.accesses import Accesses
from tilax.backends.checker.order import Event, ParallelLoop, Timeline
from tilax.backends.checker.places import Place
from tilax.backends.checker.shadow import UNWRITTEN, Shadow
from tilax.backends.checker.undefined import CLEAN, Kind, Origin
from tilax.backends.checker.visits import Visits
from tilax.backends.interpreter import windows
from tilax.backends.interpreter.machine import Machine, Memory
from tilax.errors import KernelError
from tilax.ir import Block, Op, Order, Value, dtypes, ops, traverse
from tilax.ir.numerics import Array


class Watcher(Machine):
    tests_rules = True

    def __init__(self, memory: Memory, shadow: Shadow, rank: int) -> None:
        super().__init__(memory)
        self.shadow, self.checks, team = shadow, shadow.checks, shadow.kernel.team
        self.timeline = Timeline(shadow.history, rank)
        self.accesses = Accesses(shadow, self.timeline, self.values)
        self.visits = Visits()
        self.place = Place(team.name(rank) if team else "")
        self.marks: dict[Value, Array] = {}  # Of the values that have any.
        self.memory_marks = dict(shadow.marks)
        self._carried: list[Array] = []  # The marks of what a block yields, or is about to be given.
        self._shuffler = None if self.checks.seed is None else random.Random(self.checks.seed)
        self._moves_block = False  # Whether the ops at hand are a copy that is not the user's.
        self._core = rank % team.cores if team else 0

    # Control.

    def run(self, block: Block, arguments: Sequence[Array] = ()) -> list[Array]:
        self.receive(block.params)
        results = super().run(block, arguments)
        self.hand_on(block.yields)
        return results

    def control(self, op: ops.For | ops.While | ops.If) -> list[Array]:
        self.enter(op)
        results = super().control(op)
        self.leave(op)
        return results

    def enter(self, op: ops.For | ops.While | ops.If) -> None:
        for value in traverse.deciding(op):
            self._require_defined(value, op)
        self.hand_on(() if isinstance(op, ops.If) else op.inits)

    def leave(self, op: ops.For | ops.While | ops.If) -> None:
        if isinstance(op, ops.While):
            self._require_defined(op.body.yields[0], op)
        self.receive(op.results)

    def counts(self, op: ops.For) -> Iterator[int]:
        counts, outer, history = list(super().counts(op)), self.place, self.shadow.history
        is_parallel = op.order is Order.DECLARED
        if not is_parallel and op.grid_axis is None:
            yield from counts
            return
        if is_parallel and self._shuffler and op.grid_axis is not None:
            self._shuffler.shuffle(counts)
        loops, began = self.timeline.loops, history.now
        is_shared_out = is_parallel and self.checks.cores > 1 and not loops and op.grid_axis is not None
        for n, count in enumerate(counts):
            self.place = replace(outer, steps=(*outer.steps, (op.grid_axis, count)))
            self.timeline.loops = loops + [ParallelLoop(op.grid_axis, began, history.now)] * is_parallel
            self._core = n // -(-len(counts) // self.checks.cores) if is_shared_out else self._core
            yield count
        self.place, self.timeline.loops = outer, loops

    def hand_on(self, values: Sequence[Value]) -> None:
        self._carried = [self.marks.get(value, CLEAN) for value in values]

    def receive(self, values: Sequence[Value]) -> None:
        for value, marks in zip(reversed(values), reversed(self._carried), strict=False):
            self._set(value, marks)

    def _set(self, value: Value, marks: Array) -> None:
        if marks is not CLEAN and marks.any():
            self.marks[value] = np.asarray(marks, np.int32)
        else:
            self.marks.pop(value, None)

    def _require_defined(self, value: Value, op: Op) -> None:
        if (marks := self.marks.get(value)) is not None:
            origin = self.shadow.origins[marks.max()]
            fault = reports.undefined(origin, f"decides a branch or a loop at {self.place}", op.loc, "It decides")
            self.shadow.respond(self.checks.undefined, fault)

    # Ops.

    def execute(self, op: Op) -> None:
        if isinstance(op, ops.PURE):
            self.values[op.result] = self.compute(op)
            if self.marks:
                is_marked = not self.marks.keys().isdisjoint(traverse.operands(op))
                found = undefined.of_result(op, self.values, self.marks) if is_marked else CLEAN
                self._set(op.result, self._refined(op, found))
            if self.checks.nans:
                self._trace_nans(op, op.result, getattr(op, "function", type(op).__name__.lower()))
        elif isinstance(op, ops.Access):
            self._access(op)
        elif isinstance(op, ops.Undefined):
            self.values[op.result] = self.values[op.source]
            self._set(op.result, self.marks.get(op.source, CLEAN))
            wanted, defined = (windows.active_lanes(window, self.values) for window in (op.wanted, op.defined))
            self._spoil(op, op.result, wanted & ~defined, op.kind, op.name)
        elif isinstance(op, ops.Copy):
            self.copy(op)
        else:
            self._other(op)

    def _other(self, op: Op) -> None:
        try:
            super().execute(op)
        except KernelError as fault:
            self.locate_fault(fault)
            raise
        match op:
            case ops.Allocate():
                self.shadow.begin(op.buffer, self.memory, self.memory_marks, self.accesses.stamps, is_fresh=False)
            case ops.Signal():
                self.timeline.signal(self._semaphore(op), int(self.values[op.amount]), op.ends)
            case ops.Wait():
                self.timeline.wait(self._semaphore(op), int(self.values[op.needed]), int(self.values[op.taken]))
            case ops.Visit() if self.checks.revisits:
                self.visits.record(op, tuple(map(int, self.all(op.indices))), self.place, self._core)
            case ops.GridStep() if self.checks.recorder:
                self.checks.recorder(np.array(self.all(op.indices), np.int32), np.int32(self._core))

    def locate_fault(self, fault: KernelError) -> None:
        if self.place.steps:
            fault.args = (f"{fault}\nThis happened at {replace(self.place, member='')}.",)

    def _semaphore(self, op: ops.Signal | ops.Wait) -> Hashable:
        owner = None if op.buffer in self.shadow.kernel.operands else self.timeline.rank
        return op.buffer, owner, *(windows.scalar(position, self.values) for position in op.window.index)

    def copy(self, op: ops.Copy) -> None:
        if op.kind == "async":
            self.timeline.begin_copy()
        self._moves_block = op.kind == "block"
        self.run(op.body)
        self.timeline.copy, self._moves_block = None, False

    def record(self, op: ops.Access) -> Array | None:
        """Report a race with `op`. Returns the lanes in which it reads scratch that another program wrote."""
        is_atomic = isinstance(op, ops.Atomic) or ops.synchronises(op)
        verb: Any = "update" if is_atomic else "read" if isinstance(op, ops.Load) else "write"
        event, leftover = Event(verb, op.loc, self.place, self.timeline.rank, self.timeline.copy), None
        if self._moves_block:
            self.accesses.move_block(op)
        else:
            leftover = self.accesses.record(op, event)
        if ops.synchronises(op) and op.buffer not in self.shadow.roles.semaphores:
            self.timeline.acquire()
        return leftover

    def _access(self, op: ops.Access) -> None:
        leftover = self.record(op)
        super().execute(op)
        if isinstance(op, ops.Store):
            self._store(op, self.marks.get(op.value, CLEAN))
            return
        found = self._refined(op, self._load(op, leftover))
        if op.result is not None:
            self._set(op.result, found)
        if isinstance(op, ops.Atomic):
            self._store(op, np.maximum(self.marks.get(op.value, CLEAN), CLEAN if op.kind == "xchg" else found))
            return
        if self.checks.nans and not self._moves_block:
            self._trace_nans(op, op.result, op.buffer.name)

    # Marks.

    def _new_mark(self, op: Op, kind: Kind, what: str) -> np.int32:
        users_line = None if self._moves_block else op.loc
        return self.shadow.mark(Origin(kind, what, users_line, self.place))

    def _refined(self, op: Op, found: Array) -> Array:
        return self.shadow.bits.refine(op, found, self.values, self.marks)

    def _load(self, op: ops.Load | ops.Atomic, leftover: Array | None) -> Array:
        held = self.memory_marks.get(op.buffer)
        if held is None and not self.marks:
            return CLEAN
        found = undefined.of_read(held, op.window, getattr(op, "other", None), self.values, self.marks)
        if self._moves_block or (leftover is None and not found.any()):
            return found
        found = np.array(np.broadcast_to(found, op.window.shape), np.int32)
        unread = [n for n in np.unique(found).tolist() if n and self.shadow.origins[n].loc is None]
        for number in unread:  # The user's first read of them is the one to report.
            origin, lanes = self.shadow.origins[number], found == number
            what, space = origin.what or self._elements(op, lanes), op.buffer.space
            kind: Any = space if origin.kind == "unwritten" and space in ("smem", "tmem") else origin.kind
            found[lanes] = self.shadow.mark(Origin(kind, what, op.loc, self.place, spoiled_by=origin.spoiled_by))
        if leftover is not None:
            found[leftover] = self._new_mark(op, "leftover", self._elements(op, leftover))
        return found

    def _elements(self, op: ops.Access, lanes: Array) -> str:
        active, offsets = windows.locate(op.buffer.shape, op.window, self.values)
        return places.elements(op.buffer, offsets[lanes[active]])

    def _store(self, op: ops.Store | ops.Atomic, marks: Array) -> None:
        if (held := self.memory_marks.get(op.buffer)) is None:
            return
        if self.marks:
            marks = self._refined(op, np.maximum(marks, undefined.of_window(op.window, self.marks)))
        if not self._moves_block and marks.any():
            numbers, positions = np.unique(marks, return_inverse=True)
            stored = [
                self.shadow.mark(replace(self.shadow.origins[n], stored_by=op.loc, stored_at=self.place))
                if n > UNWRITTEN and self.shadow.origins[n].stored_by != op.loc
                else n
                for n in numbers
            ]
            marks = np.array(stored, np.int32)[positions].reshape(marks.shape)
        windows.write(held, op.window, marks, self.values)

    def _spoil(self, op: Op, value: Value, lanes: Array, kind: Kind, what: str) -> None:
        """Mark some lanes of a value, and fill them with garbage unless the kernel was promised zeros."""
        if lanes.any():
            if kind != "overhang" and (kind != "outside" or self.checks.reads_out_of_bounds):
                self.values[value] = np.where(lanes, self.shadow.garbage(value.dtype), self.values[value])
            self._set(value, np.where(lanes, self._new_mark(op, kind, what), self.marks.get(value, CLEAN)))
        self.values[value] = np.broadcast_to(self.values[value], value.shape)

    def _trace_nans(self, op: Op, value: Value, what: str) -> None:
        """A NaN keeps its mark for as long as it stays one."""
        is_nan = np.isnan(self.values[value]) if dtypes.is_float(value.dtype) else np.False_
        if (marks := self.marks.get(value, CLEAN)) is not CLEAN:
            of_nans = [n for n in np.unique(marks).tolist() if self.shadow.origins[n].kind == "nan"]
            marks = np.where(np.isin(marks, of_nans) & ~is_nan, 0, marks)
        if (is_new := is_nan & (marks == 0)).any():
            marks = np.where(is_new, self._new_mark(op, "nan", what), marks)
        self._set(value, marks)
