"""Prints a nest: scalar loops around a vector loop, with each op in the outermost loop that it depends on."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilax.backends.cpu.c_elementwise import apply, splat
from tilax.backends.cpu.c_point import PointPrinter
from tilax.backends.cpu.c_writer import INTERLEAVED, Writer, literal, register_type
from tilax.backends.cpu.regimes import Regime, idle_regimes, main_regime
from tilax.backends.cpu.statements import BeginRun, EndRun, Fold, LoopNest, Prefetch, Scan, is_effect
from tilax.backends.cpu.unroll import running_total, shifted, vectors_at_once
from tilax.ir import Affine, Buffer, Lane, Op, Value, dtypes, functions, ops, traverse

_CACHE_LINE = 64
_FEW_LANES = 4  # A run that is shorter gives way to the general loop.
_LONG_FOLD = 128  # From this many lanes in a row, two accumulators take turns, which halves the wait for each sum.


def print_nest(out: Writer, nest: LoopNest) -> None:
    always = [f"{out.affine(guard)} >= 0" for guard in nest.guards if not guard.lanes]
    with out.braces(f"if ({' && '.join(always)})" if always else ""):
        _NestPrinter(out, nest).level(0)


def _bounds(out: Writer, guards: Iterable[Affine], axis: int, start: str, stop: str) -> tuple[str, str]:
    """Narrow a range of a lane to where `guards` hold."""
    for guard in guards:
        n = guard.coefficient(Lane(axis))
        rest = guard - Affine.of(Lane(axis)) * n
        if n > 0:
            start = f"max_i64({start}, {out.affine(-rest) if n == 1 else f'-floor_div({out.affine(rest)}, {n})'})"
        elif n < 0:
            stop = f"min_i64({stop}, {out.affine(rest + 1) if n == -1 else f'floor_div({out.affine(rest)}, {-n}) + 1'})"
        else:
            stop = f"({out.affine(guard)} >= 0 ? {stop} : 0)"
    return start, stop


def _vectors(count: int) -> str:
    return "LANES" if count == 1 else f"{count} * LANES"


class _NestPrinter:
    def __init__(self, out: Writer, nest: LoopNest) -> None:
        self.out = out
        self.nest = nest
        self.rank = len(nest.shape)
        self.indices: dict[Value, Affine] = {}
        self.folds = {op: f"fold{n}" for n, op in enumerate(nest.ops) if isinstance(op, Fold | Scan)}
        self.originals: dict[Op, Op] = {}  # Of the copies that unrolling makes.
        self.paired = [op for op in self.folds if isinstance(op, Fold) and nest.shape[-1] >= _LONG_FOLD]
        marks = [n for n, op in enumerate(nest.ops) if isinstance(op, BeginRun | EndRun)]
        begin, end = marks or (0, -1)
        self.run = nest.ops[begin : end + 1]
        self.levels: list[list[Op]] = [[] for _ in range(self.rank + 1)]
        for op in (*nest.ops[:begin], *nest.ops[end + 1 :]):
            self.levels[self._depth(op)].append(op)

    def _depth(self, op: Op) -> int:
        """How many loops enclose `op`."""
        if is_effect(op):
            return self.rank
        return max((axis + 1 for axis, n in enumerate(traverse.results(op)[0].shape) if n > 1), default=0)

    def level(self, axis: int) -> None:
        out, scalars = self.out, PointPrinter(self.out, indices=self.indices)
        for op in self.levels[axis]:
            scalars.emit(op)
        if axis == self.rank:
            return
        folds = [fold for fold in self.folds if axis == (fold.axis if isinstance(fold, Fold) else self.rank - 1)]
        for fold in folds:
            for name in (self.folds[fold], *[f"other_{self.folds[fold]}"] * (fold in self.paired)):
                out.line(f"{register_type(fold.value.dtype, True)} {name} = {_identity(fold)};")
        whole = out.rows if axis == 0 and out.rows else ("0", str(self.nest.shape[axis]))
        guards = [guard for guard in self.nest.guards if max(guard.lanes, default=None) == axis]
        start, stop = _bounds(out, guards, axis, *whole)
        loop = f"for (i64 i{axis} = {start}, stop{axis} = {stop}; i{axis} < stop{axis}; i{axis}++)"
        may_unroll = axis == self.rank - 2 and not self.run and not out.compact
        if may_unroll and (total := running_total(self.nest, self.levels[-1], out.isa)):
            self._total_in_registers(loop, total)
        elif axis < self.rank - 1 or self.nest.scalar:
            with out.braces(loop):
                self.level(axis + 1)
        elif self.run:
            self._runs(start, stop)
        else:
            self._vector_loop(self.levels[-1], start, stop)
        for fold in (fold for fold in folds if isinstance(fold, Fold)):
            dtype, folded, name = fold.value.dtype, Value((), fold.value.dtype), self.folds[fold]
            lanes = apply(fold.combiner, [name, f"other_{name}"], dtype, dtype, True) if fold in self.paired else name
            across = f"FOLD_{max(32, dtypes.bits(dtype))}({_combine(fold)}, {lanes})"
            with out.printing(fold):
                out.line(f"{register_type(dtype)} {out.name(folded)} = {across};")
                scalars.emit(ops.Store(fold.buffer, fold.window, folded))

    def _total_in_registers(self, loop: str, load: ops.Load) -> None:
        out, axis, body = self.out, self.rank - 1, self.levels[-1]
        copies = [shifted(body, axis, start) for start in range(0, self.nest.shape[axis], out.isa.lanes)]
        loads = [copy[body.index(load)] for copy in copies]
        stores = [op for copy in copies for op in copy if isinstance(op, ops.Store)]
        totals = [traverse.results(op)[0] for op in loads]
        out.line(f"const i64 i{axis} = 0;")
        self._vector(loads, None, ())
        with out.braces(loop):
            for op in self.levels[axis]:
                PointPrinter(out, indices=self.indices).emit(op)
            for copy, first, last, total in zip(copies, loads, stores, totals, strict=True):
                self._vector([op for op in copy if op not in (first, last)], None, ())
                out.line(f"{out.name(total)} = {PointPrinter(out, axis).operand(last.value)};")
        self._vector([replace(op, value=total) for op, total in zip(stores, totals, strict=True)], None, ())

    def _runs(self, start: str, stop: str) -> None:
        out, (begin, *setup, end) = self.out, self.run
        assert isinstance(begin, BeginRun) and isinstance(end, EndRun)
        first = out.name(begin.result)
        with out.braces(f"for (i64 row = {start}, limit = {stop}, {first} = row, end; {first} < limit; {first} = end)"):
            for op in setup:
                PointPrinter(out).emit(op)
            out.line(f"end = min_i64({out.name(end.end)}, limit);")
            # A term of a sum keeps its place in a vector wherever the runs end, and so the sum keeps its bits.
            origin, skipped = (f"row + (({first} - row) & -LANES)", first) if self.folds else (first, None)
            if end.general:
                with out.braces(f"if (end - {first} < {_FEW_LANES})"), out.printing(end):
                    out.line(f"end = min_i64({origin} + 2 * LANES, limit);")
                    self._vector_loop(end.general.ops, origin, "end", skipped, is_rare=True)
                    out.line("continue;")
            if self.levels[-1]:
                self._vector_loop(self.levels[-1], origin, "end", skipped)

    def _vector_loop(
        self, body: Sequence[Op], start: str, stop: str, first: str | None = None, *, is_rare: bool = False
    ) -> None:
        """Whole vectors within a regime run without masks. The others run a masked copy.

        If there is a `first`, the lanes before it are left out.
        """
        out, shape, lanes, i = self.out, self.nest.shape, self.out.isa.lanes, f"i{self.rank - 1}"
        main = main_regime(body, shape)
        masked_only = is_rare or (out.compact and 8 in out.isa.masked_widths)
        is_plain = not (main.guards or main.masks or first)
        is_fixed = start == "0" and stop.isdigit()
        if is_plain and is_fixed and not (masked_only and int(stop) % lanes):
            return self._fixed_loop(body, int(stop))
        regimes = [] if masked_only or shape[-1] < lanes else [main]
        regimes += idle_regimes(main, body, shape) if regimes and not out.compact else []

        def whole_vectors(regime: Regime, low: str, high: str) -> None:
            for mask, is_on in regime.masks.items():
                high = f"({'' if is_on else '!'}{out.name(mask)} ? {high} : 0)"
            entry = f"{i} < stop" if low == "0" else f"{i} >= {low}"
            count = self._at_once(regime.body) if regime is main else 1
            header = f"if ({entry}) for (i64 last = {high} - {_vectors(count)}; {i} <= last"
            self._whole_loop(header, count, regime.body, regime.assumed)

        ranges = [(regime, *_bounds(out, regime.guards, self.rank - 1, first or "0", "stop")) for regime in regimes]
        out.line(f"i64 {i} = {start}, stop = {stop};")
        for regime, low, high in ranges:
            if low == "0":
                whole_vectors(regime, low, high)
        is_last = regimes and is_plain and self._at_once(main.body) == 1
        with out.braces(f"if ({i} < stop)" if is_last else f"for (; {i} < stop; {i} += LANES)"):
            for regime, low, high in ranges:
                if low != "0":
                    whole_vectors(regime, low, high)
                    out.line(f"if ({i} >= stop) break;")
            active = f"first_lanes(stop - {i})" + (f" & ~first_lanes({first} - {i})" if first else "")
            self._vector(body, None if is_fixed and int(stop) % lanes == 0 else active, ())
        return None

    def _fixed_loop(self, body: Sequence[Op], length: int) -> None:
        out, i, rest = self.out, f"i{self.rank - 1}", length % self.out.isa.lanes
        if length > rest:
            count = math.gcd(self._at_once(body), length // out.isa.lanes)
            self._whole_loop(f"for (i64 {i} = 0; {i} < {length - rest}", count, body, ())
        if rest:
            with out.braces():
                out.line(f"i64 {i} = {length - rest};")
                self._vector(body, f"first_lanes({rest})", ())

    def _whole_loop(self, header: str, count: int, body: Sequence[Op], assumed: Sequence[Affine | Value]) -> None:
        """`count` vectors take turns in each trip."""
        out, axis, lanes = self.out, self.rank - 1, self.out.isa.lanes
        copies = [list(body), *(shifted(body, axis, n * lanes) for n in range(1, count))]
        guards = [guard for guard in assumed if isinstance(guard, Affine)]
        later = [guard + n * lanes * guard.coefficient(Lane(axis)) for guard in guards for n in range(1, count)]
        turns: list[Op] = []
        for first, *others in zip(*copies, strict=True):
            self.originals.update(dict.fromkeys(others, first))
            is_one_line = isinstance(first, Prefetch) and count * lanes * first.buffer.dtype.itemsize <= _CACHE_LINE
            turns += [first] if is_one_line else [first, *others]
        with out.braces(f"{header}; i{axis} += {_vectors(count)})"):
            if count > 1:
                out.line(INTERLEAVED)
            self._vector(turns, None, [*assumed, *later])

    def _at_once(self, body: Sequence[Op]) -> int:
        count = 1 if self.out.compact else vectors_at_once(body, self.rank - 1)
        return max(1, min(count, self.nest.shape[-1] // self.out.isa.lanes))

    def _prefetch(self, buffer: Buffer, offset: Affine) -> None:
        ahead = self.out.affine(offset, buffer)
        ahead = f"({ahead}) * {dtypes.bits(buffer.dtype)} >> 3" if buffer in self.out.packed else ahead
        self.out.line(f"__builtin_prefetch(&{self.out.name(buffer)}[{ahead}]);")

    def _vector(self, body: Sequence[Op], active: str | None, assumed: Sequence[Affine | Value]) -> None:
        if active:
            self.out.line(f"vmask active = {active};")
        point = PointPrinter(
            self.out, self.rank - 1, active and "active", assumed, dict(self.indices), body, self.nest.shape
        )
        for op in body:
            if isinstance(op, Prefetch):
                self._prefetch(op.buffer, op.offset)
            elif isinstance(op, Fold | Scan):
                with self.out.printing(op):
                    self._combine(op, point.operand(op.value), is_masked=active is not None)
            else:
                point.emit(op)

    def _combine(self, op: Fold | Scan, term: str, *, is_masked: bool) -> None:
        original = self.originals.get(op, op)
        assert isinstance(original, Fold | Scan)
        out, dtype, name = self.out, op.value.dtype, self.folds[original]
        if isinstance(op, Scan):
            scanned = f"SCAN({_combine(op)}, {term}, {_identity(op)}, {name})"
            out.line(f"{register_type(dtype, True)} {out.name(op.result)} = {scanned};")
            return
        if is_masked:
            term = apply("select", ["active", term, _identity(op)], dtype, dtype, True)
        out.line(f"{name} = {apply(op.combiner, [name, term], dtype, dtype, True)};")
        if original in self.paired:
            # A vector that two runs share counts once: when its last lane, or the row's, is done.
            is_done = f"if (i{self.rank - 1} + LANES <= stop || stop == limit) " if is_masked and self.run else ""
            out.line(f"{is_done}EXCHANGE({name}, other_{name});")


def _combine(fold: Fold | Scan) -> str:
    is_function = fold.combiner in ("max", "min")
    return f"{fold.combiner}_{register_type(fold.value.dtype, True)}" if is_function else fold.combiner.upper()


def _identity(fold: Fold | Scan) -> str:
    dtype = fold.value.dtype
    return splat(literal(functions.identity(fold.combiner, dtype), dtype), dtype)
