"""The checker beside JAX's TPU interpreter with race detection on.

    python benchmarks/checker.py [KERNEL.py ...]

Each file imports JAX's Pallas, and defines `run(*arrays)` and `make_args("small")`. The default is JAX's TPU matmul.
"""

import runpy
import subprocess
import sys


def load(path):
    import jax.numpy as jnp

    if path != "matmul":
        names = runpy.run_path(path)
        return names["run"], names["make_args"]("small")
    from jax.experimental.pallas.ops.tpu.matmul import matmul

    return lambda x, y: matmul(x, y, block_shape=(128, 128), block_k=128), [jnp.ones((512, 512))] * 2


def seconds(side, path):
    import jax

    import tilax
    from tilax.timing.measure import time_call

    if side == "tilax":
        tilax.install()
    from jax.experimental.pallas import tpu as pltpu

    run, args = load(path)
    f = jax.jit(run)
    with (
        tilax.checked() if side == "tilax" else pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(detect_races=True))
    ):
        times = [time_call(lambda: f(*args)) for _ in range(3)]
    return min(times[1:])


def in_a_process(side, path):
    done = subprocess.run([sys.executable, __file__, "--side", side, path], capture_output=True, text=True)
    return float("nan") if done.returncode else float(done.stdout.split()[-1])


if __name__ == "__main__":
    if sys.argv[1:2] == ["--side"]:
        print(seconds(*sys.argv[2:]))
    else:
        for path in sys.argv[1:] or ["matmul"]:
            ours, theirs = in_a_process("tilax", path), in_a_process("jax", path)
            print(f"{path}: {ours * 1e3:.0f} ms, against {theirs * 1e3:.0f} ms: {theirs / ours:.1f}x", flush=True)
