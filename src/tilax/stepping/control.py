"""Giving JAX's control flow the types that it has under `jit`, while `jit` is off.

JAX then runs loops and branches in Python, and lets Python numbers through them. Those do not wrap, and `~True` is -2.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax import _jax
from tilax.compat import patches
from tilax.language import control, scoped
from tilax.launch.switch import is_eager
from tilax.stepping.silence import silently


@functools.cache
def keep_types_in_control_flow() -> None:
    def choose(typed: Callable[..., Any], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _jax.is_jit_disabled() and is_eager():
            return typed(original, *args, **kwargs)
        return original(*args, **kwargs)

    for module in (patches, control, scoped):  # `up` in `jax.debug.breakpoint` then leads from a scope to its kernel.
        _jax.hide_frames(str(module.__file__))
    for function, typed in ((lax.scan, _scan), (lax.fori_loop, _fori_loop), (lax.cond, _branch), (lax.switch, _branch)):
        patches.wrap(*_jax.implementation_of(function), functools.partial(choose, typed))


def _arrays(tree: Any) -> Any:
    def array(x: Any) -> Any:
        return jnp.asarray(x) if isinstance(x, int | float | complex | np.generic | np.ndarray) else x

    return jax.tree.map(array, tree, is_leaf=_jax.is_ref)


def _branch(branch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _arrays(branch(*args[:1], *_arrays(args[1:]), **_arrays(kwargs)))


def _scan(
    scan: Callable[..., Any],
    f: Callable[..., Any],
    init: Any,
    xs: Any = None,
    length: Any = None,
    *args: Any,
    **kw: Any,
) -> Any:
    if length == 0 or any(np.shape(x)[:1] == (0,) for x in jax.tree.leaves(xs)):
        with jax.disable_jit(False), silently():  # Only a trace tells the types of what no step returns.
            return scan(f, init, xs, length, *args, **kw)
    return scan(lambda carry, x: _arrays(f(carry, x)), _arrays(init), xs, length, *args, **kw)


def _fori_loop(
    fori_loop: Callable[..., Any], lower: Any, upper: Any, body_fun: Callable[..., Any], init_val: Any, **options: Any
) -> Any:
    """The counter has the type of a bound that the kernel computes."""
    bounds, carry = (lower, upper), _arrays(init_val)
    if not any(isinstance(x, jax.Array) for x in bounds) or any(isinstance(x, jax.core.Tracer) for x in bounds):
        return fori_loop(lower, upper, body_fun, carry, **options)
    counter, dtype = jnp.asarray(lower), jnp.result_type(lower, upper)
    counter = counter if counter.dtype == dtype else counter.astype(dtype)
    for _ in range(int(lower), int(upper)):
        carry = _arrays(body_fun(counter, carry))
        counter = counter + 1
    return carry
