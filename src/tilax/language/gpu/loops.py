"""Counted loops for the dialect's helpers: int32 counters, sizes that may be traced, and Refs among the carry."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax import _jax
from tilax.errors import SpecError


def is_static(size: Any) -> bool:
    return isinstance(size, int)


def as_size(function: str, size: Any, *, lowest: int) -> Any:
    """A Python int, which must be at least `lowest`, or a traced int32 that is at least 0."""
    is_integer = isinstance(size, int | np.integer | np.ndarray | jax.Array) and jnp.issubdtype(
        jnp.result_type(size), jnp.integer
    )
    if not is_integer or np.ndim(size):
        fix = "Give an int or an integer scalar. pl.cdiv(n, block) counts blocks."
        raise SpecError.here(f"A size of {function} is not an integer.", cause=f"It is {size!r}.", fix=fix)
    if isinstance(size, jax.core.Tracer):
        return lax.max(lax.convert_element_type(size, np.int32), np.int32(0))
    if size < lowest:
        fix = f"Make each static size at least {lowest}."
        raise SpecError.here(f"A size of {function} is too small.", cause=f"It is {size}.", fix=fix)
    return operator.index(size)


def unravel(number: jax.Array, sizes: Sequence[Any]) -> tuple[jax.Array, ...]:
    """The point of a grid that has this place in row-major order. The first size is not used."""
    later = []
    for size in reversed(sizes[1:]):
        divisor = np.int32(size) if is_static(size) else size
        later.append(lax.rem(number, divisor))
        number = lax.div(number, divisor)
    return (number, *reversed(later)) if sizes else ()


@dataclass(frozen=True)
class Carry:
    """The shape of a pytree of arrays and Refs. A loop carries the arrays alone, and closes over the Refs."""

    tree: Any
    refs: dict[int, Any]  # By position among the leaves.

    @classmethod
    def of(cls, value: Any) -> "Carry":
        leaves, tree = jax.tree.flatten(value, is_leaf=_jax.is_ref)
        return cls(tree, {n: leaf for n, leaf in enumerate(leaves) if _jax.is_ref(leaf)})

    def arrays(self, value: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(value, is_leaf=_jax.is_ref)
        if tree != self.tree:
            raise SpecError.here(
                "The body of a loop returns a carry of another structure than it takes.",
                cause=f"It takes {self.tree}, and returns {tree}.",
                fix="Return the next carry, nested as the first one is.",
            )
        if any(leaf is not self.refs.get(n) for n, leaf in enumerate(leaves) if n in self.refs or _jax.is_ref(leaf)):
            raise SpecError.here(
                "The body of a loop changes a Ref in its carry.",
                cause="A carried Ref, such as an accumulator, is the same one at every step.",
                fix="Return each Ref in the place where the body got it.",
            )
        return [leaf for n, leaf in enumerate(leaves) if n not in self.refs]

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        rest = iter(arrays)
        return self.tree.unflatten(self.refs[n] if n in self.refs else next(rest) for n in range(self.tree.num_leaves))


def carrying_loop(steps: Any, body: Callable[[jax.Array, Any], Any], init: Any) -> Any:
    """`lax.fori_loop` from 0, with a counter that is an int32 whatever JAX's settings."""
    carry = Carry.of(init)

    def step(number: jax.Array, arrays: list[Any]) -> list[Any]:
        return carry.arrays(body(lax.convert_element_type(number, np.int32), carry.rebuild(arrays)))

    stop = np.int32(steps) if is_static(steps) else steps
    return carry.rebuild(lax.fori_loop(np.int32(0), stop, step, carry.arrays(init)))
