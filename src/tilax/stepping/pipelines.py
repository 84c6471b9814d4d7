"""The body of an `emit_pipeline`, in a kernel that runs eagerly. The pipeline around it is traced as ever."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tilax import _jax
from tilax.stepping.body import Body
from tilax.stepping.trace import Ref


def put_off_step(
    body: Callable[..., object], prologue: Callable[[], None] | None, args: Sequence[Any], skipped: Sequence[Any]
) -> None:
    """Trace a stand-in for one step. `skipped` are the allocated buffers that the blocks do not pass through."""
    roots = (_jax.split_view(view)[0] for view in jax.tree.leaves(skipped, is_leaf=_jax.is_ref))
    buffers = [ref for ref in roots if isinstance(ref, Ref)]

    @functools.wraps(body)
    def step(*blocks: Any) -> object:
        for ref in buffers:
            ref._is_skipped = True
        try:
            if prologue is not None:
                prologue()
            return body(*blocks)
        finally:
            for ref in buffers:
                ref._is_skipped = False

    Body(step, None, *args)
