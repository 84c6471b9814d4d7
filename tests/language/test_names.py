"""Tilax takes the calls that the installed JAX's Pallas takes, and its objects have the same members and containers."""

import dataclasses

import jax
import numpy as np
import pytest

import tilax as pl
from tilax import fuser
from tilax import tpu as pltpu
from tilax.errors import SpecError

X = np.arange(16, dtype=np.float32).reshape(4, 4)
ROWS = pl.BlockSpec((2, 4), lambda i: (i, 0))


def test_a_parameter_keeps_its_former_name():
    assert pl.empty_like(tree=X).shape == pl.empty_like(x=X).shape == X.shape
    with pl.enable_debug_checks(value=True), pl.pallas_export_experimental(value=True):
        assert pl.debug_checks_enabled() and pl.pallas_export_experimental.value
        with pl.enable_debug_checks(new_val=False), pl.pallas_export_experimental(dynamic_shapes=False):
            assert not pl.debug_checks_enabled() and not pl.pallas_export_experimental.value
    spec = pl.BlockSpec((1,), lambda i, ref: (i, ref))
    assert fuser.block_spec_with_prefetch(specs=spec, refs=[7]).index_map(1) == (1, 7)
    with pytest.raises(TypeError, match="both x and tree"):
        pl.empty_like(x=X, tree=X)


def test_a_grid_spec_moves_the_names_out_of_its_grid():
    spec = dataclasses.replace(pltpu.PrefetchScalarGridSpec(0, (("row", 1),), out_specs=ROWS), grid=2)
    assert (spec.grid, spec.grid_names) == ((2,), ("row",))

    def kernel(out_ref):
        out_ref[...] = X[0, 1] * jax.lax.full((2, 4), jax.lax.axis_index("row"), np.float32)

    np.testing.assert_array_equal(pl.pallas_call(kernel, X, grid_spec=spec)()[:, 0], [0, 0, 1, 1])
    with pytest.raises(SpecError, match="grid_names does not match"):
        pl.pallas_call(kernel, X, grid_spec=dataclasses.replace(spec, grid=(2, 2)))


def test_a_mesh_has_the_cores_of_the_device_by_default():
    mesh = pltpu.TensorCoreMesh(axis_name="core")
    assert mesh == pltpu.create_tensorcore_mesh("core")
    assert mesh.num_cores == pltpu.get_tpu_info().num_cores
    three = dataclasses.replace(mesh, num_cores=3)
    assert three == pltpu.TensorCoreMesh(axis_name="core", num_cores=3)
    assert [core.id for core in three.devices] == [0, 1, 2]


def test_a_slice_may_start_at_an_array_of_one_element():
    def kernel(starts_ref, x_ref, out_ref):
        out_ref[...] = x_ref[pl.ds(starts_ref[pl.ds(1, 1)], 2), :]

    np.testing.assert_array_equal(pl.pallas_call(kernel, X[:2])(np.int32([0, 1]), X), X[1:3])
