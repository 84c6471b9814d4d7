"""Check a suite of kernels, and print their speed beside XLA's and the machine's peaks."""

import argparse
import json
import math
import statistics
from dataclasses import asdict
from typing import Any

import jax

from tilax.timing import measure
from tilax.timing.measure import Result
from tilax.timing.peaks import measure_peaks
from tilax.tools.suite import KERNELS, SIZES, Workload

JSON_VERSION = 1


def kernels_named(text: str) -> list[str]:
    """One kernel, or a family such as "matmul"."""
    if names := [name for name in KERNELS if text in (name, name.partition("-")[0])]:
        return names
    raise argparse.ArgumentTypeError(f"no kernel is named {text!r}: choose from {', '.join(KERNELS)}")


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a positive number")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kernels", nargs="*", type=kernels_named, help=f"names or their first words (all): {', '.join(KERNELS)}")
    add("--size", choices=SIZES, help="the problems' size (that of the device)")
    add("--scale", type=_positive, default=1.0, help="multiplies the work of each kernel (1)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="replaces each kernel's floating-point type")
    add("--seconds", type=_positive, default=1.0, help="how long to time each kernel (1)")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> int:
    size = arguments.size or ("cpu" if jax.default_backend() == "cpu" else "gpu")
    work = Workload(size, arguments.scale, arguments.dtype)
    peaks = measure_peaks(min(arguments.seconds, 0.2))

    def show(line: str) -> None:
        if not arguments.json:
            print(line, flush=True)

    show(f"{measure.machine()}\nMeasured peaks: {peaks}\n{'of peak':>7}  {measure.HEADER}")
    records: list[dict[str, Any]] = []
    for name in dict.fromkeys(name for family in arguments.kernels or [KERNELS] for name in family):
        case = KERNELS[name](work)
        dtype = max(case.inputs, key=lambda x: x.size).dtype.name
        result = measure.measure(f"{name} {dtype}", case, arguments.seconds)
        of_peak = peaks.least_seconds(result.operations, dtype, result.bytes) / result.kernel_seconds
        show(f"{of_peak:7.0%}  {measure.row(result)}")
        records.append(_record(result) | {"name": name, "dtype": dtype, "of_peak": of_peak})
    mean = statistics.geometric_mean(record["speed"] for record in records)
    show(f"Geometric mean: {mean:.2f}x XLA")
    if arguments.json:
        setting = {"version": JSON_VERSION, "machine": measure.machine(), "size": size, "scale": work.scale}
        print(json.dumps(setting | {"peaks": asdict(peaks), "kernels": records, "geometric_mean": mean}, indent=2))
    return 0 if all(record["correct"] for record in records) else 1


def _record(result: Result) -> dict[str, Any]:
    error = result.error if math.isfinite(result.error) else None  # JSON has no NaN.
    return asdict(result) | {"error": error, "speed": result.speed}
