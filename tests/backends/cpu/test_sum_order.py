"""The order of a sum is fixed before programs are cut for threads, so no cut changes a bit."""

import numpy as np
import pytest
from backends.cpu.standalone import Machine, build

from tilax.backends import cpu
from tilax.backends.cpu import tiling
from tilax.ir import Window, dtypes, lane, ops, traverse

F32 = dtypes.FLOAT32


def product(b, x, y):
    return b.dot(b.load(x), b.load(y), F32)


def product_with_rows(b, x, y):
    return b.dot(b.load(x), b.transpose(b.load(y), (1, 0)), F32)


def product_with_a_stored_transpose(b, x, y):
    """A ragged cut guards the load, which then costs enough to be stored row by row."""
    turned = b.load(y, Window(y.shape[::-1], (lane(1), lane(0))))
    for _ in range(3):
        turned = b.apply("mul", turned, 1.5)
    return b.apply("add", b.dot(b.load(x), turned, F32), b.dot(b.apply("abs", b.load(x)), turned, F32))


def running_sums_of_columns(b, x):
    return b.transpose(b.cumulative("add", b.load(x), 0), (1, 0))


def sums_of_columns(b, x):
    return b.transpose(b.reduce("add", b.load(x), [0]), (1, 0))


CASES = {
    "narrow dot": (product, [(32, 1024), (1024, 8)]),
    "thin dot": (product_with_a_stored_transpose, [(2, 300), (200, 300)]),
    "thin dot along k": (product_with_rows, [(13, 300), (200, 300)]),
    "thin dot along columns": (product, [(7, 300), (300, 200)]),
    "scan": (running_sums_of_columns, [(3000, 12)]),
    "reduction": (sums_of_columns, [(3000, 12)]),
}


@pytest.mark.parametrize("name", CASES)
def test_no_cut_changes_a_bit(name, monkeypatch):
    monkeypatch.setattr(tiling, "_LEAST_TASK", 1)
    monkeypatch.setattr(tiling, "_TASKS_PER_THREAD", 1)
    monkeypatch.setattr(tiling, "_TASK_VECTOR", 1)
    monkeypatch.setattr(tiling, "_SHORT", 0.5)  # So that the kept axis of a reduction is cut down to 1.
    body, shapes = CASES[name]
    inputs = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    kernel = build(lambda b, *buffers: {"out": body(b, *buffers)}, inputs)
    whole, cut = (cpu.optimize(kernel, threads, without=["share_reductions"]) for threads in (1, 64))
    assert sum_shapes(whole) != sum_shapes(cut)
    (expected,), (got,) = (Machine(cpu.native()).run(form, inputs) for form in (whole, cut))
    np.testing.assert_array_equal(got, expected)


def sum_shapes(kernel):
    return [
        op.result.shape for op in traverse.walk(kernel.body) if isinstance(op, ops.Dot | ops.Reduce | ops.Cumulative)
    ]
