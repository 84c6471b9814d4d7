"""Scalar expansion: getting values from one stretch of code to a later one that runs in other programs.

    %x = load @input                       %x = load @input
    %t = for ...                 =>        %t = for ...;  store @passed, %t
    ------------                           ------------
    %y = add %x, %t                        %x = load @input;  %t = load @passed;  %y = add %x, %t

Sound if each op that is repeated is pure, or loads memory that does not change between the two stretches.
"""

from collections.abc import Callable, Container, Iterable, Sequence

from tilax.ir import Affine, Buffer, Op, Shape, Value, Window, lanes, ops, traverse


def slot(position: Sequence[Affine], shape: Shape) -> Window:
    """The tile at `position` on the leading axes."""
    return Window(shape, (*position, *lanes(shape)))


def is_constant(op: Op, written: Container[Buffer]) -> bool:
    """Whether `op` gives the same result wherever it is repeated, if only the `written` buffers change."""
    return isinstance(op, ops.PURE) or (isinstance(op, ops.Load) and not op.volatile and op.buffer not in written)


class Handover:
    def __init__(self, repeatable: Iterable[Op], nest: Sequence[ops.For] = ()) -> None:
        """The `repeatable` ops come in program order. If both stretches are in a `nest`, each program has a slot."""
        self._repeatable = {traverse.results(op)[0]: (n, op) for n, op in enumerate(repeatable)}
        self._position = [Affine.of(loop.counter) - loop.lower for loop in nest]
        self._counts = [loop.trips.constant for loop in nest]
        self.stores: dict[Value, ops.Store] = {}  # For the caller to allocate, and to end the earlier stretch with.

    def fetch(self, values: Iterable[Value], is_missing: Callable[[Value], bool]) -> list[Op]:
        """The ops that define, in the later stretch, those of `values` that are missing there."""
        wanted, seen, loads, repeated = list(values), set(), [], []
        while wanted:
            value = wanted.pop()
            if value in seen or not is_missing(value):
                continue
            seen.add(value)
            if value in self._repeatable:
                repeated.append(self._repeatable[value])
                wanted += traverse.operands(self._repeatable[value][1])
                continue
            buffer = Buffer("passed", (*self._counts, *value.shape), value.dtype)
            store = self.stores.setdefault(value, ops.Store(buffer, slot(self._position, value.shape), value))
            loads.append(ops.Load(value, store.buffer, store.window))
        return [*loads, *(op for _, op in sorted(repeated))]
