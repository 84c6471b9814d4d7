"""Tracing a kernel and its index maps into a `Program`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilax import _jax
from tilax.compat.patches import allowing_overruns, noting_variables
from tilax.errors import (
    ArgumentTypeError,
    Location,
    SpecError,
    caller_location,
    function_location,
)
from tilax.language.access import Slice
from tilax.language.gpu.scopes import Scope
from tilax.language.gpu.teams import Place, current_place
from tilax.language.grid import DynamicSize, current_grid
from tilax.language.memory import MemoryRef, TpuMemorySpace, array_type, scratch_type
from tilax.language.names import leaf_names, signature_of
from tilax.language.params import CompilerParams, CostEstimate, TpuCompilerParams
from tilax.language.specs import BlockSpec, GridSpec, RevisitMode
from tilax.language.tpu.peers import RemoteEffect, current_cores
from tilax.tracing.arguments import match_specs, parse_aliases, parse_dims
from tilax.tracing.mistakes import explained
from tilax.tracing.mistakes.escapes import refuse_escapes
from tilax.tracing.outputs import warn_of_unwritten_outputs
from tilax.tracing.program import Axis, Cores, Operand, Program
from tilax.tracing.symbols import check_static_values, operand_ref_type, operand_type


@dataclass(frozen=True)
class Request:
    """The arguments of `pallas_call`."""

    kernel: Callable[..., None]
    outputs: Any  # `out_shape`, with a tuple in place of a list.
    spec: GridSpec
    grid: tuple[Axis, ...]
    aliases: Mapping[int, int]
    compiler_params: CompilerParams | None
    name: str | None
    debug: bool
    loc: Location | None
    cores: Cores | None = None
    place: Place | None = None
    reads_past_bounds: bool = False  # From `launch.options.Options`.
    cost: CostEstimate | None = None

    @property
    def is_on_mesh(self) -> bool:
        """Whether it comes from `kernel` or `core_map`, whose operands are whole and may be Refs."""
        return self.cores is not None or self.place is not None


def trace_program(request: Request, args: tuple[Any, ...]) -> Program:
    """Its body and index maps may still close over Refs and arrays, for `captures.py` to make inputs of."""
    spec, outputs, loc = request.spec, request.outputs, request.loc
    split = getattr(spec, "num_scalar_prefetch", 0)
    for leaf in jax.tree.leaves(outputs):
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise SpecError(
                "out_shape must give a shape and a dtype for each output.",
                loc,
                cause=f"It holds {leaf!r}" + (", as if it were a shape alone." if isinstance(leaf, int) else "."),
                fix="Write jax.ShapeDtypeStruct(shape, dtype), or give an array like the output.",
            )
    if not 0 <= split <= len(args):
        cause = f"It is {split}, and the call has {len(args)} arguments."
        raise SpecError("num_scalar_prefetch is out of range.", loc, cause=cause, fix="Pass prefetched arrays first.")
    prefetched = jax.tree.leaves(args[:split])
    specs = [
        *[BlockSpec(memory_space=TpuMemorySpace.SMEM)] * len(prefetched),
        *match_specs("in_specs", spec.in_specs, args[split:], loc),
        *match_specs("out_specs", spec.out_specs, outputs, loc),
    ]

    scratch = spec.scratch_shapes or ()
    positional = (*args, *(outputs if isinstance(outputs, tuple) else [outputs]))
    if isinstance(scratch, Mapping):
        parameters = (positional, dict(scratch))
    else:
        parameters = ((*positional, *(scratch if isinstance(scratch, Sequence) else [scratch])), {})
    leaves, tree = jax.tree.flatten(parameters)
    names = _ref_names(request, len(args), *parameters)

    params = request.compiler_params
    is_unchecked = isinstance(params, TpuCompilerParams) and bool(params.disable_bounds_checks)
    reads_past_bounds = is_unchecked or request.reads_past_bounds
    tracer = _Tracer(request.grid, args[:split], request.cores, request.place)
    slicing = allowing_overruns if reads_past_bounds else nullcontext
    with slicing():
        operands = list(map(tracer.operand, names, leaves, specs))
    count = len(jax.tree.leaves(args))
    aliases = parse_aliases(request.aliases, operands[:count], operands[count:], loc)
    refs = [operand_ref_type(x.block_shape, x.dtype, x.memory_space) for x in operands]
    scratch_leaves = list(zip(leaves[len(operands) :], names[len(operands) :], strict=True))
    # A GPU's body allocates its own scratch, as what a block gets for a description need not be one Ref.
    given, allocated = ([], scratch_leaves) if request.place else (scratch_leaves, [])
    with slicing():
        body = tracer.body(request.kernel, tree, [*refs, *(scratch_type(x) for x, _ in given)], allocated)
    mesh = max((effect.mesh for effect in body.effects if isinstance(effect, RemoteEffect)), key=len, default=())
    program = Program(
        name=request.name or function_name(request.kernel),
        body=body,
        grid=request.grid,
        inputs=tuple(operands[:count]),
        outputs=tuple(operands[count:]),
        scratch_names=tuple(name for _, name in given),
        num_prefetch=len(prefetched),
        aliases=aliases,
        compiler_params=request.compiler_params,
        debug=request.debug,
        loc=loc,
        outer_axes=tuple(sorted(tracer.outer_axes | {name for name, _ in mesh}, key=str)),
        reads_past_bounds=reads_past_bounds,
        cores=request.cores,
        place=request.place,
        mesh=mesh,
        cost=request.cost,
    )
    warn_of_unwritten_outputs(program, request.kernel)
    return program


class _Tracer:
    """Traces functions that run at a point of one grid."""

    def __init__(
        self, grid: tuple[Axis, ...], prefetched: tuple[Any, ...], cores: Cores | None, place: Place | None
    ) -> None:
        self.place = place
        self.cores = cores.meshes if cores else ()
        self.grid = grid
        self.prefetched = prefetched
        self.index_maps: dict[tuple[int, int], _jax.ClosedJaxpr] = {}
        self.outer_axes: set[Hashable] = set()

    def trace(self, function: Callable[..., Any], avals: Sequence[_jax.Aval]) -> _jax.ClosedJaxpr:
        named = {
            axis.name: DynamicSize(k) if axis.size is None else axis.size
            for k, axis in enumerate(self.grid)
            if axis.name is not None
        } | dict(self.cores)
        named |= self.place.axes if self.place else {}
        sizes = tuple(axis.size for axis in self.grid)
        with current_grid(sizes), current_cores(self.cores), current_place(self.place):
            with explained(), noting_variables() as made:
                jaxpr = _jax.trace(function, avals, list(named.items()))
            refuse_escapes(jaxpr, made)
        self.outer_axes |= _jax.axis_names(jaxpr) - named.keys()
        return jaxpr

    def operand(self, name: str, array: Any, spec: BlockSpec) -> Operand:
        aval = operand_type(array.shape, jax.typeof(array).dtype if isinstance(array, np.ndarray) else array.dtype)
        space = spec.memory_space or (array.memory_space if isinstance(array, MemoryRef) else None)
        operand = Operand(name, aval.shape, aval.dtype, parse_dims(name, spec, aval.shape), None, space, spec._loc)
        if spec.index_map is None:
            return operand
        key = id(spec.index_map), len(aval.shape)
        if key not in self.index_maps:
            self.index_maps[key] = self._index_map(operand, spec.index_map)
        may_return = getattr(spec.pipeline_mode, "revisit", None) is RevisitMode.ANY
        return replace(operand, index_map=self.index_maps[key], may_return=may_return)

    def _index_map(self, operand: Operand, function: Callable[..., Any]) -> _jax.ClosedJaxpr:
        rank, count = len(self.grid), len(self.prefetched)
        subject = f"The index_map of {operand.name}"
        if not callable(function):
            cause, fix = f"It is {function!r}.", "Give a function from grid indices to block indices: lambda i: (i, 0)."
            raise ArgumentTypeError(f"{subject} is not a function.", operand.loc, cause=cause, fix=fix)
        if problem := _call_problem(function, [None] * (rank + count), {}):
            raise ArgumentTypeError(
                f"{subject} has the wrong parameters: {problem}.",
                operand.loc,
                cause=f"It is called with {rank} grid indices" + (f" and {count} prefetched Refs." if count else "."),
                fix="Give it a parameter for each, even for those that it ignores.",
            )

        def flat(*args: Any) -> list[Any]:
            result = function(*args[:rank], *jax.tree.unflatten(jax.tree.structure(self.prefetched), args[rank:]))
            entries = list(result) if isinstance(result, tuple | list) else [result]
            if len(entries) != len(operand.shape):
                raise SpecError(
                    f"{subject} returns the wrong number of indices.",
                    operand.loc,
                    cause=f"It returns {len(entries)}, and the array has shape {operand.shape}.",
                    fix="Return one for each axis of the array, with 0 where the block is the whole axis.",
                )
            for axis, entry in enumerate(entries):
                is_numeric = isinstance(entry, jax.Array | np.ndarray | np.generic | int | float)
                aval = jax.typeof(entry) if is_numeric else None
                if aval is None or aval.shape or not jnp.issubdtype(aval.dtype, jnp.integer):
                    fix = "Divide with //, convert with .astype(jnp.int32), and read one element of a Ref."
                    if isinstance(entry, slice | Slice) or entry is None:
                        fix = "Return which block to take, as in (i, 0). The block shape gives its size."
                    raise SpecError(
                        f"{subject} must return integer scalars.",
                        operand.loc,
                        cause=f"For axis {axis} it returns {aval.str_short() if aval else repr(entry)}.",
                        fix=fix,
                    )
            return entries

        refs = [operand_ref_type(x.shape, x.dtype, TpuMemorySpace.SMEM) for x in jax.tree.leaves(self.prefetched)]
        jaxpr = self.trace(flat, [*[array_type((), np.int32)] * rank, *refs])
        check_static_values(jaxpr, operand.loc)
        if any(map(_jax.is_ref, jaxpr.consts)):
            raise SpecError(
                f"{subject} closes over a Ref.",
                operand.loc,
                cause="An index map may close over arrays, and reads only the Refs that it is passed.",
                fix="Close over ref[...], or pass that through pltpu.PrefetchScalarGridSpec.",
            )
        return jaxpr

    def body(
        self, kernel: Callable[..., Any], tree: Any, refs: Sequence[_jax.Aval], allocated: Sequence[tuple[Any, str]]
    ) -> _jax.ClosedJaxpr:
        loc = function_location(kernel) or caller_location()

        def flat(*leaves: Any) -> None:
            scratch = [Scope(is_collective=True, is_kernels=True).new(*entry) for entry in allocated]
            args, kwargs = jax.tree.unflatten(tree, [*leaves, *scratch])
            if (result := kernel(*args, **kwargs)) is not None:
                raise SpecError(
                    "A kernel must return None.",
                    loc,
                    cause=f"This one returns a value of type {type(result).__name__}.",
                    fix="Write results to the output Refs, as in out_ref[...] = value.",
                )

        jaxpr = self.trace(flat, refs)
        check_static_values(jaxpr, loc)
        return jaxpr


def update_in_place(program: Program, positions: Sequence[int]) -> Program:
    """Give these inputs an aliased output each, after the others, which the body uses in their place."""
    first = len(program.operands)

    def body(*refs: Any) -> None:
        passed = dict(zip(positions, refs[first:], strict=False))
        own = [passed.get(n, ref) for n, ref in enumerate(refs[:first])]
        _jax.run_jaxpr(program.body, program.body.consts, [*own, *refs[first + len(positions) :]])

    return replace(
        program,
        body=retraced_body(program, body, first, [program.body.in_avals[n] for n in positions]),
        outputs=(*program.outputs, *(program.inputs[n] for n in positions)),
        aliases=(*program.aliases, *((n, len(program.outputs) + k) for k, n in enumerate(positions))),
    )


def retraced_body(program: Program, body: Callable[..., None], position: int, added: Sequence[Any]) -> _jax.ClosedJaxpr:
    """Trace a new body, which takes Refs like `added` at `position` among those of the old."""
    old, new = program.body.in_avals, [operand_ref_type(x.shape, x.dtype, x.memory_space) for x in added]
    tracer = _Tracer(program.grid, (), program.cores, program.place)
    return tracer.trace(body, [*old[:position], *new, *old[position:]])


def retraced_index_map(program: Program, function: Callable[..., Any], added: Sequence[Operand]) -> _jax.ClosedJaxpr:
    """Trace an index map that takes Refs for `added` before the prefetched ones."""
    refs = [
        operand_ref_type(x.shape, x.dtype, TpuMemorySpace.SMEM)
        for x in (*added, *program.inputs[: program.num_prefetch])
    ]
    tracer = _Tracer(program.grid, (), program.cores, program.place)
    return tracer.trace(function, [*[array_type((), np.int32)] * len(program.grid), *refs])


def function_name(function: Any) -> str:
    while not hasattr(function, "__name__") and hasattr(function, "func"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _call_problem(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Why `function` cannot take these arguments, if it cannot."""
    try:
        if signature := signature_of(function, follow_wrapped=False):
            signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return ""


def _ref_names(request: Request, inputs: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """What the kernel calls each leaf of its arguments."""
    if not callable(request.kernel):
        raise ArgumentTypeError(
            "The kernel is not a function.",
            request.loc,
            cause=f"It is of type {type(request.kernel).__name__}.",
            fix="Pass the function itself, and the arrays to the result: pl.pallas_call(kernel, out_shape)(x).",
        )
    if problem := _call_problem(request.kernel, args, kwargs):
        total = len(args) + len(kwargs)
        outputs = len(request.outputs) if isinstance(request.outputs, tuple) else 1
        raise ArgumentTypeError(
            f"The kernel has the wrong parameters: {problem}.",
            request.loc,
            cause=f"It is called with {total} Refs: {inputs} for the arguments of the call, {outputs} for out_shape,"
            f" and {total - inputs - outputs} for scratch.",
            fix="Give it a parameter for each, in that order, and bind any others with functools.partial. Pass only"
            " inputs to the call, which makes its outputs and returns them.",
        )
    return leaf_names(request.kernel, args, kwargs)
