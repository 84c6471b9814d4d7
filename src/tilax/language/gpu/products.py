"""Matrix products on Ampere and Hopper: `mma`, and `wgmma` with its accumulator."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from tilax import _jax
from tilax.errors import ArgumentTypeError, SpecError
from tilax.language.gpu.memory import GpuMemoryRef, MemorySpace, require_space
from tilax.language.gpu.notes import asynchronous, fence
from tilax.language.gpu.views import directly
from tilax.language.memory import array_type
from tilax.language.scoped import Initial
from tilax.language.views import Choice, describe, memory_space_of

_MIXABLE = {np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)}


class WGMMAAccumulatorRef(GpuMemoryRef):
    """Describes an accumulator for `wgmma`, which starts as zeros and belongs to one thread. `ACC` is its alias."""

    def __init__(self, shape: Sequence[int], dtype: DTypeLike = jnp.float32, _init: None = None) -> None:
        if _init is not None:
            cause, fix = "It is a private field of JAX's class.", "Write ACC.init(array)."
            raise ArgumentTypeError.here("ACC does not take _init.", cause=cause, fix=fix)
        super().__init__(array_type(shape, dtype), MemorySpace.REGS)

    @staticmethod
    def init(array: ArrayLike) -> Any:
        """For `pl.run_state`: an accumulator that starts as `array`."""
        return Initial(jnp.asarray(array), MemorySpace.REGS)


def check_product(
    function: str, acc: Any, a: Any, b: Any, *, mixed: type[SpecError | ArgumentTypeError] = SpecError
) -> None:
    """Require the dtypes of a product. `mixed` is the error for operands that differ."""
    if a.dtype != b.dtype and {a.dtype, b.dtype} != _MIXABLE:
        raise mixed.here(
            f"The operands of {function} have different dtypes.",
            cause=f"They are {a.dtype} and {b.dtype}. Only float8_e4m3fn and float8_e5m2 may be mixed.",
            fix="Convert one with .astype.",
        )
    if a.dtype == np.float64:
        allowed = ["float64"]
    else:
        allowed = ["float32", "float16"] if jnp.issubdtype(a.dtype, jnp.floating) else ["int32"]
    if str(acc.dtype) not in allowed:
        raise SpecError.here(
            f"{function} cannot sum products of {a.dtype} in {acc.dtype}.",
            cause="The tensor cores have no such accumulator.",
            fix=f"Make the accumulator {' or '.join(allowed)}.",
        )


def check_shapes(function: str, acc: Any, a: Any, b: Any, *, sparsity: int = 1, blocks: int = 1) -> None:
    """Require `acc[M, N]`, `a[M, K / sparsity]` and `b[K, N / blocks]`."""
    if all(len(x.shape) == 2 for x in (acc, a, b)):
        (rows, depth), columns = a.shape, b.shape[1]
        if (*acc.shape, b.shape[0]) == (rows, columns * blocks, depth * sparsity):
            return
    depth, columns = "K" if sparsity == 1 else f"K / {sparsity}", "N" if blocks == 1 else f"N / {blocks}"
    raise SpecError.here(
        f"The shapes of {function} do not match.",
        cause=f"The accumulator is {describe(acc)}, a is {describe(a)}, and b is {describe(b)}.",
        fix=f"Make them [M, N], [M, {depth}] and [K, {columns}]. Transpose a Ref with .T.",
    )


def add_product(acc: jax.Array | None, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    """`acc + a @ b` in `dtype`. A float16 sum is rounded once."""
    wide = np.dtype(np.float32) if dtype == np.float16 else dtype
    if a.dtype == np.bool_:
        a, b = a.astype(np.int8), b.astype(np.int8)
    product = lax.dot_general(a, b, (((1,), (0,)), ((), ())), preferred_element_type=wide)
    return (product if acc is None else acc.astype(wide) + product).astype(dtype)


def mma(acc: ArrayLike, a: ArrayLike, b: ArrayLike, /) -> jax.Array:
    """`acc + a @ b`, on arrays. The sums are made in the dtype of `acc`."""
    if any(map(_jax.is_ref, (acc, a, b))):
        raise ArgumentTypeError.here("mma takes arrays.", cause="It was given a Ref.", fix="Read it with ref[...].")
    acc, a, b = map(jnp.asarray, (acc, a, b))
    check_product("mma", acc, a, b, mixed=ArgumentTypeError)
    check_shapes("mma", acc, a, b)
    return add_product(acc, a, b, acc.dtype)


def wgmma(acc: Any, a: Any, b: Any) -> None:
    """Start `acc += a @ b`. `b` is an `SMEM` Ref, and `a` is one too or an array.

    When it returns, the thread's earlier calls have ended. Reading `acc` awaits them all.
    """
    _require_accumulator("wgmma", acc)
    if _jax.is_ref(a) or isinstance(a, Choice):
        require_space("wgmma", a, MemorySpace.SMEM)
    else:
        a = jnp.asarray(a)
    require_space("wgmma", b, MemorySpace.SMEM)
    check_product("wgmma", acc, a, b)
    check_shapes("wgmma", acc, a, b)
    with asynchronous("wgmma"):
        acc[...] = add_product(acc[...], a[...], b[...], acc.dtype)
    fence("wgmma_wait", 1)


def wgmma_wait(n: int) -> None:
    """Await all of the thread's `wgmma` calls but the last `n`."""
    fence("wgmma_wait", n)


def wgmma_accumulator_load(acc: Any, *, wait_n: int | None = 0) -> jax.Array:
    """The value of an accumulator, after `wgmma_wait(wait_n)`. With `None` there is no wait."""
    _require_accumulator("wgmma_accumulator_load", acc)
    if wait_n is not None:
        wgmma_wait(wait_n)
    return directly(acc)[...]


def _require_accumulator(function: str, acc: Any) -> None:
    if not _jax.is_ref(acc) or memory_space_of(acc) is not MemorySpace.REGS:
        given = f"a Ref in {memory_space_of(acc)}" if _jax.is_ref(acc) else f"a value of type {type(acc).__name__}"
        raise ArgumentTypeError.here(
            f"{function} takes an accumulator.",
            cause=f"It was given {given}.",
            fix="Allocate one with pl.run_scoped(f, plgpu.ACC(shape)), or pl.run_state(f)(plgpu.ACC.init(array)).",
        )
