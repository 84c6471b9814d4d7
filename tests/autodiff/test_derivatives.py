"""Derivatives of kernels, against those of the same functions in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuser.kernels import KERNELS, like
from jax import lax

import tilax as pl
from tilax import fuser
from tilax import tpu as pltpu
from tilax import triton as plgpu
from tilax.autodiff.backward import reversal

X = np.random.default_rng(0).uniform(0.5, 1.5, (10, 20)).astype(np.float32)
assert_close = functools.partial(jax.tree.map, functools.partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4))
quickly = pytest.mark.parametrize(
    "backend",
    ["interpreter", *(pytest.param(x, marks=pytest.mark.slow) for x in ("cpu", "triton-interpreter")), "ptx", "cuda"],
    indirect=True,
)
on_interpreter = pytest.mark.parametrize("backend", ["interpreter"], indirect=True)


def as_kernel(function, **options):
    def run(*args):
        def kernel(*refs):
            refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

        return pl.pallas_call(kernel, jax.eval_shape(function, *args), **options)(*args)

    return run


def loss(function):
    def total(*args):
        y = function(*args)
        return jnp.real(y * jnp.cos(jnp.arange(y.size, dtype=np.float32)).reshape(y.shape)).sum()

    return total


def assert_same_derivatives(ours, plain, *args):
    tangents = tuple(jnp.sin(3 * x) for x in args)
    with jax.default_matmul_precision("highest"):
        assert_close(jax.jvp(ours, args, tangents), jax.jvp(plain, args, tangents))
        assert_close(*(jax.grad(loss(f), tuple(range(len(args))))(*args) for f in (ours, plain)))


@jax.custom_vjp
def tripled_gradient(x):
    return jnp.sin(x)


tripled_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (3 * g * x,))

FUNCTIONS = {
    "softmax": lambda x: jax.nn.softmax(x * 3),
    "dots": lambda x: jnp.tanh(x @ x.T) @ x,
    "custom rules": lambda x: jax.nn.relu(x - 1) + x * lax.stop_gradient(x),
    "slices": lambda x: jnp.concatenate([x[::-1, 3:9], jnp.pad(x[:, ::4], ((0, 0), (1, 0))) ** 2]).reshape(8, -1),
    "gathers": lambda x: x[jnp.arange(12) % 5].at[jnp.arange(3) // 2].add(x[:3] ** 2),
    "scans": lambda x: jnp.cumsum(x * x, 1) + lax.scan(lambda h, row: (jnp.sin(h) * row,) * 2, x[0], x)[1],
    "branches": lambda x: lax.switch((x[0, 0] * 2).astype(int), [jnp.sin, jnp.exp, jnp.square, jnp.log], x),
    "complex": lambda x: jnp.exp(1j * x) * (x + 2j),
    "a constant beside a pole": lambda x: lax.fori_loop(
        0, 2, lambda _, c: (c[0] + jnp.sqrt(c[1]), c[1] * 0), (x, jnp.zeros(20))
    )[0],
}


@quickly
@pytest.mark.parametrize("name", FUNCTIONS)
def test_ordinary_jax(backend, name):
    assert_same_derivatives(as_kernel(FUNCTIONS[name]), FUNCTIONS[name], X)


@on_interpreter
def test_a_custom_vjp_wins_within_a_kernel(backend):
    np.testing.assert_allclose(jax.grad(lambda x: as_kernel(tripled_gradient)(x).sum())(X), 3 * X, rtol=1e-6)


@quickly
@pytest.mark.parametrize("kernel", KERNELS)
def test_edges_accumulators_masks_copies_aliases_and_pipelines(backend, kernel):
    """These are linear near X, so a small step gives the tangent."""
    step = 1e-4 * np.sin(np.arange(X.size, dtype=np.float32)).reshape(X.shape)
    x = np.random.default_rng(1).permutation(X.size).reshape(X.shape).astype(np.float32) / 256
    with jax.default_matmul_precision("highest"):
        slope = jax.jvp(kernel, (x,), (step,))[1]
        np.testing.assert_allclose(slope, (kernel(x + 16 * step) - kernel(x - 16 * step)) / 32, atol=2e-6)
        np.testing.assert_allclose(np.vdot(jax.vjp(kernel, x)[1](X)[0], step), np.vdot(X, slope), rtol=1e-3, atol=1e-7)


def scale_rows(x, w):
    """All programs read `w`, and the padding of the last block is a pole."""

    def kernel(x_ref, w_ref, out_ref):
        out_ref[...] = (w_ref[...] / x_ref[...]) @ jnp.outer(w_ref[...], w_ref[...])

    rows = pl.BlockSpec((4, 20), lambda i: (i, 0))
    return pl.pallas_call(kernel, like(x), grid=pl.cdiv(len(x), 4), in_specs=[rows, pl.no_block_spec], out_specs=rows)(
        x, w
    )


def plain_scale_rows(x, w):
    return (w / x) @ jnp.outer(w, w)


def test_padding_never_reaches_a_shared_gradient(backend):
    assert_same_derivatives(scale_rows, plain_scale_rows, X, X[0] / 4)


TRANSFORMS = {
    "vmap of grad": lambda f: lambda x, w: jax.vmap(jax.grad(loss(f), (0, 1)), (2, None))(jnp.stack([x, x + 1], 2), w),
    "grad of vmap": lambda f: jax.grad(loss(lambda x, w: jax.vmap(f, (None, 0))(x, jnp.stack([w, -w]))), (0, 1)),
    "checkpoint": lambda f: jax.jit(jax.grad(loss(jax.checkpoint(f)), 1)),
    "scan": lambda f: jax.grad(loss(lambda x, w: lax.fori_loop(0, 2, lambda _, x: 1 + f(x, w) ** 2, x)), 1),
    "hessian": lambda f: jax.hessian(loss(f), 1),
    "grad of grad": lambda f: jax.grad(loss(jax.grad(lambda x, w: (f(x, w) ** 2).sum(), 1)), (0, 1)),
    "linearize": lambda f: lambda x, w: jax.linearize(f, x, w)[1](x, w),
}


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("cpu", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_composes(backend, name):
    assert_close(*(TRANSFORMS[name](f)(X, X[0] / 8) for f in (scale_rows, plain_scale_rows)))


@on_interpreter
def test_it_composes_with_the_fuser(backend):
    def around(f):
        return loss(lambda x, w: jnp.tanh(f(x * 2, w)))

    expected = jax.grad(around(plain_scale_rows))(X, X[0] / 8)
    assert_close(jax.grad(fuser.fuse(around(scale_rows)))(X, X[0] / 8), expected)
    assert_close(fuser.fuse(jax.grad(around(scale_rows)))(X, X[0] / 8), expected)


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("check_vma", [True, False])
def test_it_composes_with_shard_map(backend, check_vma):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    sharded = jax.shard_map(
        scale_rows, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"), check_vma=check_vma
    )
    assert_same_derivatives(jax.jit(sharded), plain_scale_rows, X, X[0] / 4)


def test_linear_transpose_of_a_call(backend):
    for wrap in (lambda f: f, as_kernel):
        assert_close(jax.linear_transpose(wrap(lambda x: jnp.cumsum(x, 0).T), X)(X.T)[0], np.cumsum(X[::-1], 0)[::-1])
    with pytest.raises(pl.UnsupportedError, match=r"(?s)not linear.*test_derivatives.py"):
        jax.linear_transpose(as_kernel(lambda x: jnp.sin(x)), X)(X)


@quickly
def test_linear_transpose_over_integers(backend):
    x = np.int32([3, -1, 2**24 + 1, 7])
    (got,) = jax.linear_transpose(as_kernel(lambda x: jnp.cumsum(3 * x)), x)(x)
    assert got.dtype == x.dtype
    np.testing.assert_array_equal(got, 3 * np.cumsum(x[::-1])[::-1])
    with pytest.raises(pl.UnsupportedError, match="not linear"):
        jax.linear_transpose(as_kernel(lambda x: lax.div(x, 2)), x)(x)


@quickly
@pytest.mark.parametrize("tape_bytes", [1, 2**20])
def test_state_in_memory_over_a_dynamic_grid(backend, monkeypatch, tape_bytes):
    """With no room for a checkpoint at each step, the steps between are computed again."""
    monkeypatch.setattr(reversal, "_OPEN_TAPE_BYTES", tape_bytes)

    def kernel(x_ref, out_ref, history):
        step = pl.program_id(0)
        pl.when(step == 0)(lambda: history.set(x_ref[0:3]))
        history[step % 3] = jnp.sin(history[(step + 1) % 3] * history[(step + 2) % 3]) + x_ref[step % 10]
        out_ref[...] = history[...] * tape_bytes.bit_length()

    def plain(x):
        history = x[:3]
        for step in range(37):
            history = history.at[step % 3].set(
                jnp.sin(history[(step + 1) % 3] * history[(step + 2) % 3]) + x[step % 10]
            )
        return history * tape_bytes.bit_length()

    call = pl.pallas_call(kernel, like(X[:3]), grid=jnp.int32(37), scratch_shapes=[pltpu.VMEM((3, 20), np.float32)])
    assert_same_derivatives(call, plain, X / 4)


def test_atomic_add_and_stores_that_overlap(backend):
    def kernel(x_ref, _, out_ref):
        rows = jnp.arange(10) % 3
        out_ref[rows + 3, :] = x_ref[...] ** 2
        plgpu.atomic_add(out_ref, (rows, slice(None)), jnp.exp(x_ref[...]))

    def plain(x):
        return x.at[3:6].set(x[np.array([9, 7, 8])] ** 2).at[np.arange(10) % 3].add(jnp.exp(x))

    assert_same_derivatives(lambda x: pl.pallas_call(kernel, like(x), input_output_aliases={1: 0})(x, x), plain, X)


def test_cores_that_never_talk(backend):
    @pl.kernel(
        out_type=X, mesh=pltpu.create_tensorcore_mesh("core", num_cores=2), scratch_types=[pltpu.VMEM((5, 20), X.dtype)]
    )
    def run(x_ref, out_ref, total):
        rows = pl.ds(5 * lax.axis_index("core"), 5)
        total[...] += x_ref[rows] ** 3
        pltpu.sync_copy(total, out_ref.at[rows])

    assert_same_derivatives(run, lambda x: x**3, X)


def locked(x_ref, _out_ref, lock):
    lax.while_loop(lambda _: plgpu.atomic_cas(lock, 0, 1) == 1, lambda _: None, None)


def unbounded(x_ref, out_ref, lock):
    out_ref[...] = lax.while_loop(lambda x: x.sum() < 1e3, jnp.square, x_ref[...] + 1)


def remote(x_ref, out_ref, lock):
    pl.run_scoped(lambda sem: pltpu.async_remote_copy(x_ref, out_ref, sem, sem, 0).wait(), pltpu.SemaphoreType.DMA)


def reinterpreted(x_ref, out_ref, lock):
    out_ref.bitcast(np.int32)[...] = x_ref.bitcast(np.int32)[...]


def raised(x_ref, out_ref, lock):
    plgpu.atomic_max(out_ref, ..., x_ref[...])


@on_interpreter
@pytest.mark.parametrize("kernel", [locked, unbounded, remote, reinterpreted, raised])
def test_what_has_no_derivative_is_refused_at_its_line(backend, kernel):
    call = pl.pallas_call(kernel, like(X), scratch_shapes=[pltpu.SMEM((), np.int32)])
    line = kernel.__code__.co_firstlineno + 1
    with pytest.raises(pl.UnsupportedError, match=rf"(?s)no derivative.*test_derivatives.py:{line}.*jax.custom_vjp"):
        jax.grad(loss(call))(X)


@on_interpreter
def test_a_while_has_a_tangent_and_a_bad_index_is_reported_backwards_too(backend):
    def grow(x):
        return lax.while_loop(lambda x: x.sum() < 1e3, lambda x: x * x + 1, x)

    assert_close(*(jax.jvp(f, (X,), (X,)) for f in (as_kernel(grow), grow)))
    look_up = pl.pallas_call(lambda x_ref, at_ref, out_ref: out_ref.set(x_ref[at_ref[...]]), like(X[0]))
    with pytest.raises(jax.errors.JaxRuntimeError, match="the index is 11"):
        jax.jit(jax.grad(lambda x, at: look_up(x, at).sum()))(X, 11).block_until_ready()
