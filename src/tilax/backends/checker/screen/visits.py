"""The rule of `checker.visits`, as IR. It takes the whole grid for one core's, which can only add returns."""

from tilax.ir import Affine, Block, Builder, Value, Window, dtypes, ops, traverse


class Visits:
    """Numbers the visits to each output, and keeps for each block the number of its latest."""

    def __init__(self, b: Builder, body: Block) -> None:
        self.b = b
        counts = {op.output: op.count for op in traverse.walk(body) if isinstance(op, ops.Visit)}
        self._stamps = {n: b.allocate("visits", (count,), dtypes.INDEX) for n, count in counts.items()}
        self._latest = {n: b.allocate("latest visit", (), dtypes.INDEX) for n in counts}
        self._forgotten = {n: b.allocate("forgotten visits", (), dtypes.INDEX) for n in counts}

    def forget(self, block: Block) -> None:
        """If `block` walks the grid, it is an element of a `vmap`, which has blocks of its own."""
        for n in sorted({op.output for op in traverse.walk(block) if isinstance(op, ops.Visit)} & self._stamps.keys()):
            self.b.store(self._forgotten[n], None, self.b.load(self._latest[n]))

    def returns(self, op: ops.Visit) -> Value | None:
        if (n := op.output) not in self._stamps:
            return None
        b, number = self.b, Affine.of(op.number)
        place = Window((), (number,), (number, op.count - 1 - number))
        stamp, latest = b.load(self._stamps[n], place), b.load(self._latest[n])
        b.store(self._latest[n], None, present := b.apply("add", latest, 1))
        b.store(self._stamps[n], place, present)
        return b.apply("and", b.apply("lt", b.load(self._forgotten[n]), stamp), b.apply("lt", stamp, latest))
