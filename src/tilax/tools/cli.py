"""The command line. Each command is a function of the parsed arguments, whose docstring is its help."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from tilax.errors import TilaxError
from tilax.tools import bench, doctor, programs
from tilax.tools.suite import KERNELS, SIZES
from tilax_hook.devices import KNOWN


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.function(arguments)
    except TilaxError as error:
        print(f"tilax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tilax", description="Pallas kernels, compiled for CPUs and NVIDIA GPUs.")
    subparsers = parser.add_subparsers(dest="command", title="commands", required=True)

    def command(name: str, function: Callable[[argparse.Namespace], int]) -> Callable[..., object]:
        """Add a command, and return the function that adds its arguments."""
        subparser = subparsers.add_parser(name, help=function.__doc__, description=function.__doc__)
        subparser.set_defaults(function=function)
        return subparser.add_argument

    _add_program(command("run", programs.run))

    add = command("check", programs.check)
    add("--nans", action="store_true", help="also trace each NaN in an output to where it was made")
    _add_program(add)

    add = command("explain", programs.explain)
    add("--target", help="cpu, cuda, or a GPU such as sm_80 (default: JAX's device)")
    add("--html", metavar="FILE", help="also save the report as a page")
    add("--passes", action="store_true", help="also print the IR after each pass")
    add("--code", action="store_true", help="also print the generated C (Triton is always printed)")
    _add_program(add)

    add = command("bench", bench.run)
    add("kernels", nargs="*", type=bench.kernels_named, help=f"names or their first words (all): {', '.join(KERNELS)}")
    add("--size", choices=SIZES, help="the problems' size (that of the device)")
    add("--scale", type=_positive, default=1.0, help="multiplies the work of each kernel (1)")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="replaces each kernel's floating-point type")
    add("--seconds", type=_positive, default=1.0, help="how long to time each kernel (1)")
    add("--json", action="store_true", help="print JSON instead of a table")

    command("doctor", doctor.run)

    add = command("cache", doctor.show_or_clear_cache)
    add("action", nargs="?", choices=["show", "clear"], default="show")
    return parser


def _add_program(add: Callable[..., object]) -> None:
    add("--as", dest="device", help=f"let the CPU stand in for one of: {', '.join(KNOWN)}")
    add("-m", dest="is_module", action="store_true", help="the program is a module, as in `python -m`")
    add("program", nargs=argparse.PARSER, help="a script, and its arguments")


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text} is not a positive number")
