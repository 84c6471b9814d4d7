"""Refs and arrays that a kernel allocates for itself. `empty` and `run_state` also work outside one."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from tilax import _jax
from tilax.errors import SpecError, UnsupportedError, function_location
from tilax.language.debug import enable_poison_buffers, is_poisonable, poison_value
from tilax.language.gpu import scopes as gpu_scopes
from tilax.language.gpu.teams import current_place
from tilax.language.keywords import formerly
from tilax.language.memory import (
    ANY,
    HOST,
    MemoryRef,
    SemaphoreType,
    TpuMemorySpace,
    array_type,
    holds_semaphores,
    scratch_type,
)
from tilax.language.names import name_refs
from tilax.language.views import Choice, describe, memory_space_of, require_ref, view_primitive

T = TypeVar("T")

# Marks where a semaphore must be 0. `free_ref` has no effect, so it may be dropped.
end_scope_p = view_primitive("tilax_end_scope", reads=[0], writes=[0])


@dataclass(frozen=True)
class Global:
    """The memory space of a Ref that all programs share."""

    space: Hashable


@dataclass(frozen=True)
class BarrierSpace:
    """The memory space of a barrier semaphore."""

    tag: Hashable
    space: Hashable = SemaphoreType.BARRIER


@dataclass(frozen=True, eq=False)
class Initial:
    """For `run_state`: an array whose Ref is to be in a given space."""

    value: Any
    memory_space: Hashable


def run_scoped(f: Callable[..., T], *types: Any, collective_axes: Any = (), **kw_types: Any) -> T:
    """Call `f` with a fresh Ref for each leaf of the types. The Refs end with the call.

    In a Mosaic GPU kernel, `collective_axes=thread_name` gives all threads of the block the same Refs.
    """
    if current_place.value is not None:
        return gpu_scopes.run_scoped(f, types, kw_types, collective_axes)
    if collective_axes != ():
        raise UnsupportedError.here(
            "run_scoped(collective_axes=...) is not supported.",
            cause="Programs cannot share an allocation that a kernel makes.",
            fix="Pass the shared buffer as an operand in pl.ANY.",
        )
    leaves, tree = jax.tree.flatten((types, kw_types))
    refs = list(map(_allocate, leaves))
    args, kwargs = jax.tree.unflatten(tree, refs)
    name_refs(f, args, kwargs)
    result = f(*args, **kwargs)
    for ref in refs:
        if holds_semaphores(memory_space_of(ref)):
            end_scope_p.bind(ref)
        jax.free_ref(ref)
    return result


def with_scoped(*types: Any, collective_axes: Any = (), **kw_types: Any) -> Callable[..., Any]:
    """`run_scoped` as a decorator. Each call allocates anew, and passes the Refs after the caller's arguments."""

    def decorate(f: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(f)
        def scoped(*args: Any, **kwargs: Any) -> T:
            bound = functools.partial(f, *args, **kwargs)
            return run_scoped(bound, *types, collective_axes=collective_axes, **kw_types)

        return scoped

    return decorate


def get_global(what: Any) -> Any:
    """A Ref that all programs of the kernel share, and that starts as zeros. Each call gives another."""
    if current_place.value is not None:
        return gpu_scopes.allocate(what, "the Ref of get_global", "device")
    aval = scratch_type(what)
    return jax.empty_ref(aval.inner_aval, memory_space=Global(aval.memory_space))


def empty_ref_like(x: Any) -> Any:
    """A new Ref with the shape, dtype and memory space of a Ref, a view or a `MemoryRef`, or a pytree of such Refs.

    That for a `ShapeDtypeStruct` is in `ANY`.
    """
    return jax.tree.map(_ref_like, x, is_leaf=lambda leaf: _jax.is_ref(leaf) or x is None)


def _ref_like(x: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return _allocate(MemoryRef(array_type(x.shape, x.dtype), ANY))
    if isinstance(x, MemoryRef | SemaphoreType | jax.ref.AbstractRef):
        return _allocate(x)
    if not (_jax.is_ref(x) or isinstance(x, Choice)):
        raise SpecError.here(
            "empty_ref_like takes a Ref, or a description of one.",
            cause=f"It was given a value of type {type(x).__name__}.",
            fix="Pass ref or ref.at[idx], as ref[idx] reads it. For an array, pass pltpu.VMEM.like(x).",
        )
    if any(isinstance(n, jax.Array) for n in x.shape):
        raise SpecError.here(
            f"empty_ref_like cannot make a Ref of type {describe(x)}.",
            cause="The view has a traced size, and memory is laid out when the kernel compiles.",
            fix="Make a Ref of the largest size, and take the same slice of that.",
        )
    space = memory_space_of(x)
    if isinstance(space, Global | BarrierSpace):  # The new Ref is the caller's own.
        space = space.space
    description = MemoryRef(array_type(x.shape, x.dtype), space)
    if current_place.value is None or space is None:
        return _allocate(description)
    return gpu_scopes.allocate(description, "the Ref of empty_ref_like")


def _allocate(description: Any) -> Any:
    aval = description if isinstance(description, jax.ref.AbstractRef) else scratch_type(description)
    ref = jax.empty_ref(aval.inner_aval, memory_space=aval.memory_space)
    if enable_poison_buffers.value and is_poisonable(aval):
        ref[...] = jnp.full(aval.shape, poison_value(aval.dtype), aval.dtype)
    return ref


def empty(shape: Sequence[int], dtype: DTypeLike, *, out_sharding: Any = None) -> jax.Array:
    """An array whose contents are unspecified."""
    return jax.lax.empty(tuple(shape), jax.dtypes.canonicalize_dtype(dtype), out_sharding=out_sharding)


@formerly(x="tree")
def empty_like(x: Any) -> Any:
    """`empty` for each leaf, which has a `shape` and a `dtype`."""
    return jax.tree.map(lambda leaf: empty(leaf.shape, leaf.dtype), x)


def run_state(f: Callable[[Any], object]) -> Callable[[T], T]:
    """Make a function that copies a pytree of arrays into Refs, calls `f(refs)`, and returns their final values."""

    def run(values: T) -> T:
        refs = jax.tree.map(_state_ref, values)
        if f(refs) is not None:
            raise SpecError(
                "A function under run_state must return None.",
                function_location(f),
                cause="The result of run_state is what the Refs hold at the end.",
                fix="Write the value to one of the Refs.",
            )
        return jax.tree.map(lambda ref: ref[...], refs)

    return run


def _state_ref(value: Any) -> Any:
    if isinstance(value, Initial):
        return jax.new_ref(jnp.asarray(value.value), memory_space=value.memory_space)
    return jax.new_ref(jnp.asarray(value))


def with_memory_space_constraint(x: T, memory_space: Hashable) -> T:
    """A hint that returns `x`."""
    spaces = TpuMemorySpace.HBM, TpuMemorySpace.VMEM, TpuMemorySpace.SMEM, HOST, ANY, jax.memory.Space.Host
    if memory_space not in spaces:
        raise UnsupportedError.here(
            f"An array cannot be constrained to {memory_space}.",
            cause="Operands do not live in that space.",
            fix="Use HBM, VMEM, SMEM, HOST or ANY.",
        )
    return x


def has_memory_space(ref: Any, memory_space: Hashable) -> jax.Array:
    """Whether a Ref in `ANY` lies in `memory_space`. All of them lie in `HBM`."""
    require_ref("has_memory_space", ref)
    if memory_space_of(ref) is not ANY or memory_space is ANY:
        raise SpecError.here(
            "has_memory_space asks which definite space holds a Ref in ANY.",
            cause=f"The Ref is in {memory_space_of(ref)}, and the space asked for is {memory_space}.",
            fix="Give the operand BlockSpec(memory_space=pl.ANY), and ask for a space such as pltpu.HBM.",
        )
    return jnp.bool_(memory_space is TpuMemorySpace.HBM)
