"""Branches and loops, written as decorators."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tilax import _jax
from tilax.errors import SpecError


def when(condition: ArrayLike) -> Callable[[Callable[[], object]], None]:
    """Run the decorated function on the spot, if the scalar `condition` is nonzero."""
    if np.ndim(condition):
        raise SpecError(
            "The condition of `when` must be a scalar.",
            _jax.caller_location(),
            cause=f"It has shape {np.shape(condition)}.",
            fix="Reduce it with jnp.any or jnp.all, or choose between elements with jnp.where.",
        )

    def run(body: Callable[[], object]) -> None:
        def branch() -> None:
            if body() is not None:
                raise SpecError(
                    "A function under `when` must return None.",
                    _jax.function_location(body),
                    cause="There is no value to return when the condition is false.",
                    fix="Write the result to a Ref, or use lax.cond.",
                )

        if isinstance(condition, jax.Array):
            lax.cond(condition, branch, lambda: None)
        elif condition:
            branch()

    return run


def loop(
    lower: Any, upper: Any, *, init_carry: Any = None, step: Any = 1, unroll: int | bool | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Run the decorated `body(i)` on the spot, over `range(lower, upper, step)`. All three may be traced.

    With `init_carry` it runs `carry = body(i, carry)`, and the decorated name is bound to the last carry.
    """
    is_static = not isinstance(step, jax.Array)
    if is_static and step == 0:
        cause = "The loop would never end."
        raise SpecError("The step of a loop is 0.", _jax.caller_location(), cause=cause, fix="Give a nonzero step.")

    def run(body: Callable[..., Any]) -> Any:
        def advance(i: Any, carry: Any) -> Any:
            if init_carry is not None:
                return body(i, carry)
            body(i)
            return None

        if is_static and step == 1:
            start, stop = _of_one_type(lower, upper)
            return lax.fori_loop(start, stop, advance, init_carry, unroll=unroll)
        trips = _trip_count(lower, upper, step)
        return lax.fori_loop(0, trips, lambda n, carry: advance(lower + n * step, carry), init_carry, unroll=unroll)

    return run


def _of_one_type(*bounds: Any) -> tuple[Any, ...]:
    if not any(isinstance(bound, jax.Array) for bound in bounds):
        return tuple(map(int, bounds))
    return tuple(lax.convert_element_type(bound, jnp.result_type(*bounds)) for bound in bounds)


def _trip_count(lower: Any, upper: Any, step: Any) -> Any:
    bounds = _of_one_type(lower, upper, step)
    if isinstance(bounds[0], int):
        return len(range(*bounds))
    lower, upper, step = bounds
    is_empty = jnp.where(step > 0, upper <= lower, (upper >= lower) | (step == 0))
    return jnp.where(is_empty, 0, lax.div(upper - lower - jnp.sign(step), step) + 1)
