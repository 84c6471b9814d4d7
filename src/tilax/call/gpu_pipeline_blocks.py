"""The blocks of a Mosaic GPU pipeline, and the buffers in `SMEM` that they pass through.

Compiled code fetches each input into a fresh buffer within its step, which the passes turn into a window on the array.
The checker must see when a block dies, so it gets a ring of slots that outlives the steps.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax import _jax
from tilax.compat.patches import allowing_overruns
from tilax.errors import SpecError
from tilax.language.access import ds
from tilax.language.control import when
from tilax.language.gpu.barriers import InternalBarrier, barrier_wait
from tilax.language.gpu.copies import copy_gmem_to_smem, copy_smem_to_gmem, wait_smem_to_gmem
from tilax.language.gpu.loops import unravel
from tilax.language.gpu.memory import MemorySpace, require_space
from tilax.language.gpu.notes import commit_smem
from tilax.language.gpu.scopes import Owner, allocate
from tilax.language.gpu.views import OnBlock
from tilax.language.memory import array_type, holds_semaphores, stays_in_place
from tilax.language.names import leaf_names
from tilax.language.specs import BlockDim, BlockSpec, Element, Squeezed, no_block_spec
from tilax.language.tpu.blocks import checked_block_index
from tilax.language.views import memory_space_of, require_ref
from tilax.tracing.arguments import parse_dims
from tilax.tracing.jaxprs import all_equations, needed

Point = tuple[jax.Array, ...]


@dataclass(frozen=True, eq=False)
class Operand:
    """A Ref of the pipeline, with its spec. Without `dims` the body gets the Ref itself."""

    name: str
    ref: Any
    spec: BlockSpec
    dims: tuple[BlockDim, ...] | None

    @classmethod
    def of(cls, name: str, ref: Any, spec: Any) -> "Operand":
        require_ref("A pipeline", ref)
        spec = BlockSpec() if spec is no_block_spec else spec
        if not isinstance(spec, BlockSpec):
            cause, fix = f"That of {name} is {spec!r}.", "Write plgpu.BlockSpec(shape, index_map)."
            raise SpecError.here("The specs of a pipeline must be BlockSpecs.", cause=cause, fix=fix)
        space = spec.memory_space
        if space is MemorySpace.GMEM or stays_in_place(space) or holds_semaphores(memory_space_of(ref)):
            return cls(name, ref, spec, None)
        if space not in (None, MemorySpace.SMEM):
            cause, fix = f"The spec of {name} asks for {space}.", "Use plgpu.SMEM, or plgpu.GMEM for the whole array."
            raise SpecError("A block cannot be in that memory space.", spec._loc, cause=cause, fix=fix)
        require_space("A pipeline", ref, MemorySpace.GMEM)
        return cls(name, ref, spec, parse_dims(name, spec, tuple(ref.shape)))

    @property
    def delay(self) -> int:
        return getattr(self.spec, "delay_release", 0)

    def buffer(self, *slots: int) -> Any:
        """Describe the memory of one block, or of a ring of them."""
        shape = [dim.block_size for dim in self.dims or () if not isinstance(dim, Squeezed)]
        return MemorySpace.SMEM((*slots, *shape), self.ref.dtype, transforms=getattr(self.spec, "transforms", ()))

    def index(self, point: Sequence[Any]) -> list[jax.Array]:
        return [jnp.asarray(x) for x in checked_block_index(self.spec, len(self.ref.shape), point)]

    def window(self, point: Point) -> Any:
        """The block at a point, as a view that may overhang the array."""
        slices = []
        for dim, index in zip(self.dims or (), self.index(point), strict=True):
            index = index.astype(np.int32) if index.dtype.itemsize < 4 or index.dtype == np.uint32 else index
            if isinstance(dim, Squeezed):
                slices.append(index)
            else:
                start = index - dim.padding[0] if isinstance(dim, Element) else index * dim.block_size
                slices.append(ds(start, dim.block_size))
        with allowing_overruns():
            return self.ref.at[tuple(slices)] if slices else self.ref

    def fetch(self, point: Point, block: Any, barrier: Any = None, collective_axes: Any = None) -> None:
        mode = getattr(self.spec, "oob_fill_mode", None)
        copy_gmem_to_smem(self.window(point), block, barrier, collective_axes=collective_axes, oob_mode=mode)


@dataclass(frozen=True, eq=False)
class Operands:
    """The Refs of one run, and the structures in which the body takes them."""

    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    in_tree: Any
    out_tree: Any

    def arguments(self, blocks: Mapping[Operand, Any]) -> tuple[Any, ...]:
        inputs, outputs = ([blocks.get(x, x.ref) for x in each] for each in (self.inputs, self.outputs))
        return *self.in_tree.unflatten(inputs), *self.out_tree.unflatten(outputs)


def block_names(body: Callable[..., Any], in_specs: Any, out_specs: Any) -> list[str]:
    """What a body that takes the indices first calls each block."""
    return leaf_names(body, ((), *as_tuple(in_specs), *as_tuple(out_specs)), {})


def match_operands(refs: Sequence[Any], in_specs: Any, out_specs: Any, names: Sequence[str]) -> Operands:
    (of_inputs, in_tree), (of_outputs, out_tree) = (jax.tree.flatten(as_tuple(x)) for x in (in_specs, out_specs))
    leaves = jax.tree.leaves(refs, is_leaf=_jax.is_ref)
    if len(leaves) != len(of_inputs) + len(of_outputs):
        raise SpecError.here(
            "The Refs of a pipeline do not match its specs.",
            cause=f"It has {len(leaves)} Refs, {len(of_inputs)} in_specs and {len(of_outputs)} out_specs.",
            fix="Pass a Ref for each of in_specs, then for each of out_specs.",
        )
    operands = list(map(Operand.of, names, leaves, [*of_inputs, *of_outputs]))
    return Operands(operands[: len(of_inputs)], operands[len(of_inputs) :], in_tree, out_tree)


def as_tuple(items: Any) -> tuple[Any, ...]:
    return () if items is None else tuple(items) if isinstance(items, tuple | list) else (items,)


def blocked(operands: Sequence[Operand]) -> list[Operand]:
    return [x for x in operands if x.dims is not None]


class Staged:
    """A function of no arguments that has been traced and not yet run, so that its accesses can be known first."""

    def __init__(self, function: Callable[[], list[Any]]) -> None:
        self._closed = _jax.trace(function, [])
        jaxpr, constants = _jax.open_jaxpr(self._closed)
        captured = dict(zip(jaxpr.constvars, map(id, constants), strict=True))
        self._written = {captured.get(var) for var in _jax.written_refs(jaxpr)}
        self._read = {captured.get(x.input) for x in jaxpr.effects if isinstance(x, _jax.ReadEffect)}

    def reads(self, view: Any) -> bool:
        return id(_jax.split_view(view)[0]) in self._read

    def writes(self, view: Any) -> bool:
        return id(_jax.split_view(view)[0]) in self._written

    def reaches_other_blocks(self) -> bool:
        """Whether it uses the `SMEM` of another block of the cluster, as a collective product does."""
        return any(
            _has_node(eqn.params.get("tree"), OnBlock)
            and any(getattr(x.aval, "memory_space", None) is MemorySpace.SMEM for x in eqn.invars)
            for eqn in all_equations(self._closed)
        )

    def run(self) -> list[Any]:
        return _jax.run_jaxpr(self._closed, self._closed.consts, [])


def _has_node(tree: Any, kind: type) -> bool:
    if not isinstance(tree, jax.tree_util.PyTreeDef) or not (node := tree.node_data()):
        return False
    return node[0] is kind or any(_has_node(child, kind) for child in tree.children())


class SharedBlocksError(Exception):
    """Another thread or block could tell that the body's blocks are its own, so they need the memory of a GPU's."""


def fresh_block(operand: Operand, point: Point) -> Any:
    """An input block for compiled code, in which a copy ends when it is issued."""
    block = allocate(operand.buffer(), operand.name)
    operand.fetch(point, block)
    return block


class OwnRing:
    """The slots of an input that one thread both fetches and uses. Each is refilled as early as a GPU may do it."""

    def __init__(self, operand: Operand, owner: Owner) -> None:
        self._operand, self._size = operand, operand.delay + 1
        self.slots = allocate(operand.buffer(self._size), operand.name, owner)
        self._landed = allocate(InternalBarrier().buffer(), f"the arrival of {operand.name}")

    def block(self, point: Point, number: jax.Array) -> Any:
        block = self.slots.at[lax.rem(number, np.int32(self._size))]
        self._operand.fetch(point, block, self._landed)
        barrier_wait(self._landed)
        return block


class Outputs:
    """The output blocks of one run. Each keeps its buffer, so that it keeps its contents while its index stays."""

    def __init__(self, operands: Sequence[Operand], sizes: Sequence[Any], slots: int, owner: Owner) -> None:
        self._sizes = sizes
        self.buffers = {x: allocate(x.buffer(), x.name, owner) for x in blocked(operands)}
        self._moving = [x for x in self.buffers if _uses_an_index(x, len(sizes))]
        self._has_one_slot = slots == 1

    def forget(self, point: Point, number: jax.Array, body: Staged) -> None:
        """For the checker: on a GPU, a step finds whatever an earlier one left in another slot."""
        for operand, buffer in self.buffers.items():

            def spoil(operand: Operand = operand, buffer: Any = buffer) -> None:
                buffer[...] = allocate(operand.buffer(), operand.name)[...]
                commit_smem()

            if operand not in self._moving:
                when(number == 0 if self._has_one_slot else True)(spoil)
            elif body.reads(buffer):
                spoil()
            else:  # Any one step of a run of equal indices may write the block.
                before = operand.index(unravel(lax.max(number - 1, np.int32(0)), self._sizes))
                when(functools.reduce(lax.bitwise_or, map(lax.ne, before, operand.index(point)), number == 0))(spoil)

    def end_step(self, point: Point) -> None:
        self._send(self._moving, point)

    def end_run(self) -> None:
        still = [x for x in self.buffers if x not in self._moving]
        if still:
            has_run = math.prod(jnp.minimum(n, 1) if isinstance(n, jax.Array) else 1 for n in self._sizes) > 0
            when(has_run)(lambda: self._send(still, (jnp.int32(0),) * len(self._sizes)))

    def _send(self, operands: Sequence[Operand], point: Point) -> None:
        if operands:
            commit_smem()
            for operand in operands:
                copy_smem_to_gmem(self.buffers[operand], operand.window(point))
            wait_smem_to_gmem(0)


def _uses_an_index(operand: Operand, rank: int) -> bool:
    jaxpr, _ = _jax.open_jaxpr(_jax.trace(lambda *point: operand.index(point), [array_type((), np.int32)] * rank))
    used = [*jaxpr.outvars, *(atom for eqn in needed(jaxpr.eqns, jaxpr.outvars) for atom in eqn.invars)]
    return not set(map(id, jaxpr.invars)).isdisjoint(map(id, used))
