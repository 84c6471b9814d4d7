"""The blocks of a pipeline that a `Program` cannot describe, as code around the body of each step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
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
from tilax.language.views import Choice, memory_space_of, mirror_ref


@dataclass(frozen=True, eq=False)
class PipelineOperand:
    ref: Any
    spec: Any  # A `BlockSpec`, or None to hand the Ref to the body as it is.
    kind: BufferType
    buffer: Any  # A `BufferedRef` that makes its own copies, or None.
    is_shared: bool = False  # Whether its array is written some other way, which its block must not show.
    is_deferred: bool = False  # Whether it is an output that must not reach its array before the block is left.
    unused_buffer: BufferedRef | None = None  # A plain one that was allocated for it.

    @property
    def is_irregular(self) -> bool:
        """Whether its block is kept in a buffer by `Blocks`, as one with a `BoundedSlice` or `Indirect` axis is."""
        if self.spec is None or self.buffer is not None:
            return False
        dims = self.spec.block_shape or ()
        return self.is_shared or any(isinstance(dim, BoundedSlice | Indirect) for dim in dims)

    @property
    def is_in_place(self) -> bool:
        """Whether even a TPU makes no copy, as the Ref is already where its blocks are asked to be."""
        if self.spec is None:
            return True
        space = self.spec.memory_space or TpuMemorySpace.VMEM
        return stays_in_place(space) or memory_space_of(self.ref) == space

    @property
    def is_copied(self) -> bool:
        """Whether a TPU would give it a plain copy of each block."""
        return self.buffer is None and self.kind is not BufferType.ACCUMULATOR and not self.is_in_place

    @property
    def is_mirrored(self) -> bool:
        """Whether each write goes to both its buffer and its array. If nothing reads the buffer, passes remove it."""
        return (
            self.is_irregular and not self.is_deferred and self.kind not in (BufferType.INPUT, BufferType.ACCUMULATOR)
        )

    @property
    def is_window(self) -> bool:
        """Whether `pallas_call` could select this block."""
        return not (self.spec is None or self.buffer is not None or self.is_irregular)


@dataclass
class Reach:
    """The positions of the operands whose arrays a body uses other than through their blocks."""

    used: set[int] = field(default_factory=set)
    written: set[int] = field(default_factory=set)


def with_used_buffers(operands: Sequence[PipelineOperand], captured: Sequence[Any]) -> list[PipelineOperand]:
    """A block has to pass through its plain buffer after all if the pipeline reaches the window some other way."""
    return [
        replace(x, buffer=x.unused_buffer) if x.unused_buffer and _is_among(x.unused_buffer.window_ref, captured) else x
        for x in operands
    ]


def with_reached_arrays(operands: Sequence[PipelineOperand], reach: Reach) -> list[PipelineOperand]:
    """A copied block and its array are two memories, which a body that uses both can tell apart."""

    def marked(n: int, x: PipelineOperand) -> PipelineOperand:
        if x.kind is BufferType.INPUT:
            return replace(x, is_shared=True) if n in reach.written and x.is_window else x
        return replace(x, is_shared=True, is_deferred=True) if n in reach.used else x

    return [marked(n, x) if x.is_copied else x for n, x in enumerate(operands)]


def with_shared_arrays(operands: Sequence[PipelineOperand]) -> list[PipelineOperand]:
    """A copied block does not show the writes to another operand's block of its array.

    The frontend sees to that only for an input beside an output, and only if both are windows.
    """

    def marked(x: PipelineOperand, writers: Sequence[PipelineOperand]) -> PipelineOperand:
        others = _roots([other.ref for other in writers if other is not x])
        return replace(x, is_shared=True) if x.is_copied and _is_among(x.ref, others) else x

    outputs = [x for x in operands if x.spec and x.kind is not BufferType.INPUT]
    operands = [x if x.kind is BufferType.INPUT else marked(x, outputs) for x in operands]
    buffered = [x for x in operands if x.spec and x.kind is not BufferType.INPUT and not x.is_window]
    return [marked(x, buffered) if x.kind is BufferType.INPUT else x for x in operands]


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

    def __init__(self, operands: Sequence[PipelineOperand], share: Share, reach: Reach) -> None:
        self.operands, self.share, self.reach = operands, share, reach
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
        traced, arrays = self._traced(body, given)
        outputs = [x.ref for x in self.operands if x.kind is not BufferType.INPUT]
        changed = [*_written_refs(traced), *_roots(outputs)]
        for x in self.buffers:
            if x.kind is BufferType.INPUT:
                load = functools.partial(_assign, self.buffers[x], homes[x])
                if _is_among([self.buffers[x], x.ref], changed):
                    when(self.share.is_edge(x.spec, point, -1))(load)
                else:  # Loading again what has not changed is harmless, and lets the passes remove the buffer.
                    load()
        _jax.run_jaxpr(traced, traced.consts, arrays)
        for x in self.operands:
            if x.kind is BufferType.ACCUMULATOR:
                add = functools.partial(_add, homes[x], self.buffers[x], overwrites)
                when(self.share.is_edge(x.spec, point, 1))(add)
            elif x.is_deferred and x in self.buffers:
                when(self.share.is_edge(x.spec, point, 1))(functools.partial(_assign, homes[x], self.buffers[x]))
            if x in self.counters or (x in custom and x.buffer.is_output):
                when(self.share.is_edge(x.spec, point, 1))(functools.partial(self._leave, x, custom[x], point))

    def _traced(
        self, body: Callable[[Sequence[Any]], None], given: Sequence[Any]
    ) -> tuple[_jax.ClosedJaxpr, list[Any]]:
        """The arrays behind mirrors become the body's arguments, so that it closes over only those that it names."""
        pairs = list(zip(self.operands, given, strict=True))
        arrays = _roots([view for x, view in pairs if x.is_mirrored])

        def run(*roots: Any) -> None:
            unused = iter(roots)
            body([_with_roots(view, unused) if x.is_mirrored else view for x, view in pairs])

        traced = _jax.trace(run, list(map(jax.typeof, arrays)))
        views = _roots([x.ref for x in self.operands if x.is_window and x.is_in_place])
        for found, refs in (self.reach.used, [*traced.consts, *views]), (self.reach.written, _written_refs(traced)):
            found.update(n for n, x in enumerate(self.operands) if _is_among(x.ref, refs))
        return traced, arrays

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
        return mirror_ref(home, buffer) if x.is_mirrored else buffer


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


def _is_among(views: Any, refs: Sequence[Any]) -> bool:
    return any(root is ref for root in _roots(views) for ref in refs)


def _with_roots(view: Any, roots: Iterator[Any]) -> Any:
    """The same view of other Refs, which come in the order of `_roots`."""
    if isinstance(view, Choice):
        return view.map(lambda each: _with_roots(each, roots))
    return _jax.TransformedRef(next(roots), _jax.split_view(view)[1])


def _written_refs(traced: _jax.ClosedJaxpr) -> list[Any]:
    """Those that a function closes over, and may write."""
    jaxpr, constants = _jax.open_jaxpr(traced)
    written = _jax.written_refs(jaxpr)
    return [ref for var, ref in zip(jaxpr.constvars, constants, strict=True) if var in written]
