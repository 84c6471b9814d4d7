"""Whether eager mode is asked for, and from which grid point. `stepping/` runs it."""

import re
from dataclasses import dataclass

import jax

from tilax.errors import SetupError
from tilax.runtime import settings

switched = jax.make_user_context(default_value=None)  # The `Switch` of a `with` block. JAX's caches see it.


@dataclass(frozen=True)
class Switch:
    start: tuple[int, ...] | None = None
    kernel: str | None = None


def is_eager() -> bool:
    """Whether eager mode is on, for any kernel."""
    return switched.value is not None or settings.eager() != "0"


def requested_switch(name: str | None) -> Switch | None:
    """For a call of the kernel `name` that is made now, or with None for that of any kernel."""
    switch: Switch | None = switched.value or _parse(settings.eager())
    return switch if switch and (name is None or switch.kernel in (None, name)) else None


def _parse(text: str) -> Switch | None:
    if text in ("0", "1"):
        return Switch() if text == "1" else None
    found = re.fullmatch(r"(?:(.+):)?\(?((?:\d+,)*\d*)\)?", text.replace(" ", ""))
    if found is None:
        raise SetupError(
            f"the environment variable TILAX_EAGER is {text!r}.",
            fix="set it to 1, to a grid point such as 1,0,2, to a kernel's name and a colon, or to both: name:1,0,2.",
        )
    return Switch(tuple(int(n) for n in found[2].split(",") if n) or None, found[1])
