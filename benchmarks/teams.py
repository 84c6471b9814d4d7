"""Kernels over several devices and cores: a ring all-gather beside `lax.all_gather`, and two cores beside one.

python benchmarks/teams.py
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import tilax
from tilax import tpu as pltpu
from tilax.timing import measure

SECONDS = 2.0


def compare(title, ours, theirs):
    same = all(map(np.array_equal, jax.tree.leaves(ours()), jax.tree.leaves(theirs())))
    our_time, their_time = measure.time_together([ours, theirs], SECONDS)
    times = f"{our_time * 1e3:8.2f} ms {their_time * 1e3:8.2f} ms {their_time / our_time:6.2f}x"
    print(f"{title:<48}{times}  {'ok' if same else 'WRONG'}", flush=True)
    return same


def all_gather(count):
    from jax.experimental.pallas.ops.tpu.all_gather import all_gather

    mesh = jax.make_mesh((count,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:count])
    x = jax.device_put(measure.random_array((4096, 4096), np.float32, 0), jax.NamedSharding(mesh, jax.P("x")))
    gather = partial(lax.all_gather, axis_name="x", tiled=True)
    theirs = jax.jit(jax.shard_map(gather, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P(), check_vma=False))
    ours = partial(all_gather, x, mesh=mesh, axis_name="x")
    return compare(f"all-gather of 64 MB on {count} devices, beside lax", ours, partial(theirs, x))


def matmul_on(cores):
    x, y = (measure.random_array((2048, 2048), np.float32, seed) for seed in range(2))
    specs = {
        "in_specs": [
            tilax.BlockSpec((512, 2048), lambda i, j: (i, 0)),
            tilax.BlockSpec((2048, 512), lambda i, j: (0, j)),
        ],
        "out_specs": tilax.BlockSpec((512, 512), lambda i, j: (i, j)),
    }

    def step(x_ref, y_ref, out_ref):
        out_ref[...] = jnp.dot(x_ref[...], y_ref[...])

    def body(*refs):
        split = {"core_axis_name": "core", "dimension_semantics": (pltpu.PARALLEL,) * 2}
        pltpu.emit_pipeline(step, grid=(4, 4), **specs, **split)(*refs)

    return partial(jax.jit(tilax.kernel(body, x, mesh=pltpu.create_tensorcore_mesh("core", num_cores=cores))), x, y)


def main():
    jax.config.update("jax_num_cpu_devices", 8)
    tilax.install()
    print(measure.machine())
    agree = [
        *map(all_gather, (2, 4, 8)),
        compare("matmul of 2048^3 on two cores, beside one", matmul_on(2), matmul_on(1)),
    ]
    return 0 if all(agree) else 1


if __name__ == "__main__":
    sys.exit(main())
