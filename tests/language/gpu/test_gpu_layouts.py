"""Layouts and the other hints, and the calls that need the Mosaic compiler."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.gpu_kernels import counting, interpreted, ints, launch

import tilax as pl
from tilax import mosaic_gpu as plgpu

Layout = plgpu.Layout


def test_layouts_are_values():
    def made():
        return [
            *Layout,
            *plgpu.TMEMLayout,
            Layout.WG_STRIDED([8, 16], vec_size=2),
            Layout.WG_STRIDED([8, 16], vec_size=4),
            Layout.TILED(plgpu.Tiling([[64, 8]]), warp_dims=(plgpu.Replicated(4),)),
            plgpu.TMEMLayout.M64_COLLECTIVE_LAYOUT(160),
            Layout.WGMMA.reduce(0),
            Layout.WGMMA.reduce(1),
            Layout.WG_SPLAT((2, 2)).reduce((0, 1)),
        ]

    assert made() == made() and len(set(made() + made())) == len(made()) == 31
    assert Layout.WGMMA.reduce(1) == Layout.WGMMA.reduce([1])
    assert Layout.MMA_LHS(jnp.float16) == Layout.MMA_LHS(np.dtype("float16"))


@pytest.mark.parametrize(("bits", "swizzle"), [(2048, 128), (1536, 64), (768, 32), (128, 16)])
def test_find_swizzle(bits, swizzle):
    assert plgpu.find_swizzle(bits) == swizzle


@interpreted
def test_hints_change_no_value(backend):
    @launch(ints(4, 8))
    def run(x_ref, out_ref):
        plgpu.set_max_registers(232, action="increase")
        plgpu.griddepcontrol_wait()
        plgpu.async_prefetch(x_ref, predicate=False)
        x = plgpu.layout_cast(plgpu.load(x_ref, layout=Layout.WGMMA, optimized=False), Layout.TCGEN05)
        plgpu.print_layout("x: {}", x)
        columns = plgpu.broadcasted_iota(np.int32, x.shape, 1, layout=Layout.WGMMA)
        plgpu.store(out_ref, x + columns * plgpu.load(x_ref, (1, 0)))
        plgpu.griddepcontrol_launch_dependents()

    x = counting(4, 8)
    np.testing.assert_array_equal(run(x), x + 9 * np.arange(8))


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min"])
def test_reductions_keep_the_dtype(name):
    x = counting(3, 40, dtype=np.int8)
    result = getattr(plgpu, name)(x, 1, True, accumulator_ilp=2)
    np.testing.assert_array_equal(result, getattr(np, name)(x, 1, keepdims=True).astype(np.int8), strict=True)


@plgpu.inline_mgpu(
    arg_types=(plgpu.RefType(write=False),), return_type=plgpu.ShapeDtypeStruct((), np.int32, Layout.WG_SPLAT)
)
def warp_any(context, ref):
    """Only in Tokamax does this name mean anything."""
    raise AssertionError("it must never run")


@pytest.mark.parametrize(
    ("use", "error", "text"),
    [
        (warp_any, pl.UnsupportedError, "warp_any is an inline_mgpu function"),
        (lambda ref: Layout.WGMMA.reduce(0).to_mgpu(), pl.UnsupportedError, "to_mgpu"),
        (lambda ref: plgpu.as_torch_kernel(print), pl.UnsupportedError, "as_torch_kernel"),
        (lambda ref: plgpu.transform_ref(ref, plgpu.SwizzleTransform(32)), pl.UnsupportedError, "transform_ref"),
        (lambda ref: plgpu.find_swizzle(96, "lhs"), ValueError, "No swizzle fits lhs"),
        (lambda ref: plgpu.set_max_registers(40, action="lower"), ValueError, "unknown action"),
        (lambda ref: plgpu.load(ref[...]), TypeError, "load takes Refs"),
    ],
)
def test_mistakes_name_their_line(use, error, text):
    with pytest.raises(error, match=rf"(?s){text}.*test_gpu_layouts.py.*Fix: "):
        launch(ints(2))(lambda out_ref: use(out_ref))()
