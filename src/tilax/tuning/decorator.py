"""`autotune`. The rest of this package is imported at the first call, so that importing Tilax stays quick."""

import functools
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from tilax.errors import ArgumentTypeError, Location, SpecError, caller_location
from tilax.tuning.config import Space, frozen, is_storable

Result = TypeVar("Result")


def autotune(
    candidates: Mapping[str, Iterable[Any]] | None = None,
    *,
    budget: float = 30.0,
    file: str | os.PathLike[str] | None = None,
    compiler: bool = True,
    tolerance: float | None = None,
    inputs: Callable[..., Any] | None = None,
    progress: bool | None = None,
    name: str | None = None,
) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Make a decorator that gives a function the fastest of these arguments, for each device and shape.

    The search starts from the function's defaults, whose answer every other candidate must match.

    Args:
        candidates: For each static argument, the values to try, in order of size.
        budget: Seconds for one search, compiling included. With 0, only stored results and the defaults are used.
        file: Where results are kept. By default, beside Tilax's cache.
        compiler: Whether to search the compiler's own choices too.
        tolerance: The relative error allowed in float results. By default it follows their dtype.
        inputs: Takes the call's positional arguments, with a `jax.ShapeDtypeStruct` for each array, and returns those
            to search on. By default they are the call's own, with random values in place of tracers.
        progress: Whether to draw a bar. By default there is one in a terminal or a notebook. `False` prints nothing.
        name: The function's name in the file.
    """
    loc = caller_location()
    for option, value in (("budget", budget), ("tolerance", 0 if tolerance is None else tolerance)):
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise SpecError(f"{option} is {value!r}.", loc, fix="Give a finite number that is not negative.")
    path = None if file is None else Path(file).expanduser().absolute()
    space = _parse_space(candidates, loc)

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        _check_parameters(function, space, loc)

        @functools.cache
        def tuner() -> Any:
            from tilax.tuning.tuner import Tuner

            return Tuner(function, space, budget, path, compiler, tolerance, inputs, progress, name, loc)

        @functools.wraps(function, updated=())
        def tuned(*args: Any, **kwargs: Any) -> Result:
            result: Result = tuner().config(args, kwargs).call(function, args, kwargs)
            return result

        return tuned

    return decorate


def _parse_space(candidates: Any, loc: Location | None) -> Space:
    if not isinstance(candidates, Mapping | None):
        raise ArgumentTypeError(
            "autotune takes a dict of candidates.",
            loc,
            cause=f"It got a {type(candidates).__name__}.",
            fix='Write @autotune({"block": [64, 128]}), or @autotune() to search only the compiler\'s choices.',
        )
    space = {}
    for name, given in (candidates or {}).items():
        values = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else ()
        values = tuple(x.item() if getattr(x, "shape", None) == () else x for x in values)
        if not values or not is_storable(values):
            raise SpecError(
                f"The candidates for {name} are {given!r}.",
                loc,
                cause="The one that wins is stored as JSON.",
                fix="List one or more numbers, strings, booleans, None, or tuples of those.",
            )
        space[name] = tuple(dict.fromkeys(frozen(values)))
    return space


def _check_parameters(function: Callable[..., Any], space: Space, loc: Location | None) -> None:
    signature = inspect.signature(function)
    for name in space:
        try:
            signature.bind_partial(**{name: None})
        except TypeError:
            cause, fix = f"Its parameters are {signature}.", "Name a parameter that can be passed by keyword."
            raise ArgumentTypeError(f"The function takes no {name!r}.", loc, cause=cause, fix=fix) from None
