"""`pallas_call` in the Mosaic GPU dialect: a kernel over the parallel axes, around a pipeline over the others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from tilax.call.cores import kernel_on_mesh
from tilax.call.gpu_pipeline import parse_sizes, run_pipeline
from tilax.call.gpu_pipeline_blocks import match_operands
from tilax.errors import SpecError, UnsupportedError, caller_location, function_location
from tilax.language.gpu.memory import GMEM, MemorySpace
from tilax.language.gpu.params import CompilerParams
from tilax.language.gpu.scopes import Allocatable
from tilax.language.gpu.specs import BlockSpec as GpuBlockSpec
from tilax.language.gpu.teams import Mesh
from tilax.language.grid import renumbered_grid
from tilax.language.names import leaf_names, signature_of
from tilax.language.specs import BlockSpec, GridSpec, named_grid
from tilax.tracing.arguments import match_specs, narrow_size, parse_grid
from tilax.tracing.kernel import function_name


def is_gpu_call(params: Any, spec: GridSpec) -> bool:
    """Whether the parameters are this dialect's, or there are none and a spec or a piece of scratch is."""
    if params is not None:
        return isinstance(params, CompilerParams)
    return any(
        isinstance(x, GpuBlockSpec | Allocatable) or isinstance(getattr(x, "memory_space", None), MemorySpace)
        for x in jax.tree.leaves((spec.in_specs, spec.out_specs, spec.scratch_shapes))
    )


def pallas_call(
    kernel: Callable[..., Any], out_shape: Any, spec: GridSpec, *, params: Any, name: str | None, **options: Any
) -> Callable[..., Any]:
    """`options` are the rest of those of `kernel_on_mesh`."""
    loc, params = caller_location(), params or CompilerParams()
    axes, dynamic = parse_grid(named_grid(spec), None)
    traced = iter(dynamic)
    sizes = [narrow_size(next(traced), axis) if axis.size is None else axis.size for axis in axes]
    names = [f"axis {k} of the grid" if axis.name is None else axis.name for k, axis in enumerate(axes)]
    is_parallel = _parallel_axes(params, [axis.size for axis in axes])
    parallel = {names[k]: axis.size or 0 for k, axis in enumerate(axes) if is_parallel[k]}
    steps = [size for k, size in enumerate(sizes) if not is_parallel[k]]
    outputs = tuple(out_shape) if isinstance(out_shape, list) else out_shape
    out_specs = match_specs("out_specs", spec.out_specs, outputs, loc)
    split, slots = getattr(spec, "num_scalar_prefetch", 0), params.max_concurrent_steps

    def whole_point(point: Sequence[Any]) -> list[Any]:
        sequential = iter(point)
        return [lax.axis_index(x) if x in parallel else next(sequential) for x in names]

    def over_steps(prefetched: Sequence[Any], given: BlockSpec) -> BlockSpec:
        """The spec, with an index map that takes only the sequential indices."""
        if (index_map := given.index_map) is None:
            return given
        replaced = given.replace(index_map=lambda *point: index_map(*whole_point(point), *prefetched))
        replaced._loc = given._loc
        return replaced

    def run_block(count: int, *refs: Any, **named_scratch: Any) -> None:
        end = count + (len(outputs) if isinstance(outputs, tuple) else 1)
        tree: Any
        operands, tree = jax.tree.flatten(refs[:end])
        in_specs = [BlockSpec(memory_space=GMEM)] * len(jax.tree.leaves(refs[:split]))
        in_specs += match_specs("in_specs", spec.in_specs, refs[split:count], loc)
        specs = [[over_steps(refs[:split], x) for x in each] for each in (in_specs, out_specs)]
        matched = match_operands(operands, specs[0], specs[1], leaf_names(kernel, refs[:end], {}))

        def step(point: Sequence[Any], *blocks: Any) -> None:
            with renumbered_grid(sizes, whole_point(point)):
                _require_none(kernel, kernel(*tree.unflatten(blocks), *refs[end:], **named_scratch))

        if all(axis.size != 0 for axis in axes):
            run_pipeline(step, parse_sizes(steps, in_specs, slots), matched, slots)

    @functools.cache
    def build(count: int) -> Callable[..., Any]:
        """The kernel for `count` arguments."""
        body = functools.wraps(kernel)(lambda *refs, **scratch: run_block(count, *refs, **scratch))
        vars(body)["__signature__"] = signature_of(kernel, follow_wrapped=False)  # To check, and to name its Refs.
        mesh, title = Mesh(grid=tuple(parallel.values()), grid_names=tuple(parallel)), name or function_name(kernel)
        return kernel_on_mesh(body, outputs, mesh, spec.scratch_shapes or (), params=params, name=title, **options)

    @functools.wraps(kernel, assigned=("__name__", "__doc__"), updated=())
    def call(*args: Any) -> Any:
        return build(len(args))(*args)

    del call.__wrapped__  # It takes arrays, not the kernel's Refs.
    return call


def _parallel_axes(params: CompilerParams, sizes: Sequence[int | None]) -> list[bool]:
    semantics = ["parallel"] * len(sizes) if params.dimension_semantics is None else params.dimension_semantics
    if len(semantics) != len(sizes):
        cause = f"It has {len(semantics)} entries, and the grid has {len(sizes)} axes."
        raise SpecError.here("dimension_semantics does not match the grid.", cause=cause, fix="Give one for each axis.")
    if any(size is None and entry == "parallel" for size, entry in zip(sizes, semantics, strict=True)):
        raise UnsupportedError.here(
            "A parallel axis of a Mosaic GPU kernel has a traced size.",
            cause="The number of blocks is fixed when the kernel compiles.",
            fix='Make the axis "sequential", or give it a static bound and skip the rest with pl.when.',
        )
    return [entry == "parallel" for entry in semantics]


def _require_none(kernel: Callable[..., Any], result: Any) -> None:
    if result is not None:
        raise SpecError(
            "A kernel must return None.",
            function_location(kernel) or caller_location(),
            cause=f"This one returns a value of type {type(result).__name__}.",
            fix="Write results to the output Refs, as in out_ref[...] = value.",
        )
