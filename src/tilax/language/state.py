"""Arrays and Refs that can be made outside a kernel as well as in one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tilax.errors import SpecError, function_location

T = TypeVar("T")


def empty(shape: Sequence[int], dtype: DTypeLike, *, out_sharding: Any = None) -> jax.Array:
    """An array whose contents are unspecified."""
    return jax.lax.empty(tuple(shape), jax.dtypes.canonicalize_dtype(dtype), out_sharding=out_sharding)


def empty_like(tree: Any) -> Any:
    """`empty` for each leaf, which has a `shape` and a `dtype`."""
    return jax.tree.map(lambda leaf: empty(leaf.shape, leaf.dtype), tree)


def run_state(f: Callable[[Any], object]) -> Callable[[T], T]:
    """Make a function that copies a pytree of arrays into Refs, calls `f(refs)`, and returns their final values."""

    def run(values: T) -> T:
        refs = jax.tree.map(lambda value: jax.new_ref(jnp.asarray(value)), values)
        if f(refs) is not None:
            raise SpecError(
                "A function under run_state must return None.",
                function_location(f),
                cause="The result of run_state is what the Refs hold at the end.",
                fix="Write the value to one of the Refs.",
            )
        return jax.tree.map(lambda ref: ref[...], refs)

    return run
