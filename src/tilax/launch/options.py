"""How a call is compiled and run, as the environment, the `with` blocks around it and `interpret=` decide."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax

from tilax.backends.checks import Checks
from tilax.errors import SetupError
from tilax.language.debug import enable_debug_checks, enable_poison_buffers
from tilax.launch.checking import requested_checks
from tilax.launch.switch import Switch, requested_switch
from tilax.runtime import settings

Backend: TypeAlias = str | Checks

COMPILED = "compiled"
INTERPRETER = "interpreter"
_BACKENDS = (COMPILED, INTERPRETER, "triton-interpreter")
_override = jax.make_user_context(default_value=None)

# `Options.choices` for calls that are traced in a `with` block. JAX's caches see it.
compiler_choices = jax.make_user_context(default_value=())


@dataclass(frozen=True)
class Options:
    """Resolved once, when a call is traced. Whatever comes later reads them from the call's equation."""

    backend: Backend  # The checker, if anything asks for it. Or else `use_backend`, TILAX_BACKEND, or compiled code.
    may_interpret: bool  # Whether the interpreter may run what no backend can.
    checks: bool  # Whether `debug_check` has an effect.
    poison: bool
    reads_past_bounds: bool  # Whether reads out of bounds are allowed, whatever the call's own parameters say.
    choices: tuple[tuple[str, int], ...]  # The compiler's, where `autotune` departs from the defaults.
    eager: Switch | None  # If eager mode is to run it, which is built on the interpreter.

    @staticmethod
    def resolve(interpret: Any = False, kernel: str | None = None) -> "Options":
        checker, eager = requested_checks(interpret), requested_switch(kernel)
        return Options(
            backend=INTERPRETER if eager else checker or _override.value or _checked(settings.backend() or COMPILED),
            may_interpret=bool(interpret),
            checks=checker is not None or enable_debug_checks.value,
            poison=enable_poison_buffers.value,
            reads_past_bounds=settings.reads_past_bounds() or (checker is not None and checker.reads_out_of_bounds),
            choices=compiler_choices.value,
            eager=eager,
        )


def use_backend(name: str) -> AbstractContextManager[Any]:
    """Override TILAX_BACKEND in a `with` block. JAX's caches see this, so a jitted function is traced again for it."""
    return _override(_checked(name))


def _checked(name: str) -> str:
    if name not in _BACKENDS:
        raise SetupError(
            f"There is no backend named {name!r}.",
            cause='TILAX_BACKEND may be "interpreter" or "triton-interpreter".',
            fix="Unset it to compile kernels for the device.",
        )
    return name
