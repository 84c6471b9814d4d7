"""`tilax bench`."""

import argparse
import json
import math
import statistics
from dataclasses import asdict
from typing import Any

import jax

from tilax.timing import measure
from tilax.timing.peaks import measure_peaks
from tilax.tools.suite import KERNELS, Workload

JSON_VERSION = 1


def kernels_named(text: str) -> list[str]:
    """One kernel, or a family such as "matmul"."""
    if names := [name for name in KERNELS if text in (name, name.partition("-")[0])]:
        return names
    raise argparse.ArgumentTypeError(f"no kernel is named {text!r}: choose from {', '.join(KERNELS)}")


def run(arguments: argparse.Namespace) -> int:
    """Check a suite of kernels, and print their speed beside XLA's and the machine's peaks."""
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
        error = result.error if math.isfinite(result.error) else None  # JSON has no NaN.
        extra = {"name": name, "error": error, "speed": result.speed, "dtype": dtype, "of_peak": of_peak}
        records.append(asdict(result) | extra)
    mean = statistics.geometric_mean(record["speed"] for record in records)
    show(f"Geometric mean: {mean:.2f}x XLA")
    if arguments.json:
        setting = {"version": JSON_VERSION, "machine": measure.machine(), "size": size, "scale": work.scale}
        print(json.dumps(setting | {"peaks": asdict(peaks), "kernels": records, "geometric_mean": mean}, indent=2))
    return 0 if all(record["correct"] for record in records) else 1
