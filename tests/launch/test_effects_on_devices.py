"""A compiled kernel with an effect, in a program of several devices."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import tilax as pl

pytestmark = pytest.mark.parametrize("backend", ["cpu"], indirect=True)

X = np.arange(8, dtype=np.float32)


def announce(x):
    def kernel(_, x_ref, twice_ref):
        pl.debug_print("first {}", x_ref[0])
        twice_ref[...] = 2 * x_ref[...]
        x_ref[...] += 1

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, (like, like), input_output_aliases={0: 0})(x)


def only_announce(x):
    pl.pallas_call(lambda x_ref: pl.debug_print("first {}", x_ref[0]), ())(x)
    return x + 1, 2 * x


def by_halves(x, **options):
    return jax.shard_map(announce, in_specs=P("a"), out_specs=P("a"), check_vma=False, **options)(x)


@pytest.mark.parametrize(
    ("function", "kind", "firsts"),
    [
        (announce, AxisType.Auto, [0]),
        (announce, AxisType.Explicit, [0]),
        (only_announce, AxisType.Auto, [0]),
        (by_halves, AxisType.Auto, [0, 0, 4, 4]),
        (lambda x: by_halves(x, axis_names={"a"}), AxisType.Auto, [0, 4]),
        (lambda x: by_halves(x, axis_names={"a"}), AxisType.Explicit, [0, 4]),
    ],
)
def test_it_prints_once_for_each_position_along_the_manual_axes(backend, capfd, function, kind, firsts):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (kind, kind), devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        results = jax.block_until_ready(jax.jit(function)(jax.device_put(X, NamedSharding(mesh, P("a")))))
    np.testing.assert_array_equal(results, [X + 1, 2 * X])
    assert sorted(capfd.readouterr().out.splitlines()) == [f"first {n}.0" for n in firsts]


def test_a_check_and_a_print_with_no_mesh_in_scope(backend, capfd):
    def kernel(x_ref, out_ref):
        pl.debug_check(x_ref[7] < 100, "too large")
        pl.debug_print("last {}", x_ref[7])
        out_ref[...] = x_ref[...] + 1

    halves = NamedSharding(jax.make_mesh((2,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:2]), P("a"))
    with pl.enable_debug_checks(True):
        np.testing.assert_array_equal(pl.pallas_call(kernel, X)(jax.device_put(X, halves)), X + 1)
    assert capfd.readouterr().out == "last 7.0\n"
