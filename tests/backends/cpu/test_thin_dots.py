"""A dot of a few rows reads its right operand once, where it lies."""

from dataclasses import replace

import numpy as np
import pytest
from backends.cpu.standalone import Machine, build, every_machine

from tilax.backends import cpu
from tilax.backends.cpu import arena, c_thin_dot, statements
from tilax.backends.cpu.isa import ISAS
from tilax.ir import Affine, Window, dtypes, lane
from tilax.runtime import host

F32 = dtypes.FLOAT32


@pytest.mark.parametrize(
    ("batch", "rows", "depth", "columns"),
    [((), 1, 203, 300), ((3,), 2, 64, 40), ((), 5, 99, 257), ((), 8, 128, 512), ((2,), 1, 5, 9)],
)
def test_a_computed_right_operand_is_never_stored(batch, rows, depth, columns):
    def body(b, x, y, start):
        right = b.apply("mul", b.convert(b.load(y), dtypes.FLOAT32), 2.0)
        return {"out": b.dot(b.load(x), right, dtypes.FLOAT32, b.load(start))}

    random = np.random.default_rng(0)
    forms = ((rows, depth), np.float32), ((depth, columns), np.int8), ((rows, columns), np.float32)
    inputs = [random.integers(-3, 4, (*batch, *shape)).astype(dtype) for shape, dtype in forms]
    kernel = build(body, inputs)
    Machine(cpu.native()).agrees(kernel, inputs)
    scratch = arena.lay_out(cpu.to_statements(kernel, cpu.native()).body, lambda _: False).size
    assert scratch <= 2 * (inputs[0].nbytes + inputs[2].nbytes) + 256


def integers(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def thin_multiplies(kernel):
    lowered = cpu.to_statements(kernel, cpu.native()).body
    return [op for op in statements.walk(lowered) if isinstance(op, statements.ThinMultiply)]


def both_ways(b, x, rows, lines):
    """`lines` as the columns of a right operand, and as its rows."""
    count, length = lines.shape
    across = b.dot(b.load(x, Window.whole((rows, length))), b.transpose(lines, (1, 0)), F32)
    down = b.dot(b.load(x, Window.whole((min(rows, 8), count))), lines, F32, b.full((min(rows, 8), length), 2, F32))
    return across, down


@every_machine
def test_gathered_lines_that_are_ragged_every_way(machine, monkeypatch):
    monkeypatch.setattr(c_thin_dot, "_UNCACHED_BYTES", 0)
    monkeypatch.setattr(c_thin_dot, "_LEFT_BYTES", 2048)
    monkeypatch.setattr(c_thin_dot, "_CHEAP_OPS", 0)
    pages = np.random.default_rng(0).integers(0, 50, (53, 1), np.int32)
    pages[20] = -1 << 20
    inputs = [integers((13, 150)), integers((50, 150), np.int8, 1), pages, np.int32(141)]

    def body(b, x, y, pages, length):
        page = Affine.of(b.load(pages))
        guards = page, Affine.of(b.load(length)) - lane(1)
        lines = b.load(y, Window((53, 150), (page, lane(1)), guards), b.constant(5, y.dtype))
        whole = b.convert(b.load(y), F32)
        return dict(enumerate([*both_ways(b, x, 13, b.convert(lines, F32)), *both_ways(b, x, 3, whole)]))

    kernel = build(body, inputs)
    assert [op.along_k for op in thin_multiplies(kernel)] == [True, False, True, False]
    machine.agrees(kernel, inputs)


def test_lanes_past_the_depth_add_nothing_even_if_they_compute_an_infinity():
    inputs = [integers((3, 29)), np.full((9, 29), 0.5, np.float32)]
    kernel = build(lambda b, x, y: dict(enumerate(both_ways(b, x, 3, b.apply("div", 1.0, b.load(y))))), inputs)
    assert len(thin_multiplies(kernel)) == 2
    Machine(cpu.native()).agrees(kernel, inputs)


@pytest.mark.parametrize(
    ("rows", "depth", "is_turned", "dtype", "is_thin"),
    [
        (2, 64, False, np.float32, False),
        (3, 64, False, np.float32, True),
        (8, 64, False, np.float32, True),
        (9, 64, False, np.float32, False),
        (16, 128, True, np.float32, True),
        (16, 127, True, np.float32, False),
        (17, 256, True, np.float32, False),
        (4, 128, True, np.float64, False),
        (4, 128, False, np.int32, False),
    ],
)
def test_which_dots_are_thin(rows, depth, is_turned, dtype, is_thin):
    def body(b, x, y):
        return {"out": b.dot(b.load(x), b.transpose(b.load(y), (1, 0)) if is_turned else b.load(y), x.dtype)}

    inputs = [integers((rows, depth), dtype), integers((32, depth) if is_turned else (depth, 32), dtype)]
    assert bool(thin_multiplies(build(body, inputs))) == is_thin


def test_an_operand_that_is_linear_in_runs_is_left_to_a_nest():
    def body(b, x, y):
        columns = b.apply("rem", b.index(lane(1) + 7, (1, 64), dtypes.INT32), 40)
        return {"out": b.dot(b.load(x), b.load(y, Window((32, 64), (lane(0), Affine.of(columns)))), F32)}

    inputs = [integers((4, 32)), integers((32, 40))]
    assert not thin_multiplies(build(body, inputs))


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "is_thin"),
    [(70, 67, 2, True), (64, 64, 8, True), (63, 64, 4, False), (64, 63, 4, False), (64, 64, 9, False)],
)
def test_a_few_columns_are_a_few_rows_of_the_transpose(rows, depth, columns, is_thin):
    def body(b, x, y, start):
        return {"out": b.dot(b.convert(b.load(x), F32), b.load(y), F32, b.load(start))}

    inputs = [integers((2, rows, depth), np.int8), integers((2, depth, columns)), integers((2, rows, columns))]
    kernel = build(body, inputs)
    assert [op.rows for op in thin_multiplies(kernel)] == [columns] * is_thin
    if is_thin:
        Machine(cpu.native()).agrees(kernel, inputs)


@pytest.mark.slow
@pytest.mark.skipif(host.architecture() != "x86_64", reason="the headers tie NEON to four lanes")
def test_vectors_of_sixteen_lanes_on_any_processor():
    def body(b, x, y):
        lines = b.load(y)
        return dict(enumerate([*both_ways(b, x, 13, lines), b.transpose(lines, (1, 0))]))

    inputs = [integers((13, 150)), integers((53, 150), seed=1)]
    # The shuffles of AVX-512, in plain C. Without these macros, the headers name no instruction of a narrower vector.
    compiler = ("cc", "-U__SSE__", "-U__SSE2__")
    Machine(replace(ISAS["portable"], lanes=16, registers=32), compiler).agrees(build(body, inputs), inputs)
