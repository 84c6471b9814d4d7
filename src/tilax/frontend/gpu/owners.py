"""Allocating the memory of a GPU's kernel where all who share it can see it."""

from tilax.frontend.converter import Converter
from tilax.frontend.gpu.views import Owned
from tilax.frontend.views import Memory, View, storage_type, writable_type
from tilax.ir import Affine, Buffer, DType, Op, Shape, ops
from tilax.ir.values import Space
from tilax.language.gpu.scopes import Owner

_WITHIN = {"device": ("vmap",), "block": ("vmap", "grid", "block")}


def allocate(cx: Converter, name: str, shape: Shape, dtype: DType, space: Space, owner: Owner) -> tuple[View, list[Op]]:
    """The owner's view of a new buffer, and the ops to which its allocation has been added."""
    gpu = cx.gpu
    if space == "semaphore" and cx.talks and gpu.levels:
        # A peer may signal it before its owner has begun.
        levels, home = [x for x in gpu.levels if owner == "caller" or x.name in _WITHIN[owner]], gpu.exposed
    elif owner == "caller" or not gpu.levels:
        levels, home = [], cx.ops
    elif owner == "device":
        levels, home = [], gpu.of_device
    else:
        levels, home = [x for x in gpu.levels if x.name == "block"], gpu.of_block
    whole = (*(level.size for level in levels), *shape)
    stored_shape, stored_type = storage_type(whole, dtype)
    buffer = Buffer(name, stored_shape, writable_type(stored_type), space, tuple(level.name for level in levels))
    if buffer.size:
        home.append(ops.Allocate(buffer, loc=cx.loc))
    memory = Memory(name, whole, dtype, buffer)
    return Owned(name, shape, dtype, memory, tuple(Affine.of(x.index) for x in levels)) if levels else memory, home
