"""The blocks of a pipeline that a `Program` cannot describe, as code around the body of each step."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tilax import _jax
from tilax.language.control import when
from tilax.language.memory import TpuMemorySpace, array_type, stays_in_place
from tilax.language.scoped import empty_ref_like
from tilax.language.specs import BlockSpec, BoundedSlice, Indirect
from tilax.language.tpu.blocks import block_index, block_of, block_shape
from tilax.language.tpu.buffered import BufferedRef, BufferType
from tilax.language.views import Choice, mirror_ref


@dataclass(frozen=True, eq=False)
class PipelineOperand:
    ref: Any
    spec: Any  # A `BlockSpec`, or None to hand the Ref to the body as it is.
    kind: BufferType
    buffer: Any  # A `BufferedRef` that makes its own copies, or None.
    is_overwritten: bool = False  # Whether it is an input in the memory of an output that is not a window.
    unused_buffer: BufferedRef | None = None  # A plain one that was allocated for it.

    @property
    def is_irregular(self) -> bool:
        """Whether its block is kept in a buffer by `Blocks`, as one with a `BoundedSlice` or `Indirect` axis is."""
        if self.spec is None or self.buffer is not None:
            return False
        dims = self.spec.block_shape or ()
        return self.is_overwritten or any(isinstance(dim, BoundedSlice | Indirect) for dim in dims)

    @property
    def is_window(self) -> bool:
        """Whether `pallas_call` could select this block."""
        return not (self.spec is None or self.buffer is not None or self.is_irregular)


def with_used_buffers(operands: Sequence[PipelineOperand], captured: Sequence[Any]) -> list[PipelineOperand]:
    """A block has to pass through its plain buffer after all if the pipeline reaches the window some other way."""

    def is_reached(buffer: BufferedRef | None) -> bool:
        return buffer is not None and any(ref is other for ref in _roots(buffer.window_ref) for other in captured)

    return [replace(x, buffer=x.unused_buffer) if is_reached(x.unused_buffer) else x for x in operands]


def mark_overwritten(operands: Sequence[PipelineOperand]) -> list[PipelineOperand]:
    """An input block reads as it was when it was loaded. The frontend sees to that only among windows."""
    written = _roots([x.ref for x in operands if x.kind is not BufferType.INPUT and x.spec and not x.is_window])

    def is_overwritten(x: PipelineOperand) -> bool:
        if not (x.kind is BufferType.INPUT and x.is_window) or stays_in_place(x.spec.memory_space):
            return False
        return any(ref is other for ref in _roots(x.ref) for other in written)

    return [replace(x, is_overwritten=is_overwritten(x)) for x in operands]


@dataclass(frozen=True)
class Share:
    """The part of the grid that one core walks."""

    starts: tuple[Any, ...]
    sizes: tuple[Any, ...]

    def steps_before(self, point: Sequence[Any]) -> Any:
        count = jnp.int32(0)
        for index, start, size in zip(point, self.starts, self.sizes, strict=True):
            count = count * jnp.int32(size) + (index - jnp.int32(start))
        return count

    def is_edge(self, spec: BlockSpec, point: Sequence[Any], direction: int) -> Any:
        """Whether the step before (-1) or after (1) `point` has another block, or does not exist.

        There is a case for each axis that could move, so that it folds to a test of the counters if the map is affine.
        """
        ends = [(start, start + size - 1)[::direction] for start, size in zip(self.starts, self.sizes, strict=True)]

        def differs(axis: int) -> Any:
            neighbour = [*point[:axis], point[axis] + direction, *(jnp.int32(near) for near, _ in ends[axis + 1 :])]
            here, there = (jax.tree.leaves(block_index(spec, at, 0)) for at in (point, neighbour))
            changes = (jnp.any(a != b) for a, b in zip(here, there, strict=True))
            return functools.reduce(jnp.logical_or, changes, jnp.bool_(False))

        found = jnp.bool_(True)
        for axis, (_, far) in enumerate(ends):
            found = lax.cond(point[axis] == far, lambda found=found: found, functools.partial(differs, axis))
        return found


class Blocks:
    """As on a TPU, a block is a whole buffer, which lasts while its index is unchanged."""

    def __init__(self, operands: Sequence[PipelineOperand], share: Share) -> None:
        self.operands, self.share = operands, share
        self.buffers = {
            x: empty_ref_like(TpuMemorySpace.VMEM(block_shape(x.spec, x.ref.shape), x.ref.dtype))
            for x in operands
            if x.is_irregular or x.kind is BufferType.ACCUMULATOR
        }
        # How many blocks came before the present one, where the grid point does not tell.
        self.counters = {
            x: jax.new_ref(jnp.int32(0), memory_space=TpuMemorySpace.SMEM)
            for x in operands
            if x.buffer is not None and not _moves_at_each_step(x.spec, len(share.sizes))
        }

    def run_step(
        self,
        body: Callable[[Sequence[Any]], None],
        windows: dict[PipelineOperand, Any],
        point: Sequence[Any],
        overwrites: Any,
    ) -> None:
        """Call `body` on a Ref for each operand. An accumulator replaces its block if `overwrites`."""
        custom = {x: self._positioned(x, point) for x in self.operands if x.buffer is not None}
        homes = {x: windows[x] if x in windows else self._home(x, custom.get(x), point) for x in self.operands}
        given = [self._enter(x, homes[x], point) for x in self.operands]
        # The slot of a buffer is a view, and libraries assert as much.
        given = [ref.at[...] if x.unused_buffer else ref for x, ref in zip(self.operands, given, strict=True)]
        inputs = [x for x in self.buffers if x.kind is BufferType.INPUT]
        if inputs:
            # Loading again what has not changed is harmless, and lets the passes remove the buffer.
            traced = _jax.trace(lambda: body(given), [])
            outputs = [x.ref for x in self.operands if x.kind is not BufferType.INPUT]
            changed = [*_written_refs(traced), *_roots(outputs)]
            for x in inputs:
                load = functools.partial(_assign, self.buffers[x], homes[x])
                if any(ref is other for ref in (self.buffers[x], *_roots(x.ref)) for other in changed):
                    when(self.share.is_edge(x.spec, point, -1))(load)
                else:
                    load()
            _jax.run_jaxpr(traced, traced.consts, [])
        else:
            body(given)
        for x in self.operands:
            if x.kind is BufferType.ACCUMULATOR:
                add = functools.partial(_add, homes[x], self.buffers[x], overwrites)
                when(self.share.is_edge(x.spec, point, 1))(add)
            if x in self.counters or (x in custom and x.buffer.is_output):
                when(self.share.is_edge(x.spec, point, 1))(functools.partial(self._leave, x, custom[x], point))

    def _positioned(self, x: PipelineOperand, point: Sequence[Any]) -> BufferedRef:
        """A custom buffer at the slot that a TPU would give this block. Kernels do work that slot out themselves."""
        count = jnp.uint32(self.counters[x][...] if x in self.counters else self.share.steps_before(point))
        buffer = x.buffer.with_slot_index(count, count, count, count)
        if buffer.use_lookahead:
            buffer = buffer.with_next_fetch(tuple(point))
        return buffer.bind_existing_ref(x.ref, point)

    def _leave(self, x: PipelineOperand, buffer: BufferedRef, point: Sequence[Any]) -> None:
        if buffer.is_output:
            buffer.copy_out(x.ref, point)
            buffer.wait_out(x.ref, point)
        if x in self.counters:
            self.counters[x][...] += 1

    def _home(self, x: PipelineOperand, buffer: BufferedRef | None, point: Sequence[Any]) -> Any:
        if x.spec is None:
            return x.ref
        if buffer is None:
            return block_of(x.ref, x.spec, point)
        if buffer.is_input:
            when(self.share.is_edge(x.spec, point, -1))(functools.partial(_fetch, x.ref, buffer, point))
        return buffer.current_ref

    def _enter(self, x: PipelineOperand, home: Any, point: Sequence[Any]) -> Any:
        """The Ref that the body gets."""
        buffer = self.buffers.get(x)
        if buffer is None:
            return home
        if x.kind is BufferType.INPUT:
            return buffer
        on_arrival = when(self.share.is_edge(x.spec, point, -1))
        if x.kind is BufferType.ACCUMULATOR:
            on_arrival(lambda: buffer.set(jnp.zeros(buffer.shape, buffer.dtype)))
            return buffer
        on_arrival(functools.partial(_assign, buffer, home))
        return mirror_ref(home, buffer)


def _moves_at_each_step(spec: BlockSpec, rank: int) -> bool:
    """Whether the index map returns each index of the grid as it is, so that no two steps have one block."""
    traced = _jax.trace(lambda *point: jax.tree.leaves(block_index(spec, point, 0)), [array_type((), np.int32)] * rank)
    jaxpr, _ = _jax.open_jaxpr(traced)
    return all(any(index is result for result in jaxpr.outvars) for index in jaxpr.invars)


def _fetch(ref: Any, buffer: BufferedRef, point: Sequence[Any]) -> None:
    is_due = buffer.prefetched_count == 0 or buffer.cumulative_copy_in >= buffer.prefetched_count
    when(is_due)(lambda: buffer.copy_in(ref, point))
    when(buffer.await_prefetch or is_due)(lambda: buffer.wait_in(ref, point))


def _assign(destination: Any, source: Any) -> None:
    destination[...] = source[...]


def _add(home: Any, total: Any, overwrites: Any) -> None:
    home[...] = total[...] if overwrites is True else jnp.where(overwrites, total[...], home[...] + total[...])


def _roots(views: Any) -> list[Any]:
    """The Refs under a pytree of views."""
    found = []
    for view in jax.tree.leaves(views, is_leaf=_jax.is_ref):
        found += _roots(view.refs) if isinstance(view, Choice) else [_jax.split_view(view)[0]]
    return found


def _written_refs(traced: _jax.ClosedJaxpr) -> list[Any]:
    """Those that a function without arguments closes over, and may write."""
    jaxpr, constants = _jax.open_jaxpr(traced)
    written = _jax.written_refs(jaxpr)
    return [ref for var, ref in zip(jaxpr.constvars, constants, strict=True) if var in written]
