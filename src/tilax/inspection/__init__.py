"""`explain`: how each kernel of a function is compiled, and how fast it runs."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilax.errors import ArgumentTypeError, SpecError

if TYPE_CHECKING:
    from tilax.inspection.report import Report


def explain(f: Callable[..., Any], target: str | None = None) -> Callable[..., Report]:
    """A function that takes the arguments of `f`, and reports on each kernel that `f` calls with them.

    `target` is "cpu", "cuda", or a GPU such as "sm_80". By default it is JAX's device. Arguments that are not arrays
    are static. With a `jax.ShapeDtypeStruct` among them nothing runs, so nothing is measured.
    """
    if not callable(f):
        raise ArgumentTypeError(
            f"explain takes a function, but got a {type(f).__name__}.", fix="Write explain(f)(x), not explain(f(x))."
        )
    parse_target(target)

    def explained(*args: Any, **kwargs: Any) -> Report:
        from tilax.inspection.study import study_function

        return study_function(f, args, kwargs, target)

    return explained


def parse_target(target: object) -> tuple[str | None, int | None]:
    """The platform and the GPU's compute capability, where they are given."""
    if target is None:
        return None, None
    if isinstance(target, str):
        if target in ("cpu", "cuda"):
            return target, None
        if found := re.fullmatch(r"sm_(8[0679]|90|10[03]|12[01])", target):
            return "cuda", int(found[1])
    raise SpecError(f"There is no target named {target!r}.", fix='Use "cpu", "cuda", or a GPU from "sm_80" on.')
