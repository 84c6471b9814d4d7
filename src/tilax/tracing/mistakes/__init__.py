"""Restating the errors that JAX and Python raise in a kernel, with the user's line, the cause and the fix.

A rule takes a `Failure` and gives `Advice`, or None unless it is sure of the mistake. An error that no rule knows
passes through untouched. The rules run only once tracing has failed, so a correct kernel pays nothing for them.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import jax

from tilax.errors import TilaxError, error_location
from tilax.tracing.mistakes import calls, control, indexing, stores, traced, unread
from tilax.tracing.mistakes.advice import Advice, restated
from tilax.tracing.mistakes.failure import Failure
from tilax.tracing.symbols import needs_number

# The first that applies wins. A Ref or a slice in the wrong place often fails as a traced value, so those come first.
_RULES = (*unread.RULES, *indexing.RULES, *stores.RULES, *traced.RULES, *control.RULES, *calls.RULES)


@contextmanager
def explained() -> Iterator[None]:
    """The new error is still an instance of the old one's class, and has its traceback."""
    unread.refuse_comparing_views()
    try:
        yield
    except TilaxError:
        raise
    except jax.errors.InconclusiveDimensionOperation as error:
        raise needs_number(error, error_location(error)) from None
    except Exception as error:
        if (advice := _advice(error)) is None:
            raise
        raise restated(error, advice).with_traceback(error.__traceback__) from None


def _advice(error: Exception) -> Advice | None:
    # The rules look into the user's objects, which may raise. That must not take the place of the user's error.
    with suppress(Exception):
        if failure := Failure.of(error):
            return next(filter(None, (rule(failure) for rule in _RULES)), None)
    return None
