"""The TILAX_* environment variables. No other file reads them."""

import os

from tilax.errors import SetupError


def backend() -> str | None:
    return os.environ.get("TILAX_BACKEND") or None


def check() -> str:
    return os.environ.get("TILAX_CHECK") or "0"


def eager() -> str:
    return os.environ.get("TILAX_EAGER", "").strip() or "0"


def reads_past_bounds() -> bool:
    """Whether a read out of bounds gives zero in every kernel."""
    text = os.environ.get("TILAX_OUT_OF_BOUNDS_READS") or "raise"
    if text not in ("raise", "zero"):
        raise SetupError(
            f"the environment variable TILAX_OUT_OF_BOUNDS_READS is {text!r}.",
            fix='set it to "raise" or "zero", or unset it.',
        )
    return text == "zero"


def on_gather() -> str:
    """What happens when a kernel cannot follow an operand's sharding."""
    text = os.environ.get("TILAX_ON_GATHER") or "warn"
    if text not in ("warn", "raise", "ignore"):
        raise SetupError(
            f"the environment variable TILAX_ON_GATHER is {text!r}.",
            fix='set it to "warn", "raise" or "ignore", or unset it.',
        )
    return text


def cpu_isa() -> str | None:
    return os.environ.get("TILAX_CPU_ISA") or None


def cache_folder() -> str | None:
    return os.environ.get("TILAX_CACHE_DIR") or None


def cache_bytes() -> int:
    return integer("TILAX_CACHE_MB", 512) * 2**20


def integer(name: str, default: int, lowest: int = 0, highest: int = 2**31 - 1) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not (text.isdecimal() and lowest <= int(text) <= highest):
        raise SetupError(
            f"the environment variable {name} is {text!r}.",
            fix=f"set it to a whole number from {lowest} to {highest}, or unset it.",
        )
    return int(text)
