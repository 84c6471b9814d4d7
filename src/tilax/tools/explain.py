"""Say how each kernel of a Python program is compiled, and how fast it runs."""

import argparse
import os

from tilax.errors import SetupError
from tilax.inspection.targets import parse_target
from tilax.tools import run as runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="cpu, cuda, or a GPU such as sm_80 (default: JAX's device)")
    parser.add_argument("--html", metavar="FILE", help="also save the report as a page")
    parser.add_argument("--passes", action="store_true", help="also print the IR after each pass")
    parser.add_argument("--code", action="store_true", help="also print the generated C (Triton is always printed)")
    runner.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    parse_target(arguments.target)
    page = arguments.html and os.path.abspath(arguments.html)
    if page and (os.path.isdir(page) or not os.path.isdir(os.path.dirname(page))):
        raise SetupError(f"The page cannot be saved as {page!r}.", fix="Give --html a file in a folder that exists.")
    settings = [arguments.target or "", page or "", "1" * arguments.passes, "1" * arguments.code]
    runner.start([os.path.join(os.path.dirname(__file__), "explain_script.py"), *settings], arguments)
