"""Mosaic GPU's `kernel`: `pl.kernel` over a mesh that is given by its sizes."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from tilax.call import cores
from tilax.errors import SpecError
from tilax.language.annotations import Scratch, Shapes
from tilax.language.gpu.teams import Mesh
from tilax.language.params import CostEstimate


def kernel(
    body: Callable[..., None] | None = None,
    out_type: Shapes = (),
    *,
    scratch_types: Scratch = (),
    compiler_params: Any = None,
    cost_estimate: CostEstimate | None = None,
    grid: Sequence[int] = (),
    grid_names: Sequence[Hashable] = (),
    cluster: Sequence[int] = (),
    cluster_names: Sequence[Hashable] = (),
    num_threads: int | None = None,
    thread_name: Hashable = None,
    interpret: Any = None,
    debug: bool = False,
    kernel_name: str | None = None,
    out_shape: Shapes = None,
    scratch_shapes: Scratch = None,
) -> Callable[..., Any]:
    """Make a function that runs `body` in each thread of each block of each cluster. Without `body` it is a decorator.

    Args:
        body: Takes a whole Ref in GMEM for each input and each leaf of `out_type`, then the scratch.
        out_type: A pytree of objects with `shape` and `dtype`. The result has its structure.
        scratch_types: Buffers, barriers and semaphores for each block. A dict of them is passed by keyword.
        compiler_params: This dialect's `CompilerParams`.
        cost_estimate: What the call adds to XLA's cost analysis. By default Tilax counts it.
        grid: The number of clusters along each axis. They run in any order, or at once.
        grid_names: A name for each of those axes, for `lax.axis_index`.
        cluster: The number of blocks in a cluster along each axis. They are in progress together.
        cluster_names: A name for each of those axes.
        num_threads: The number of threads in a block. They are in progress together.
        thread_name: The name of their axis.
        interpret: `InterpretGPUParams()` selects the checker.
        debug: Print the kernel's intermediate forms as it compiles.
        kernel_name: The kernel's name in messages and profiles.
        out_shape: An older name of `out_type`.
        scratch_shapes: An older name of `scratch_types`.
    """
    out_type = _either("out_type", out_type, "out_shape", out_shape)
    scratch_types = _either("scratch_types", scratch_types, "scratch_shapes", scratch_shapes)
    mesh = Mesh(
        grid=grid,
        grid_names=grid_names,
        cluster=cluster,
        cluster_names=cluster_names,
        num_threads=num_threads,
        thread_name=thread_name,
        kernel_name=kernel_name,
    )
    options = {"compiler_params": compiler_params, "interpret": interpret or False, "debug": debug}
    return cores.kernel(body, out_type, mesh=mesh, scratch_types=scratch_types, cost_estimate=cost_estimate, **options)


def _either(name: str, value: Any, old_name: str, old_value: Any) -> Any:
    if old_value is None:
        return value
    if not isinstance(value, tuple) or value:
        cause = f"{old_name} is an older name of {name}."
        raise SpecError.here(f"kernel got both {name} and {old_name}.", cause=cause, fix=f"Give only {name}.")
    return old_value
