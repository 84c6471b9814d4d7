"""Six kernels without dots, beside the same work written for Numba and for `torch.compile`.

python benchmarks/compilers.py [names]

It needs `pip install numba torch`, and leaves out a peer that is missing. Speed is over the faster peer. Five of the
kernels are those of `tilax bench`. The peers' code is in `with_numba.py` and `with_torch.py`, each in the form that
suits its compiler. Every call allocates its result, and has all the cores.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import importlib.util
import statistics
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from apart import process, time_apart
from jax import lax

import tilax as pl
from tilax.runtime import host
from tilax.timing import measure
from tilax.tools import suite

PEERS = ("numba", "torch")
TOLERANCE = 1e-5


def wave(work):
    """32 leapfrog steps on periodic patches. The loop carries two fields, and rolls one along both axes."""

    def kernel(u_ref, out_ref):
        def step(_, fields):
            before, u = fields
            around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
            return u, 1.2 * u + 0.2 * around - before

        out_ref[...] = lax.fori_loop(0, 32, step, (u_ref[...], u_ref[...]))[1]

    (u,) = work.random(np.float32, (64, 64, 128))
    patch = pl.BlockSpec((None, *u.shape[1:]), lambda i: (i, 0, 0))
    call = pl.pallas_call(kernel, u, grid=len(u), in_specs=[patch], out_specs=patch)
    return call, [u]


def from_suite(name, work):
    case = suite.KERNELS[name](work)
    return case.kernel, case.inputs


FROM_SUITE = ("dequantise", "ragged-softmax", "swiglu", "n-body", "cholesky")
KERNELS = {name: partial(from_suite, name) for name in FROM_SUITE} | {"wave": wave}


def with_tilax(name):
    kernel, inputs = KERNELS[name](suite.Workload("cpu"))
    jitted = jax.jit(kernel)
    return lambda: np.asarray(jitted(*inputs))


def with_peer(peer, name):
    _, inputs = KERNELS[name](suite.Workload("cpu"))
    module = importlib.import_module(f"with_{peer}")
    return module.prepare(getattr(module, name.replace("-", "_")), map(np.array, inputs), host.usable_cpus())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", default=list(KERNELS), help=f"any of {', '.join(KERNELS)}")
    parser.add_argument("--seconds", type=float, default=3.0, help="how long to time each row")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.kernels if name not in KERNELS]:
        parser.error(f"no kernel is named {unknown[0]!r}: choose from {', '.join(KERNELS)}")
    if not (peers := [peer for peer in PEERS if importlib.util.find_spec(peer)]):
        parser.error("no peer is installed: run `pip install numba torch`")
    print(", ".join([measure.machine(), *(f"{peer} {importlib.metadata.version(peer)}" for peer in peers)]))
    print(f"{'kernel':<16}{''.join(f'{name} ms'.rjust(10) for name in ('Tilax', *peers))}{'speed':>8}  check")
    speeds, all_agree = [], True
    with contextlib.ExitStack() as stack:
        makers = [with_tilax, *(partial(with_peer, peer) for peer in peers)]
        workers = [stack.enter_context(process(JAX_PLATFORMS="cpu")) for _ in makers]
        for name in arguments.kernels:
            jobs = [(worker, partial(make, name)) for worker, make in zip(workers, makers, strict=True)]
            (ours, *theirs), times = time_apart(jobs, arguments.seconds)
            error = np.max([measure.relative_error(ours, result) for result in theirs])
            all_agree &= (agrees := error <= TOLERANCE)
            speeds.append(min(times[1:]) / times[0])
            check = f"{'ok' if agrees else 'WRONG'} (error {error:.1g})"
            print(f"{name:<16}{''.join(f'{t * 1e3:10.2f}' for t in times)}{speeds[-1]:7.2f}x  {check}", flush=True)
    print(f"Geometric mean: {statistics.geometric_mean(speeds):.2f}x the faster peer")
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
