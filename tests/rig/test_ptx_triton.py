"""Hand-written Triton kernels give NumPy's results in the emulator. Tilax's compiler takes no part."""

import re
import struct

import ml_dtypes
import numpy as np
import pytest

from rig import ptx
from rig.handwritten import memory_of
from rig.launcher import descriptor_arguments

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

slow = pytest.mark.slow
DTYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp32": np.float32, "fp64": np.float64}
DTYPES |= {"fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2, "i8": np.int8, "i32": np.int32}
SPELLINGS = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Compile a kernel and run it in place. An argument is an array, or an array and the box of its descriptor."""
    cache = str(tmp_path_factory.mktemp("triton"))

    def run(kernel, programs, *given, capability=90, edit=str, **constants):
        arrays, boxes = zip(*(x if isinstance(x, tuple) else (x, None) for x in given), strict=True)
        types = [
            f"tensordesc<{SPELLINGS[x.dtype]}{list(box)}>" if box else f"*{SPELLINGS[x.dtype]}"
            for x, box in zip(arrays, boxes, strict=True)
        ]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {(n,): [["tt.divisibility", 16]] for n, box in enumerate(boxes) if not box}
        with triton.knobs.cache.scope():
            triton.knobs.cache.dir = cache
            source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 4, "num_stages": 3})
        arguments, layouts = [], iter(compiled.metadata.tensordesc_meta or ())
        for x, box in zip(arrays, boxes, strict=True):
            if box:
                layout = next(layouts)
                box, swizzle = layout["block_size"], layout["swizzle"]
                arguments += descriptor_arguments(x.ctypes.data, x.itemsize, x.shape, box, swizzle)
            else:
                arguments.append(struct.pack("<Q", x.ctypes.data))
        (entry,) = ptx.Module(edit(compiled.asm["ptx"])).entries.values()
        shape = (programs, 1, 1), (128, 1, 1), compiled.metadata.shared
        ptx.launch(entry, memory_of(arrays), [*arguments, bytes(8), bytes(8)], *shape)
        return compiled.asm["ptx"]

    return run


def small_integers(shape, dtype, seed=0):
    """Every format holds these, and their sums of products, exactly."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@triton.jit
def matmul(x, y, out, K: tl.constexpr, STEP: tl.constexpr):
    rows, columns, inner = 64 * tl.program_id(0) + tl.arange(0, 64), tl.arange(0, 32), tl.arange(0, STEP)
    total = tl.zeros((64, 32), out.dtype.element_ty)
    for k in range(0, K, STEP):
        a = tl.load(x + rows[:, None] * K + (k + inner)[None, :])
        b = tl.load(y + (k + inner)[:, None] * 32 + columns[None, :])
        total = tl.dot(a, b, total, out_dtype=total.dtype)
    tl.store(out + rows[:, None] * 32 + columns[None, :], total)


def run_matmul(run, operands, result, capability, **options):
    x, y = small_integers((128, 160), DTYPES[operands]), small_integers((160, 32), DTYPES[operands], 1)
    out = np.zeros((128, 32), DTYPES[result])
    text = run(matmul, 2, x, y, out, capability=capability, K=160, STEP=32, **options)
    np.testing.assert_array_equal(out, x.astype(float) @ y.astype(float))
    return text


@pytest.mark.parametrize(
    ("operands", "result", "capability", "instruction"),
    [
        ("fp16", "fp32", 80, r"\smma.*f16"),
        ("bf16", "fp32", 90, "wgmma.*bf16"),
        pytest.param("bf16", "fp32", 80, r"\smma.*bf16", marks=slow),
        pytest.param("fp16", "fp16", 80, r"\smma.*f16.f16.f16.f16", marks=slow),
        pytest.param("fp16", "fp16", 90, "wgmma.*f16.f16.f16", marks=slow),
        pytest.param("fp32", "fp32", 90, "wgmma.*tf32", marks=slow),
        pytest.param("fp64", "fp64", 80, r"\smma.*f64", marks=slow),
        pytest.param("fp64", "fp64", 90, r"\smma.*f64", marks=slow),
        pytest.param("i8", "i32", 80, r"\smma.*s8", marks=slow),
        pytest.param("i8", "i32", 90, "wgmma.*s8", marks=slow),
        pytest.param("fp8e4nv", "fp32", 89, r"\smma.*e4m3", marks=slow),
        pytest.param("fp8e5", "fp32", 90, "wgmma.*e5m2", marks=slow),
    ],
)
def test_matmul(run, operands, result, capability, instruction):
    assert re.search(instruction, run_matmul(run, operands, result, capability))


@pytest.mark.parametrize(
    ("deleted", "error", "message"),
    [(r"bar\.sync.*", ptx.Fault, "race"), (r"cp\.async\.wait_group.*", (ptx.Fault, AssertionError), "race|nan")],
)
def test_a_matmul_fails_without_its_waits(run, deleted, error, message):
    with pytest.raises(error, match=message):
        run_matmul(run, "fp16", "fp32", 80, edit=lambda text: re.sub(deleted, "", text))


@triton.jit
def narrow_product(x, y, out):
    rows, columns = tl.arange(0, 64), tl.arange(0, 8)
    narrow = rows[:, None] * 8 + columns[None, :]
    tl.store(out + narrow, tl.dot(tl.load(x + rows[:, None] * 64 + rows[None, :]), tl.load(y + narrow)))


def test_rows_too_short_to_swizzle(run):
    """Triton 3.9 gives them to `wgmma`, with stray bits in the descriptor. Triton 3.6 uses `mma`."""
    x, y = small_integers((64, 64), np.float16), small_integers((64, 8), np.float16, 1)
    out = np.zeros((64, 8), np.float32)
    assert "n8k16" in run(narrow_product, 1, x, y, out)
    np.testing.assert_array_equal(out, x.astype(float) @ y)


@pytest.mark.parametrize("capability", [80, pytest.param(90, marks=slow)])
def test_tensor_cores_truncate_float32(run, capability):
    x, y = np.full((64, 32), 1 + 2**-10 + 2**-11 + 2**-12, np.float32), np.eye(32, dtype=np.float32)
    out = np.zeros_like(x)
    run(matmul, 1, x, y, out, capability=capability, K=32, STEP=32)
    np.testing.assert_array_equal(out, 1 + 2**-10)


@triton.jit
def two_products(x, y, z, out, N: tl.constexpr):
    """`x.T @ y @ z`. Its dots have a transposed operand in shared memory, and one in registers."""
    row, total = 64 * tl.program_id(0), tl.zeros((64, N), tl.float32)
    for k in range(0, x.shape[0], 32):
        total = tl.dot(x.load([k, row]).T, y.load([k, 0]), total)
    out.store([row, 0], tl.dot(total.to(tl.float16), z.load([0, 0])))


def run_two_products(run, n, **options):
    x, y, z = (small_integers(shape, np.float16, seed) for seed, shape in enumerate([(150, 104), (150, n), (n, n)]))
    out = np.zeros((104, n), np.float32)
    text = run(two_products, 2, (x, (32, 64)), (y, (32, n)), (z, (n, n)), (out, (64, n)), N=n, **options)
    np.testing.assert_array_equal(out, x.T.astype(float) @ y @ z)
    return text


@pytest.mark.parametrize("n", [32, *(pytest.param(n, marks=slow) for n in (16, 64, 128))])
def test_wgmma_on_boxes_that_pass_the_edges_of_their_arrays(run, n):
    text = run_two_products(run, n)
    assert "cp.async.bulk.tensor" in text
    assert re.search(r"wgmma.mma_async.*\}, \{", text)


@pytest.mark.parametrize("deleted", [r"bar\.sync.*", r"wgmma\.wait_group.*", r".*(waitLoop;|try_wait.*)"])
def test_wgmma_fails_without_its_waits(run, deleted):
    with pytest.raises(ptx.Fault, match=r"race|more arrivals"):
        run_two_products(run, 32, edit=lambda text: re.sub(deleted, "", text))


@triton.jit
def rows(x, softmax, sums, counts, N: tl.constexpr):
    column = tl.arange(0, 512)
    at, inside = tl.program_id(0) * N + column, column < N
    row = tl.load(x + at, inside, -float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(softmax + at, weights / tl.sum(weights), inside)
    tl.store(sums + at, tl.cumsum(row), inside)
    tl.atomic_add(counts + row.to(tl.int32) + 3, 1, inside)


def test_softmax_scan_and_histogram(run):
    x = small_integers((70, 300), np.float32)
    softmax, sums, counts = np.zeros_like(x), np.zeros_like(x), np.zeros(7, np.int32)
    run(rows, len(x), x, softmax, sums, counts, N=300)
    np.testing.assert_allclose(softmax, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=2e-6)
    np.testing.assert_array_equal(sums, x.cumsum(1))
    np.testing.assert_array_equal(counts, np.unique(x, return_counts=True)[1])


@triton.jit
def functions(x, out):
    at = tl.arange(0, 128)
    value = tl.load(x + at)
    tl.store(out + at, libdevice.sin(value))
    tl.store(out + 128 + at, libdevice.log(value))
    tl.store(out + 256 + at, libdevice.pow(value, (value * 0 + 0.75).to(value.dtype)))
    tl.store(out + 384 + at, libdevice.tanh(value))
    tl.store(out + 512 + at, libdevice.fmod(value, (value * 0 + 7).to(value.dtype)))
    tl.store(out + 640 + at, libdevice.atan(value))


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=slow), np.float64])
def test_libdevice(run, dtype):
    """The sine of a large number takes a call, local memory, a table and chains of carries."""
    x, out = np.geomspace(1e-6, 1e30, 128).astype(dtype), np.zeros((6, 128), dtype)
    run(functions, 1, x, out)
    x = x.astype(np.float64)
    expected = [np.sin(x), np.log(x), x**0.75, np.tanh(x), np.fmod(x, 7), np.arctan(x)]
    np.testing.assert_allclose(out, expected, rtol=4 * np.finfo(dtype).eps)
