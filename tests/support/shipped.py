"""`tilax.install()` changes the process, so each test runs its own module as a script, with the name of a check."""

import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np


def run_check(file, name):
    tests = Path(__file__).parents[1]
    paths = os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, file, name], os.environ | {"PYTHONPATH": paths}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


def shipped(name):
    return importlib.import_module(f"jax.experimental.pallas.ops.{name}")


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_agree(kernel, reference, args, *, gradients=False):
    def run(function, *args):
        if not gradients:
            return function(*args)
        out, backward = jax.vjp(function, *args)
        return out, backward(jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape))

    with jax.default_matmul_precision("highest"):
        results = [jax.jit(functools.partial(run, function))(*args) for function in (kernel, reference)]
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), *results)
