"""Value and gradient of the kernels of `tilax bench`, beside `jax.value_and_grad` of their references.

python benchmarks/gradients.py [names]
"""

import sys
from functools import partial

import jax
import jax.numpy as jnp

from tilax.timing import measure
from tilax.tools.suite import KERNELS, Workload

SECONDS = 2.0
USUAL = ("matmul-tpu", "softmax", "rms-norm", "scan", "attention-tpu", "attention-triton", "cross-entropy", "stencil")
LONG = 8192


def value_and_grad(function, inputs):
    def loss(*args):
        y = function(*args).astype(jnp.float32)
        return (y * jnp.cos(jnp.arange(y.shape[-1], dtype=jnp.float32))).sum()

    floats = tuple(n for n, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.floating))
    return jax.jit(jax.value_and_grad(loss, floats)).lower(*inputs).compile()


def main():
    print(f"{measure.machine()}\n{'kernel':<20}{'Tilax ms':>10}{'XLA ms':>10}{'speed':>8}  check")
    all_agree = True
    for name in sys.argv[1:] or USUAL:
        case = KERNELS[name](Workload("cpu", dtype="float32"))
        calls = [partial(value_and_grad(f, case.inputs), *case.inputs) for f in (case.kernel, case.reference)]
        error = max(map(measure.relative_error, *(call()[1] for call in calls)))
        all_agree &= error < 1e-4
        ours, theirs = measure.time_together(calls, SECONDS)
        check = f"{'ok' if error < 1e-4 else 'WRONG'} (error {error:.1g})"
        print(f"{name:<20}{ours * 1e3:10.1f}{theirs * 1e3:10.1f}{theirs / ours:7.2f}x  {check}", flush=True)
        if name.startswith("attention"):
            case = KERNELS[name](Workload("cpu", (LONG / case.inputs[0].shape[1]) ** 2, "float32", abstract=True))
            sizes = [
                value_and_grad(f, case.inputs).memory_analysis().temp_size_in_bytes
                for f in (case.kernel, case.reference)
            ]
            ours, theirs = (f"{size / 1e6:.0f} MB" for size in sizes)
            print(f"  at length {case.inputs[0].shape[1]}, XLA's temporaries take {ours} and {theirs}")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
