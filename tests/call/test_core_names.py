"""The smaller names of the core language, and the limits of a call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl

X = np.float32([1, 2, 3])


def double(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]


def test_estimate_cost():
    def f(x, y, *, scale):
        return jax.jit(jnp.exp)(jnp.einsum("bmk,bkn->bmn", x["x"], y) * scale).sum()

    x, y = jax.ShapeDtypeStruct((2, 3, 5), np.float16), jax.ShapeDtypeStruct((2, 5, 7), np.float16)
    assert pl.estimate_cost(f, {"x": x}, y, scale=2) == pl.CostEstimate(2 * 42 * 5 + 42, 42, 2 * (30 + 70 + 1))


def test_run_state_and_captured_refs_inside_and_outside_a_kernel(backend):
    def update(refs):
        def kernel(out_ref):
            out_ref[...] = pl.run_state(lambda ref: ref.addupdate(X[0].item(), 0))(refs["a"][...])
            refs["b"][...] += 1

        refs["a"][...] = pl.pallas_call(kernel, X, grid=2)()

    result = pl.run_state(update)({"a": X, "b": X})
    np.testing.assert_array_equal([result["a"], result["b"]], [[2, 2, 3], X + 2])


def test_empty_arrays_and_operands(backend):
    def kernel(nothing_ref, x_ref, none_ref, out_ref):
        none_ref[...] = nothing_ref[...] + 1
        out_ref[...] = pl.empty_like(x_ref).at[:].set(x_ref[...]) + nothing_ref[...].sum()

    nothing = pl.empty((0, 3), np.float32)
    none, result = pl.pallas_call(kernel, [nothing, X])(nothing, X)
    assert none.shape == (0, 3)
    np.testing.assert_array_equal(result, X)


def test_a_named_dynamic_axis_has_an_index(backend):
    def kernel(out_ref):
        out_ref[jax.lax.axis_index("i")] = pl.num_programs(0) * 10 + jax.lax.axis_size("j")

    call = jax.jit(lambda n: pl.pallas_call(kernel, np.int32(X), grid=(("i", n), ("j", 2)))())
    np.testing.assert_array_equal(call(3), [32] * 3)


def test_complex_and_key_operands(backend):
    def kernel(z_ref, key_ref, z_out, key_out):
        z_out[...] = z_ref[...] * 1j
        key_out[...] = jax.random.fold_in(key_ref[...], 1)

    def call(z, key):
        return pl.pallas_call(kernel, [z, key])(z, key)

    z, keys = np.complex64([X + 2j, X]), jax.random.split(jax.random.key(0))
    rotated, folded = jax.vmap(call)(z, keys)
    np.testing.assert_array_equal(rotated, z * 1j)
    assert (folded == jax.vmap(lambda key: jax.random.fold_in(key, 1))(keys)).all()


def test_name_and_metadata_reach_the_module():
    call = pl.pallas_call(double, X, name="twice", metadata={"owner": "tests"}, backend="triton")
    text = jax.jit(call).lower(X).as_text(debug_info=True)
    assert "twice" in text and "kernel_metadata" in text and "owner" in text
    np.testing.assert_array_equal(call(X), 2 * X)


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: pl.core_map(None), NotImplementedError, "must be a mesh of TensorCores"),
        (lambda: pl.kernel(double, X, mesh=None), NotImplementedError, "mesh of TensorCores"),
        (lambda: pl.pallas_call(double, pl.tpu_sc.VMEM((2,), np.int32))(X), NotImplementedError, "SparseCore"),
        (lambda: pl.kernel(double, X, mesh=pl.tpu_sc.VectorSubcoreMesh())(X), NotImplementedError, "SparseCore"),
        (
            lambda: pl.pallas_call(double, X, compiler_params=pl.tpu_sc.CompilerParams())(X),
            NotImplementedError,
            "tpu_sc.CompilerParams",
        ),
        (lambda: pl.pallas_call(double, X, backend="cuda"), ValueError, "unknown"),
        (lambda: pl.pallas_call(double, X, grid=(2**20, 2**20, 2)), ValueError, "grid is too large"),
        (
            lambda: pl.pallas_call(lambda out_ref: jax.lax.axis_size("i"), X, grid=(("i", jnp.int32(2)),))(),
            NotImplementedError,
            "num_programs",
        ),
        (lambda: pl.Buffered(1, use_lookahead=True), ValueError, "two input buffers"),
    ],
)
def test_refusals(use, error, message):
    with pytest.raises(error, match=message):
        use()


def test_a_call_may_be_built_from_refused_names_but_not_run():
    mesh = pl.tpu_sc.ScalarSubcoreMesh(axis_name="core", num_cores=2)
    calls = [
        pl.kernel(double, X, mesh=mesh),
        pl.kernel(out_type=X, mesh=mesh)(double),
        pl.pallas_call(double, X, grid_spec=pl.GridSpec(scratch_shapes=[pl.tpu_sc.VMEM((1,), np.int32)])),
        pl.pallas_call(double, X, in_specs=[pl.BlockSpec(memory_space=pl.tpu_sc.HBM)]),
        lambda _: pl.core_map(mesh)(lambda: None),
    ]
    for call in calls:
        with pytest.raises(pl.UnsupportedError, match="tpu_sc"):
            call(X)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_an_operand_with_more_than_2_to_the_31_elements(backend):
    rows, columns = 2**11 + 1, 2**20

    def fill(out_ref):
        out_ref[...] = jnp.full(columns, pl.program_id(0) % 127, np.int8)

    def corners(x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(rows - 2, 2), columns - 1]

    spec = pl.BlockSpec((None, columns), lambda i: (i, 0))
    large = pl.pallas_call(fill, jax.ShapeDtypeStruct((rows, columns), np.int8), grid=rows, out_specs=spec)()
    expected = [(rows - 2) % 127, (rows - 1) % 127]
    np.testing.assert_array_equal(np.asarray(large)[-2:, -1], expected)
    np.testing.assert_array_equal(pl.pallas_call(corners, jax.ShapeDtypeStruct((2,), np.int8))(large), expected)


def test_a_loop_may_carry_a_ref_and_a_jitted_function_take_one_twice(backend):
    @jax.jit
    def add_next(target, source, i):
        target[i + 1] += source[i]

    def kernel(x_ref, out_ref):
        def step(i, ref):
            add_next(ref, ref, i)
            return ref

        out_ref[...] = x_ref[...]
        jax.lax.fori_loop(0, 2, step, out_ref)

    np.testing.assert_array_equal(pl.pallas_call(kernel, X)(X), np.cumsum(X))


def test_libraries_can_count_axes_call_index_maps_and_pass_none():
    spec = pl.BlockSpec((1,), lambda i, j: (i + j,))

    def kernel(absent, x_ref, out_ref):
        ids = []
        with pytest.raises(ValueError, match="axis that the grid lacks"):
            while True:
                ids.append(pl.program_id(len(ids)))
        assert absent is None
        out_ref[...] = x_ref[...] + spec.index_map(*ids)[0]

    call = pl.pallas_call(kernel, X, grid=(3, 1), in_specs=[None, spec], out_specs=spec)
    np.testing.assert_array_equal(call(None, X), [1, 3, 5])
