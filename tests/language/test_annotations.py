"""mypy accepts the tutorial and other valid calls, and rejects plain mistakes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import tilax as pl

ROOT = Path(__file__).parents[2]

PRELUDE = """
import dataclasses, functools, typing
import jax, jax.numpy as jnp, numpy as np
import tilax as pl
from tilax import mosaic_gpu as plgpu, tpu as pltpu

x, spec = jnp.ones((8, 128)), pl.BlockSpec((8, 128), lambda i: (i, 0))
shape, mesh = jax.ShapeDtypeStruct(x.shape, x.dtype), pltpu.create_tensorcore_mesh("core")
ref: pl.Ref

@dataclasses.dataclass
class Pair:
    first: typing.Any
    second: typing.Any

def kernel(x_ref: pl.Ref, out_ref: pl.Ref) -> None: ...
"""

RIGHT = """
ref[...] = ref[pl.ds(0, 4), 1:3] + jnp.zeros(ref.shape, ref.dtype) + jnp.zeros_like(ref)
ref[0] += 1.0
kernel(ref.at[0].at[1:], ref.reshape(2, -1).T.bitcast(jnp.int32))
ref.set(ref.get().astype(ref.dtype) * ref.ndim * ref.size * len(ref))
pl.store(ref, (0,), pl.load(ref.at[1], (0,)))
pltpu.async_copy(ref, ref.at[0], ref).wait()
pl.pallas_call(kernel, x)
pl.pallas_call(functools.partial(kernel), np.ones(3), grid=4, in_specs=[spec, None], out_specs=spec)
pl.pallas_call(kernel, [shape, x], grid=(2, np.int32(3), jnp.int32(4), pl.cdiv(9, 2)), out_specs=[spec, spec])
pl.pallas_call(kernel, {"a": shape, "b": (x, None)}, grid=[("row", 2), ("column", x.sum())], out_specs={"a": spec})
pl.pallas_call(kernel, Pair(shape, shape), in_specs=[Pair(spec, spec), {"a": [spec]}, pl.no_block_spec])
pl.pallas_call(kernel, (), grid=x.shape, in_specs=[spec] * 3, out_specs=pl.no_block_spec)
pl.pallas_call(kernel, pltpu.HBM((8,), jnp.float32), grid=jax.export.symbolic_shape("n"))
pl.pallas_call(kernel, x, scratch_shapes=[pltpu.VMEM((8,), jnp.float32), pltpu.SemaphoreType.DMA])
pl.pallas_call(kernel, x, scratch_shapes={"sems": pltpu.SemaphoreType.DMA((2,))})
pl.pallas_call(kernel, x, in_specs=[plgpu.BlockSpec((8,))], scratch_shapes=[plgpu.SMEM((8,), x.dtype), plgpu.Barrier()])
pl.pallas_call(kernel, x, scratch_shapes=[plgpu.ACC((64, 64), x.dtype), plgpu.SemaphoreType.REGULAR])
pl.pallas_call(kernel, x, grid_spec=pltpu.PrefetchScalarGridSpec(1, (2,), [spec], spec))
plgpu.kernel(kernel, shape, scratch_types=[plgpu.RefUnion(plgpu.SMEM((8,), x.dtype))])
pl.GridSpec(grid=2, in_specs=(spec,), out_specs=(spec, None)).grid[0]
pl.kernel(kernel, [shape], mesh=mesh, scratch_types=[pltpu.SemaphoreType.REGULAR])
"""

WRONG = """
ref + 1
ref.shap
ref[...] = ref
ref.at[0] = x
kernel(x, x)
kernel(ref[0], ref)
pl.pallas_call(kernel, (8, 128))
pl.pallas_call(kernel, x.shape)
pl.pallas_call(kernel, x, grid=2.0)
pl.pallas_call(kernel, x, grid=(len(x) / 2,))
pl.pallas_call(kernel, x, grid=[(2, "row")])
pl.pallas_call(kernel, x, in_specs=spec)
pl.pallas_call(kernel, x, in_specs=[(8, 128)])
pl.pallas_call(kernel, x, in_specs=[lambda i: i])
pl.pallas_call(kernel, x, out_specs=shape)
pl.pallas_call(kernel, x, scratch_shapes=[shape])
pl.GridSpec(grid=(2.5,))
pltpu.PrefetchScalarGridSpec(1, in_specs=spec)
pl.kernel(kernel, (8, 128), mesh=mesh)
"""


def test_mypy_takes_the_tutorial_and_valid_calls_but_no_mistake(tmp_path):
    pytest.importorskip("mypy")
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL | re.MULTILINE)
    calls = PRELUDE + RIGHT + WRONG
    (tmp_path / "tutorial.py").write_text("\n".join(blocks))
    (tmp_path / "calls.py").write_text(calls)
    (tmp_path / "mypy.ini").write_text("[mypy]\ncheck_untyped_defs = true\nfollow_imports = silent\n")
    command = [sys.executable, "-m", "mypy", "--cache-dir", ROOT / ".mypy_cache/users", "tutorial.py", "calls.py"]
    environment = os.environ | {"MYPYPATH": str(ROOT / "src"), "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "tutorial.py" not in done.stdout, done.stdout
    rejected = {
        calls.splitlines()[int(n) - 1] for n in re.findall(r"^calls.py:(\d+): error", done.stdout, re.MULTILINE)
    }
    assert rejected == set(WRONG.strip().splitlines()), done.stdout + done.stderr


def test_refs_and_views_are_instances_with_every_member():
    members = [name for name in vars(pl.Ref) if not name.startswith("_")]

    def kernel(x_ref: pl.Ref, out_ref: pl.Ref) -> None:
        assert all(isinstance(x, pl.Ref) for x in (x_ref, x_ref.at[0], pl.select_ref(0, x_ref, out_ref)))
        assert not isinstance(x_ref[...], pl.Ref)
        out_ref[...] = x_ref[...]
        assert [name for name in members if not hasattr(x_ref, name)] == []

    x = np.ones((2, 2), np.float32)
    assert jax.eval_shape(pl.pallas_call(kernel, x), x).shape == x.shape
