"""`ops.attention`, causal at length 2,048, beside JAX's own and, where it is installed, PyTorch's on the CPU.

python benchmarks/attention.py [--gradients]
"""

import argparse
import importlib.util
import sys
from functools import partial

import jax
import numpy as np

from tilax import ops
from tilax.runtime import host
from tilax.timing import measure

ROUNDS = 5
SHAPES = ((1, 2048, 12, 64), (1, 2048, 8, 128))  # Batch, length, heads, depth.


def jax_call(attention, inputs, gradients):
    """Gives the result, or the gradients of half its sum of squares."""
    attend = partial(attention, is_causal=True)

    def backward(*qkv):
        out, pull_back = jax.vjp(attend, *qkv)
        return pull_back(out)

    return partial(jax.jit(backward if gradients else lambda *qkv: [attend(*qkv)]), *inputs)


def torch_call(inputs, gradients):
    """PyTorch gets its own layout, with the heads first, outside the timing."""
    import torch

    torch.set_num_threads(host.usable_cpus())
    qkv = [torch.tensor(np.asarray(x).swapaxes(1, 2).copy(), requires_grad=gradients) for x in inputs]

    def call():
        out = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        results = torch.autograd.grad(out, qkv, out.detach()) if gradients else [out]
        return [x.numpy().swapaxes(1, 2) for x in results]

    return call


def best_times(calls):
    """The rivals take turns of several calls, since the threads of each spin for a while after it ends."""
    rounds = [[measure.time_together([call], 0)[0] for call in calls] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gradients", action="store_true", help="time the forward and backward passes together")
    gradients = parser.parse_args().gradients
    has_torch = jax.default_backend() == "cpu" and importlib.util.find_spec("torch") is not None
    print(f"{measure.machine()}, float32" + ("" if has_torch else ", without PyTorch"))
    all_agree = True
    for shape in SHAPES:
        inputs = [measure.random_array(shape, "float32", seed) for seed in range(3)]
        ours = jax_call(ops.attention, inputs, gradients)
        rivals = {"JAX": jax_call(jax.nn.dot_product_attention, inputs, gradients)}
        if has_torch:
            rivals["PyTorch"] = torch_call(inputs, gradients)
        error = max(max(map(measure.relative_error, ours(), rival())) for rival in rivals.values())
        agrees = error < (1e-5 if jax.default_backend() == "cpu" else 5e-3)
        all_agree &= agrees
        seconds, *theirs = best_times([ours, *rivals.values()])
        speeds = ", ".join(
            f"{t / seconds:.2f}x {name} ({t * 1e3:.1f} ms)" for name, t in zip(rivals, theirs, strict=True)
        )
        check = f"{'ok' if agrees else 'WRONG'} (error {error:.1g})"
        print(f"{list(shape)}: {seconds * 1e3:.1f} ms, {speeds}, {check}", flush=True)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
