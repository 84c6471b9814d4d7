"""Letting JAX's Refs take a real array wherever a compiled kernel gives them a traced index."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax

from tilax import _jax
from tilax.compat.patches import wrap
from tilax.language.access import Slice
from tilax.stepping.body import is_stepping


@functools.cache
def allow_real_indices() -> None:
    wrap(Slice, "__post_init__", _make_slice)
    wrap(_jax.NDIndexer, "__post_init__", _make_indexer)


def _is_real_index(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.ndim and x.dtype.kind in "iu"


def _make_slice(check: Callable[[Any], None], given: Any) -> None:
    """JAX takes a real array here for a static number, and would then try to hash it."""
    if is_stepping.get():
        for name in ("start", "size"):
            if _is_real_index(x := getattr(given, name)):
                object.__setattr__(given, name, x.item())
    check(given)


def _make_indexer(check: Callable[[Any], None], indexer: Any) -> None:
    """JAX would check a real index at once. The frontend checks it when it is used, and knows of masks."""
    if is_stepping.get():
        indexer = copy.copy(indexer)
        object.__setattr__(indexer, "indices", tuple(0 if _is_real_index(x) else x for x in indexer.indices))
    check(indexer)
