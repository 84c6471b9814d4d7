"""Programs are cut into smaller ones."""

import numpy as np
import pytest
from support.tiled_kernels import I32, assert_same_results, block, build, find, matmul, trips

from tilax.backends.interpreter import interpret
from tilax.errors import KernelError
from tilax.ir import Affine, Order, Window, lane, ops
from tilax.tiling.cut import split_programs


def cut_all(kernel, size):
    split = split_programs(kernel, lambda program: dict.fromkeys(program.dimensions, size))
    assert_same_results(kernel, split)
    return split


def square(body, outputs=1, side=16):
    return build(body, [((side, side), I32)], [((side, side), I32)] * outputs)


def cut_axes(kernel):
    found = []
    split_programs(kernel, lambda program: found.extend(d.origins[0][1] for d in program.dimensions) or {})
    return found


@pytest.mark.parametrize("size", [1, 5, 8])
def test_rows_and_columns_of_a_matmul_become_programs(size):
    split = cut_all(matmul(20, 24, 27, (16, 16, 8), I32, epilogue=True), size)
    assert trips(split, Order.PARALLEL) == [2, 2, -(-16 // size), -(-16 // size)]
    assert [dot.result.shape for dot in find(split, ops.Dot)] == [(size, size)]


def test_chunks_beyond_the_edge_do_no_work():
    split = cut_all(matmul(20, 8, 16, (16, 16, 8), I32), 8)
    (skip,) = find(split, ops.If)
    assert any(isinstance(op, ops.For) for op in skip.then.ops)


def test_a_value_in_two_roles_is_loaded_for_each():
    def gram(b, x, out):
        rows = b.load(x)
        b.store(out, None, b.dot(rows, b.transpose(rows, (1, 0)), I32))

    split = cut_all(square(gram), 4)
    assert [load.result.shape for load in find(split, ops.Load)] == [(4, 16), (4, 16)]


def test_an_iota_counts_on_across_chunks():
    def body(b, x, out):
        b.store(out, None, b.apply("add", b.load(x), b.index(lane(0) * 100 + lane(1), (16, 16), I32)))

    assert trips(cut_all(square(body), 6), Order.PARALLEL) == [3, 3]


@pytest.mark.parametrize(
    "couple",
    [
        lambda b, x: b.cumulative("add", x, 0),
        lambda b, x: b.concatenate([b.slice(x, [13, 0], (3, 16)), b.slice(x, [0, 0], (13, 16))], 0),
        lambda b, x: b.reindex(x, Window((16, 16), (15 - lane(0), lane(1)))),
    ],
    ids=["cumsum", "roll", "reverse"],
)
def test_coupled_rows_stay_together(couple):
    kernel = square(lambda b, x, out: b.store(out, None, couple(b, b.load(x))))
    assert cut_axes(kernel) == [1]
    cut_all(kernel, 4)


def test_a_transpose_in_place_is_not_cut():
    def body(b, x, out):
        b.store(out, None, b.load(x))
        b.store(out, None, b.transpose(b.load(out), (1, 0)))

    assert cut_axes(square(body)) == []


def test_stores_that_slide_over_each_other_are_not_cut():
    def body(b, x, out):
        def step(t):
            b.store(out, Window((8, 16), (lane(0) + t, lane(1))), b.load(x, block(x, (8, 16), 0, 0)))

        b.loop(0, 9, step)

    assert cut_axes(square(body)) == [1]


def test_unrelated_outputs_are_cut_together():
    def body(b, x, first, second):
        b.store(first, None, b.cumulative("add", b.load(x), 1))
        b.store(second, None, b.cumulative("max", b.load(x), 0))

    split = cut_all(square(body, outputs=2), 4)
    assert [store.window.shape for store in find(split, ops.Store)] == [(4, 16), (16, 4)]


def test_private_scratch_shrinks():
    def body(b, x, out):
        rows = b.allocate("rows", (16, 16), I32)

        def step(t, state):
            row = Window((1, 16), (Affine.of(t), lane(1)))
            state = b.apply("add", state, b.load(x, row))
            b.store(rows, row, state)
            return [state]

        b.loop(0, 16, step, [b.full((1, 16), 0, I32)])
        b.store(out, None, b.load(rows))

    split = split_programs(kernel := square(body), lambda p: {d: 4 for d in p.dimensions if d.is_contiguous})
    assert_same_results(kernel, split)
    assert [op.buffer.shape for op in find(split, ops.Allocate)] == [(16, 4)]


def test_effects_without_the_dimension_happen_once(capsys):
    def body(b, x, out, count):
        b.store(out, None, b.load(x))
        b.emit(ops.Atomic(None, "add", count, Window((), (Affine(),)), b.constant(1, I32)))
        b.emit(ops.Print(("hello",)))

    kernel = build(body, [((16, 16), I32)], [((16, 16), I32), ((1,), I32)])
    split = split_programs(kernel, lambda program: dict.fromkeys(program.dimensions, 4))
    assert trips(split, Order.PARALLEL) == [4, 4]
    interpret(split, [np.zeros((16, 16), np.int32)])
    assert capsys.readouterr().out == "hello\n"
    assert_same_results(kernel, split)


def test_every_chunk_stops_at_a_failed_check():
    def body(b, x, out):
        first = b.load(x, Window((), (Affine(), Affine())))
        b.emit(ops.Assert(b.apply("eq", first, 0), None, "not zero", kind="check"))
        b.store(out, Window((16, 16), (lane(0) + first, lane(1))), b.load(x))

    split = split_programs(square(body), lambda program: dict.fromkeys(program.dimensions, 4))
    with pytest.raises(KernelError, match="not zero"):
        interpret(split, [np.ones((16, 16), np.int32)], reverse_parallel=True)


def test_a_batch_passes_through_reshapes_and_dots():
    def body(b, x, out):
        stack = b.reshape(b.load(x), (6, 4, 5))
        b.store(out, None, b.reshape(b.dot(stack, b.transpose(stack, (0, 2, 1)), I32), (6, 16)))

    split = cut_all(build(body, [((6, 20), I32)], [((6, 16), I32)]), 4)
    assert [dot.result.shape for dot in find(split, ops.Dot)] == [(4, 4, 4)]
