"""An operand that is read often is packed as the tensor cores want it, where that is sound and pays."""

import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from backends.cuda.compiled import run_compiled
from rig import launcher

import tilax as pl
from tilax.backends.cuda import repacking
from tilax.backends.cuda.backend import build
from tilax.backends.cuda.lower import lower
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Order, Window, dtypes, lane, ops, traverse, verify
from tilax.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT32, UINT8
from tilax.launch.primitive import trace_kernels

FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
SIDE = 64


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(repacking, "_LEAST_LOADED", 0)


def product(dtype=INT8, *, programs=8, depth=2 * SIDE, read=None, use=None, precision="default"):
    """Each program multiplies its own rows of `x` by all of `y`, whose contracted axis comes first.

    `read(b, y, window)` loads a tile of `y`, and `use(b, tile, out)` does something else with it.
    """
    total = FLOAT32 if dtypes.is_float(dtype) else INT32
    x, y = Buffer("x", (programs * SIDE, depth), dtype), Buffer("y", (depth, SIDE), dtype)
    out, spare = Buffer("out", (programs * SIDE, SIDE), total), Buffer("spare", (SIDE, SIDE), dtype)
    b, tile = Builder(), (SIDE, SIDE)

    def program(i):
        rows = lane(0) + Affine.of(i) * SIDE

        def step(k, acc):
            inner = [lane(axis) + Affine.of(k) * SIDE for axis in (0, 1)]
            edges = [(depth - 1 - position,) if depth % SIDE else () for position in inner]
            lhs = b.load(x, Window(tile, (rows, inner[1]), edges[1]))
            rhs = (read or Builder.load)(b, y, Window(tile, (inner[0], lane(1)), edges[0]))
            if use:
                use(b, rhs, spare)
            return [b.dot(lhs, rhs, total, acc, precision)]

        (result,) = b.loop(0, -(-depth // SIDE), step, [b.full(tile, 0, total)])
        b.store(out, Window(tile, (rows, lane(1))), result)

    b.loop(0, programs, program, order=Order.PARALLEL)
    written = dict.fromkeys(op.buffer for op in traverse.walk(b.ops[0]) if isinstance(op, ops.Store))
    kernel = Kernel("product", (x, y), tuple(written), Block(ops=tuple(b.ops)))
    verify(kernel)
    return kernel


def copied(kernel, capability=90):
    return [(copy.source.name, copy.axis) for copy in repacking.choose_copies(kernel, capability)]


@pytest.mark.parametrize("dtype", [INT8, FLOAT32, FLOAT8])
def test_an_operand_that_is_read_eight_times_is_transposed(any_size, dtype):
    assert copied(product(dtype)) == [("y", 0)]


def overwritten(b, y, window):
    b.store(y, window, b.constant(1, y.dtype))
    return b.load(y, window)


def shifted(b, y, window):
    position = window.index[0] + 1
    return b.load(y, Window(window.shape, (position, lane(1)), (y.shape[0] - 1 - position,)))


def carried(b, tile, spare):
    (result,) = b.loop(0, 2, lambda _, c: [tile], [b.load(spare)])
    b.store(spare, None, result)


LEFT_ALONE = {
    "written": {"read": overwritten},
    "volatile": {"read": lambda b, y, window: b.load(y, window, volatile=True)},
    "also stored": {"dtype": FLOAT32, "use": lambda b, tile, spare: b.store(spare, None, tile)},
    "also yielded": {"dtype": FLOAT32, "use": carried},
    "also transposed and stored": {
        "dtype": FLOAT32,
        "use": lambda b, tile, spare: b.store(spare, None, b.transpose(tile, (1, 0))),
    },
    "also an accumulator": {
        "dtype": FLOAT32,
        "use": lambda b, tile, spare: b.store(spare, None, b.dot(tile, tile, FLOAT32, tile)),
    },
    "also in a precise dot": {
        "dtype": FLOAT32,
        "use": lambda b, tile, spare: b.store(spare, None, b.dot(tile, tile, FLOAT32, precision="highest")),
    },
    "also in a dot off the tensor cores": {
        "dtype": FLOAT32,
        "use": lambda b, tile, spare: b.store(spare, None, b.dot(b.full((1, SIDE), 1, FLOAT32), tile, FLOAT32)),
    },
    "highest precision": {"dtype": FLOAT32, "precision": "highest"},
    "bfloat16": {"dtype": BFLOAT16},
    "unsigned bytes": {"dtype": UINT8},
    "read seven times": {"programs": 7},
    "rows of the copy are unaligned": {"depth": SIDE + 8},
    "tiles of the copy are unaligned": {"read": shifted},
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_just_beyond_each_condition_nothing_is_copied(any_size, name):
    assert not copied(product(**LEFT_ALONE[name]))


def test_a_copy_must_repay_its_launch_and_fit_the_budget(monkeypatch):
    enough = repacking._LEAST_LOADED // (2 * SIDE * SIDE)
    assert copied(product(programs=enough)) and not copied(product(programs=enough - 1))
    monkeypatch.setattr(repacking, "_MOST_BYTES", 2 * SIDE * SIDE - 1)
    assert not copied(product(programs=enough))


def test_what_is_packed_depends_on_the_gpu(any_size):
    assert copied(product(INT8), 80) and not copied(product(INT8), 100)
    assert copied(product(FLOAT32), 100) and not copied(product(FLOAT8), 80)


def test_the_log_keeps_the_start_of_the_workspace(any_size):
    module = lower(product(use=lambda b, *_: b.emit(ops.Print(("step",)))), 90)
    assert module.log and len(module.functions) == 1


def test_a_load_between_parallel_loops_leaves_both_parallel(any_size):
    y, out = Buffer("y", (SIDE, SIDE), INT8), Buffer("out", (8, 3, SIDE, SIDE), INT32)
    b = Builder()

    def outer(i):
        tile = b.load(y)

        def inner(j):
            window = Window(tile.shape, (Affine.of(i), Affine.of(j), lane(0), lane(1)))
            b.store(out, window, b.dot(b.full(tile.shape, 1, INT8), tile, INT32))

        b.loop(0, 3, inner, order=Order.PARALLEL)

    b.loop(0, 8, outer, order=Order.PARALLEL)
    module = lower(Kernel("nest", (y,), (out,), Block(ops=tuple(b.ops))), 90)
    assert [function.programs for function in module.functions] == [1, 24]


@pytest.mark.parametrize(("dtype", "capability"), [(INT8, 80), (INT8, 90), (FLOAT8, 90)])
def test_a_ragged_copy_gives_the_same_product(any_size, monkeypatch, dtype, capability):
    monkeypatch.setattr(repacking, "_LEAST_READS", 0)
    monkeypatch.setattr(repacking, "_TILE_ROW", 32)
    kernel = product(dtype, programs=2, depth=SIDE + 16)
    inputs = [np.random.default_rng(0).integers(-4, 5, x.shape).astype(dtype) for x in kernel.inputs]
    got, (_, main) = run_compiled(kernel, inputs, capability)
    np.testing.assert_array_equal(got, interpret(kernel, inputs))
    assert "prmt" not in main


def matmul(x, y, spec, block):
    """`spec` names the axes of both operands, among b, m, k and n."""
    left, right = spec.split(",")
    sizes = {"b": 1} | dict(zip(left + right, x.shape + y.shape, strict=True))
    total = jnp.int32 if x.dtype == jnp.int8 else jnp.float32

    def blocks(axes):
        shape = [None if axis == "b" else sizes[axis] if axis == "k" else block for axis in axes]
        return pl.BlockSpec(shape, lambda b, m, n: [{"b": b, "m": m, "n": n, "k": 0}[axis] for axis in axes])

    def kernel(x_ref, y_ref, out_ref):
        out_ref[...] = jnp.einsum(f"{spec.replace('b', '')}->mn", x_ref[...], y_ref[...], preferred_element_type=total)

    out = jax.ShapeDtypeStruct([sizes[axis] for axis in "bmn"], total)
    grid = sizes["b"], pl.cdiv(sizes["m"], block), pl.cdiv(sizes["n"], block)
    return pl.pallas_call(kernel, out, grid=grid, in_specs=[blocks(left), blocks(right)], out_specs=blocks("bmn"))(x, y)


@pytest.mark.parametrize(
    ("spec", "capability"),
    [
        ("bkm,kn", 90),
        pytest.param("mk,nbk", 90, marks=pytest.mark.slow),
        pytest.param("mk,kbn", 80, marks=pytest.mark.slow),
    ],
)
def test_copies_of_two_sizes_are_rounded_and_do_not_overlap(any_size, monkeypatch, spec, capability):
    monkeypatch.setattr(repacking, "_LEAST_READS", 0)
    sizes, rng = {"b": 2, "m": 72, "k": 36, "n": 100}, np.random.default_rng(0)
    x, y = (rng.integers(-4, 5, [sizes[axis] for axis in axes]).astype(np.float32) for axes in spec.split(","))
    inputs = [x * np.float32(1 - 2**-14), y * np.float32(1 - 2**-14)]  # These round up to the integers.
    (kernel,) = trace_kernels(lambda x, y: matmul(x, y, spec, SIDE), *inputs)
    built = build(kernel, capability)
    assert [".tf32.f32 %" in binary.ptx for binary in built.binaries] == [True, True, False]
    (got,) = launcher.run(built.tiling.kernel, built.module, built.binaries, inputs)
    np.testing.assert_array_equal(got, np.einsum(f"{spec}->bmn", x, y))


SPECS = ["mk,kn", "mk,nk", "km,kn", "km,nk"]
QUICK = {("float32", "mk,kn"), ("int8", "km,kn")}


@pytest.mark.parametrize(
    ("dtype", "spec"),
    [
        pytest.param(dtype, spec, marks=() if (dtype, spec) in QUICK else pytest.mark.slow)
        for dtype in ("float32", "int8")
        for spec in SPECS
    ],
)
def test_the_main_loop_only_copies_and_multiplies(dtype, spec):
    operand = jax.ShapeDtypeStruct((2048, 2048), dtype)
    (kernel,) = trace_kernels(lambda x, y: matmul(x, y, spec, 512), operand, operand)
    built = build(kernel, 90)
    ptx = built.binaries[-1].ptx
    loop = ptx[ptx.index("Inner Loop Header") : ptx.rindex("wgmma.mma_async")]
    assert "mbarrier.try_wait" in loop and not built.spilled_bytes
    assert not re.search(r"ld\.shared|st\.shared|ldmatrix|stmatrix|ld\.global|cvt\.rna?\.tf32", loop)
