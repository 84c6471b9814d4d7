"""Restating the errors that JAX and Python raise in a kernel, with the user's line, the cause and the fix.

A rule takes a `Failure` and gives `Advice`, or None unless it is sure of the mistake. An error that no rule knows
passes through untouched. The rules run only once tracing has failed, so a correct kernel pays nothing for them.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from tilax.errors import TilaxError, error_location
from tilax.tracing.mistakes import calls, control, indexing, stores, traced, unread
from tilax.tracing.mistakes.advice import restated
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
        failure = Failure.of(error)
        advice = next(filter(None, (rule(failure) for rule in _RULES)), None) if failure else None
        if advice is None:
            raise
        raise restated(error, advice).with_traceback(error.__traceback__) from None
