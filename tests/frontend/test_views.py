"""Reads and writes through chains of views, against the same steps in NumPy."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax.ir import ops, traverse
from tilax.launch.primitive import trace_kernels

BACKENDS = ["interpreter", pytest.param("cpu", marks=pytest.mark.slow), "ptx", "cuda"]
pytestmark = [pytest.mark.parametrize("backend", BACKENDS, indirect=True), pytest.mark.usefixtures("backend")]


def update(body, x, out_shape, *scalars):
    """Run `body(ref, *scalars)` on a Ref that holds `x`. Returns the Ref's last value, and what `body` gave."""

    def kernel(_, scalar_refs, ref, out_ref):
        out_ref[...] = body(ref, *(scalar[...] for scalar in scalar_refs))

    return pl.pallas_call(kernel, (x, out_shape), input_output_aliases={0: 0})(x, scalars)


def random_step(rng, shape):
    """A step on a view, given a traced zero, and the same step on an array."""
    kind = rng.choice(["index", "index", "reshape", "transpose"])
    if kind == "transpose":
        order = tuple(map(int, rng.permutation(len(shape))))
        return lambda view, zero: view.transpose(order), lambda x: x.transpose(order)
    if kind == "reshape":
        new, rest = [], math.prod(shape)
        for _ in range(rng.integers(3)):
            new.append(int(rng.choice([n for n in range(1, rest + 1) if rest % n == 0])))
            rest //= new[-1]
        return lambda view, zero: view.reshape(*new, rest), lambda x: x.reshape(*new, rest)
    pairs = [random_index(rng, n, may_drop=axis > 0) for axis, n in enumerate(shape)]
    return lambda view, zero: view.at[tuple(f(zero) for f, _ in pairs)], lambda x: x[tuple(i for _, i in pairs)]


def random_index(rng, n, may_drop):
    start, stride, is_traced = int(rng.integers(n)) // 2, int(rng.integers(1, 3)), rng.random() < 0.5
    size = len(range(start, n, stride))
    match rng.integers(6):
        case 0 if may_drop:
            return lambda zero: start - n + (zero if is_traced else 0), start
        case 1:
            return lambda zero: (jnp.arange(2) * stride + zero) % n - n, np.arange(2) * stride % n
        case 2 | 3:
            return lambda zero: pl.ds(start + (zero if is_traced else 0), size, stride), slice(start, n, stride)
    return lambda zero: slice(None), slice(None)


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(n, marks=pytest.mark.slow) for n in range(25, 120))])
def test_random_chains(seed):
    rng = np.random.default_rng(seed)
    x = places = np.arange(4 * 6 * 8, dtype=np.int32).reshape(4, 6, 8)
    steps = []
    for _ in range(rng.integers(2, 6)):
        on_view, on_array = random_step(rng, places.shape)
        steps.append(on_view)
        places = on_array(places)

    def body(view, zero):
        for step in steps:
            view = step(view, zero)
        old = view[...]
        view[...] = -old
        return old

    after, read = update(body, x, places, np.int32(0))
    np.testing.assert_array_equal(read, places)
    np.testing.assert_array_equal(after, np.where(np.isin(x, places), -x, x))


@pytest.mark.parametrize("wide, narrow", [(np.uint32, np.uint16), (np.int32, np.int8), (np.uint8, jnp.uint4)])
def test_bitcasts_pair_rows(wide, narrow):
    width = jnp.iinfo(narrow).bits
    count = jnp.iinfo(wide).bits // width
    words = np.random.default_rng(0).integers(0, 2**32, (3, 5)).astype(wide)
    fields = np.stack([words >> (width * n) for n in range(count)], 1).reshape(-1, 5).astype(narrow)

    def narrowed(ref, one):
        view = ref.bitcast(narrow)
        old = view[...]
        view[pl.ds(one, count), :] = jnp.zeros((count, 5), narrow)
        return old

    after, read = update(narrowed, words, fields, np.int32(1))
    np.testing.assert_array_equal(read, fields)
    cleared = fields.copy()
    cleared[1 : 1 + count] = 0

    def widened(ref):
        view = ref.bitcast(wide)
        old = view[...]
        view[...] = old[::-1]
        return old

    flipped, joined = update(widened, cleared, words)
    np.testing.assert_array_equal(joined, after)
    np.testing.assert_array_equal(flipped, cleared.reshape(3, count, 5)[::-1].reshape(-1, 5))


def test_addupdate_counts_repeated_indices():
    def body(ref):
        jax.ref.addupdate(ref, jnp.arange(6) % 2, jnp.arange(6.0))
        jax.ref.addupdate(ref, slice(1, 3), jnp.ones(2))
        return ref[...]

    x = np.zeros(4, np.float32)
    np.testing.assert_array_equal(update(body, x, x)[0], [6, 10, 1, 0])


def test_masked_lanes_may_be_out_of_bounds():
    def body(ref, start):
        mask = start + jnp.arange(4) < 5
        old = pl.load(ref, pl.ds(start, 4), mask=mask, other=-1)
        pl.store(ref, pl.ds(start, 4), 10 * old, mask=mask)
        return old

    after, read = update(body, np.arange(5, dtype=np.int32), np.empty(4, np.int32), np.int32(3))
    np.testing.assert_array_equal(read, [3, 4, -1, -1])
    np.testing.assert_array_equal(after, [0, 1, 2, 30, 40])


@pytest.mark.parametrize(
    "body, report",
    [
        (lambda ref, n: ref[n + 4], "the index is 8"),
        (lambda ref, n: ref[-n - 5], "the index is -9"),
        (lambda ref, n: ref[pl.ds(n, 6)].sum(), "indices 4 to 9"),
        (lambda ref, n: ref[pl.ds(n - 5, 2)].sum(), "indices -1 to 0"),
        (lambda ref, n: ref[jnp.arange(4) * n].sum(), "the index is 8"),
        (lambda ref, n: ref.at[:4][n], "size 4, and the index is 4"),
        (lambda ref, n: pl.load(ref, pl.ds(n, 8), mask=jnp.arange(8) != 4).sum(), "the index is 9"),
    ],
)
def test_bad_access_is_reported(body, report, backend):
    message = rf"(?s)ref is out of bounds.*test_views.py.*{report}\."
    with (
        pl.enable_debug_checks(backend in ("ptx", "cuda")),  # Otherwise a GPU skips the access.
        pytest.raises((jax.errors.JaxRuntimeError, pl.BoundsError), match=message),
    ):
        jax.block_until_ready(update(body, np.zeros(8, np.float32), np.float32(0), np.int32(4)))


def test_index_must_be_an_integer():
    with pytest.raises(ValueError, match=r"(?s)not an integer.*test_views.py"):
        update(lambda ref, n: ref[n], np.zeros(8, np.float32), np.float32(0), np.float32(1))


def test_strided_rows_of_a_reshaped_view_stay_affine():
    def body(ref, head):
        return ref.reshape(32, 16)[pl.ds(head, 8, 4), :]

    x, out = np.zeros((8, 4, 16), np.float32), np.zeros((8, 16), np.float32)
    (kernel,) = trace_kernels(lambda x, head: update(body, x, out, head), x, np.int32(1))
    windows = [op.window for op in traverse.walk(kernel.body) if isinstance(op, ops.Load)]
    assert all(not value.shape for window in windows for i in window.index + window.guards for value in i.values)
