"""Which nests merge or unroll, and kernels just beyond each condition. The interpreter judges."""

import numpy as np
import pytest
from backends.cpu.standalone import Machine, build

from tilax.backends import cpu
from tilax.backends.cpu import statements
from tilax.backends.cpu.isa import ISAS
from tilax.errors import KernelError
from tilax.ir import Affine, Window, lane, ops

N = 40


def numbers(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).integers(0, 9, shape).astype(dtype)


def checked(body, *inputs):
    """The nests of a kernel that gives the right values."""
    kernel = build(body, inputs)
    Machine(cpu.native()).agrees(kernel, inputs)
    lowered = cpu.to_statements(kernel, ISAS["avx2"])
    return [op for op in statements.walk(lowered.body) if isinstance(op, statements.LoopNest)]


def count(nest, kind):
    return sum(isinstance(op, kind) for op in nest.ops)


def copy_of(b, x):
    scratch = b.allocate("scratch", x.shape, x.dtype)
    b.store(scratch, None, b.load(x))
    return scratch


def test_the_reductions_of_a_row_share_one_loop_and_one_load():
    def body(b, x):
        squares = b.apply("mul", b.load(x), b.load(x))
        return {"sum": b.reduce("add", squares, [0]), "max": b.reduce("max", squares, [0]), "squares": squares}

    (nest,) = [nest for nest in checked(body, numbers(N)) if nest.shape]
    assert (count(nest, statements.Fold), count(nest, ops.Load), count(nest, ops.Store)) == (2, 1, 1)


def test_a_reduction_does_not_merge_with_what_needs_it_or_changes_its_terms():
    def body(b, x):
        scratch, backwards = copy_of(b, x), Window((N,), (N - 1 - lane(0),))
        first = b.reduce("add", b.apply("mul", b.load(scratch, backwards), b.load(x)), [0])
        b.store(scratch, None, b.apply("sub", b.load(scratch), first))
        second = b.reduce("add", b.load(scratch), [0])
        b.store(scratch, Window((), (Affine.of(3),)), b.constant(100, x.dtype))
        return {"second": second, "third": b.reduce("max", b.load(scratch), [0])}

    checked(body, numbers(N))


def test_a_nest_does_not_move_up_past_the_check_of_its_index():
    inputs = [numbers(N), np.int32([2**30])]

    def body(b, x, start):
        first = b.load(start, Window((), (Affine(),)))
        total = b.reshape(b.reduce("add", b.load(x), [0]), ())
        b.emit(ops.Assert(b.apply("lt", first, 1), None, "too far"))
        return {"later": b.reduce("max", b.load(x, Window((N,), (lane(0) + first,))), [0]), "total": total}

    with pytest.raises(KernelError, match="too far"):
        Machine(cpu.native()).run(build(body, inputs), inputs)


def test_a_check_sees_every_lane_before_the_gather_that_it_covers():
    inputs = [np.int32([0] * (N - 1) + [2**30])]

    def body(b, x):
        b.emit(ops.Assert(b.apply("lt", b.load(x), N), None, "too far"))
        picks = b.load(x, Window((N,), (N - 1 - lane(0),)))
        return {"sum": b.reduce("add", b.load(x, Window((N,), (Affine.of(picks),))), [0])}

    with pytest.raises(KernelError, match="too far"):
        Machine(cpu.native()).run(build(body, inputs), inputs)


@pytest.mark.parametrize(("gap", "merges"), [(16, True), (15, False), (17, False)])
def test_halves_of_rows_merge_only_if_they_do_not_overlap(gap, merges):
    def body(b, x):
        scratch = b.allocate("scratch", (200,), x.dtype)
        b.store(scratch, Window((3, 16), (lane(0) * 32 + lane(1),)), b.load(x))
        b.store(scratch, Window((3, 16), (lane(0) * 32 + lane(1) + gap,)), b.apply("neg", b.load(x)))
        return {"rows": b.load(scratch)}

    nests = checked(body, numbers(3, 16))
    assert any(count(nest, ops.Store) == 2 for nest in nests) == merges


def test_a_load_is_shared_only_until_a_store_may_change_it():
    def body(b, x):
        scratch, out = copy_of(b, x), b.allocate("out", (3, N // 2), x.dtype)
        fields = [Window((N // 2,), (lane(0) * 2 + n,)) for n in (0, 1)]
        for row, written in enumerate([*fields[::-1], fields[1]]):
            b.store(out, Window((N // 2,), (Affine.of(row), lane(0))), b.load(scratch, fields[0]))
            mask = b.apply("lt", b.load(x, fields[1]), 5)
            b.store(scratch, Window(written.shape, written.index, mask=mask), b.constant(-row, x.dtype))
        return {"out": b.load(out), "scratch": b.load(scratch)}

    checked(body, numbers(N))


def test_the_channels_of_pixels_share_one_loop():
    def body(b, x):
        return {"bgr": b.load(x, Window(x.shape, (lane(0), lane(1), 2 - lane(2))))}

    (nest,) = checked(body, numbers(2, N, 3, dtype=np.uint8))
    assert nest.shape == (2, N) and count(nest, ops.Store) == 3


def test_a_guard_on_the_field_alone_is_decided_in_each_copy():
    def body(b, x):
        out = b.allocate("out", x.shape, x.dtype)
        shifted = b.load(x, Window(x.shape, (lane(0), lane(1) - 1), (lane(1) - 1,)), b.constant(-1, x.dtype))
        b.store(out, Window(x.shape, (lane(0), lane(1))), shifted)
        return {"out": b.load(out)}

    nests = checked(body, numbers(N, 3))
    assert not any(op.window.guards for nest in nests for op in nest.ops if isinstance(op, ops.Load))


def test_fields_keep_their_order_where_records_overlap_or_a_guard_cuts_them():
    def body(b, x):
        overlapping, cut = (b.allocate("scratch", shape, x.dtype) for shape in ((N + 2,), x.shape))
        turned = Window((3, N), (lane(1), lane(0)))
        b.store(overlapping, Window((3, N), (lane(0) + lane(1),)), b.load(x, turned))
        b.store(cut, Window(turned.shape, turned.index, (30 - lane(1) - 7 * lane(0),)), b.load(x, turned))
        running = b.cumulative("add", b.load(x, turned), 0)
        return {"overlapping": b.load(overlapping), "cut": b.load(cut), "running": running}

    checked(body, numbers(N, 3))


@pytest.mark.parametrize(
    ("first", "size", "splits"), [(0, 64, True), (6, 64, True), (3, 64, True), (-4, 64, False), (0, 65, False)]
)
def test_a_row_is_split_by_a_small_divisor_where_that_makes_its_index_linear(first, size, splits):
    def body(b, x, limit):
        offsets, out = b.index(lane(0) + first, (size,), limit.dtype), b.allocate("out", (size,), x.dtype)
        pairs = b.load(x, Window((size,), (Affine.of(b.apply("div", offsets, 2)) + 2,)))
        value = b.apply("add", pairs, b.convert(b.apply("rem", offsets, 2), x.dtype))
        edge = Affine.of(b.load(limit, Window((), (Affine(),))))
        b.store(out, Window((size,), (lane(0),), (lane(0) - edge, edge + 51 - lane(0))), value)
        return {"out": b.load(out)}

    nests = checked(body, numbers(N), np.int32([3]))
    assert any(nest.shape == (size // 2,) for nest in nests) == splits
