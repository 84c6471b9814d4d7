"""`emit_pipeline`: a `pallas_call` within a kernel, over Refs.

It is traced into a `Program` of its own, which the frontend turns into loops and windows as it does the outer one.
Nothing is double-buffered. Blocks that a `Program` cannot describe are prepared in `pipeline_blocks.py`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilax import _jax
from tilax.call.pipeline_blocks import (
    Blocks,
    PipelineOperand,
    Reach,
    Share,
    with_reached_arrays,
    with_shared_arrays,
    with_used_buffers,
)
from tilax.errors import SpecError, UnsupportedError, caller_location, function_location
from tilax.language.grid import num_programs, program_id
from tilax.language.params import GridDimensionSemantics
from tilax.language.specs import BlockSpec, no_block_spec
from tilax.language.tpu.buffered import BufferedRef, BufferedRefBase, BufferType, Tiling, makes_own_copies, spec_of
from tilax.language.views import require_ref, with_chosen
from tilax.stepping.body import is_stepping
from tilax.stepping.pipelines import put_off_step
from tilax.tracing.arguments import parse_grid
from tilax.tracing.nested import BlockedRef, run_nested


@jax.tree_util.register_pytree_node_class
class PipelineStep(tuple[Any, ...]):
    """The grid indices of a step. `local_index` is the number of steps that this core has made before it."""

    local_index: Any = None

    def __new__(cls, index: Sequence[Any], local_index: Any) -> "PipelineStep":
        step = super().__new__(cls, index)
        step.local_index = local_index
        return step

    @property
    def index(self) -> tuple[Any, ...]:  # type: ignore[override]
        return tuple(self)

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.index, self.local_index), None

    @classmethod
    def tree_unflatten(cls, aux: None, children: Sequence[Any]) -> "PipelineStep":
        return cls(*children)


def emit_pipeline(
    body: Callable[..., object],
    *,
    grid: Any,
    in_specs: Any = (),
    out_specs: Any = (),
    should_accumulate_out: Any = False,
    core_axis: int | Sequence[int] | None = None,
    core_axis_name: Any = None,
    dimension_semantics: Sequence[Any] | None = None,
    tiling: Tiling | None = None,
    trace_scopes: bool = True,
    no_pipelining: bool = False,
    output_wait_read_only: bool = False,
    _explicit_indices: bool = False,
) -> Callable[..., None]:
    """Return `run(*refs)`, which walks `grid` in row-major order and calls `body` on the blocks of `refs`.

    `core_axis` or `core_axis_name` names the cores that share one `PARALLEL` axis. The last four options are hints,
    except that `_explicit_indices` passes a `PipelineStep` first, and leaves `program_id` to the enclosing grid.
    """
    loc = caller_location()
    axes, dynamic = parse_grid(grid, None)
    traced = iter(dynamic)
    sizes = tuple(next(traced) if axis.size is None else axis.size for axis in axes)
    if any(axis.size == 0 for axis in axes):
        cause = f"It is {grid}."
        raise SpecError("The grid of a pipeline is empty.", loc, cause=cause, fix="Make each static size positive.")
    if core_axis is not None and core_axis_name is not None:
        cause = "Each of them names the cores that share the grid."
        raise SpecError("A pipeline has both core_axis and core_axis_name.", loc, cause=cause, fix="Give only one.")

    def run(
        *refs: Any,
        scratches: Any = None,
        allocations: Any = None,
        body_prologue: Callable[[], None] | None = None,
        init_accumulators: Any = False,
        first_cycle: Any = True,
        last_cycle: Any = True,
        schedule: Any = None,
        prefetch: None = None,
        postyeet: None = None,
    ) -> None:
        if prefetch is not None or postyeet is not None:
            raise UnsupportedError.here(
                "The prefetch and postyeet callbacks of a pipeline are not supported.",
                cause="They drive a scheduler, and a pipeline has none here.",
                fix="Leave out prefetch, and run the work of postyeet after the pipeline.",
            )
        share = _share(sizes, core_axis, core_axis_name, dimension_semantics)
        nested = _match(refs, _as_tuple(in_specs), _as_tuple(out_specs), allocations, should_accumulate_out)
        operands, tree = jax.tree.flatten(nested)
        emit = functools.partial(walk, tree, share, scratches, body_prologue, init_accumulators)
        reach = Reach()
        if is_stepping.get():  # The body is not traced, so any array may be among those that it reaches.
            everything = set(range(len(operands)))
            operands = with_reached_arrays(operands, Reach(everything, everything))
        traced = _jax.trace(functools.partial(emit, operands, reach), [])
        # Only the traced body tells which blocks need a buffer. Most need none, and are traced just once.
        revised = with_reached_arrays(with_used_buffers(operands, traced.consts), reach)
        if revised == operands:
            _jax.run_jaxpr(traced, traced.consts, [])
        else:
            emit(revised, reach)

    def walk(
        tree: Any,
        share: Share,
        scratches: Any,
        body_prologue: Callable[[], None] | None,
        init_accumulators: Any,
        operands: Sequence[PipelineOperand],
        reach: Reach,
    ) -> None:
        operands = with_shared_arrays(operands)
        blocks = Blocks(operands, share, reach)
        windows = [x for x in operands if x.is_window]

        def step(point: Sequence[Any], *of_windows: Any) -> None:
            first = [PipelineStep(point, share.steps_before(point))] if _explicit_indices else []

            def run_body(given: Sequence[Any]) -> None:
                args = (*first, *jax.tree.unflatten(tree, given), *_as_tuple(scratches))
                if is_stepping.get():
                    skipped = [x.unused_buffer.window_ref for x in operands if x.unused_buffer and x.buffer is None]
                    put_off_step(body, body_prologue, args, skipped)
                    return
                if body_prologue is not None:
                    body_prologue()
                result = body(*args)
                if result is not None:
                    raise SpecError(
                        "The body of a pipeline must return None.",
                        function_location(body) or loc,
                        cause=f"This one returns a value of type {type(result).__name__}.",
                        fix="Write results to the output blocks.",
                    )

            blocks.run_step(run_body, dict(zip(windows, of_windows, strict=True)), point, init_accumulators)

        def launch(*chosen: Any) -> None:
            given = [
                BlockedRef(ref, x.spec, x.kind is not BufferType.INPUT or x.is_in_place)
                for x, ref in zip(windows, chosen, strict=True)
            ]
            run_nested(step, axes, sizes, share.starts, share.sizes, given, loc, keeps_grid=_explicit_indices)

        with_chosen(launch, *(x.ref for x in windows))

    return run


def _as_tuple(items: Any) -> tuple[Any, ...]:
    return () if items is None else tuple(items) if isinstance(items, tuple | list) else (items,)


def _match(
    refs: Sequence[Any], in_specs: Sequence[Any], out_specs: Sequence[Any], allocations: Any, accumulates: Any
) -> list[Any]:
    """`refs` with a `PipelineOperand` in place of each Ref, or of each pytree that one custom buffer serves."""
    buffers = _as_tuple(allocations) or (None,) * len(refs)
    specs = [*in_specs, *out_specs]
    flags = accumulates if isinstance(accumulates, Sequence) else [accumulates] * len(out_specs)
    kinds = [BufferType.INPUT] * len(in_specs) + [BufferType.ACCUMULATOR if x else BufferType.OUTPUT for x in flags]
    if not specs and allocations is not None:
        specs, kinds = [None] * len(buffers), [BufferType.INPUT] * len(buffers)
    if not len(refs) == len(specs) == len(kinds) == len(buffers):
        raise SpecError.here(
            "The Refs of a pipeline do not match its specs.",
            cause=f"It has {len(refs)} Refs, {len(specs)} specs and {len(_as_tuple(allocations))} allocations.",
            fix="Pass a Ref for each of in_specs, then for each of out_specs. Scratch goes in `scratches`.",
        )

    def match(kind: BufferType, spec: Any, buffer: Any, ref: Any) -> Any:
        if isinstance(buffer, BufferedRef):
            spec, kind = spec_of(buffer), kind if kind is BufferType.ACCUMULATOR else buffer.buffer_type
            if makes_own_copies(buffer):
                return PipelineOperand(ref, spec, kind, buffer)
            if _jax.is_ref(ref):
                return PipelineOperand(ref, spec, kind, None, unused_buffer=buffer)
            buffer = None
        elif isinstance(buffer, BufferedRefBase):
            fix = "Subclass BufferedRef, and override its copy and wait methods."
            raise UnsupportedError.here("A subclass of BufferedRefBase is not supported.", fix=fix)
        is_leaf = spec is None or spec is no_block_spec or isinstance(spec, BlockSpec)
        if buffer is None and is_leaf:
            return jax.tree.map(lambda leaf: _operand(leaf, spec, kind), ref)
        # The specs or the buffers are a pytree. Go one level down, with lists and tuples alike.
        (children, node), (specs, _), (buffers, _) = map(_children, (ref, spec, buffer))
        specs, buffers = [spec] * len(children) if is_leaf else specs, buffers or [None] * len(children)
        if (node.num_nodes == 1 and children) or not len(children) == len(specs) == len(buffers):
            raise SpecError.here(
                "The Refs of a pipeline do not have the structure of its specs.",
                cause=f"{jax.tree.structure(ref)} is matched with {jax.tree.structure(spec)}.",
                fix="Nest the specs as the Refs are nested.",
            )
        return node.unflatten(map(functools.partial(match, kind), specs, buffers, children))

    return list(map(match, kinds, specs, buffers, refs))


def _children(tree: Any) -> tuple[list[Any], Any]:
    return jax.tree.flatten(tree, is_leaf=lambda node: tree is not node)


def _operand(ref: Any, spec: Any, kind: BufferType) -> PipelineOperand:
    require_ref("A pipeline", ref)
    return PipelineOperand(ref, BlockSpec() if spec is no_block_spec else spec, kind, None)


def _share(sizes: tuple[Any, ...], core_axis: Any, core_axis_name: Any, semantics: Sequence[Any] | None) -> Share:
    core: Any = 0
    count: Any = 1
    for axis in _as_tuple(core_axis):
        core, count = core * num_programs(axis) + program_id(axis), count * num_programs(axis)
    for name in _as_tuple(core_axis_name):
        core, count = core * lax.axis_size(name) + lax.axis_index(name), count * lax.axis_size(name)
    if semantics is not None and len(semantics) != len(sizes):
        cause = f"It has {len(semantics)} entries, and the grid {len(sizes)} axes."
        fix = "Give one for each axis."
        raise SpecError.here("dimension_semantics does not match the grid.", cause=cause, fix=fix)
    zeros = (0,) * len(sizes)
    if isinstance(count, int) and count == 1:
        return Share(zeros, sizes)
    parallel = [k for k, x in enumerate(semantics or ()) if x in ("parallel", GridDimensionSemantics.PARALLEL)]
    if not parallel:
        raise UnsupportedError.here(
            "Several cores cannot share a pipeline that has no parallel axis.",
            cause="Each core walks a part of one axis, in no order with the others.",
            fix="Mark an axis pltpu.PARALLEL in dimension_semantics.",
        )
    static = [k for k in parallel if isinstance(sizes[k], int) and isinstance(count, int)]
    even = [k for k in static if sizes[k] % count == 0]
    k = even[0] if even else max(static, key=lambda k: sizes[k]) if static else parallel[0]
    each, extra = sizes[k] // count, sizes[k] % count
    start, size = (core * each, each) if even else (core * each + jnp.minimum(core, extra), each + (core < extra))
    return Share((*zeros[:k], start, *zeros[k + 1 :]), (*sizes[:k], size, *sizes[k + 1 :]))


def make_pipeline_allocations(
    *refs: Any, in_specs: Any = (), out_specs: Any = (), should_accumulate_out: Any = False, **hints: Any
) -> tuple[Any, ...]:
    """A `BufferedRef` for each of `refs`, to pass through `run_scoped` as `allocations`."""

    def describe(x: PipelineOperand) -> BufferedRef | None:
        if x.spec is None:
            return None
        count = x.spec.pipeline_mode.buffer_count if x.spec.pipeline_mode else 2
        return BufferedRef.create(x.spec, x.ref, x.kind, count)

    nested = _match(refs, _as_tuple(in_specs), _as_tuple(out_specs), None, should_accumulate_out)
    return tuple(jax.tree.map(describe, nested))


def emit_pipeline_with_allocations(
    body: Callable[..., None], *, grid: Any, in_specs: Any = (), out_specs: Any = (), **options: Any
) -> tuple[Callable[..., None], Callable[..., tuple[Any, ...]]]:
    """`emit_pipeline`, and a function from its Refs to its `allocations`."""
    run = emit_pipeline(body, grid=grid, in_specs=in_specs, out_specs=out_specs, **options)
    return run, functools.partial(make_pipeline_allocations, in_specs=in_specs, out_specs=out_specs)


def emit_pipeline_with_async_prefetch(
    body: Callable[..., None], *, mesh: Any = None, **options: Any
) -> tuple[Callable[..., None], Callable[..., tuple[()]]]:
    """`emit_pipeline`, and a function from its inputs to its `allocations`. There is nothing to fetch early."""
    return emit_pipeline(body, **options), lambda *inputs: ()


def get_pipeline_schedule(schedule: Any) -> Any:
    """A hint, for the `schedule` argument of a pipeline."""
    return schedule
