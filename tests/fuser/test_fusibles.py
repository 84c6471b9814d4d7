"""`fuse` around kernels that are written for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuser.fusibles import array, matmul, row_cumsum
from jax import lax
from jax.extend.core import jaxpr_as_fun

import tilax as pl
from tilax import fuser
from tilax.fuser import _fuse
from tilax.launch.options import use_backend

A, B, C, BIG = array(16, 16), array(16, 16, seed=1), array(16, 16, seed=2), array(40, 32)


@pytest.fixture(autouse=True)
def _only_fusibles(monkeypatch, request):
    """Automatic fusion would hide what a fusible was not given."""
    monkeypatch.setattr(_fuse, "run_fused", lambda closed, debug: jaxpr_as_fun(closed)())
    if "backend" in request.fixturenames:
        yield
    else:
        with use_backend("interpreter"):
            yield


def assert_close(found, wanted):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4, strict=True), found, wanted)


def outside(f, *args):
    """Checks that fusing keeps the values. Returns the ops that make arrays, the kernels among them."""
    assert_close(fuser.fuse(f)(*args), jax.jit(f)(*args))
    eqns = jax.make_jaxpr(fuser.fuse(f))(*args).eqns
    names = [eqn.primitive.name for eqn in eqns if any(var.aval.size > 1 for var in eqn.outvars)]
    return ["kernel" if name == pl.pallas_call_p.name else name for name in names]


@fuser.fusible(output_fusion_prefix=(True, True))
def pair(x, y, posts):
    return tuple((post or (lambda v: v))(pre()) for pre, post in zip((x, y), posts, strict=True))


@fuser.fusible
def square(x, post):
    return (post or (lambda v: v))(x() ** 2)


def test_a_fused_function_is_one_kernel(backend):
    f = fuser.fuse(lambda a, b, c: jnp.tanh(row_cumsum(a * b) + c))
    assert [eqn.primitive for eqn in jax.make_jaxpr(f)(A, B, C).eqns] == [pl.pallas_call_p]
    assert_close(f(A, B, C), jnp.tanh(jnp.cumsum(A * B, axis=1) + C))


def test_a_traced_start_may_be_misaligned_or_out_of_range(backend):
    def f(x, i):
        return matmul(lax.dynamic_slice(x, (i, i // 2), (16, 16)), B)

    assert outside(f, BIG, 3) == ["kernel"]
    fused = fuser.fuse(f)
    for start in (0, 8, 13, 100, -20):
        assert_close(fused(BIG, start), lax.dynamic_slice(BIG, (start, start // 2), (16, 16)) @ B)


PRODUCERS = {
    "elementwise": lambda x: -jax.scipy.special.erf(x[:16, :16]) % 0.3 + jnp.log1p(jnp.abs(A)),
    "dequantise": lambda x: (A * 9).astype(jnp.int8).astype(jnp.float32) * x[0, :16],
    "misaligned": lambda x: x[3:19, 5:21].T,
    "squeeze": lambda x: x[None][0, :16, :16][::-1],
    "merge": lambda x: array(2, 8, 16).reshape(16, 16),
    "divide": lambda x: array(16, 32).reshape(16, 16, 2).sum(2),
    "concatenate": lambda x: jnp.concatenate([x[:8, :16], A[8:]]),
    "stack": lambda x: jnp.stack([A, B]).max(0),
    "split": lambda x: jnp.split(x, [8, 24])[1][:, 16:],
    "tile": lambda x: jnp.tile(x[:8, :4], (2, 4)),
    "iota": lambda x: jnp.tril(A),
    "dot": lambda x: x[:16] @ array(32, 16),
    "custom_jvp": lambda x: jax.nn.relu(A) + jax.nn.gelu(B),
}


@pytest.mark.parametrize("name", PRODUCERS)
def test_producers_fuse(name):
    assert outside(lambda x: matmul(PRODUCERS[name](x), C), BIG) == ["kernel"]


CONSUMERS = {
    "transpose": lambda y: y.T + B,
    "softmax": lambda y: jax.nn.softmax(y, axis=1),
    "several": lambda y: {"raw": y, "sum": y.sum(1), "mask": y > 0},
    "reshape": lambda y: y.reshape(2, 8, 4, 4),
    "flatten": lambda y: y.reshape(-1),
    "gate": lambda y: jnp.multiply(*jnp.split(y, 2, axis=1)),
    "join": lambda y: jnp.concatenate([y, B], axis=1),
    "stack": lambda y: jnp.stack([y, -y]),
    "side slice": lambda y: y + BIG[5:21, 16:],
}


@pytest.mark.parametrize("name", CONSUMERS)
def test_consumers_fuse(name):
    assert outside(lambda x: CONSUMERS[name](row_cumsum(x)), A) == ["kernel"]


@pytest.mark.parametrize(
    ("f", "left"),
    [
        (lambda a: matmul(a + a.T, B) * 2, ["transpose", "kernel"]),
        (lambda a: (lambda y: y + y.T)(matmul(a, B) * 2), ["kernel", "transpose", "add"]),
        (lambda a: jnp.tanh(matmul(a, B)).sum(1), ["kernel", "reduce_sum"]),
        (lambda a: matmul(-BIG[:24].reshape(32, 24), BIG[8:32]), ["slice", "reshape", "kernel"]),
        (lambda a: matmul(jnp.sort(a) * 2, B)[:4], ["sort", "kernel", "slice"]),
        (
            lambda a: row_cumsum(-lax.dynamic_slice(BIG, (a[0, 0].astype(int), 0), (16, 16))),
            ["dynamic_slice", "kernel"],
        ),
        (lambda a: (matmul(a, B) + 1, jnp.sin(a)), ["sin", "kernel"]),
        (lambda a: matmul(matmul(a, B) + 1, C) + jax.jit(row_cumsum)(-a), ["kernel"] * 3),
        (lambda a: (matmul(a, B), a + 1)[1], ["add"]),
    ],
)
def test_only_what_cannot_fuse_stays_outside(f, left):
    assert outside(f, A) == left


def test_blocks_may_overhang():
    def f(x):
        return jnp.exp(matmul(x[1:14, :16] / 4, B[:, :11])).T + x[:11, :13]

    assert outside(f, BIG) == ["kernel"]


def test_random_bits_do_not_change():
    def f(key):
        return matmul(jax.random.normal(key, (16, 16)), jnp.eye(16)) * jax.random.bernoulli(key, 0.5, (16, 16))

    np.testing.assert_array_equal(fuser.fuse(f)(jax.random.key(0)), f(jax.random.key(0)))


@pytest.mark.parametrize(
    "use",
    [
        lambda r, i: matmul(A + r[:16, :16], B) + r[pl.ds(i, 16), 16:],
        lambda r, i: jax.ref.set(r, np.s_[8:24, :16], matmul(A, B) + r[8:24, :16]),
        lambda r, i: jax.ref.set(r, np.s_[pl.ds(i, 16), 3:19], jnp.tanh(matmul(A, B))),
        lambda r, i: jax.ref.addupdate(r, (slice(0, 16), slice(16, 32)), matmul(r[:16, 16:], B)),
        lambda r, i: jax.ref.set(r, np.s_[:16, :16], matmul(A, B) + r[8:24, :16]),
        lambda r, i: jax.ref.set(r, np.s_[:13, :16], matmul(A[:13], B) * 2),
        lambda r, i: (
            jax.ref.set(r, np.s_[:16, :16], matmul(A, B)),
            jax.ref.set(r, np.s_[8:24, :16], C),
            r[:16, :16] * 2,
        )[2],
    ],
)
def test_refs_are_read_and_written_as_without_fusion(use):
    def run(wrap, x, i):
        ref = jax.new_ref(x)
        return wrap(lambda: use(ref, i))(), jax.freeze(ref)

    assert_close(jax.jit(functools.partial(run, fuser.fuse))(BIG, 5), run(lambda f: f, BIG, 5))


def test_a_write_happens_in_the_kernel(backend, capsys):
    ref = jax.new_ref(BIG)

    @fuser.fuse(debug=True)
    def f(i):
        ref[pl.ds(i, 16), :16] = matmul(A, B) + 1

    f(3)
    assert "output 0: add, swap" in capsys.readouterr().out
    assert_close(ref[...], BIG.at[3:19, :16].set(A @ B + 1))


def test_refs_stay_outside_a_kernel_that_takes_none():
    ref = jax.new_ref(B)
    fuser.fuse(lambda: jax.ref.set(ref, ..., row_cumsum(A * ref[...]) + ref[...]))()
    assert_close(ref[...], jnp.cumsum(A * B, axis=1) + B)


def test_custom_fusions_use_their_rules():
    seen = []
    flip = fuser.custom_fusion(lambda x: jnp.sort(x[None], axis=0)[0].T)

    @flip.def_pull_block_spec
    def _(outs):
        index = outs[0].block_index_transform
        return [fuser.BlockIndexTransform(outs[0].block_shape[::-1], lambda *ids: index(*ids)[::-1])]

    @flip.def_push_block_spec
    def _(specs):
        return [pl.BlockSpec(specs[0].block_shape[::-1], lambda *ids: specs[0].index_map(*ids)[::-1])]

    with pytest.raises(ValueError, match="no eval rule"):
        flip(A)
    flip.def_eval_rule(lambda ctx, x: (seen.append(len(ctx.out_block_indices[0])), [flip(x)])[1])
    flip.def_pallas_impl(lambda x: x.T)
    assert outside(lambda a: flip(matmul(flip(a) * 2, B, blocks=(4, 8, 8))) + C, A) == ["kernel"]
    assert set(seen) == {2}
    assert_close(jax.grad(lambda a: flip(a)[0, 1])(A), jnp.zeros_like(A).at[1, 0].set(1))


def test_a_custom_fusion_sees_its_default_arguments():
    columns = fuser.custom_fusion(lambda start=2.0: jnp.zeros((16, 1)) + jnp.arange(16.0) + start)
    columns.def_pull_block_spec(lambda outs: [None])

    @columns.def_eval_rule
    def _(ctx, start):
        shape = ctx.out_block_specs[0].block_shape
        return [lax.broadcasted_iota(jnp.float32, shape, 1) + ctx.out_block_indices[0][1] * shape[1] + start]

    assert outside(lambda a: matmul(a, B) + columns(), A) == ["kernel"]


def test_transformations_go_through_the_body():
    def f(x):
        return jax.nn.relu(square(jnp.sin(x)) - 0.5).sum()

    assert_close(jax.grad(fuser.fuse(f))(A), jax.grad(f)(A))
    assert_close(fuser.fuse(jax.grad(f))(A), jax.grad(f)(A))

    def g(x):
        return matmul(-x, B) + 1

    batch = array(3, 16, 16)
    assert_close(jax.vmap(fuser.fuse(g))(batch), 1 - batch @ B)
    assert_close(fuser.fuse(jax.vmap(g))(batch), 1 - batch @ B)


@pytest.mark.parametrize(
    "inside",
    [
        lambda step, x: lax.fori_loop(0, 2, lambda _, v: step(v), x),
        lambda step, x: lax.cond(x[0, 0] < 9, step, jnp.cos, x),
        lambda step, x: jax.checkpoint(step)(x),
        lambda step, x: fuser.fuse(step)(x),
        lambda step, x: jax.shard_map(
            step, mesh=jax.sharding.Mesh(jax.devices()[:2], "d"), in_specs=jax.P("d"), out_specs=jax.P("d")
        )(x),
    ],
)
def test_fusibles_fuse_inside_other_calls(inside, capsys):
    def f(x):
        return inside(lambda v: jnp.tanh(square(-v)), x)

    assert_close(fuser.fuse(f, debug=True)(A), f(A))
    assert "input 0: neg\n  output 0: tanh" in capsys.readouterr().out


def test_a_fusible_may_capture_traced_values():
    def scaled(scale, x):
        return fuser.fusible(lambda x, post: (post or (lambda v: v))(x() * scale))(-x) + 1

    assert_close(fuser.fuse(scaled)(B, A), 1 - A * B)
    assert_close(fuser.fuse(lambda s, x: scaled(s * 2, x))(B, A), 1 - 2 * A * B)


def test_an_ignored_output_fusion_runs_outside():
    double = fuser.fusible(lambda x, post: x() * 2)
    assert_close(fuser.fuse(lambda x: double(x) + 1)(A), A * 2 + 1)


def test_eager_calls_trace_once_for_each_static_argument():
    traces = []

    @fuser.fuse(static_argnames="n")
    def f(x, n):
        traces.append(n)
        return square(x) * len(range(n))

    for n in (2, 2, 3, 2):
        assert_close(f(A, n=n), A**2 * n)
    assert traces == [2, 3]


def test_debug_says_why_an_op_stays_outside(capsys):
    fuser.fuse(lambda a: jnp.tanh(matmul(-a, B)).sum(1), debug=True)(A)
    report = capsys.readouterr().out.partition("The jaxpr")[0]
    assert report.startswith("Fused into matmul:")
    assert "input 0: neg" in report and "output 0: tanh" in report
    assert "not reduce_sum at test_fusibles.py" in report and "does not span each reduced axis" in report


def test_groups_fuse_apart_and_may_meet_in_a_kernel():
    assert_close(fuser.fuse(lambda: (lambda x, y: (y * 2, x))(*pair(A, -B)))(), (B * -2, A))
    assert_close(fuser.fuse(lambda: matmul(*pair(A, B)) + 1)(), A @ B + 1)


def test_mistakes_name_their_cause():
    with pytest.raises(ValueError, match=r"(?s)test_fusibles.py.*depends on groups 0 and 1"):
        fuser.fuse(lambda: jnp.add(*pair(A, B)))()
    with pytest.raises(ValueError, match="neither a fusible nor pallas_call"):
        fuser.fuse(jnp.sin)(A)
    single = fuser.fusible(lambda x, posts: x(), output_fusion_prefix=(True, True))
    for f in (single, fuser.fuse(single)):
        with pytest.raises(ValueError, match="not a prefix"):
            f(A)
    lossy = fuser.fusible(lambda x, post: post(x())[0][0] if post else x())
    with pytest.raises(ValueError, match=r"returns float32\[16\], and they give float32\[16, 16\]"):
        fuser.fuse(lambda x: lossy(x) + 1)(A)
