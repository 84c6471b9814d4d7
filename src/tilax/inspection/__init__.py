"""`explain`: how each kernel of a function is compiled, and how fast it runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilax.errors import ArgumentTypeError
from tilax.inspection.targets import parse_target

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
