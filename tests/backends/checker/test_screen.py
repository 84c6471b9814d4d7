"""The screen sounds its alarm at every fault, and lets a sound kernel by."""

import jax
import numpy as np
import pytest
from backends.checker.bugs import BUGS, call
from backends.checker.screening import outcome

import tilax as pl

UNSCREENED = ("atomic", "lock", "core", "device")
SCREENED = [
    name for name, (_, pattern) in BUGS.items() if "NaN" not in pattern and not any(x in name for x in UNSCREENED)
]


@pytest.mark.parametrize("name", SCREENED)
@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
@pytest.mark.filterwarnings("ignore:The grid does not cover the output")
def test_a_fault_gets_the_same_report(name):
    report, _ = outcome(lambda: BUGS[name][0](True), screened=False)
    assert isinstance(report, str)
    assert outcome(lambda: BUGS[name][0](True), screened=True)[0].partition("Cause")[2] == report.partition("Cause")[2]


@pytest.mark.parametrize("name", SCREENED)
def test_a_twin_needs_no_interpreter(name):
    found, was_interpreted = outcome(lambda: BUGS[name][0](False), screened=True)
    assert not was_interpreted
    np.testing.assert_allclose(found, outcome(lambda: BUGS[name][0](False), screened=False)[0], rtol=1e-5)


def test_a_large_kernel_is_screened_under_shard_map():
    def kernel(x_ref, o_ref):
        o_ref[...] = jax.numpy.where(x_ref[...] < 0, o_ref[...], x_ref[...])

    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    f = jax.jit(
        jax.shard_map(lambda x: call(kernel, x.shape, x=x), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    )
    x = np.ones((1024, 256), np.float32)
    with pl.checked():
        np.testing.assert_array_equal(f(x), x)
    x[700, 3] = -1
    with pytest.raises(pl.KernelError, match=r"reaches o_ref\[188, 3\]"), pl.checked():
        f(x)
