"""What threads and huge pages are worth to the kernels of `tilax bench`, on a CPU.

python benchmarks/settings.py threads matmul attention  # one thread, then one for each core
python benchmarks/settings.py huge-pages                # without them, then with them
"""

import argparse
import sys
from functools import partial

import jax
import numpy as np
from apart import process, time_apart

from tilax.runtime import host
from tilax.timing import measure
from tilax.tools.bench import kernels_named
from tilax.tools.suite import KERNELS, Workload

SETTINGS = {
    "threads": ("TILAX_NUM_THREADS", "1", str(host.usable_cpus())),
    "huge-pages": ("TILAX_HUGE_PAGES", "0", "1"),
}


def prepare(name):
    case = KERNELS[name](Workload("cpu"))
    kernel = jax.jit(case.kernel)
    return lambda: np.asarray(kernel(*case.inputs))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("kernels", nargs="*", type=kernels_named, default=[KERNELS])
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each row")
    arguments = parser.parse_args()
    variable, *values = SETTINGS[arguments.setting]
    print(measure.machine())
    print(f"{variable:<20}{''.join(f'{value:>13}' for value in values)}{'gain':>8}  results")
    all_equal = True
    with process(**{variable: values[0]}) as first, process(**{variable: values[1]}) as second:
        for name in (name for family in arguments.kernels for name in family):
            jobs = [(worker, partial(prepare, name)) for worker in (first, second)]
            results, (before, after) = time_apart(jobs, arguments.seconds)
            all_equal &= (equal := np.array_equal(*results))
            times = f"{before * 1e3:10.2f} ms{after * 1e3:10.2f} ms{before / after:7.2f}x"
            print(f"{name:<20}{times}  {'equal' if equal else 'DIFFERENT'}", flush=True)
    return 0 if all_equal else 1


if __name__ == "__main__":
    sys.exit(main())
