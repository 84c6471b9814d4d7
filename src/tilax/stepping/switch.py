"""Turning eager mode on: `tilax.eager`, and what TILAX_EAGER does on import."""

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax

from tilax.errors import ArgumentTypeError
from tilax.launch.switch import Switch, is_eager, switched
from tilax.stepping.control import keep_types_in_control_flow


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
    keep_types_in_control_flow()
    with switched(switch), jax.disable_jit():
        yield


def _point(start: int | Sequence[int] | None) -> tuple[int, ...] | None:
    if start is None:
        return None
    try:
        return tuple(map(operator.index, start if isinstance(start, Sequence) else [start]))
    except TypeError:
        cause, fix = f"It is {start!r}.", "Give an int for each axis of the grid, as in tilax.eager(start=(1, 0, 2))."
        raise ArgumentTypeError.here("`start` is not a grid point.", cause=cause, fix=fix) from None


if is_eager():  # Before the program's first `jit`, whose kernels would get no values.
    jax.config.update("jax_disable_jit", True)
    keep_types_in_control_flow()
