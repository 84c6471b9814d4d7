"""The meanings of the `inline_mgpu` functions without which Tokamax's attention kernels cannot run.

This is the one place where Tilax knows a library's function by its name.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax.language.gpu.foreign import know_library
from tilax.language.gpu.notes import commit_smem, fence
from tilax.language.gpu.scopes import block_state
from tilax.language.gpu.teams import WARPS, place_for
from tilax.language.gpu.tensor_memory import commit_tmem, wait_load_tmem
from tilax.language.memory import SemaphoreType
from tilax.language.semaphores import semaphore_read, semaphore_signal, semaphore_wait

_NAMED_BARRIERS = 16
_LANES = 32


def know_tokamax() -> None:
    know_library("tokamax", _translate)


def _translate(function: Callable[..., Any], return_type: Any) -> Callable[..., Any] | None:
    if not inspect.isfunction(function):
        return None
    if function.__name__ == "<lambda>":  # It makes the warps of one thread meet, and a thread is sequential here.
        is_known = function.__module__ == "tokamax._src.mosaic_gpu" and function.__code__.co_argcount == 1
        return _nothing if is_known else None
    if function.__name__ == "bar_op":
        return _named_barrier(inspect.getclosurevars(function).nonlocals)
    meanings: dict[str, Callable[..., Any]] = {
        "fence_async_shared_cta": commit_smem,
        "tcgen05_wait_ld": wait_load_tmem,
        "tcgen05_wait_st": commit_tmem,
        "tcgen05_fence_before_thread_sync": functools.partial(fence, "order_tensor_core"),
        "tcgen05_fence_after_thread_sync": _nothing,
        "warp_any": jnp.any,
        "unpack_booleans": functools.partial(_unpack_booleans, return_type),
    }
    return meanings.get(function.__name__)


def _nothing() -> None:
    pass


def _named_barrier(closure: Any) -> Callable[..., None] | None:
    """PTX's `bar.arrive` and `bar.sync`. A semaphore counts the warps that have ever arrived at each barrier."""
    if closure.get("operation") not in ("arrive", "sync") or "num_threads" not in closure:
        return None
    phase = np.int32(closure["num_threads"] // _LANES)

    def operate(*passed: Any) -> None:
        (barrier_id,) = passed or [closure["barrier_id"]]
        count = block_state("named barriers", SemaphoreType.REGULAR((_NAMED_BARRIERS,))).at[barrier_id]
        before = semaphore_read(count) if closure["operation"] == "sync" else None
        semaphore_signal(count, 1 if place_for("bar_op").is_warp else WARPS)
        if before is not None:
            semaphore_wait(count, (lax.div(before, phase) + 1) * phase, decrement=False)

    return operate


def _unpack_booleans(return_type: Any, packed: jax.Array) -> jax.Array:
    """The bits of each row, lowest first."""
    bits = return_type.shape[-1] // packed.shape[-1]
    places = lax.broadcasted_iota(np.int32, (*packed.shape, bits), packed.ndim)
    return ((packed.astype(np.int32)[..., None] >> places) & 1).reshape(return_type.shape).astype(return_type.dtype)
