"""Printing and checking from inside a kernel."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Effect, Primitive, get_opaque_trace_state
from jax.typing import ArrayLike

from tilax import _jax
from tilax.errors import ArgumentTypeError, SpecError, caller_location
from tilax.formats import render
from tilax.language.keywords import formerly
from tilax.language.lines import Field, count_marks, split_line

_NUMERIC = (jax.Array, np.ndarray, np.generic, int, float, complex)


class Flag:
    """A switch that is read when a kernel is traced: `with flag(True): ...`, and `flag.value`.

    Outside such a block it follows JAX's option of the same name. JAX's caches see the block.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._override = jax.make_user_context(default_value=None)

    @formerly(new_val="value")
    def __call__(self, new_val: bool = True) -> AbstractContextManager[Any]:
        return self._override(bool(new_val))

    @property
    def value(self) -> bool:
        return _jax.option(self.name) if self._override.value is None else self._override.value


enable_debug_checks = Flag("jax_pallas_enable_debug_checks")
enable_poison_buffers = Flag("jax_pallas_poison_buffers")


def debug_checks_enabled() -> bool:
    """Whether a `debug_check` that is traced now has an effect."""
    return enable_debug_checks.value


def is_poisonable(ref_type: _jax.Aval) -> bool:
    """Whether a Ref holds real numbers, and is not a semaphore."""
    is_real = isinstance(ref_type.dtype, np.dtype) and ref_type.dtype.kind != "c"
    return is_real and 0 not in ref_type.shape and "semaphore" not in repr(ref_type.memory_space).lower()


def poison_value(dtype: Any) -> bool | int | float:
    """What scratch holds under `enable_poison_buffers`."""
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min)
    return math.nan if jnp.issubdtype(dtype, jnp.inexact) else False


@dataclass(frozen=True)
class CheckEffect(Effect):
    """Keeps a `debug_check`, which has no results."""


_jax.allow_effect(CheckEffect)

check_p = Primitive("tilax_check")
check_p.multiple_results = True
check_p.def_effectful_abstract_eval(lambda condition, *, message: ([], {CheckEffect()}))


def debug_check(condition: ArrayLike, message: str) -> None:
    """Under `enable_debug_checks`, stop the kernel with `message` unless all of `condition` holds."""
    if enable_debug_checks.value:
        check_p.bind(jnp.asarray(condition).astype(np.bool_), message=str(message))


def debug_print(fmt: str, *args: ArrayLike) -> None:
    """Print a line each time this runs. The values fill the `{}` marks, or follow the text if it has none.

    A mark may have one of Python's format specs, such as `{:.3f}`, which applies to each element of an array.
    """
    if not isinstance(fmt, str):
        cause = f"It is a {type(fmt).__name__}."
        fix = 'Write debug_print("x = {}", x).'
        raise ArgumentTypeError.here("debug_print takes a string first.", cause=cause, fix=fix)
    loc = caller_location()
    if (marks := count_marks(fmt, loc)) and marks != len(args):
        raise SpecError.here(
            "The format of debug_print does not match its values.",
            cause=f"It has {marks} marks for {len(args)} values.",
            fix="Write one {} for each value, or none at all.",
        )
    # Even under a trace, so that a bad spec is refused while the user's line is on the stack.
    leaves, tree = jax.tree.flatten(args, is_leaf=_jax.is_ref)
    fields = {n: _field(n, x) for n, x in enumerate(leaves) if _jax.is_ref(x) or isinstance(x, _NUMERIC)}
    marked = jax.tree.unflatten(tree, [fields.get(n, x) for n, x in enumerate(leaves)])
    pieces = split_line(fmt, marked, {}, fields, loc)
    if _is_tracing() or any(isinstance(x, jax.core.Tracer) for x in leaves):
        jax.debug.print(fmt if marks else fmt + " {}" * len(args), *args, skip_format_check=True)
    else:
        line = "".join(x if isinstance(x, str) else _text(leaves[x[0]], x[1]) for x in pieces)
        print(line + "\n", end="", flush=True)


def _field(position: int, x: Any) -> Field:
    dtype = x.dtype if hasattr(x, "dtype") else jnp.result_type(x)
    return Field(position, dtype, x if isinstance(x, int | np.integer) else None)


def _is_tracing() -> bool:
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(state != get_opaque_trace_state())


def _text(x: Any, spec: str) -> str:
    """Of a concrete value, as a kernel would print it."""
    x = x[...] if _jax.is_ref(x) else x
    array = np.asarray(jax.random.key_data(x) if _jax.is_key(x) else jnp.asarray(x))
    if not array.size:
        return "[]"
    return f"{render(array.real)} + {render(array.imag)}j" if array.dtype.kind == "c" else render(array, spec)
