"""Forms that Triton's compiler misjudges, run as PTX. Its interpreter gets all of them right."""

import re

import numpy as np
import pytest
from rig import launcher

from tilax.backends.cuda.assemble import assemble
from tilax.backends.cuda.lower import lower
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Buffer, Window, lane
from tilax.ir.dtypes import BOOL, FLOAT32, INT32, INT64

INT8, UINT8 = np.dtype("int8"), np.dtype("uint8")
TABLE = np.arange(4096, dtype=np.int32) * 3 + 1


@pytest.fixture
def check_ptx(kernel_of):
    """Hold the machine code to the interpreter, and return its PTX."""

    def check(body, *inputs, capability=90, stages=2):
        kernel = kernel_of(body, inputs)
        module = lower(kernel, capability)
        binaries = [assemble(function, capability, 4, stages) for function in module.functions]
        results = zip(launcher.run(kernel, module, binaries, inputs), interpret(kernel, inputs), strict=True)
        for n, (got, want) in enumerate(results):
            np.testing.assert_array_equal(got, want, err_msg=f"output {n}")
        return "".join(binary.ptx for binary in binaries)

    return check


def iota(b, n=1024, start=0, dtype=INT32):
    return b.index(lane(0) + start, (n,), dtype)


def gather(b, table, index):
    return b.load(table, Window(index.shape, (Affine.of(index),)))


def as_rows(b, starts, width=16):
    """`starts[:, None] + arange(width)`."""
    column = b.reshape(starts, (*starts.shape, 1))
    return b.apply("add", column, b.index(lane(1), (1, width), starts.dtype))


def uses(b, table, index):
    """What Triton shortens if it takes `index` for aligned runs: a comparison, and a load."""
    return [b.convert(b.apply("lt", index, 32), INT32), gather(b, table, index)]


@pytest.mark.parametrize("dtype", [INT32, INT64])
@pytest.mark.parametrize("function", ["div", "rem"])
def test_division_of_a_run_that_starts_below_zero(check_ptx, function, dtype):
    def body(b, table):
        x = iota(b, start=-64, dtype=dtype)
        results = [b.apply(function, x, divisor) for divisor in (32, -8)]
        return [*results, *uses(b, table, b.apply("add", results[0], 32))]

    check_ptx(body, TABLE)


def test_division_of_a_run_that_a_loop_carries_below_zero(check_ptx):
    def body(b):
        out = Buffer("out", (3, 1024), INT32)

        def step(n, x):
            b.store(out, Window((1024,), (Affine.of(n), lane(0))), b.apply("div", x, 256))
            return [b.apply("sub", x, 512)]

        b.loop(0, 3, step, [iota(b)])
        return [out]

    check_ptx(body)


@pytest.mark.parametrize("narrow", [INT8, UINT8])
def test_a_run_that_wraps_in_a_narrow_type(check_ptx, narrow):
    def body(b):
        x = b.convert(b.bitcast(b.convert(iota(b), narrow), INT8), INT32)
        return [b.reduce("add", b.convert(b.apply("lt", x, 0), INT32), [0])]

    check_ptx(body)


# Triton takes each of these for multiples of 16, as the first of a run is.
BROKEN_RUNS = {
    "sum of runs": lambda b, i, x: b.apply("add", i, i),
    "run and multiples": lambda b, i, x: b.apply("add", i, b.apply("mul", x, 16)),
    "index of both": lambda b, i, x: b.index(lane(0) + Affine.of(x) * 16, i.shape, INT32),
    "falling run": lambda b, i, x: b.apply("sub", 64, i),
    "choice of runs": lambda b, i, x: b.select(b.apply("eq", x, 1), i, b.apply("add", i, 64)),
    "shifted run": lambda b, i, x: b.apply("shl", i, b.apply("and", x, 1)),
    "second remainder": lambda b, i, x: b.apply("rem", b.apply("rem", i, 32), 16),
    "scaled": lambda b, i, x: b.apply("mul", b.apply("add", i, i), 3),
    "carried": lambda b, i, x: b.loop(0, 3, lambda _, y: [b.apply("mul", y, 3)], [b.apply("add", i, i)])[0],
}


@pytest.mark.parametrize("use", [0, 1])
@pytest.mark.parametrize("name", BROKEN_RUNS)
def test_a_broken_run_is_not_aligned(check_ptx, name, use):
    def body(b, table, x):
        return [uses(b, table, as_rows(b, BROKEN_RUNS[name](b, iota(b, 64), b.load(x))))[use]]

    check_ptx(body, TABLE, np.arange(64, dtype=np.int32) % 3)


def test_inactive_lanes_of_a_repeated_element_keep_their_own_values(check_ptx):
    def body(b, table):
        window = Window((64, 16), (lane(0),), (31 - lane(0),))
        return [b.apply("mul", b.load(table, window, b.index(lane(1), (1, 16), INT32)), 3)]

    check_ptx(body, TABLE)


def test_a_load_under_a_condition_is_not_repeated_after_a_store(check_ptx):
    def body(b, table):
        out = Buffer("out", (1024,), INT32)
        b.store(out, None, iota(b))
        wanted = b.apply("lt", 0, b.load(table, Window((), (Affine(),))))
        old, nothing = b.load(out, Window((1024,), (lane(0),), mask=wanted)), b.full((1024,), -1, INT32)
        b.store(out, None, b.full((1024,), 7, INT32))
        return [out, *b.branch(wanted, lambda: [old], lambda: [nothing])]

    check_ptx(body, TABLE)


def storing_in_one_arm(dtype, is_first):
    """A loop carries a column. One arm of a branch yields it, and the other stores it and computes with it."""

    def body(b, x, flags):
        stored, beside, chosen = (Buffer(name, (8, 1), dtype) for name in ("stored", "beside", "chosen"))
        rows = b.load(x)
        peak = b.convert(b.reduce("max", rows, (1,)), dtype)

        def merged(x, y):
            return b.select(b.apply("lt", b.convert(x, FLOAT32), b.convert(peak, FLOAT32)), x, y)

        def step(n, column):
            def store():
                b.store(stored, None, column)
                b.store(beside, None, peak)
                return [merged(column, peak)]

            arms = [lambda: [column], store]
            wanted = b.apply("lt", 0, b.load(flags, Window((), (Affine.of(n),))))
            (result,) = b.branch(wanted, *(arms if is_first else arms[::-1]))
            b.store(chosen, None, result)
            return [merged(merged(column, result), b.convert(b.reduce("min", rows, (1,)), dtype))]

        b.loop(0, flags.size, step, [peak])
        return [stored, beside, chosen]

    return body


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int64", "bfloat16", "float8_e4m3fn", "int8", "bool"])
def test_a_tile_that_one_arm_stores_and_the_other_yields(check_ptx, dtype, is_first):
    rows, flags = np.arange(128, dtype=np.float32).reshape(8, 16) % 7, np.array([1, 0, 0, 1, 0], np.int32)
    check_ptx(storing_in_one_arm(np.dtype(dtype), is_first), rows, flags)


@pytest.mark.parametrize(("yielded", "moves"), [("nothing", 0), ("the value", 1), ("the index", 2)])
def test_what_a_store_in_a_branch_has_hidden(kernel_of, yielded, moves):
    def body(b, table):
        out, gathered = (Buffer(name, table.shape, INT32) for name in ("out", "gathered"))
        value, index = b.load(table), b.apply("and", b.load(table), 4095)
        results = {"nothing": [], "the value": [value], "the index": [index]}[yielded]

        def store():
            b.store(out, None, value)
            b.store(gathered, None, gather(b, table, index))
            return [b.apply("mul", x, x) for x in results]

        wanted = b.apply("lt", 0, b.load(table, Window((), (Affine(),))))
        return [out, gathered, *b.branch(wanted, store, lambda: results)]

    assert lower(kernel_of(body, [TABLE]), 90).functions[0].source.count("mov.b32") == moves


@pytest.mark.parametrize(("inner", "outer"), [("max", "add"), ("min", "max"), ("max", "max"), ("mul", "sub")])
def test_a_loop_that_combines_reductions_in_another_way(check_ptx, inner, outer):
    def body(b, x):
        def step(n, total, history):
            rows = b.load(x, Window((32, 128), (Affine.of(n), lane(0), lane(1))))
            return b.apply(outer, total, b.reshape(b.reduce(inner, rows, [1]), (32,))), b.apply("add", history, total)

        return b.loop(0, 3, step, [b.full((32,), 0, FLOAT32)] * 2)

    check_ptx(body, np.random.default_rng(0).choice(np.float32([-1, 1]), (3, 32, 128)))


@pytest.mark.parametrize("shape", [(), (48,)])
@pytest.mark.parametrize("loop", ["for", "while"])
def test_carried_values_that_start_equal_and_take_each_others_places(check_ptx, loop, shape):
    def body(b):
        def step(oldest, older, last):
            return older, last, b.apply("add", oldest, last)

        def until_large(*state):
            largest = b.reshape(b.reduce("max", state[-1], [0]), ()) if shape else state[-1]
            return b.apply("lt", largest, 50), *step(*state)

        inits = [b.full(shape, 1, INT32)] * 3
        if loop == "for":
            return b.loop(0, 10, lambda _, *state: step(*state), inits)
        return b.loop_while(b.constant(True, BOOL), until_large, inits)

    check_ptx(body)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("guarded", [False, True])
def test_a_pipelined_loop_reads_what_its_last_step_wrote(check_ptx, capability, guarded):
    half = np.dtype(np.float16)

    def page(n):
        return Window((64, 64), (Affine.of(n), lane(0), lane(1)))

    def body(b, x):
        out = Buffer("out", (6, 64, 64), half)
        weights = b.load(x)
        b.store(out, page(0), weights)

        def step(n):
            product = b.convert(b.dot(b.load(out, page(n)), weights, FLOAT32), half)
            if guarded:
                always = b.apply("ne", b.load(x, Window((), (Affine.of(n), Affine()))), 5)
                b.branch(always, lambda: b.store(out, page(Affine.of(n) + 1), product))
            else:
                b.store(out, page(Affine.of(n) + 1), product)

        b.loop(0, 5, step)
        return [out]

    check_ptx(body, np.roll(np.eye(64, dtype=half), 1, 0), capability=capability, stages=3)


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma.sync"), (90, "wgmma.mma_async")])
def test_a_dot_of_bytes_wraps(check_ptx, capability, instruction):
    def body(b, x):
        return [b.dot(b.load(x), b.load(x), INT32, b.constant(2**31 - 1, INT32))]

    x = np.random.default_rng(0).integers(-128, 128, (64, 64), INT8)
    assert instruction in check_ptx(body, x, capability=capability)


def test_padding_may_shift_too_far_and_divide_by_zero(check_ptx):
    def body(b, x):
        out = Buffer("out", (512, 4), INT32)
        b.store(out, None, b.full((512, 4), 0, INT32))
        values = b.load(x, Window((512, 3), (lane(0) * 4 + lane(1),)))
        bits = b.apply("shl", b.constant(1, INT32), b.index(lane(1) * 15, (1, 3), INT32))
        shares = b.apply("div", values, b.index(3 - lane(1), (1, 3), INT32))
        chosen = b.apply("ne", b.apply("and", shares, bits), 0)
        b.store(out, Window((512, 3), (lane(0), lane(1)), mask=chosen), values)
        return [out]

    # Otherwise LLVM finds the padding's mask undefined, and leaves the store's predicate unset.
    ptx = check_ptx(body, TABLE)
    tested = re.findall(r"@(%p\d+) st", ptx)
    assert tested and all(re.search(rf"[a-z0-9]\s+{name},", ptx) for name in tested)


# Just inside each condition of the hiding.
PLAIN_INDICES = {
    "quotient": lambda b, i: as_rows(b, b.apply("mul", b.apply("div", i, 4), 16)),
    "remainder": lambda b, i: b.reshape(b.apply("rem", i, 128), (1, 1024)),
    "both": lambda b, i: b.apply("add", b.apply("mul", b.apply("div", i, 8), 16), b.apply("rem", i, 8)),
    "digit": lambda b, i: as_rows(b, b.apply("mul", b.apply("rem", b.apply("div", i, 4), 8), 16)),
    "negative divisor": lambda b, i: as_rows(b, b.apply("mul", b.apply("div", i, -8), -16)),
}


@pytest.mark.parametrize("name", PLAIN_INDICES)
def test_plain_index_arithmetic_still_gives_wide_loads(check_ptx, name):
    ptx = check_ptx(lambda b, table: [gather(b, table, PLAIN_INDICES[name](b, iota(b)))], np.tile(TABLE, 2))
    assert "ld.global.v4" in ptx and "ld.global.b32" not in ptx
