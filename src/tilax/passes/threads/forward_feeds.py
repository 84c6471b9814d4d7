"""Removing a producer: a read of a ring that is fed by copies of a read-only operand reads that operand instead.

    thread 0: for %i: await @free[%i % 2]; store @ring[%i % 2, l0], (load @x[%i, l0]); arrive @full[%i % 2]
    thread 1: for %k: await @full[%k % 2]; load @ring[%k % 2, l0]      =>      load @x[%k, l0]

A rehearsal says which copy each run of the read finds. Sound if one copy, at loop counters that are an affine function
of the reader's, brings that same data in every run, and the read stays within it. A kernel with no race has the same
answer in any other schedule. Once no read is left, the copies are dead, and the producer only waits and arrives.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tilax.analysis.effects import accesses, defined_in, facts_of
from tilax.analysis.rematerialise import CannotRematerialise, Rematerialiser
from tilax.analysis.windows import is_gather
from tilax.ir import Affine, Buffer, Builder, Kernel, Op, Value, Window, dtypes, lane, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import replace_ops
from tilax.passes.fold import LoadSharingFolder
from tilax.passes.threads.members import Root, roots
from tilax.passes.threads.rehearsal import Case, Step, rehearse

_MOST_COMPARED = 512  # Runs of other copies than the usual one, such as those that first fill a ring.
_SCALAR = Window((), ())


class _Box(NamedTuple):
    low: tuple[float, ...]
    high: tuple[float, ...]

    @staticmethod
    def of(step: Step) -> "_Box":
        """An index that is not known may be anywhere."""
        window: Window = step.op.window  # type: ignore[attr-defined]
        low, high = [], []
        for x, start in zip(window.index, step.start or [None] * len(window.index), strict=True):
            reaches = [n * (window.shape[axis] - 1) for axis, n in x.lanes.items()]
            low.append(-np.inf if start is None else start + sum(min(n, 0) for n in reaches))
            high.append(np.inf if start is None else start + sum(max(n, 0) for n in reaches))
        return _Box(tuple(low), tuple(high))

    def meets(self, other: "_Box") -> bool:
        return all(a <= d and c <= b for a, b, c, d in zip(*self, *other, strict=True))

    def holds(self, other: "_Box") -> bool:
        return all(a <= c and d <= b for a, b, c, d in zip(*self, *other, strict=True))


def forward_feeds(kernel: Kernel) -> Kernel:
    replacements: dict[Op, Sequence[Op]] = {}
    for root in roots(kernel.body):
        if any(isinstance(op, ops.Await | ops.Wait) for op in traverse.walk(root.op)):
            replacements |= _Forwarder(kernel, root).replacements()
    return replace_ops(kernel, replacements)


class _Forwarder:
    def __init__(self, kernel: Kernel, root: Root) -> None:
        self.kernel, self.root, self.facts = kernel, root, facts_of(kernel.body)
        self.loops = dict(_loops_around(root.op, ()))
        self.inner = defined_in(root.op)

    def replacements(self) -> dict[Op, Sequence[Op]]:
        # `forward_copies` needs no rehearsal for scratch that lasts for one step.
        brief = {op.buffer for op, loops in self.loops.items() if isinstance(op, ops.Allocate) and loops}
        rings = traverse.scratch(self.kernel.body) - brief
        groups = [x for buffer, x in accesses([self.root.op]).items() if buffer in rings and any(map(self._is_copy, x))]
        watched = [op for group in groups for op in group]
        if not watched or (cases := rehearse(self.kernel, self.root, watched, locate=True)) is None:
            return {}
        inputs = [x for case in cases[:1] for x in case.inputs if x.dtype in dtypes.INDEX_TYPES]
        reads = _reads_from(cases, inputs)
        found: dict[Op, Sequence[Op]] = {x: _zeros(x) for x in watched if isinstance(x, ops.Load) and x not in reads}
        for load, pairs in reads.items():
            if all(write is not None and self._is_copy(write.op) for _, write in pairs):
                with suppress(CannotRematerialise):
                    found[load] = self._forwarded(load, pairs, inputs)
        return found

    def _is_copy(self, op: Op) -> bool:
        """Whether it fills a box with a constant, or with lanes of a read-only operand."""
        if not isinstance(op, ops.Store) or not _is_plain_box(op.window):
            return False
        source = self.facts.definitions.get(op.value)
        if isinstance(source, ops.Elementwise) and source.function == "convert":  # As packed elements are.
            source = self.facts.definitions.get(source.operands[0])
        return isinstance(source, ops.Constant) or (
            isinstance(source, ops.Load) and source.buffer in self.kernel.read_only
        )

    def _forwarded(self, load: ops.Load, pairs: Sequence[tuple[Step, Any]], inputs: Sequence[Value]) -> list[Op]:
        [(store, _)] = Counter(write.op for _, write in pairs).most_common(1)
        usual = [(read, write) for read, write in pairs if write.op is store]
        b = Builder(load.loc)
        copier = self._rematerialiser(b, {})
        counters = [*(copier.value(x, _SCALAR) for x in inputs), *(loop.counter for loop in self.loops[load])]
        steps = _fit([read.counters for read, _ in usual], [write.counters for _, write in usual], counters)
        offsets = [np.array(read.start) - np.array(write.start) for read, write in pairs]
        starts = _fit([read.counters for read, _ in pairs], offsets, counters)
        others = {(x.op, x.counters, _at(steps, counters, read)) for read, x in pairs if x.op is not store}
        with self.facts.scope():
            self._require_alike(store, others)

        index = [Affine()] * len(store.window.shape)
        for written, read, start in zip(store.window.index, load.window.index, starts, strict=True):
            for axis in written.lanes:
                index[axis] = read - read.without_lanes() + start
        window = Window(load.window.shape, tuple(index))
        value = self._at_counters(b, store, steps).value(store.value, window)
        b.emit(ops.Reindex(load.result, value, Window(window.shape, _stretched(value))))
        if source := next((op.buffer for op in reversed(b.ops) if isinstance(op, ops.Load)), None):
            remark("done", f"{source.name} is read in place of its copy in {load.buffer.name}.", load.loc)
        return b.ops

    def _at_counters(self, b: Builder, store: Op, counters: Sequence[Affine | int]) -> Rematerialiser:
        known = {(loop.counter, _SCALAR): b.index(x) for loop, x in zip(self.loops[store], counters, strict=True)}
        return self._rematerialiser(b, known)

    def _rematerialiser(self, b: Builder, known: dict[tuple[Value, Window], Value]) -> Rematerialiser:
        definitions, inner = self.facts.definitions, self.inner
        return Rematerialiser(b, definitions, self.kernel.read_only, lambda value, _: value not in inner, known)

    def _require_alike(self, store: ops.Store, others: set[tuple[Any, Any, tuple[int, ...]]]) -> None:
        """By value numbering, each other copy at its counters brings what `store` would at the supposed ones."""
        if len(others) > _MOST_COMPARED:
            raise CannotRematerialise
        b, whole = LoadSharingFolder(self.facts), Window.whole(store.window.shape)
        for other, counters, supposed in others:
            if other.window.shape != whole.shape or _axes(other.window) != _axes(store.window):
                raise CannotRematerialise
            real, done = self._at_counters(b, other, counters).value(other.value, whole), len(b.ops)
            is_alike = real is self._at_counters(b, store, supposed).value(store.value, whole)
            if not is_alike or any(isinstance(op, ops.Load) for op in b.ops[done:]):  # That one might be out of range.
                raise CannotRematerialise


def _is_plain_box(window: Window) -> bool:
    """Whether each of its axes walks one of the buffer's, an element at a time."""
    steps = sorted(step for x in window.index for step in x.lanes.items())
    walked = [(axis, 1) for axis, n in enumerate(window.shape) if n > 1]
    return steps == walked and all(len(x.lanes) <= 1 for x in window.index) and not is_gather(window)


def _zeros(load: ops.Load) -> list[Op]:
    """For a load that never runs, and would keep its buffer alive."""
    b = Builder(load.loc)
    b.emit(ops.Reindex(load.result, b.constant(0, load.result.dtype), Window(load.window.shape, ())))
    return b.ops


def _axes(window: Window) -> list[dict[int, int]]:
    return [x.lanes for x in window.index]


def _stretched(value: Value) -> tuple[Affine, ...]:
    return tuple(lane(axis) if n > 1 else Affine() for axis, n in enumerate(value.shape))


def _loops_around(op: Op, loops: tuple[ops.For, ...]) -> Iterator[tuple[Op, tuple[ops.For, ...]]]:
    yield op, loops
    for block in traverse.blocks(op):
        for inner in block.ops:
            if not isinstance(inner, ops.PURE):
                yield from _loops_around(inner, (*loops, op) if isinstance(op, ops.For) else loops)


def _reads_from(cases: Sequence[Case], inputs: Sequence[Value]) -> dict[ops.Load, list[tuple[Step, Step | None]]]:
    """Each run of each load, with the write that gives all its lanes, if one is known to.

    The `inputs` of its case come before the counters of a load.
    """
    found: dict[ops.Load, list[tuple[Step, Step | None]]] = {}
    for case, steps in cases:
        written: dict[Buffer, list[tuple[_Box, Step]]] = {}
        for step in steps:
            if not isinstance(step.op, ops.Access):
                continue
            box, earlier = _Box.of(step), written.setdefault(step.op.buffer, [])
            if isinstance(step.op, ops.Load):
                where, write = next((x for x in reversed(earlier) if x[0].meets(box)), (box, None))
                is_fed = write is not None and _is_certain(write) and _is_certain(step) and where.holds(box)
                read = step._replace(counters=(*map(case.__getitem__, inputs), *(step.counters or ())))
                found.setdefault(step.op, []).append((read, write if is_fed else None))
            else:  # A write that this one hides from the search is forgotten.
                earlier[:] = [*(x for x in earlier if not box.holds(x[0])), (box, step)]
    return found


def _is_certain(step: Step) -> bool:
    return step.is_whole and None not in step.start


def _fit(points: Sequence[Any], results: Sequence[Any], counters: Sequence[Value]) -> list[Affine]:
    """The affine functions of `counters` that give `results` at `points`. They use the innermost that will do."""
    table = np.ones((len(points), 1 + len(counters)), np.int64)
    table[:, 1:] = np.reshape(points, (len(points), len(counters)))[:, ::-1]
    wanted = np.array(results, np.int64).reshape(len(points), len(results[0]))
    used: list[int] = []
    for column in range(table.shape[1]):
        if np.linalg.matrix_rank(table[:, [*used, column]]) > len(used):
            used.append(column)
    factors = np.rint(np.linalg.lstsq(table[:, used], wanted)[0]).astype(np.int64)
    if not np.array_equal(table[:, used] @ factors, wanted):
        raise CannotRematerialise
    atoms = [Affine.of(1), *map(Affine.of, reversed(counters))]
    return [sum((atoms[k] * n for k, n in zip(used, x, strict=True)), Affine()) for x in factors.T.tolist()]


def _at(functions: Sequence[Affine], counters: Sequence[Value], read: Step) -> tuple[int, ...]:
    values: dict[Any, int] = dict(zip(counters, read.counters or (), strict=True))
    return tuple(x.substitute(values.__getitem__).constant for x in functions)
