"""Prints a nest: scalar loops around a vector loop, with each op in the outermost loop that it depends on."""

from collections.abc import Iterable, Sequence

from tilax.backends.cpu.c_elementwise import apply, splat
from tilax.backends.cpu.c_point import PointPrinter
from tilax.backends.cpu.c_writer import Writer, literal, register_type
from tilax.backends.cpu.statements import Fold, LoopNest, Scan
from tilax.ir import Affine, Buffer, Lane, Op, Value, dtypes, functions, ops, traverse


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


class _NestPrinter:
    def __init__(self, out: Writer, nest: LoopNest) -> None:
        self.out = out
        self.nest = nest
        self.rank = len(nest.shape)
        self.indices: dict[Value, Affine] = {}
        self.folds = {op: f"fold{n}" for n, op in enumerate(nest.ops) if isinstance(op, Fold | Scan)}
        self.levels: list[list[Op]] = [[] for _ in range(self.rank + 1)]
        for op in nest.ops:
            self.levels[self._depth(op)].append(op)

    def _depth(self, op: Op) -> int:
        """How many loops enclose `op`."""
        if isinstance(op, ops.Store | ops.Atomic | ops.Assert | Fold | Scan):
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
            out.line(f"{register_type(fold.value.dtype, True)} {self.folds[fold]} = {_identity(fold)};")
        whole = out.rows if axis == 0 and out.rows else ("0", str(self.nest.shape[axis]))
        guards = [guard for guard in self.nest.guards if max(guard.lanes, default=None) == axis]
        start, stop = _bounds(out, guards, axis, *whole)
        if axis == self.rank - 1 and not self.nest.scalar:
            self._vector_loop(axis, start, stop)
        else:
            with out.braces(f"for (i64 i{axis} = {start}, stop{axis} = {stop}; i{axis} < stop{axis}; i{axis}++)"):
                self.level(axis + 1)
        for fold in (fold for fold in folds if isinstance(fold, Fold)):
            dtype, folded = fold.value.dtype, Value((), fold.value.dtype)
            across = f"FOLD_{max(32, dtypes.bits(dtype))}({_combine(fold)}, {self.folds[fold]})"
            out.line(f"{register_type(dtype)} {out.name(folded)} = {across};")
            scalars.emit(ops.Store(fold.buffer, fold.window, folded))

    def _vector_loop(self, axis: int, start: str, stop: str) -> None:
        """Whole vectors in which every simple guard holds run without masks. The others run a masked copy."""
        out, i, lanes = self.out, f"i{axis}", self.out.isa.lanes
        point = PointPrinter(out, axis)
        windows = [op.window for op in self.levels[-1] if isinstance(op, ops.Access)]
        guards = [
            g for g in dict.fromkeys(g for w in windows for g in w.guards) if not any(map(point.is_vector, g.values))
        ]
        masks = [m for m in dict.fromkeys(w.mask for w in windows) if m is not None and not point.is_vector(m)]
        static = not guards and not masks and start == "0" and stop.isdigit()
        masked_only = out.compact and 8 in out.isa.masked_widths
        if static and not (masked_only and int(stop) % lanes):
            whole, rest = divmod(int(stop), lanes)
            if whole:
                with out.braces(f"for (i64 {i} = 0; {i} < {whole * lanes}; {i} += LANES)"):
                    self._vector(axis, None, ())
            if rest:
                with out.braces():
                    out.line(f"i64 {i} = {whole * lanes};")
                    self._vector(axis, f"first_lanes({rest})", ())
            return
        low, high = _bounds(out, guards, axis, "0", "stop")
        for mask in masks:
            high = f"({out.name(mask)} ? {high} : 0)"

        def whole_vectors(entry: str) -> None:
            with out.braces(f"if ({entry}) for (i64 last = {high} - LANES; {i} <= last; {i} += LANES)"):
                self._vector(axis, None, [*guards, *masks])

        has_whole = self.nest.shape[axis] >= lanes and not masked_only
        out.line(f"i64 {i} = {start}, stop = {stop};")
        if has_whole and low == "0":
            whole_vectors(f"{i} < stop")
        with out.braces(
            f"if ({i} < stop)" if has_whole and not (guards or masks) else f"for (; {i} < stop; {i} += LANES)"
        ):
            if has_whole and low != "0":
                whole_vectors(f"{i} >= {low}")
                out.line(f"if ({i} >= stop) break;")
            self._vector(axis, f"first_lanes(stop - {i})", ())

    def _prefetch(self, buffer: Buffer, offset: Affine) -> None:
        ahead = self.out.affine(offset, buffer)
        ahead = f"({ahead}) * {dtypes.bits(buffer.dtype)} >> 3" if buffer in self.out.packed else ahead
        self.out.line(f"__builtin_prefetch(&{self.out.name(buffer)}[{ahead}]);")

    def _vector(self, axis: int, active: str | None, assumed: Sequence[Affine | Value]) -> None:
        if active:
            self.out.line(f"vmask active = {active};")
        point = PointPrinter(self.out, axis, active and "active", assumed, self.indices, self.levels[-1])
        for op in self.levels[-1]:
            if isinstance(op, ops.Load) and op in self.out.prefetches:
                self._prefetch(op.buffer, self.out.prefetches[op])
            if not isinstance(op, Fold | Scan):
                point.emit(op)
                continue
            dtype, name, term = op.value.dtype, self.folds[op], point.operand(op.value)
            if isinstance(op, Scan):
                scanned = f"SCAN({_combine(op)}, {term}, {_identity(op)}, {name})"
                self.out.line(f"{register_type(dtype, True)} {self.out.name(op.result)} = {scanned};")
                continue
            if active:
                term = apply("select", ["active", term, _identity(op)], dtype, dtype, True)
            self.out.line(f"{name} = {apply(op.combiner, [name, term], dtype, dtype, True)};")


def _combine(fold: Fold | Scan) -> str:
    is_function = fold.combiner in ("max", "min")
    return f"{fold.combiner}_{register_type(fold.value.dtype, True)}" if is_function else fold.combiner.upper()


def _identity(fold: Fold | Scan) -> str:
    dtype = fold.value.dtype
    return splat(literal(functions.identity(fold.combiner, dtype), dtype), dtype)
