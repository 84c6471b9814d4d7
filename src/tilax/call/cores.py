"""`core_map` and `kernel`: calls with no grid and no blocks, whose body runs once on each core of a mesh."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from tilax import _jax
from tilax.call.gpu_meshes import parse_gpu_mesh, warp_kernel
from tilax.call.pallas_call import AlsoCapturedError, make_call, parse_params
from tilax.call.passed_refs import PassedView, distinct_refs, pack_views, unpacking_views
from tilax.errors import ArgumentTypeError, SpecError, UnsupportedError, caller_location
from tilax.language.annotations import Scratch, Shapes
from tilax.language.control import when
from tilax.language.gpu.memory import GMEM
from tilax.language.gpu.teams import Mesh, WarpMesh
from tilax.language.memory import MemoryRef, TpuMemorySpace, holds_semaphores
from tilax.language.params import CostEstimate, parse_cost
from tilax.language.refusals import refusing_call
from tilax.language.specs import BlockSpec, GridSpec
from tilax.language.tpu.cores import TensorCoreMesh
from tilax.language.views import memory_space_of
from tilax.tracing.kernel import Request, function_name
from tilax.tracing.program import Axis, Cores


def kernel(
    body: Callable[..., None] | Sequence[Callable[..., None]] | None = None,
    out_type: Shapes = (),
    *,
    mesh: Any,
    scratch_types: Scratch = (),
    compiler_params: Any = None,
    interpret: Any = False,
    cost_estimate: CostEstimate | None = None,
    debug: bool = False,
    name: str | None = None,
    metadata: Mapping[str, str] | None = None,
    out_shape: Shapes = None,
    scratch_shapes: Scratch = None,
) -> Callable[..., Any]:
    """Make a function that runs `body` on all cores of `mesh` at once. Without `body` this is a decorator.

    The body takes a Ref for each input, each leaf of `out_type` and each of `scratch_types`. Scratch belongs to one
    core, and the rest is shared. A Ref that is passed or captured is updated in place. Lists of bodies and meshes run
    side by side. `out_shape` and `scratch_shapes` are older names, and the other arguments are as in `pallas_call`.
    """
    out_type = out_type if out_shape is None else out_shape
    scratch = scratch_types if scratch_shapes is None else scratch_shapes
    options = {"params": compiler_params, "interpret": interpret, "debug": debug, "name": name, "metadata": metadata}
    return kernel_on_mesh(body, out_type, mesh, scratch, aliases={}, cost=cost_estimate, **options)


def kernel_on_mesh(
    body: Any,
    out_type: Any,
    mesh: Any,
    scratch: Any,
    *,
    aliases: Mapping[int, int],
    params: Any,
    interpret: Any,
    debug: bool,
    name: str | None,
    metadata: Mapping[str, str] | None,
    cost: CostEstimate | None = None,
) -> Callable[..., Any]:
    """`kernel`, with the `input_output_aliases` of a `pallas_call`."""
    loc = caller_location()
    outputs = tuple(out_type) if isinstance(out_type, list) else out_type
    if refusing := refusing_call(mesh, outputs, scratch, params):
        return (lambda body: refusing) if body is None else refusing
    if isinstance(mesh, list | tuple) and len(mesh) == 1 and isinstance(mesh[0], Mesh):
        (mesh,) = mesh
    if isinstance(mesh, WarpMesh):
        on_warps = functools.partial(warp_kernel, mesh, outputs, scratch)
        return on_warps if body is None else on_warps(body)
    params, cost = parse_params(params, None), parse_cost(cost)
    meshes, cores, place = [mesh], None, None
    grid: tuple[Axis, ...] = ()
    space: Hashable = TpuMemorySpace.HBM
    if isinstance(mesh, Mesh):
        params, grid, place = parse_gpu_mesh(mesh, params, outputs)
        name, space = name or mesh.kernel_name, GMEM
    else:
        meshes = _parse_meshes(mesh)
        cores = Cores(tuple((x.axis_name, int(x.num_cores)) for x in meshes), all(x._is_whole_device for x in meshes))
    space_of = functools.partial(_space, default=space)

    def decorate(body: Any) -> Callable[..., Any]:
        run = _side_by_side(body, meshes)
        title = name or function_name(body[0] if isinstance(body, Sequence) else body)

        def build(function: Callable[..., None], tree: Any, spaces: tuple[Any, ...]) -> Callable[..., Any]:
            in_specs = tree.unflatten([BlockSpec(memory_space=space) for space in spaces])
            out_specs = jax.tree.map(lambda x: BlockSpec(memory_space=space_of(x)), outputs)
            spec = GridSpec((), in_specs, out_specs, scratch)
            request = Request(
                function, outputs, spec, grid, aliases, params, title, bool(debug), loc, cores, place, cost=cost
            )
            return make_call(request, (), interpret, metadata)

        build_once, run_on_views = functools.cache(build), unpacking_views(run, {})

        def attempt(tree: Any, leaves: list[Any], captured: dict[int, Any]) -> Any:
            packed = pack_views(leaves, list(captured))
            args = tree.unflatten(packed)
            flat, structure = jax.tree.flatten(args)
            spaces = tuple(map(space_of, flat))
            if captured:  # A cache would keep the Refs alive.
                return build(unpacking_views(run, captured), structure, spaces)(*args)
            has_views = any(isinstance(x, PassedView) for x in packed)
            return build_once(run_on_views if has_views else run, structure, spaces)(*args)

        def call(*args: Any) -> Any:
            leaves, tree = jax.tree.flatten(args)
            refs = [x for x in leaves if isinstance(x, jax.Ref)]
            if len(set(map(id, refs))) < len(refs):
                cause = "The Refs of a kernel do not overlap."
                raise SpecError.here("One Ref is passed twice.", cause=cause, fix="Pass it once.")
            try:
                results = attempt(tree, leaves, {})
            except AlsoCapturedError as error:  # Then the body reaches these by its closure alone.
                refs = distinct_refs(leaves)
                results = attempt(tree, leaves, {n: x for n, x in enumerate(refs) if id(x) in error.ids})
            return list(results) if isinstance(out_type, list) else results

        return call

    return decorate if body is None else decorate(body)


def core_map(
    mesh: Any,
    *,
    scratch_shapes: Scratch = (),
    compiler_params: Any = None,
    interpret: Any = False,
    debug: bool = False,
    cost_estimate: CostEstimate | None = None,
    name: str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Callable[[Callable[..., None]], None]:
    """Run the decorated function on the spot, on all cores of `mesh`. It takes scratch, and writes captured Refs."""
    options = {"compiler_params": compiler_params, "interpret": interpret, "debug": debug, "name": name}
    decorate = kernel(
        mesh=mesh, scratch_types=scratch_shapes, metadata=metadata, cost_estimate=cost_estimate, **options
    )

    def run(body: Callable[..., None]) -> None:
        decorate(body)()

    return run


def _parse_meshes(mesh: Any) -> list[TensorCoreMesh]:
    meshes = list(mesh) if isinstance(mesh, list | tuple) else [mesh]
    if not meshes or not all(isinstance(x, TensorCoreMesh) for x in meshes):
        raise (ArgumentTypeError if isinstance(mesh, jax.sharding.Mesh) or not meshes else UnsupportedError).here(
            "The mesh of a kernel must be a mesh of TensorCores, or one mesh of a GPU.",
            cause=f"It is {mesh!r}.",
            fix="Make one with pltpu.create_tensorcore_mesh or plgpu.Mesh. For several devices, put the kernel inside"
            " shard_map.",
        )
    if len({x.axis_name for x in meshes}) < len(meshes):
        cause = "lax.axis_index could not tell them apart."
        raise SpecError.here("Two meshes have one axis name.", cause=cause, fix="Rename one.")
    return meshes


def _side_by_side(body: Any, meshes: Sequence[TensorCoreMesh]) -> Callable[..., None]:
    bodies = list(body) if isinstance(body, Sequence) else [body]
    if len(bodies) != len(meshes):
        cause = f"There are {len(bodies)} bodies and {len(meshes)} meshes."
        raise SpecError.here("Each body needs a mesh.", cause=cause, fix="Give equal lists.")

    def run(*refs: Any, **scratch: Any) -> None:
        for own, mesh in zip(bodies, meshes, strict=True):
            core = lax.axis_index(mesh.axis_name)  # On the cores of another mesh it is out of range.
            when((core >= 0) & (core < mesh.num_cores))(functools.partial(own, *refs, **scratch))

    return bodies[0] if len(bodies) == 1 else run


def _space(operand: Any, default: Hashable) -> Hashable:
    given = memory_space_of(operand) if _jax.is_ref(operand) else None
    given = operand.memory_space if isinstance(operand, MemoryRef) else given
    return given if holds_semaphores(given) else default
