"""Expressions, the printer, and copying."""

import numpy as np
import pytest

from tilax.ir import (
    Affine,
    Block,
    Buffer,
    Builder,
    Kernel,
    Lane,
    Order,
    Value,
    Window,
    lane,
    linearize,
    ops,
    to_text,
    traverse,
    verify,
)
from tilax.ir.dtypes import FLOAT32, INDEX


def row_sums(name="x"):
    x, out = Buffer(name, (4, 6), FLOAT32), Buffer("out", (4,), FLOAT32)
    b = Builder()

    def row(i):
        scratch = b.allocate("scratch", (4,), FLOAT32)

        def chunk(j, total):
            column = lane(0) + Affine.of(j) * 4
            return [b.apply("add", total, b.load(x, Window((4,), (Affine.of(i), column), (5 - column,))))]

        (total,) = b.loop(0, 2, chunk, [b.load(scratch)])
        b.store(out, Window((1,), (Affine.of(i),)), b.reduce("add", total, [0]))

    b.loop(0, 4, row, order=Order.PARALLEL)
    return Kernel("row_sums", (x,), (out,), Block(ops=tuple(b.ops)))


def test_equal_expressions_compare_equal():
    i, j = Value((), INDEX), Value((), INDEX)
    assert lane(0) + j + i + 1 == 1 + Affine.of(i) + j + lane(0)
    assert (lane(1) * 3 + i) - i - 3 * lane(1) == Affine()
    assert linearize([lane(0), lane(1) + 2], (4, 8)) == lane(0) * 8 + lane(1) + 2


def test_substitution_is_simultaneous():
    swapped = (lane(0) + 10 * lane(1)).substitute(lambda atom: Affine.of(Lane(1 - atom.axis)) + 1)
    assert swapped == 10 * lane(0) + lane(1) + 11


def test_text():
    assert to_text(row_sums()).splitlines() == [
        "kernel 'row_sums'(@x: float32[4, 6]) -> (@out: float32[4])",
        "  parallel for %0 in 0 .. 4",
        "    allocate @scratch: float32[4] zeroed",
        "    %1: float32[4] = load @scratch[l0]",
        "    %2: float32[4] = for %3 in 0 .. 2 with %4 = %1",
        "      %5: float32[4] = load @x[%0, l0 + 4*%3 if -l0 - 4*%3 + 5 >= 0]",
        "      %6: float32[4] = add %4, %5",
        "      yield %6",
        "    %7: float32[1] = reduce 'add', %2, (0)",
        "    store @out[%0] [1], %7",
    ]


@pytest.mark.parametrize(("name", "shown"), [("out", "@out.1"), ("a\nb", r"@'a\nb'")])
def test_names_stay_distinct_and_on_one_line(name, shown):
    assert shown in to_text(row_sums(name)).splitlines()[0]


def test_a_clone_prints_alike_and_defines_nothing_twice():
    kernel = row_sums()
    copy = traverse.clone(kernel.body)
    assert to_text(copy) == to_text(kernel.body)
    verify(Kernel("both", kernel.inputs, kernel.outputs, Block(ops=kernel.body.ops + copy.ops)))


def test_a_clone_binds_parameters():
    (loop,) = row_sums().body.ops
    row = Value((), INDEX)
    bound = traverse.clone(loop.body, {loop.counter: row})
    assert not bound.params
    assert traverse.free_values(bound) == [row]
    assert traverse.free_values(loop) == []


def test_substitute_reaches_windows_at_any_depth():
    (loop,) = row_sums().body.ops
    row = Value((), INDEX)
    changed = traverse.substitute(loop.body, {loop.counter: row})
    rows = [op.window.index[0] for op in traverse.walk(changed) if isinstance(op, ops.Access)]
    assert rows == [lane(0), Affine.of(row), Affine.of(row)]


def test_numpy_integers_combine_with_expressions():
    assert np.int64(3) * lane(0) == lane(0) * 3
    assert np.int32(3) + lane(0) == lane(0) + 3
    assert np.int32(3) - lane(0) == 3 - lane(0)
