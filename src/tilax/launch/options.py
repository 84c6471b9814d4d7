"""Choosing what runs a kernel."""

import os
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax

from tilax.backends.checks import Checks
from tilax.errors import SetupError

Backend: TypeAlias = str | Checks

COMPILED = "compiled"
INTERPRETER = "interpreter"
_BACKENDS = (COMPILED, INTERPRETER, "triton-interpreter")
_override = jax.make_user_context(default_value=None)


def use_backend(name: str) -> AbstractContextManager[Any]:
    """Override TILAX_BACKEND in a `with` block. JAX's caches see this, so a jitted function is traced again for it."""
    return _override(_checked(name))


def current_backend() -> str:
    """The backend for a call that is traced now."""
    return _override.value or _checked(os.environ.get("TILAX_BACKEND") or COMPILED)


def _checked(name: str) -> str:
    if name not in _BACKENDS:
        raise SetupError(
            f"There is no backend named {name!r}.",
            cause='TILAX_BACKEND may be "interpreter" or "triton-interpreter".',
            fix="Unset it to compile kernels for the device.",
        )
    return name
