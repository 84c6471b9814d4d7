"""Running the user's code so that it neither prints nor stops in a debugger."""

import bdb
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from contextvars import ContextVar
from typing import Any

import jax

is_silent: ContextVar[bool] = ContextVar("is_silent", default=False)

_STOPS = ((sys, "breakpointhook"), (bdb.Bdb, "set_trace"), (jax.debug, "breakpoint"))
_STEPPING_EVENTS = ("LINE", "INSTRUCTION", "JUMP", "CALL", "PY_START", "PY_RETURN", "RAISE", "PY_UNWIND")


@contextmanager
def silently() -> Iterator[None]:
    if is_silent.get():
        yield
        return
    with ExitStack() as stack:
        stack.callback(is_silent.reset, is_silent.set(True))
        nowhere = stack.enter_context(open(os.devnull, "w", errors="ignore"))
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        for owner, name in _STOPS:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, _go_on)
        _detach_debugger(stack)
        yield


def _go_on(*args: Any, token: Any = None, **kwargs: Any) -> Any:
    return token  # As `jax.debug.breakpoint` does.


def _detach_debugger(stack: ExitStack) -> None:
    """A debugger finds its line breakpoints with a trace function or, from Python 3.12, with `sys.monitoring`."""
    if (trace := sys.gettrace()) is not None:
        stack.callback(sys.settrace, trace)
        sys.settrace(None)
    monitoring: Any = getattr(sys, "monitoring", None)
    if monitoring and monitoring.get_tool(tool := monitoring.DEBUGGER_ID):
        for name in _STEPPING_EVENTS:
            event = getattr(monitoring.events, name)
            stack.callback(monitoring.register_callback, tool, event, monitoring.register_callback(tool, event, None))
