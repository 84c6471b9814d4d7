"""The commands that run a Python program."""

import argparse
import os
import sys
from typing import NoReturn

from tilax.compat.install import requested_device
from tilax.errors import SetupError
from tilax.inspection import parse_target
from tilax_hook import devices


def run(arguments: argparse.Namespace) -> NoReturn:
    """Run a Python program with Tilax in the place of JAX's Pallas."""
    _start(["-m", "tilax_hook"], arguments)


def check(arguments: argparse.Namespace) -> NoReturn:
    """Run a Python program with every kernel in the checker."""
    os.environ["TILAX_CHECK"] = "nans" if arguments.nans else "1"
    run(arguments)


def explain(arguments: argparse.Namespace) -> NoReturn:
    """Say how each kernel of a Python program is compiled, and how fast it runs."""
    parse_target(arguments.target)
    page = arguments.html and os.path.abspath(arguments.html)
    if page and (os.path.isdir(page) or not os.path.isdir(os.path.dirname(page))):
        raise SetupError(f"The page cannot be saved as {page!r}.", fix="Give --html a file in a folder that exists.")
    settings = [arguments.target or "", page or "", "1" * arguments.passes, "1" * arguments.code]
    _start([os.path.join(os.path.dirname(__file__), "explain_script.py"), *settings], arguments)


def _start(starter: list[str], arguments: argparse.Namespace) -> NoReturn:
    """Hand the program to a script in a new interpreter, as this one has imported JAX and so fixed its settings."""
    script = arguments.program[0]
    if not (arguments.is_module or os.path.exists(script)):
        raise SetupError(f"There is no script named {script!r}.", fix="Give its path, or -m and the name of a module.")
    if device := requested_device(arguments.device):
        devices.request(device)
    os.execv(sys.executable, [sys.executable, "-P", *starter, *["-m"] * arguments.is_module, *arguments.program])
