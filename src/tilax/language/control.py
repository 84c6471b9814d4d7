"""Branches and loops, written as decorators."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from tilax import _jax
from tilax.errors import ArgumentTypeError, SpecError, function_location

_WHEN_FIX = "Write @pl.when(condition) above a function with no parameters."


class _When:
    """The decorator that `when` returns. As a plain function, it would pass any `if`."""

    def __init__(self, run: Callable[[Callable[[], object]], None]) -> None:
        self._run = run

    def __call__(self, body: Callable[[], object]) -> None:
        self._run(body)

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError.here("pl.when is used as a condition.", cause="It is a decorator.", fix=_WHEN_FIX)


def when(condition: ArrayLike) -> Callable[[Callable[[], object]], None]:
    """Run the decorated function on the spot, if the scalar `condition` is nonzero."""
    if callable(condition):
        cause = "It was given a function, which would never run."
        raise ArgumentTypeError.here("pl.when has no condition.", cause=cause, fix=_WHEN_FIX)
    if _jax.is_ref(condition):
        cause, fix = "A Ref is a place in memory.", "Read it first, as in pl.when(ref[0] > 0) or pl.when(ref[...])."
        raise SpecError.here("The condition of `when` is a Ref that was not read.", cause=cause, fix=fix)
    if np.ndim(condition):
        raise SpecError.here(
            "The condition of `when` must be a scalar.",
            cause=f"It has shape {np.shape(condition)}.",
            fix="Reduce it with jnp.any or jnp.all, or choose between elements with jnp.where.",
        )

    def run(body: Callable[[], object]) -> None:
        def branch() -> None:
            if body() is not None:
                raise SpecError(
                    "A function under `when` must return None.",
                    function_location(body),
                    cause="There is no value to return when the condition is false.",
                    fix="Write the result to a Ref, or use lax.cond.",
                )

        if isinstance(condition, jax.Array):
            lax.cond(condition, branch, lambda: None)
        elif condition:
            branch()

    return _When(run)


def loop(
    lower: Any, upper: Any, *, init_carry: Any = None, step: Any = 1, unroll: int | bool | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """Run the decorated `body(i)` on the spot, over `range(lower, upper, step)`. All three may be traced.

    With `init_carry` it runs `carry = body(i, carry)`, and the decorated name is bound to the last carry.
    """
    lower, upper, step = (jnp.asarray(x) if jax.export.is_symbolic_dim(x) else x for x in (lower, upper, step))
    is_static = not isinstance(step, jax.Array)
    _check_range(lower, upper, step)

    def run(body: Callable[..., Any]) -> Any:
        def advance(i: Any, carry: Any) -> Any:
            if init_carry is not None:
                return body(i, carry)
            body(i)
            return None

        def repeat(start: Any, stop: Any, index: Callable[[Any], Any]) -> Any:
            return lax.fori_loop(start, stop, lambda n, carry: advance(index(n), carry), init_carry, unroll=unroll)

        if not any(isinstance(x, jax.Array) for x in (lower, upper, step)):
            indices = range(int(lower), int(upper), int(step))
            _counter_type((), (*indices[:1], *indices[-1:]))
            if step == 1:
                return repeat(indices.start, indices.stop, lambda n: n)
            return repeat(0, len(indices), lambda n: indices.start + n * indices.step)
        static = [int(x) for x in (lower, upper) if not isinstance(x, jax.Array)]
        dtype = _counter_type([x for x in (lower, upper, step) if hasattr(x, "dtype")], static)
        if is_static and step == 1:
            return repeat(lax.convert_element_type(lower, dtype), lax.convert_element_type(upper, dtype), lambda n: n)
        wide = _counter_type([np.int32 if dtype.itemsize < 4 else dtype], [abs(int(step))] if is_static else [])
        start, stop = (lax.convert_element_type(x, wide) for x in (lower, upper))
        # An unsigned counter goes down by wrapping.
        stride = np.array(int(step)).astype(wide)[()] if is_static else step.astype(wide)
        trips = _trip_count(start, stop, stride, is_rising=step > 0)
        return repeat(wide.type(0), trips, lambda n: (start + n * stride).astype(dtype))

    return run


def _check_range(lower: Any, upper: Any, step: Any) -> None:
    is_unit = not isinstance(step, jax.Array) and step == 1
    for name, x in (("lower", lower), ("upper", upper), ("step", step)):
        is_traced = isinstance(x, jax.Array)
        if (is_traced and not is_unit and jnp.issubdtype(x.dtype, jnp.inexact)) or (not is_traced and x != int(x)):
            raise SpecError.here(
                "A loop counts in integers.",
                cause=f"`{name}` is {jax.typeof(x).str_short() if is_traced else x}.",
                fix="Divide with // or pl.cdiv, or convert with .astype(jnp.int32).",
            )
    if not isinstance(step, jax.Array) and step == 0:
        raise SpecError.here("The step of a loop is 0.", cause="The loop would never end.", fix="Give a nonzero step.")


def _counter_type(typed: Sequence[Any], numbers: Sequence[int]) -> np.dtype[Any]:
    """The common type of `typed` if it holds `numbers`, which would otherwise wrap in it. Or else JAX's default int."""
    default = jnp.result_type(int)
    for dtype in (jnp.result_type(*typed, 0), default):
        if not jnp.issubdtype(dtype, jnp.integer):
            return dtype
        if all(jnp.iinfo(dtype).min <= n <= jnp.iinfo(dtype).max for n in numbers):
            return dtype
    raise SpecError.here(
        f"The counter of a loop does not fit in {default}.",
        cause=f"It reaches {max(numbers, key=abs):,}.",
        fix="Count in larger units, or turn on jax_enable_x64.",
    )


def _trip_count(lower: jax.Array, upper: jax.Array, step: Any, *, is_rising: Any) -> jax.Array:
    """The length of a range. All three have one type."""
    low, high = jnp.where(is_rising, lower, upper), jnp.where(is_rising, upper, lower)
    span, stride = high - low - 1, jnp.where(is_rising, step, lax.neg(step))
    unsigned = np.dtype(f"uint{8 * span.dtype.itemsize}")
    more = lax.div(span.astype(unsigned), stride.astype(unsigned)).astype(span.dtype)
    if span.dtype != unsigned:
        # The span fits the signed type unless `low` is below -1, and the compiler knows more of a signed quotient.
        more = jnp.where(low < -1, more, lax.div(span, stride))
    return jnp.where((high <= low) | (step == 0), 0, more + 1)
