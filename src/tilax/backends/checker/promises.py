"""Checking the promises that compiled code takes on trust."""

from tilax.ir import Builder, Kernel, Op, Window, dtypes, lanes, ops
from tilax.ir.rewrite import Replacement, rewrite


def assert_promises(kernel: Kernel) -> Kernel:
    return rewrite(kernel, _as_assert)


def _as_assert(b: Builder, op: Op) -> Replacement:
    if not isinstance(op, ops.Promise):
        return None
    shape = op.value.shape
    wide, starts = b.convert(op.value, dtypes.INDEX), None
    for axis in range(len(shape)):
        index = tuple(position - (k == axis) for k, position in enumerate(lanes(shape)))
        previous = b.reindex(wide, Window(shape, index, (index[axis],)))
        is_first = b.apply("not", b.holds(index[axis], shape))
        begins = b.apply("or", is_first, b.apply("ne", b.apply("sub", wide, previous), 1))
        starts = begins if starts is None else b.apply("and", starts, begins)
    b.emit(
        ops.Assert(
            b.apply("eq", b.apply("rem", wide, op.factor), 0),
            starts,
            "The promise of multiple_of is false.",
            ("The value is ", op.value, f", which is not a multiple of {op.factor}."),
            "Promise a factor that always divides it. A chip's compiler may round the value to match the promise.",
            "check",
        )
    )
    return ()
