"""Check a kernel of tilax.ops, and print its speed beside XLA's."""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import jax.numpy as jnp

from tilax import ops
from tilax.tools import measure
from tilax.tools.measure import Case

_DTYPES = ("float32", "bfloat16", "float16", "int8", "uint8")


def _matmul_cases(size: int | None, dtypes: Sequence[str] | None) -> Iterator[Case]:
    size = size or (2048 if jax.default_backend() == "cpu" else 4096)
    for dtype in dtypes or ("float32", "bfloat16", "int8"):
        out_dtype = jnp.int32 if "int" in dtype else dtype
        kernel = partial(ops.matmul, out_dtype=out_dtype)
        reference = partial(jnp.dot, preferred_element_type=out_dtype)
        inputs = [measure.random_array((size, size), dtype, seed) for seed in range(2)]
        yield Case(f"matmul {size}^3 {dtype}", kernel, reference, inputs, 2 * size**3)


_KERNELS = {"matmul": _matmul_cases}


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return kind(text)

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kernel", choices=_KERNELS)
    parser.add_argument("--size", type=_positive(int), help="the length of each axis (2048 on a CPU, 4096 on a GPU)")
    parser.add_argument("--dtype", choices=_DTYPES, action="append", help="an input type; may be repeated")
    parser.add_argument("--seconds", type=_positive(float), default=2.0, help="how long to time each case (2)")


def run(arguments: argparse.Namespace) -> int:
    print(measure.machine(), measure.HEADER, sep="\n", flush=True)
    correct = True
    for case in _KERNELS[arguments.kernel](arguments.size, arguments.dtype):
        result = measure.measure(case, arguments.seconds)
        print(measure.row(result), flush=True)
        correct &= result.correct
    return 0 if correct else 1
