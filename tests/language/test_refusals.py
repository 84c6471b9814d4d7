"""A module can build on a refused name as it is imported. Whatever should compute raises."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu_sc as plsc

X = np.float32([1, 2])

# What portable libraries do at module level.
ROWS = plsc.Layout.TILED.reduce(1)
LAYOUTS = {layout.name: layout for layout in plsc.Layout}
WIDTH = 2 * plsc.get_sparse_core_info().num_lanes / 4 + 1
MESH = plsc.VectorSubcoreMesh(core_axis_name="core", subcore_axis_name="subcore")
Barrier = plsc.Barrier | None


@plsc.inline(arg_types=(ROWS,), return_type=plsc.ShapeDtypeStruct((2,), jnp.float32, layout=ROWS))
def fence(context):
    del context


@functools.partial(plsc.kernel, out_shape=jax.ShapeDtypeStruct((2,), np.float32))
def decorated(*refs):
    del refs


@pl.kernel(out_type=X, mesh=MESH)
def on_sparse_core(*refs):
    del refs


@dataclasses.dataclass(frozen=True)
class Tiled(plsc.MemoryRefTransform[int], plsc.Transform, tag="tiled"):
    rows: int = 8


class Spec(plsc.BlockSpec):
    def __init__(self, rows):
        super().__init__((rows,), memory_space=plsc.SMEM)


TILED, SPEC = Tiled(), Spec(8)


def copy(x_ref, out_ref, *scratch):
    out_ref[...] = x_ref[...]


def test_a_module_that_builds_on_them_still_works():
    assert LAYOUTS == {} and TILED.rows == 8 and not isinstance(X, plsc.Barrier)
    assert isinstance(MESH, plsc.VectorSubcoreMesh)
    np.testing.assert_array_equal(pl.pallas_call(copy, X)(X), X)


@pytest.mark.parametrize(
    "use",
    [fence, plsc.subcore_barrier, lambda: WIDTH * 2, lambda: list(plsc.Layout), TILED.apply, pl.tpu.matmul_pop],
    ids=["decorated", "called", "multiplied", "iterated", "inherited", "matrix_unit"],
)
def test_a_kernel_that_uses_one_is_refused_at_its_line(use):
    with pytest.raises(pl.UnsupportedError, match=r"(?s)is not supported.*test_refusals.py"):
        pl.pallas_call(lambda out_ref: [use(), None][1], X)()


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: decorated(X), "tpu_sc.kernel"),
        (decorated, "tpu_sc.kernel"),
        (lambda: jax.jit(decorated)(X), "tpu_sc.kernel"),
        (lambda: on_sparse_core(X), "tpu_sc.VectorSubcoreMesh"),
        (lambda: pl.core_map(MESH)(lambda: None), "tpu_sc.VectorSubcoreMesh"),
        (lambda: plsc.layout_cast(jnp.ones(2), ROWS), "tpu_sc.layout_cast"),
        (lambda: np.asarray(plsc.anything()), "tpu_sc.anything"),
        (lambda: range(WIDTH), "num_lanes"),
        (lambda: pl.pallas_call(copy, X, scratch_shapes=[plsc.SMEM((2,), np.int32)])(X), "tpu_sc.SMEM"),
        (lambda: pl.pallas_call(copy, X, out_specs=pl.BlockSpec(memory_space=plsc.GMEM))(X), "tpu_sc.GMEM"),
    ],
)
def test_what_should_give_a_value_raises(use, name):
    with pytest.raises(pl.UnsupportedError, match=f"{name} is not supported"):
        use()
