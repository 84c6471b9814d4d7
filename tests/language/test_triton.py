"""Atomics, PTX and the GPU queries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import triton as plgpu
from tilax.launch.primitive import trace_kernels

UPDATES = {
    plgpu.atomic_add: np.add,
    plgpu.atomic_max: np.maximum,
    plgpu.atomic_min: np.minimum,
    plgpu.atomic_and: np.bitwise_and,
    plgpu.atomic_or: np.bitwise_or,
    plgpu.atomic_xor: np.bitwise_xor,
}
NARROW = [pytest.param(name, marks=pytest.mark.slow) for name in ("uint32", "int8", "int16", "float16", "bfloat16")]


@pytest.mark.parametrize("dtype", ["int32", "float32", *NARROW])
def test_repeated_indices_all_count_and_masked_lanes_may_be_out_of_range(backend, dtype):
    updates = list(UPDATES.items())[: 3 if "float" in dtype else None]
    rng = np.random.default_rng(0)
    places = rng.integers(0, 7, (3, 11), np.int32)
    values, start = (rng.integers(-9, 9, shape).astype(jnp.dtype(dtype)) for shape in ((3, 11), (len(updates), 5)))

    def kernel(places_ref, values_ref, _, out_ref):
        for row, (atomic, _) in enumerate(updates):
            atomic(out_ref, (row, places_ref[...]), values_ref[...], mask=places_ref[...] < 5)

    row = pl.BlockSpec((None, 11), lambda i: (i, 0))
    call = pl.pallas_call(
        kernel,
        start,
        grid=3,
        in_specs=[row, row, pl.BlockSpec()],
        input_output_aliases={2: 0},
        compiler_params=plgpu.CompilerParams(),
    )
    expected = start.copy()
    for line, (_, ufunc) in zip(expected, updates, strict=True):
        ufunc.at(line, places[places < 5], values[places < 5])
    np.testing.assert_array_equal(call(places, values, start), expected)


def test_atomics_return_the_old_values(backend):
    def kernel(_, cell_ref, old_ref):
        old_ref[0] = plgpu.atomic_add(cell_ref, (), 10)
        old_ref[1] = plgpu.atomic_xchg(cell_ref, slice(None), 7, mask=jnp.arange(3) != 1)
        plgpu.debug_barrier()
        for n in range(3):
            old_ref[2, n] = plgpu.atomic_cas(cell_ref.at[n], 12, -1)

    cells = np.int32([1, 2, 3])
    final, old = pl.pallas_call(kernel, (cells, np.zeros((3, 3), np.int32)), input_output_aliases={0: 0})(cells)
    assert final.tolist() == [7, -1, 7]
    assert old.tolist() == [[1, 2, 3], [11, 0, 13], [7, 12, 7]]


def test_a_spin_lock_guards_a_plain_update(backend):
    def kernel(_lock, _total, lock_ref, total_ref):
        jax.lax.while_loop(lambda _: plgpu.atomic_cas(lock_ref, 0, 1) == 1, lambda _: 0, 0)
        total_ref[...] += pl.program_id(0)
        plgpu.atomic_xchg(lock_ref, (), 0)

    zero, params = np.int32(0), plgpu.CompilerParams()
    call = pl.pallas_call(kernel, (zero, zero), grid=40, input_output_aliases={0: 0, 1: 1}, compiler_params=params)
    assert tuple(map(int, call(zero, zero))) == (0, 780)


@pytest.mark.parametrize(
    ("dtype", "misuse", "message"),
    [
        (bool, lambda ref: plgpu.atomic_add(ref, (), True), "dtype bool"),
        (np.float32, lambda ref: plgpu.atomic_or(ref, (), 1.0), "works on integers\\."),
        (np.int32, lambda ref: plgpu.atomic_add(ref, (), 1.5), "does not match"),
        (np.int32, lambda ref: plgpu.atomic_add(ref, (), jnp.arange(3)), "does not broadcast"),
        (np.int32, lambda ref: plgpu.atomic_cas(ref, 0, 1), "scalars"),
        (np.int32, lambda ref: plgpu.atomic_add(ref, jnp.arange(5), 1), "out of bounds"),
    ],
)
def test_a_bad_atomic_names_its_line(dtype, misuse, message):
    def kernel(ref):
        misuse(ref)

    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message) as caught:
        pl.pallas_call(kernel, np.zeros(4, dtype))().block_until_ready()
    assert "plgpu.atomic_" in str(caught.value)


def with_ptx(code, x, constraints, results=1):
    def kernel(x_ref, *out_refs):
        values = plgpu.elementwise_inline_asm(
            code, args=[x_ref[...]], constraints=constraints, pack=1, result_shape_dtypes=[x] * results
        )
        for ref, value in zip(out_refs, values, strict=True):
            ref[...] = value

    return pl.pallas_call(kernel, [x] * results)


def test_a_lone_tanh_runs_everywhere(backend):
    x = np.linspace(-3, 3, 12, dtype=np.float32)
    np.testing.assert_allclose(with_ptx("tanh.approx.f32 $0, $1;", x, "=f,f")(x)[0], np.tanh(x), rtol=1e-5)
    np.testing.assert_allclose(plgpu.approx_tanh(x), np.tanh(x), rtol=1e-5)
    with pytest.raises(TypeError, match="int32"):
        plgpu.approx_tanh(jnp.arange(3))


@pytest.mark.parametrize("backend", ["cpu", "interpreter", "triton-interpreter"], indirect=True)
def test_other_ptx_is_refused_off_a_gpu(backend):
    x = np.arange(4, dtype=np.int32)
    with pytest.raises((NotImplementedError, jax.errors.JaxRuntimeError), match="only an NVIDIA GPU"):
        with_ptx("brev.b32 $0, $1;", x, "=r,r")(x)[0].block_until_ready()


def test_ptx_compiles_for_a_gpu():
    pytest.importorskip("triton")
    from tilax.backends import cuda

    x = np.zeros((3, 50), np.int32)
    (kernel,) = trace_kernels(with_ptx("brev.b32 $0, $2;\npopc.b32 $1, $2;", x, "=r,=r,r", 2), x)
    assert "brev.b32" in cuda.compile_kernel(kernel, 80).source


def test_gpu_queries():
    infos = {version.name: plgpu.get_gpu_info_from_version(version) for version in plgpu.GpuVersion}
    assert (infos["A10"].arch_name, infos["GB300"].compute_capability) == ("8.6", 103)
    assert plgpu.is_gpu_device() == (jax.default_backend() == "gpu")
    if not plgpu.is_gpu_device():
        with pytest.raises(NotImplementedError, match="no NVIDIA GPU"):
            plgpu.get_gpu_info()
        device = jax.sharding.AbstractDevice("NVIDIA A100-SXM4-80GB", None, "cuda")
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
            assert plgpu.get_gpu_info() == infos["A100"]


def test_atomics_in_an_edge_block_and_under_vmap_stay_in_their_array(backend):
    def kernel(x_ref, _, total_ref, old_ref):
        old_ref[...] = plgpu.atomic_add(total_ref, ..., x_ref[...])

    x, spec = np.arange(14, dtype=np.float32).reshape(2, 7), pl.BlockSpec((4,), lambda i, _: i)
    specs = {"in_specs": [spec] * 2, "out_specs": [spec] * 2}
    call = pl.pallas_call(kernel, (x[0], x[0]), grid=(2, 3), input_output_aliases={1: 0}, **specs)
    np.testing.assert_array_equal(jax.vmap(call)(x, x), [4 * x, 3 * x])
