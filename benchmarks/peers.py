"""JAX's TPU matmul and flash attention, compiled by Tilax, beside other ways to do the same work on a CPU.

python benchmarks/peers.py [interpreter numpy torch]

"interpreter" is the same kernel under Pallas's own `interpret=True`, jitted. "torch" needs PyTorch.
"""

import argparse
import contextlib
import importlib.util
import os
import sys
from functools import partial

import jax
import numpy as np
from apart import process, time_apart

import tilax
from tilax.runtime import host
from tilax.timing import measure

SHAPES = {"matmul": [(2048, 2048)] * 2, "attention": [(1, 8, 2048, 128)] * 3}
BLOCK = 512


def inputs(job, dtype):
    return [measure.random_array(shape, dtype, seed) for seed, shape in enumerate(SHAPES[job])]


def shipped_kernel(job, dtype, mode=contextlib.nullcontext):
    from jax.experimental.pallas.ops.tpu import flash_attention, matmul

    if job == "matmul":
        kernel = partial(matmul.matmul, block_shape=(BLOCK, BLOCK), block_k=256)
    else:
        sizes = flash_attention.BlockSizes(block_q=BLOCK, block_k_major=BLOCK, block_k=BLOCK, block_b=1)
        kernel = partial(flash_attention.flash_attention, causal=True, sm_scale=128**-0.5, block_sizes=sizes)
    arrays = inputs(job, dtype)
    with mode():
        compiled = jax.jit(kernel).lower(*arrays).compile()
    return lambda: np.asarray(compiled(*arrays))


def with_tilax(job, dtype):
    tilax.install()
    return shipped_kernel(job, dtype)


def with_interpreter(job, dtype):
    from jax.experimental.pallas import tpu

    return shipped_kernel(job, dtype, partial(tpu.force_tpu_interpret_mode, True))


def with_numpy(job, dtype):
    return partial(np.matmul, *map(np.array, inputs(job, dtype)))


def with_torch(job, dtype):
    import torch

    torch.set_num_threads(host.usable_cpus())
    tensors = [torch.tensor(np.asarray(x, np.float32)).to(getattr(torch, dtype)) for x in inputs(job, dtype)]
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    function = torch.matmul if job == "matmul" else attend
    return lambda: function(*tensors).view(torch.uint8).numpy().view(dtype)


PEERS = {
    "interpreter": (with_interpreter, [("matmul", "float32"), ("attention", "float32")]),
    "numpy": (with_numpy, [("matmul", "float32")]),
    "torch": (with_torch, [(job, dtype) for job in SHAPES for dtype in ("float32", "bfloat16")]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", nargs="*", default=list(PEERS), help=f"any of {', '.join(PEERS)}")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each row")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.peers if name not in PEERS]:
        parser.error(f"no peer is named {unknown[0]!r}: choose from {', '.join(PEERS)}")
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # The new processes' BLAS picks its own kernels.
        os.environ.pop(variable, None)
    print(measure.machine())
    print(f"{'peer':<13}{'case':<20}{'Tilax ms':>10}{'peer ms':>10}{'speed':>8}  check")
    all_agree = True
    with process() as ours:
        for name in arguments.peers:
            if name == "torch" and not importlib.util.find_spec("torch"):
                print(f"{name:<13}not installed")
                continue
            prepare, rows = PEERS[name]
            with process() as theirs:
                for row in rows:
                    jobs = [(ours, partial(with_tilax, *row)), (theirs, partial(prepare, *row))]
                    results, (our_time, their_time) = time_apart(jobs, arguments.seconds)
                    error = measure.relative_error(*results)
                    all_agree &= (agrees := error <= (1e-5 if row[1] == "float32" else 2e-2))
                    times = f"{our_time * 1e3:10.2f}{their_time * 1e3:10.2f}{their_time / our_time:7.2f}x"
                    check = f"{'ok' if agrees else 'WRONG'} (error {error:.1g})"
                    print(f"{name:<13}{' '.join(row):<20}{times}  {check}", flush=True)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
