"""Show or clear the disk cache of compiled kernels."""

import argparse

from tilax.errors import SetupError
from tilax.runtime import cache, settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")


def run(arguments: argparse.Namespace) -> int:
    print(describe(clear=arguments.action == "clear"))
    return 0


def describe(*, clear: bool = False) -> str:
    try:
        entries = cache.entries()
        for path in entries if clear else ():
            path.unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(
            f"The cache in {cache.directory()} cannot be used.",
            cause=f"{error.strerror or error}.",
            fix="Set TILAX_CACHE_DIR to a folder of your own.",
        ) from None
    held = f"{len(entries)} entries, {sum(entries.values()) / 2**20:.1f} MiB"
    state = f"removed {held}" if clear else f"{held} of at most {settings.cache_bytes() // 2**20}"
    return f"{cache.directory()}: {state}"
