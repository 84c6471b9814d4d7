"""The Mosaic GPU kernels that JAX ships, unmodified, against plain JAX."""

import functools
import sys

import gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.shipped import normal, run_check, shipped

import tilax

SIZES = np.int32([150, 0, 7, 99])  # Of the groups of a ragged dot.
OWNERS = np.repeat(np.arange(len(SIZES)), SIZES)


def halves(*shapes):
    return [x.astype(np.float16) for x in normal(*shapes)]


def wide(x):
    return np.asarray(x, np.float32)


def assert_close(actual, expected, tolerance=2e-3):
    """Within a few roundings to float16 of the largest element."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(wide(actual), wide(expected), rtol=0, atol=tolerance * np.abs(wide(expected)).max())


def hopper_matmul():
    module = shipped("gpu.hopper_matmul_mgpu")
    a, b, c = halves((128, 192), (192, 384), (128, 384))
    config = module.TuningConfig(64, 64, 64, 2, grid_tile_width=2, cluster_dimension=module.MatmulDimension.M)
    assert_close(module.matmul(a, b, c, config), wide(a) @ wide(b) + c)


def hopper_mixed_type_matmul():
    module = shipped("gpu.hopper_mixed_type_matmul_mgpu")
    a, b = halves((128, 256), (256, 256))
    a = (20 * a).astype(np.int8)
    config = module.TuningConfig(64, 64, 128, 2)
    assert_close(module.mixed_matmul_kernel(a, b, out_dtype=np.float16, config=config), wide(a) @ wide(b))


def blackwell_matmul():
    module = shipped("gpu.blackwell_matmul_mgpu")
    a, b = halves((256, 192), (192, 512))
    for collective in (False, True):
        assert_close(module.matmul_kernel(a, b, module.TuningConfig(128, 128, 64, 2, collective)), wide(a) @ wide(b))


def ragged_dot():
    a, b = halves((256, 128), (4, 128, 128))
    options = {"block_m": 64, "block_n": 64, "block_k": 64, "max_concurrent_steps": 2, "grid_block_n": 1}
    result = shipped("gpu.ragged_dot_mgpu").ragged_dot(a, b, group_sizes=SIZES, **options)
    assert_close(result, np.einsum("mk,mkn->mn", wide(a), wide(b)[OWNERS]))


def transposed_ragged_dot():
    a, b = halves((256, 128), (256, 128))
    options = {"block_m": 64, "block_n": 64, "block_k": 64, "max_concurrent_steps": 2, "grid_block_n": 1}
    result = shipped("gpu.transposed_ragged_dot_mgpu").transposed_ragged_dot(a, b, group_sizes=SIZES, **options)
    assert_close(result, np.stack([wide(a)[g == OWNERS].T @ wide(b)[g == OWNERS] for g in range(len(SIZES))]))


def blackwell_ragged_dot():
    module = shipped("gpu.blackwell_ragged_dot_mgpu")
    a, b = halves((256, 192), (4, 192, 256))
    config = module.TuningConfig(128, 128, 64, 2, True, 1, shipped("gpu.blackwell_matmul_mgpu").MatmulDimension.N)
    result = module.ragged_dot_kernel(a, b, jnp.asarray(SIZES), config)
    assert_close(result, np.einsum("mk,mkn->mn", wide(a), wide(b)[OWNERS]))


def attention():
    module = shipped("gpu.attention_mgpu")
    q, k, v, weights = halves((1, 256, 2, 64), (1, 256, 1, 64), (1, 256, 1, 64), (1, 256, 2, 64))
    q /= 4
    blocks = dict.fromkeys(("block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq"), 64)
    config = functools.partial(module.TuningConfig, block_q=64, block_kv=64, max_concurrent_steps=2)

    def reference(q, k, v, causal=False):
        return jax.nn.dot_product_attention(*(x.astype(np.float32) for x in (q, k, v)), scale=1.0, is_causal=causal)

    assert_close(module.attention(q, k, v, config(causal=True)), reference(q, k, v, causal=True))
    assert_close(module.attention_with_pipeline_emitter(q, k, v, config()), reference(q, k, v))
    ours = functools.partial(module.attention, config=config(compute_wgs_bwd=2, **blocks))
    gradients = [jax.grad(lambda *x, f=f: (f(*x) * weights).sum(), (0, 1, 2))(q, k, v) for f in (ours, reference)]
    jax.tree.map(functools.partial(assert_close, tolerance=1e-2), *gradients)


def on_devices(function, *args):
    """Each device gets its share of the rows of each argument, and the results are stacked likewise."""
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False))(
        *args
    )


def all_gather():
    (x,) = normal((16, 1024))
    result = on_devices(functools.partial(shipped("gpu.all_gather_mgpu").all_gather, axis_name="x"), x)
    np.testing.assert_array_equal(result, np.vstack([x, x]))


def reduce_scatter():
    (x,) = normal((32, 1024))
    result = on_devices(functools.partial(shipped("gpu.reduce_scatter_mgpu").reduce_scatter, axis_name="x"), x)
    np.testing.assert_array_equal(result, x[:16] + x[16:])


def collective_matmul():
    module = shipped("gpu.collective_matmul_mgpu")
    a, b = halves((256, 192), (2 * 192, 256))
    run = functools.partial(module.all_gather_lhs_matmul, axis_name="x", config=module.TuningConfig(64, 64, 64, 2))
    assert_close(on_devices(run, a, b), np.vstack([wide(a) @ part for part in np.split(wide(b), 2)]))


ON_ONE_DEVICE = """
    hopper_matmul hopper_mixed_type_matmul blackwell_matmul attention
    ragged_dot transposed_ragged_dot blackwell_ragged_dot
"""
CASES = [(check, backend) for check in ON_ONE_DEVICE.split() for backend in ("cpu", "ptx", "cuda")]
CASES += [(check, "cpu") for check in ("all_gather", "reduce_scatter", "collective_matmul")]


@pytest.mark.parametrize(
    ("check", "backend"),
    [CASES[0], *(pytest.param(*case, marks=pytest.mark.slow) for case in CASES[1:])],
    indirect=["backend"],
)
def test_kernel(check, backend):
    run_check(__file__, check)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    assert tilax.install()
    with gpus.ptx_backends():
        for name in sys.argv[1:]:
            globals()[name]()
