"""Layout assignment for a loop of dots: it runs transposed, if then the operands that need packing do not change.

    for %j with %acc: [64, d]                         for %j with %acc: [d, 64]
      %s = dot %q, transpose (load @k[%j])              %s = dot (load @k[%j]), transpose %q
      %p = exp (%s - (reduce 'max', %s, (1)))    =>     %p = exp (%s - (reduce 'max', %s, (0)))
      yield dot %p, (load @v[%j]), acc=%acc             yield dot (transpose (load @v[%j])), %p, acc=%acc

A left operand is read a word at a time in any layout, so `@k` and `@v` stay where they lie, and `%q` is packed once.
A reduction of each row becomes one of whole vectors. Always sound: `(a b)^T = b^T a^T`, and the other ops commute with
a transpose. Sums are reordered, so the choice rests on shapes alone.
"""

from dataclasses import replace

from tilax.analysis.windows import window_values
from tilax.backends.cpu.demand import Demand
from tilax.ir import Affine, Builder, Kernel, Lane, Op, Value, Window, dtypes, lane, lanes, ops, traverse
from tilax.ir.remarks import remark
from tilax.ir.rewrite import expand
from tilax.passes.remove_dead_code import remove_dead_code

_ROW_MULTIPLE = 16  # Rows become lanes, and should fill the widest vectors.
_FEWEST_ROWS = 32
_MOST_ROWS = 64  # With more, packing is repaid, and strips of rows suit the cache better.
_MOST_COLUMNS = 128
_FEWEST_TRIPS = 4  # The carried tiles are transposed on the way in and out.


def transpose_loops(kernel: Kernel) -> Kernel:
    demand = Demand(kernel.body)

    def transposed(loop: Op) -> list[Op] | None:
        if not (isinstance(loop, ops.For) and any(isinstance(op, ops.Dot) for op in loop.body.ops)):
            return None
        turner = _Turner(loop)
        if not turner.pays(demand):
            return None
        remark("done", "This loop runs transposed, so that its dots pack no operand on each step.", loop.loc)
        return turner.run()

    turned = expand(kernel, transposed)
    return kernel if turned is kernel else remove_dead_code(turned)


def _is_wide(value: Value) -> bool:
    return len(value.shape) - value.shape.count(1) > 1


def _is_broadcast(op: Op) -> bool:
    if not (isinstance(op, ops.Reindex) and op.window.is_total and len(op.source.shape) <= 2):
        return False
    return not _is_wide(op.source) and not any(value.shape for value in window_values(op.window))


def _swap_lanes(expression: Affine) -> Affine:
    return expression.substitute(lambda atom: lane(1 - atom.axis) if isinstance(atom, Lane) else atom)


class _Turner(Builder):
    """The chain is the ops that depend on a dot or on a carried matrix. The others stay, and are viewed transposed."""

    def __init__(self, loop: ops.For) -> None:
        super().__init__(loop.loc)
        self.old = loop
        self.definitions = traverse.definitions(loop.body)
        self.turned: dict[Value, Value] = {}
        self.chained = {param for param in loop.carried if param.shape}
        self.varying = set(loop.body.params)
        self.remade: set[Value] = set()  # Tiles that are as easily made transposed, such as a mask of positions.
        self.chain: dict[Op, None] = {}
        for op in loop.body.ops:
            if isinstance(op, ops.Dot) or not self.chained.isdisjoint(traverse.operands(op)):
                self.chain[op] = None
                self.chained.update(traverse.results(op))
            elif _is_broadcast(op) or (isinstance(op, ops.Index | ops.Elementwise) and self._has_free_operands(op)):
                self.remade.update(traverse.results(op))
            if not self.varying.isdisjoint(traverse.operands(op)):
                self.varying.update(traverse.results(op))

    def pays(self, demand: Demand) -> bool:
        loop = self.old
        if loop.trips.is_constant and loop.trips.constant < _FEWEST_TRIPS:
            return False
        if any(traverse.blocks(op) or isinstance(op, ops.Store | ops.Atomic) for op in loop.body.ops):
            return False
        if any(len(value.shape) > 2 for value in self.chained) or not all(map(self._can_turn, self.chain)):
            return False
        dots = [op for op in self.chain if isinstance(op, ops.Dot)]
        if any(demand.limit(dot.result, 1, rising_with=0) is not None for dot in dots):
            return False  # The dead triangle would no longer be skipped.
        if not all(map(self._is_free, loop.body.yields)):
            return False
        reduces_rows = any(isinstance(op, ops.Reduce) and op.axes == (1,) for op in self.chain)
        return reduces_rows and any(dot.rhs in self.varying for dot in dots)

    def _can_turn(self, op: Op) -> bool:
        match op:
            case ops.Dot():
                rows, columns = op.result.shape
                fits = _FEWEST_ROWS <= rows <= _MOST_ROWS and rows % _ROW_MULTIPLE == 0 and columns <= _MOST_COLUMNS
                is_packed_once = op.lhs in self.chained or op.lhs not in self.varying
                has_sides = is_packed_once and op.rhs not in self.chained and self._is_free(op.acc)
                return fits and has_sides and op.lhs.dtype == op.result.dtype == dtypes.FLOAT32
            case ops.Elementwise() | ops.Reduce():
                return self._has_free_operands(op)
            case ops.Reindex():
                return _is_broadcast(op)
        return False

    def _has_free_operands(self, op: Op) -> bool:
        return all(map(self._is_free, traverse.operands(op)))

    def _is_free(self, value: Value | None) -> bool:
        """Whether a tile can be had transposed at no cost."""
        return value is None or not _is_wide(value) or value in self.chained or value in self.remade

    def run(self) -> list[Op]:
        loop = self.old

        def body(*_: Value) -> list[Value]:
            for op in loop.body.ops:
                with self.at(op.loc):
                    if op not in self.chain:
                        self.emit(op)
                    if op in self.chain or any(x in self.remade and _is_wide(x) for x in traverse.results(op)):
                        self._emit_turned(op)
            return [self._turned(value) for value in loop.body.yields]

        inits = tuple(map(self._viewed, loop.inits))
        params = (loop.counter, *map(self._fresh, loop.carried))
        results = tuple(map(self._fresh, loop.results))
        self.emit(replace(loop, results=results, inits=inits, body=self.block(params, body)))
        for old, new in zip(loop.results, results, strict=True):
            if old is not new:
                self.emit(ops.Reindex(old, new, Window(old.shape, lanes(old.shape)[::-1])))
        return self.ops

    def _fresh(self, value: Value) -> Value:
        if len(value.shape) == 2:
            self.turned[value] = Value(value.shape[::-1], value.dtype)
        return self.turned.get(value, value)

    def _viewed(self, value: Value) -> Value:
        return self.transpose(value, (1, 0)) if len(value.shape) == 2 else value

    def _turned(self, value: Value) -> Value:
        return self.turned.get(value) or self._viewed(value)

    def _emit_turned(self, op: Op) -> None:
        match op:
            case ops.Dot():
                rhs = self.turned[op.lhs] if op.lhs in self.chained else self._viewed(op.lhs)
                op = replace(op, lhs=self._viewed(op.rhs), rhs=rhs, acc=op.acc and self._turned(op.acc))
            case ops.Reduce() if len(op.source.shape) == 2:
                op = replace(op, source=self._turned(op.source), axes=tuple(sorted(1 - axis for axis in op.axes)))
            case ops.Index():
                op = traverse.map_operands(replace(op, expression=_swap_lanes(op.expression)), self._turned)
            case ops.Reindex():
                window = replace(op.window, index=op.window.index[::-1])
                if len(window.shape) == 2:
                    window = replace(window.map_expressions(_swap_lanes), shape=window.shape[::-1])
                op = replace(op, source=self._turned(op.source), window=window)
            case _:
                op = traverse.map_operands(op, self._turned)
        self.emit(traverse.with_results(op, tuple(map(self._fresh, traverse.results(op)))))
