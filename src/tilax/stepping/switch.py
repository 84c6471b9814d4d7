"""Turning eager mode on."""

import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import jax

from tilax.errors import ArgumentTypeError, SetupError
from tilax.runtime import settings
from tilax.stepping.control import keep_types_in_control_flow

_block = jax.make_user_context(default_value=None)  # It is part of JAX's cache keys.


@dataclass(frozen=True)
class Switch:
    start: tuple[int, ...] | None = None
    kernel: str | None = None


@contextmanager
def eager(start: int | Sequence[int] | None = None, *, kernel: str | None = None) -> Iterator[None]:
    """Run the kernels of this block as plain Python, one grid point after another, on real arrays.

    `print`, `breakpoint()` and a debugger then show values. `jax.jit` is off in the block.

    Args:
        start: The first grid point to look at. Earlier ones run too, but neither print nor stop.
        kernel: The name of the only kernel to run this way. The others are compiled.
    """
    if not isinstance(kernel, str | None):
        cause, fix = f"It is {kernel!r}.", "Pass the kernel function's name, or the `name` of its call."
        raise ArgumentTypeError.here("`kernel` must be a string.", cause=cause, fix=fix)
    switch = Switch(_point(start), kernel)
    keep_types_in_control_flow(is_eager)
    with _block(switch), jax.disable_jit():
        yield


def switch_for(name: str) -> Switch | None:
    """What is asked for a call of the kernel `name` that is made now, if it is to run eagerly."""
    switch: Switch | None = _block.value or _parse(settings.eager())
    if switch is None:
        return None
    keep_types_in_control_flow(is_eager)
    return switch if switch.kernel in (None, name) else None


def is_eager() -> bool:
    """Whether eager mode is on, for any kernel."""
    return _block.value is not None or settings.eager() != "0"


def _point(start: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if start is None:
        return None
    try:
        return tuple(map(operator.index, start if isinstance(start, Sequence) else [start]))
    except TypeError:
        cause, fix = f"It is {start!r}.", "Give an int for each axis of the grid, as in tilax.eager(start=(1, 0, 2))."
        raise ArgumentTypeError.here("`start` is not a grid point.", cause=cause, fix=fix) from None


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


if settings.eager() != "0":  # Before the program's first `jit`, whose kernels would get no values.
    jax.config.update("jax_disable_jit", True)
    keep_types_in_control_flow(is_eager)
