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
from tilax.language.names import leaf_names
from tilax.language.specs import BlockSpec, GridSpec, named_grid
from tilax.tracing.arguments import as_array, match_specs, narrow_size, parse_grid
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
    is_parallel = _parallel_axes(params, [axis.size for axis in axes])
    names = [f"axis {k} of the grid" if axis.name is None else axis.name for k, axis in enumerate(axes)]
    parallel = {names[k]: axis.size or 0 for k, axis in enumerate(axes) if is_parallel[k]}
    outputs = tuple(out_shape) if isinstance(out_shape, list) else out_shape
    out_specs = match_specs("out_specs", spec.out_specs, outputs, loc)
    split, scratch = getattr(spec, "num_scalar_prefetch", 0), spec.scratch_shapes or ()

    @functools.cache
    def build(count: int) -> Callable[..., Any]:
        """The kernel for `count` arguments. It takes the dynamic sizes last."""

        @functools.wraps(kernel)
        def body(*refs: Any, **named_scratch: Any) -> None:
            inputs, rest = refs[:count], refs[count + bool(dynamic) :]
            traced = iter([size[...] for size in refs[count]] if dynamic else ())
            sizes = [next(traced) if axis.size is None else axis.size for axis in axes]
            written = len(outputs) if isinstance(outputs, tuple) else 1
            tree: Any
            operands, tree = jax.tree.flatten((*inputs, *rest[:written]))
            prefetched = [BlockSpec(memory_space=GMEM)] * len(jax.tree.leaves(inputs[:split]))
            in_specs = [*prefetched, *match_specs("in_specs", spec.in_specs, inputs[split:], loc)]

            def whole_point(point: Sequence[Any]) -> list[Any]:
                later = iter(point)
                return [lax.axis_index(x) if x in parallel else next(later) for x in names]

            def over_steps(x: BlockSpec) -> BlockSpec:
                if (index_map := x.index_map) is None:
                    return x
                replaced = x.replace(index_map=lambda *point: index_map(*whole_point(point), *inputs[:split]))
                replaced._loc = x._loc
                return replaced

            def step(point: Sequence[Any], *blocks: Any) -> None:
                with renumbered_grid(sizes, whole_point(point)):
                    _require_none(kernel, kernel(*tree.unflatten(blocks), *rest[written:], **named_scratch))

            specs = list(map(over_steps, in_specs)), list(map(over_steps, out_specs))
            labels = leaf_names(kernel, tree.unflatten(operands), {})
            steps = [size for size, x in zip(sizes, names, strict=True) if x not in parallel]
            if all(axis.size != 0 for axis in axes):
                slots = params.max_concurrent_steps
                run_pipeline(step, parse_sizes(steps, specs, slots), match_operands(operands, *specs, labels), slots)

        mesh = Mesh(grid=tuple(parallel.values()), grid_names=tuple(parallel))
        return kernel_on_mesh(
            body, outputs, mesh, scratch, params=params, name=name or function_name(kernel), **options
        )

    @functools.wraps(kernel, assigned=("__name__", "__doc__"), updated=())
    def call(*args: Any) -> Any:
        sizes = list(map(narrow_size, map(as_array, dynamic), [axis for axis in axes if axis.size is None]))
        return build(len(args))(*args, *([sizes] if dynamic else []))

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
