"""Reading numbers from the environment."""

import os

from tilax.errors import SetupError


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
