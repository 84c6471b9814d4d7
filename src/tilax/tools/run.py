"""Run a Python program with Tilax in the place of JAX's Pallas."""

import argparse
import os
import sys
from typing import NoReturn

import tilax_hook
from tilax.errors import SetupError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in `python -m`")
    parser.add_argument("program", nargs=argparse.PARSER, help="a script, and its arguments")


def run(arguments: argparse.Namespace) -> int:
    start([tilax_hook.__file__], arguments)


def start(starter: list[str], arguments: argparse.Namespace) -> NoReturn:
    """Hand the program to a script in a new interpreter, as this one has imported JAX and so fixed its settings."""
    script = arguments.program[0]
    if not (arguments.is_module or os.path.exists(script)):
        raise SetupError(f"There is no script named {script!r}.", fix="Give its path, or -m and the name of a module.")
    os.execv(sys.executable, [sys.executable, "-P", *starter, *["-m"] * arguments.is_module, *arguments.program])
