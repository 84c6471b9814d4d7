"""Run a Python program with every kernel in the checker."""

import argparse
import os

from tilax.tools import run as runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nans", action="store_true", help="also trace each NaN in an output to where it was made")
    runner.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    os.environ["TILAX_CHECK"] = "nans" if arguments.nans else "1"
    return runner.run(arguments)
