"""The command line. A subcommand is a module with `add_arguments(parser)` and `run(arguments) -> int`."""

import argparse
import sys
from collections.abc import Sequence

from tilax.errors import TilaxError
from tilax.tools import bench, cache, check, doctor, explain, run

_SUBCOMMANDS = {"run": run, "check": check, "explain": explain, "bench": bench, "doctor": doctor, "cache": cache}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("tilax", description="Pallas kernels, compiled for CPUs and NVIDIA GPUs.")
    subparsers = parser.add_subparsers(dest="command", title="commands", required=True)
    for name, module in _SUBCOMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return _SUBCOMMANDS[arguments.command].run(arguments)
    except TilaxError as error:
        print(f"tilax: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
