"""How the time and memory of the kernels of `tilax bench` grow with their work.

python benchmarks/scaling.py [attention softmax ...] [--scales 1 10]

"growth" is the time per operation of the larger problem over that of the smaller: 1 is linear. "temporary" is what
XLA allocates beside the inputs and the result, for the kernel and for its reference.
"""

import argparse
from functools import partial

import jax

from tilax.timing import measure
from tilax.tools.bench import kernels_named
from tilax.tools.suite import KERNELS, Workload


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kernels", nargs="*", type=kernels_named, default=[KERNELS])
    parser.add_argument("--scales", type=float, nargs=2, default=[1, 10], help="multiples of the usual work")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each row")
    arguments = parser.parse_args()
    size = "cpu" if jax.default_backend() == "cpu" else "gpu"
    print(measure.machine())
    print(f"{'kernel':<20}{'small ms':>10}{'large ms':>10}{'work':>8}{'growth':>8}  temporary MB: Tilax, XLA")
    for name in (name for family in arguments.kernels for name in family):
        small, large = cases = [KERNELS[name](Workload(size, scale)) for scale in arguments.scales]
        compiled = [jax.jit(case.kernel).lower(*case.inputs).compile() for case in cases]
        calls = [partial(kernel, *case.inputs) for kernel, case in zip(compiled, cases, strict=True)]
        before, after = measure.time_together(calls, arguments.seconds)
        work = large.operations / small.operations
        programs = compiled[1], jax.jit(large.reference).lower(*large.inputs).compile()
        temporary = ", ".join(f"{program.memory_analysis().temp_size_in_bytes / 1e6:.0f}" for program in programs)
        times = f"{before * 1e3:10.2f}{after * 1e3:10.2f}{work:7.1f}x{after / before / work:8.2f}"
        print(f"{name:<20}{times}  {temporary}", flush=True)


if __name__ == "__main__":
    main()
