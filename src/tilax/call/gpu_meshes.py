"""What `kernel` makes of a GPU's two kinds of mesh."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from tilax.errors import SpecError
from tilax.language.gpu.params import CompilerParams
from tilax.language.gpu.teams import Mesh, Place, WarpMesh, run_on_warps
from tilax.language.memory import MemoryRef, SemaphoreType, holds_semaphores
from tilax.language.scoped import run_scoped
from tilax.tracing.arguments import parse_grid
from tilax.tracing.program import Axis


def parse_gpu_mesh(mesh: Mesh, params: Any, outputs: Any) -> tuple[CompilerParams, tuple[Axis, ...], Place]:
    params = CompilerParams() if params is None else params
    if not isinstance(params, CompilerParams):
        raise SpecError.here(
            "A kernel on a GPU's mesh got the parameters of another dialect.",
            cause=f"They are a {type(params).__name__}.",
            fix="Pass plgpu.CompilerParams, or none.",
        )
    for leaf in jax.tree.leaves(outputs):
        if isinstance(leaf, SemaphoreType) or (isinstance(leaf, MemoryRef) and holds_semaphores(leaf.memory_space)):
            raise SpecError.here(
                "A semaphore cannot be an output of a GPU's kernel.",
                cause="Its count would not start at 0.",
                fix="Put it in scratch_types, or make it before the call with plgpu.alloc_semaphore.",
            )
    axes, _ = parse_grid(mesh.grid, None)
    grid = tuple(Axis(axis.size, True, name) for axis, name in zip(axes, mesh.grid_names, strict=True))
    cluster = tuple(zip(mesh.cluster_names, mesh.cluster, strict=True))
    return params, grid, Place(cluster, mesh.num_threads or 1, mesh.thread_name, params.collective_id)


def warp_kernel(mesh: WarpMesh, outputs: Any, scratch: Any, body: Any) -> Callable[..., Any]:
    """A function that calls `body` in each warp of the calling thread, with the same arguments and then the scratch."""
    if jax.tree.leaves(outputs):
        cause, fix = "It runs within another kernel.", "Write to a Ref of that kernel."
        raise SpecError.here("A kernel on a WarpMesh has no outputs.", cause=cause, fix=fix)
    named = dict(scratch) if isinstance(scratch, Mapping) else {}
    positional = () if isinstance(scratch, Mapping) else scratch if isinstance(scratch, Sequence) else (scratch,)

    def call(*args: Any) -> Any:
        run = functools.partial(run_scoped, functools.partial(body, *args), *positional, **named)
        run_on_warps(mesh.axis_name, run, body)
        return outputs

    return call
