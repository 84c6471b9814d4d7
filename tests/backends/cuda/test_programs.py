"""Memory, control flow, launches and reports."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from tilax.backends import cuda
from tilax.backends.cuda.lower import lower
from tilax.backends.interpreter import interpret
from tilax.errors import BoundsError, KernelError, LimitError, Location
from tilax.ir import Affine, Buffer, Order, Window, dtypes, lane, ops
from tilax.ir.dtypes import FLOAT32, INT32

GRID = np.arange(60, dtype=np.float32).reshape(6, 10)


def row(i, width=10):
    return Window((width,), (Affine.of(i), lane(0)))


def each(b, count, body):
    b.loop(0, count, body, order=Order.PARALLEL)


def barriers(module):
    return sum(function.source.count("debug_barrier") for function in module.functions)


@pytest.mark.parametrize("index", [[0, 5, 2, 3, 1], [4, 1, 4, 4, 1]])
def test_the_last_lane_wins_a_scatter(check, index):
    def body(b, x, at):
        at = b.load(at)
        values = b.load(x, Window((5, 10), (lane(0), lane(1))))
        b.store(x, Window((5, 10), (Affine.of(at), lane(1))), values)
        b.store(x, Window((5, 10), (Affine.of(5), lane(0) + lane(1)), (9 - lane(0) - lane(1),)), values)
        return [x]

    check(body, GRID, np.array(index, np.int32)[:, None])


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", ["int32", "uint64", "float32", "float64", "bfloat16", "float16", "int8", "bool"])
def test_atomics(check, dtype, capability):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    kinds = ["xchg", "cas"] + ["add", "max", "min"] * (dtype != dtypes.BOOL)
    kinds += ["and", "or", "xor"] * (not dtypes.is_float(dtype))

    def body(b, x, at, values):
        at, values = b.load(at), b.load(values)
        found = []
        for n, kind in enumerate(kinds):
            window = Window((6,), (Affine.of(n), Affine.of(at)), (4 - Affine.of(at),))
            expected = b.constant(1, dtype) if kind == "cas" else None
            found.append(b.atomic(kind, x, window, values, expected))
            b.emit(ops.Atomic(None, kind, x, window, values, expected))
        return [x, *found]

    x = (np.arange(40).reshape(8, 5) % 3).astype(dtype)
    check(
        body,
        x,
        np.array([1, 4, 1, 9, 0, 1], np.int32),
        np.array([3, 0, 1, 2, 5, 2]).astype(dtype),
        capability=capability,
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.float4_e2m1fn])
def test_packed_operands(check, dtype):
    def body(b, x):
        aligned = Window((6, 8), (lane(0), lane(1) + 4), (4 - lane(0),))
        odd = Window((5, 3), (lane(1), lane(0) * 2 + 1))
        return [b.load(x, aligned, b.constant(1, x.dtype)), b.load(x, odd), b.load(x, Window((), (Affine.of(1),) * 2))]

    check(body, (np.arange(60).reshape(5, 12) * 7 % 11).astype(dtype))


def test_loops_and_branches_carry_values(check):
    def body(b, x, n):
        def step(i, first, second):
            def halve(v):
                v = b.apply("mul", v, 0.5)
                return b.reshape(b.apply("lt", 4.0, b.reduce("max", v, [0])), ()), v

            even = b.apply("eq", b.apply("rem", i, 2), 0)
            (new,) = b.branch(even, lambda: [b.load(x, row(i))], lambda: b.loop_while(even, halve, [first]))
            return second, b.loop_while(b.constant(True, dtypes.BOOL), halve, [b.apply("add", new, first)])[0]

        return b.loop(1, b.load(n), step, [b.full((10,), 1, FLOAT32), b.load(x, row(0))])

    check(body, GRID, np.array(6, np.int64), compiles=True)


def test_serial_code_before_between_and_around_parallel_nests(check):
    def body(b, x, n):
        out, shared = Buffer("out", (6, 10), FLOAT32), b.allocate("shared", (6, 10), FLOAT32)

        def sweep(k):
            total = b.reduce("add", b.load(shared, row(k)), [0])

            def add(i):
                b.store(shared, row(i), b.apply("add", b.load(x, row(i)), total))

            b.branch(b.apply("ne", k, 1), lambda: each(b, 6, add))

        def copy(i):
            start = b.index(Affine.of(i) * 3)
            each(
                b,
                b.load(n),
                lambda j: b.store(out, row(Affine.of(start) + j), b.load(shared, row(Affine.of(start) + j))),
            )

        b.loop(0, 3, sweep)
        each(b, 2, copy)
        return [out]

    module = check(body, GRID, np.array(3, np.int32), compiles=True)
    assert [module.functions[number].programs for number, _ in module.steps][:7] == [1, 1, 6, 1, 6, 1, 6]


def test_programs_reuse_scratch_when_there_are_many(check):
    def body(b, x):
        out = Buffer("out", (1030,), FLOAT32)

        def point(i):
            scratch = b.allocate("scratch", (2,), FLOAT32)
            slot = Window((), (Affine.of(b.apply("rem", i, 2)),))
            b.store(scratch, slot, b.apply("add", b.load(scratch, slot), b.load(x)))
            b.store(out, Window((), (Affine.of(i),)), b.load(scratch, Window((), (Affine.of(1),))))

        each(b, 1030, point)
        return [out]

    assert check(body, np.array(2, np.float32)).functions[0].programs < 1030


@pytest.mark.parametrize(("read", "write"), [(0, 0), (0, 1), (1, 0)])
def test_a_barrier_parts_accesses_that_may_meet(check, read, write):
    def body(b, x):
        b.loop(0, 5, lambda i: b.store(x, row(Affine.of(i) + write), b.load(x, row(Affine.of(i) + read))))
        return [x]

    assert barriers(check(body, GRID)) == 1


def test_disjoint_stores_need_no_barrier(check):
    def body(b, x):
        out = Buffer("out", (6, 10), FLOAT32)

        def band(i):
            b.loop(0, 3, lambda j: b.store(out, row(Affine.of(i) * 3 + j), b.load(x, row(j))))

        b.loop(0, 2, band)
        return [out]

    assert barriers(check(body, GRID)) == 0


def test_a_loop_that_stores_twice_to_one_place_waits(check):
    def body(b, x):
        out = Buffer("out", (1, 10), FLOAT32)
        b.loop(0, 6, lambda i: b.store(out, row(0), b.load(x, row(i))))
        return [out]

    assert barriers(check(body, GRID)) == 1


@pytest.mark.parametrize("wild", [2**59, -(2**59), 2**32, -1, 1])  # The IR allows a guard no more than 2**62.
def test_a_wild_index_never_wraps_into_range(check, wild):
    def body(b, x, at):
        index = Affine.of(b.load(at)) * 4
        columns = index + lane(0)
        along = Window((10,), (Affine(), columns), (columns, 9 - columns))
        return [b.load(x, Window((10,), (index, lane(0)), (index, 5 - index))), b.load(x, along)]

    check(body, GRID, np.array(wild, np.int64))


@pytest.mark.parametrize(("rows", "wide"), [(2**20, False), (2**22, True)])
def test_offsets_have_64_bits_only_for_huge_operands(kernel_of, rows, wide):
    def body(b, x):
        out = Buffer("out", x.shape, x.dtype)
        each(b, rows, lambda i: b.store(out, row(i, 1024), b.load(x, row(i, 1024))))
        return [out]

    (function,) = lower(kernel_of(body, [np.broadcast_to(np.int8(0), (rows, 1024))]), 90).functions
    assert ("int64" in function.source) == wide


@pytest.mark.parametrize("transposed", [False, True])
def test_descriptors_clip_at_the_edges(check, transposed):
    def body(b, x, y):
        out = Buffer("out", (2, 40, 24), FLOAT32)

        def block(head, i):
            rows = Affine.of(i) * 16 + lane(0)
            lhs = b.load(x, Window((16, 24), (Affine.of(head), rows, lane(1)), (39 - rows,)))
            rhs = b.load(y, Window((24, 24), (lane(1), lane(0)) if transposed else (lane(0), lane(1))))
            b.store(out, Window((16, 24), (Affine.of(head), rows, lane(1)), (39 - rows,)), b.dot(lhs, rhs, FLOAT32))

        each(b, 2, lambda head: each(b, 3, lambda i: block(head, i)))
        return [out]

    rng = np.random.default_rng(0)
    x, y = (rng.integers(-4, 5, shape).astype(ml_dtypes.bfloat16) for shape in [(2, 40, 24), (24, 24)])
    (function,) = check(body, x, y, compiles=True).functions
    assert [spelling.startswith("tensordesc") for spelling in function.signature] == [True] * 3


@pytest.mark.parametrize("block", [1, -1, 2, 2**28, -(2**31)])
def test_descriptors_skip_a_block_whose_index_is_out_of_range(check, block):
    def body(b, x, out, at):
        at = Affine.of(b.load(at))
        rows = at * 32 + lane(0)
        clipped = b.load(x, Window((32, 32), (rows, lane(1)), (rows, 63 - rows)))
        checked = Window((32, 32), (rows, lane(1)), (at, 1 - at))
        b.store(out, checked, b.dot(clipped, clipped, FLOAT32))
        return [out, b.apply("abs", b.load(x, checked)), clipped]  # A tile that is only copied takes no descriptor.

    x = np.random.default_rng(0).integers(-4, 5, (2, 64, 32)).astype(np.float32)
    (function,) = check(body, *x, np.array(block, np.int32), compiles=block == 1).functions
    assert function.source.count("tl.load") == 1 and "tl.store" not in function.source


def test_a_place_stored_twice_keeps_its_order_by_avoiding_the_copy_engine(check):
    def body(b, x):
        out = Buffer("out", x.shape, FLOAT32)

        def step(i):
            turned = b.reindex(b.load(x), Window(x.shape, (31 - lane(0), lane(1))))  # Brings barriers of its own.
            b.store(out, None, b.dot(turned, b.load(x), FLOAT32, b.convert(i, FLOAT32)))

        b.loop(0, 2, step)
        return [out]

    (function,) = check(body, np.eye(32, dtype=np.float32)).functions
    assert sum(spelling.startswith("tensordesc") for spelling in function.signature) == 1


def test_loops_nested_too_deep_are_refused(kernel_of):
    def body(b, x, depth=21):
        b.loop(0, 2, lambda _: body(b, x, depth - 1) and None) if depth else b.store(x, None, b.load(x))
        return [x]

    with pytest.raises(LimitError, match="nest more than 20 deep"):
        lower(kernel_of(body, [GRID]), 90)


def test_prints_read_as_the_interpreters_do(check, capsys):
    def body(b, x):
        text = ('"%s" {x}\\', b.load(x, row(1, 3)), " ", b.constant(-2, dtypes.INT8), b.constant(True, dtypes.BOOL))
        b.loop(0, 2, lambda i: b.emit(ops.Print((*text, i))))
        return []

    check(body, GRID, compiles=True)
    lines = capsys.readouterr().out.splitlines()
    runs = len(lines) // 2  # In both interpreters, and as PTX or on a GPU or both.
    assert runs in (3, 4) and lines == [f'"%s" {{x}}\\[10.0 11.0 12.0] -2True{i}' for i in range(2)] * runs


def test_a_program_that_fails_while_it_holds_a_lock_does_not_hang_the_others(kernel_of):
    def body(b, lock, x):
        word, (free, held) = Window((), (Affine(),)), (b.constant(n, INT32) for n in (0, 1))

        def program(i):
            b.loop_while(
                b.constant(True, dtypes.BOOL), lambda: [b.apply("ne", b.atomic("cas", lock, word, held, free), 0)]
            )
            b.emit(ops.Assert(b.apply("ne", i, 1), None, "Unlucky.", kind="check"))
            b.store(x, row(i), b.constant(0, FLOAT32))
            b.atomic("xchg", lock, word, free)

        each(b, 4, program)
        return [lock, x]

    inputs = [np.zeros(1, np.int32), GRID]
    kernel = kernel_of(body, inputs)
    assert cuda.compile_kernel(kernel, 80, checks=True).source.count("exit;") == 2
    with pytest.raises(KernelError, match="Unlucky"):
        cuda.simulate(kernel, checks=True)(inputs)


def test_a_failed_check_reports_its_first_lane(kernel_of):
    def body(b, x, at):
        at = b.load(at)
        fine = b.apply("lt", at, 6)
        b.emit(ops.Assert(fine, None, "Out of range.", ("the index is ", at), "Mend it.", loc=Location("k.py", 7)))
        return [b.load(x, Window((3,), (Affine.of(at), Affine()), mask=fine))]

    inputs = [GRID, np.array([1, 2**30, 77], np.int32)]
    kernel = kernel_of(body, inputs)
    messages = []
    for run in cuda.simulate(kernel, checks=True), lambda inputs: interpret(kernel, inputs):
        with pytest.raises(BoundsError) as caught:
            run(inputs)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert cuda.simulate(kernel)(inputs)[0].tolist() == [10, 0, 0]
    assert "exit;" in cuda.compile_kernel(kernel, 80, checks=True).source


def test_names_stay_text(check):
    def body(b, x):
        out = Buffer('tl"\nimport os # é', (6, 10), FLOAT32)
        with b.at(Location("a\nraise SystemExit\n.py", 1)):
            b.store(out, None, b.load(x))
        return [out]

    check(body, GRID)


def test_too_large_a_tile_is_refused(kernel_of):
    kernel = kernel_of(lambda b: [b.index(lane(0), (2**21,), INT32)], [])
    with pytest.raises(LimitError, match="too large for one GPU program"):
        lower(kernel, 90)


def test_simulating_and_compiling_share_a_process(kernel_of):
    kernel = kernel_of(lambda b, x: [b.apply("mul", b.load(x), 3.25)], [GRID])
    run = cuda.simulate(kernel)
    with ThreadPoolExecutor(2) as pool:
        results = pool.submit(lambda: [run([GRID])[0] for _ in range(50)])
        compiled = pool.submit(cuda.compile_kernel, kernel, 86)
    assert b"\x7fELF" in compiled.result().payload
    np.testing.assert_array_equal(results.result(), [GRID * 3.25] * 50)
