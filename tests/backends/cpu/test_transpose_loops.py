"""A loop of dots runs transposed where that leaves nothing to pack on each step."""

import numpy as np
import pytest
from backends.cpu.standalone import Machine, build

from tilax.backends import cpu
from tilax.backends.cpu import statements
from tilax.backends.cpu.transpose_loops import transpose_loops
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Window, dtypes, lane, ops, verify
from tilax.passes.simplify import simplify
from tilax.passes.target import Target

F32 = dtypes.FLOAT32


def attention(rows=32, block=16, trips=4, dtype=F32, change=lambda b, scores, j, k: scores, moves_queries=False):
    def body(b, q, k, v):
        def step(j, peak, total):
            keys, values = (b.load(x, Window((block, 16), (lane(0) + Affine.of(j) * block, lane(1)))) for x in (k, v))
            queries = b.load(q, Window((rows, 16), (lane(0) + Affine.of(j) * moves_queries, lane(1))))
            scores = change(b, b.dot(queries, b.transpose(keys, (1, 0)), F32), j, k)
            peak = b.apply("max", peak, b.reduce("max", scores, [1]))
            weights = b.apply("max", b.apply("sub", scores, peak), -8.0)
            return peak, b.dot(b.convert(weights, dtype), values, F32, total)

        peak, total = b.loop(0, trips, step, [b.full((rows, 1), 0, F32), b.full((rows, 16), 1, F32)])
        return {"peak": peak, "total": total}

    random = np.random.default_rng(0)
    inputs = [random.integers(-3, 4, (n, 16)).astype(dtype) for n in (rows + trips, trips * block, trips * block)]
    return build(body, inputs), inputs


def masked_by(guard):
    def change(b, scores, j, k):
        return b.select(b.holds(guard + j, scores.shape), scores, b.constant(-5, F32))

    return change


def biased_by(shape):
    def change(b, scores, j, k):
        index = [lane(axis) if n > 1 else Affine.of(j) for axis, n in enumerate(shape)]
        return b.apply("add", scores, b.load(k, Window(shape, tuple(index))))

    return change


TURNED = {
    "plain": {},
    "largest": {"rows": 64, "block": 128},
    "a window of recent keys": {"change": masked_by(lane(1) - lane(0))},
    "a bias for each key": {"change": biased_by((1, 16))},
    "a bias for each query": {"change": biased_by((32, 1))},
}
LEFT = {
    "few rows": {"rows": 16},
    "many rows": {"rows": 80},
    "rows that fill no vectors": {"rows": 40},
    "many keys": {"block": 129},
    "few trips": {"trips": 3},
    "narrow operands": {"dtype": dtypes.BFLOAT16},
    "queries that change": {"moves_queries": True},
    "a dead triangle": {"change": masked_by(lane(0) - lane(1))},
    "a bias for each score": {"change": biased_by((32, 16))},
    "a scan": {"change": lambda b, scores, j, k: b.cumulative("add", scores, 1)},
}


@pytest.mark.parametrize("name", TURNED)
def test_a_transposed_loop_has_the_same_results(name):
    kernel, inputs = attention(**TURNED[name])
    turned = transpose_loops(kernel)
    assert turned is not kernel
    verify(turned)
    for got, expected in zip(interpret(turned, inputs), interpret(kernel, inputs), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("name", LEFT)
def test_other_loops_are_left(name):
    kernel, _ = attention(**LEFT[name])
    assert transpose_loops(kernel) is kernel


def test_no_step_copies_an_operand():
    kernel, inputs = attention(rows=64, block=64)
    turned = simplify(transpose_loops(kernel), Target(can_stop=True))
    Machine(cpu.native()).agrees(turned, inputs)
    (loop,) = (op for op in cpu.to_statements(turned, cpu.native()).body.ops if isinstance(op, ops.For))
    others = [op for op in statements.walk(loop.body) if isinstance(op, statements.LoopNest | statements.Transpose)]
    assert {region.buffer for op in others for region, _ in statements.accesses(op)}.isdisjoint(kernel.inputs)
