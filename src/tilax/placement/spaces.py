"""Putting a value in device or host memory.

Unlike `jax.device_put`, this says the same on every platform, and can change a value's type without moving it.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir

from tilax import _jax

ANNOTATION = "annotate_device_placement"
BUFFER_PLACEMENTS = {jax.memory.Space.Device: "device", jax.memory.Space.Host: "pinned_host"}

_relocate_p = Primitive("tilax_relocate")


def relocate(x: Any, space: _jax.MemorySpace, *, tell_xla: bool) -> jax.Array:
    """`x` with `space` in its type. Unless XLA is told, it stays where it is."""
    x = _relocate_p.bind(x, space=space, tell_xla=tell_xla)
    # Only a `device_put` makes `jit` look at the spaces of its results.
    return jax.device_put(x, space) if tell_xla and space == jax.memory.Space.Host else x


def annotate(value: ir.Value, space: _jax.MemorySpace) -> ir.Value:
    call = stablehlo.CustomCallOp([value.type], [value], ANNOTATION, has_side_effect=ir.BoolAttr.get(True))
    placement = {"_xla_buffer_placement": ir.StringAttr.get(BUFFER_PLACEMENTS[space])}
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(dict(placement))
    return call.results[0]


def _lower(ctx: _jax.LoweringContext, x: ir.Value, *, space: _jax.MemorySpace, tell_xla: bool) -> Sequence[Any]:
    return [annotate(x, space) if tell_xla else x]


def _lower_cuda(ctx: _jax.LoweringContext, x: ir.Value, *, space: _jax.MemorySpace, tell_xla: bool) -> Sequence[Any]:
    """Here `device_put` annotates a move to the host."""
    return _lower(ctx, x, space=space, tell_xla=tell_xla and space != jax.memory.Space.Host)


def _transpose(cotangent: Any, x: Any, *, space: _jax.MemorySpace, tell_xla: bool) -> list[jax.Array]:
    home = x.aval.memory_space
    return [relocate(cotangent, home, tell_xla=home != space)]


_relocate_p.def_abstract_eval(lambda x, *, space, tell_xla: x.update(memory_space=space))
_relocate_p.def_impl(lambda x, *, space, tell_xla: jax.device_put(x, space))
mlir.register_lowering(_relocate_p, _lower)
mlir.register_lowering(_relocate_p, _lower_cuda, platform="cuda")
ad.deflinear2(_relocate_p, _transpose)
batching.defvectorized(_relocate_p)
