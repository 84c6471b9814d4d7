"""`pallas_call`."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from tilax import _jax
from tilax.call.devices import cast_operand, cast_result, varying_axes
from tilax.compat.patches import limiting_length
from tilax.errors import SpecError, UnsupportedError, caller_location
from tilax.frontend import converter
from tilax.frontend.staging import Use
from tilax.language.annotations import Grid, Scratch, Shapes
from tilax.language.debug import enable_debug_checks, enable_poison_buffers
from tilax.language.params import CompilerParams, CostEstimate, parse_cost
from tilax.language.refusals import refusing_call
from tilax.language.specs import BlockSpec, GridSpec, InSpecs, OutSpecs, named_grid, no_block_spec
from tilax.language.tpu.interpret import checks_promises
from tilax.launch.options import Options
from tilax.launch.primitive import call_p
from tilax.stepping.primitive import bind_eagerly, with_stand_in
from tilax.tracing.arguments import as_array, narrow_size, parse_grid
from tilax.tracing.captures import pass_captured, prefetch_captured
from tilax.tracing.kernel import Request, function_name, trace_program, update_in_place
from tilax.tracing.keys import fresh_keys, operand_keys
from tilax.tracing.program import Program


class AlsoCapturedError(Exception):
    """The body closes over Refs that are passed to it too. As two operands, one would overwrite the other."""

    def __init__(self, ids: set[int]) -> None:
        self.ids = ids


def pallas_call(
    kernel: Callable[..., None],
    out_shape: Shapes,
    *,
    grid_spec: GridSpec | None = None,
    grid: Grid = (),
    in_specs: InSpecs = no_block_spec,
    out_specs: OutSpecs = no_block_spec,
    scratch_shapes: Scratch = (),
    input_output_aliases: Mapping[int, int] | None = None,
    debug: bool = False,
    interpret: Any = False,
    name: str | None = None,
    compiler_params: Any = None,
    cost_estimate: CostEstimate | None = None,
    backend: str | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Callable[..., Any]:
    """Make a function of arrays that runs `kernel` once for each point of `grid`.

    Args:
        kernel: Takes a Ref for each input, output and scratch buffer, in that order, and returns nothing.
            It and the index maps may close over arrays, constant or traced.
        out_shape: A pytree of objects with `shape` and `dtype`. The result has its structure.
        grid_spec: `grid`, `in_specs`, `out_specs` and `scratch_shapes` as one value.
        grid: An int or a sequence of sizes. A JAX scalar makes an axis dynamic, and `(name, size)` names it.
        in_specs: A `BlockSpec` for each input. By default the kernel sees whole arrays.
        out_specs: The same for the outputs.
        scratch_shapes: Buffers such as `pltpu.VMEM(shape, dtype)`, which keep their contents from point to point.
        input_output_aliases: Maps an input to the output that starts with its values, by flattened position.
        debug: Print the kernel's intermediate forms as it compiles.
        interpret: `True` compiles the kernel all the same, unless it uses what only the interpreter can run.
            `pltpu.InterpretParams()` selects the checker.
        name: The kernel's name in messages and profiles.
        compiler_params: A dialect's `CompilerParams`, which may declare grid axes parallel.
        cost_estimate: What the call adds to XLA's cost analysis. By default Tilax counts it.
        backend: Picks from a dict of `compiler_params`, and is otherwise a hint.
        metadata: Kept as JSON on the call in the lowered program.
    """
    loc = caller_location()
    fields = vars(grid_spec) if isinstance(grid_spec, GridSpec) else grid_spec
    if refusing := refusing_call(compiler_params, out_shape, in_specs, out_specs, scratch_shapes, fields):
        return refusing
    if grid_spec is None:
        grid_spec = GridSpec(grid, in_specs, out_specs, scratch_shapes)
    elif given := _given(grid, in_specs, out_specs, scratch_shapes):
        cause = "grid_spec replaces grid, in_specs, out_specs and scratch_shapes."
        raise SpecError(f"pallas_call got both grid_spec and {given}.", loc, cause=cause, fix=f"Move {given} into it.")
    if isinstance(grid_spec.in_specs, BlockSpec):
        cause = "It is one BlockSpec."
        raise SpecError("in_specs must be a list or a tuple.", loc, cause=cause, fix="Write in_specs=[spec].")
    params, cost = parse_params(compiler_params, backend), parse_cost(cost_estimate)
    aliases = dict(input_output_aliases or {})
    from tilax.call import gpu_pallas_call  # It is built on `kernel`, which is built on this module.

    if gpu_pallas_call.is_gpu_call(params, grid_spec):
        options = {"aliases": aliases, "interpret": interpret, "debug": debug, "metadata": metadata, "cost": cost}
        return gpu_pallas_call.pallas_call(kernel, out_shape, grid_spec, params=params, name=name, **options)
    axes, dynamic_sizes = parse_grid(named_grid(grid_spec), params)
    outputs = tuple(out_shape) if isinstance(out_shape, list) else out_shape
    request = Request(kernel, outputs, grid_spec, axes, aliases, params, name, bool(debug), loc, cost=cost)
    return make_call(request, dynamic_sizes, interpret, metadata)


def make_call(
    request: Request, dynamic_sizes: Sequence[Any], interpret: Any, metadata: Mapping[str, str] | None
) -> Callable[..., Any]:
    labels = {"kernel_metadata": json.dumps(dict(metadata), default=str)} if metadata else {}

    def bind(options: Options, sizes: list[jax.Array], args: tuple[Any, ...]) -> Any:
        """The results, and by position the new values of the arguments that the kernel updates."""
        backend, checks, poison = options.backend, options.checks, options.poison
        own = replace(with_stand_in(request) if options.eager else request, reads_past_bounds=options.reads_past_bounds)
        with enable_debug_checks(checks), enable_poison_buffers(poison), checks_promises(not isinstance(backend, str)):
            traced, tables, captured, updated = _trace(own, args)
        program = replace(
            traced, checks=checks, poison=poison, choices=options.choices, may_interpret=options.may_interpret
        )
        scalars = list(map(narrow_size, sizes, [axis for axis in program.grid if axis.size is None]))
        scalars += [jnp.asarray(jax.lax.axis_index(name), np.int32) for name in program.outer_axes]
        inputs = [*tables, *jax.tree.leaves(args), *(x[...] if _jax.is_ref(x) else x for x in captured)]
        outputs = [*jax.tree.leaves(request.outputs), *(jax.typeof(inputs[n]) for n in updated)]
        operands = list(map(cast_operand, operand_keys(program, [*scalars, *inputs])))
        varying = varying_axes(program, operands, outputs)
        with jax.named_scope(program.name), set_xla_metadata(**labels):
            if options.eager:
                results = bind_eagerly(own, program, len(tables), options.eager, operands)
            else:
                results = call_p.bind(*operands, program=program, backend=backend, varying=varying)
            results = fresh_keys(results)
        results = list(map(cast_result, results, outputs))
        count, first_captured = len(results) - len(updated), len(inputs) - len(captured)
        values = dict(zip(updated, results[count:], strict=True))
        for position, ref in enumerate(captured, first_captured):
            if position in values:
                _update(ref, values.pop(position))
        return results[:count], values

    def new_trace() -> Callable[..., Any]:
        """JAX keeps each trace for as long as its function lives, and knows which of its settings it depends on."""
        return jax.make_jaxpr(lambda *args: bind(*args), static_argnums=0, return_shape=True)

    trace = new_trace()

    @functools.wraps(request.kernel, assigned=("__name__", "__doc__"), updated=())
    def call(*args: Any) -> Any:
        nonlocal trace
        given, tree = jax.tree.flatten(args)
        leaves = [x[...] if request.is_on_mesh and _jax.is_ref(x) else x for x in given]
        _check_arrays(leaves)
        sizes = list(map(as_array, dynamic_sizes))
        options = Options.resolve(interpret, request.name or function_name(request.kernel))
        tracer = new_trace() if options.eager else trace  # Eager mode takes the kernel's variables as they are now.
        jaxpr, shapes = tracer(options, sizes, jax.tree.unflatten(tree, leaves))
        if not all(map(_jax.is_ref, jaxpr.consts)):
            trace = new_trace()  # By the next call, the kernel may close over other arrays or other tracers.
        if both := {id(x) for x in given if _jax.is_ref(x)} & set(map(id, jaxpr.consts)):
            raise AlsoCapturedError(both)
        flat = _jax.run_jaxpr(jaxpr, jaxpr.consts, [*sizes, *leaves])  # `jaxpr_as_fun` would turn `debug_nans` off.
        results, updates = jax.tree.unflatten(jax.tree.structure(shapes), flat)
        for position, value in updates.items():
            if _jax.is_ref(given[position]):
                _update(given[position], value)
        return jax.tree.unflatten(jax.tree.structure(request.outputs), results)

    del call.__wrapped__  # It takes arrays, not the kernel's Refs.
    return call


def _trace(request: Request, args: tuple[Any, ...]) -> tuple[Program, list[Any], list[Any], list[int]]:
    """The program, what its index maps and its body close over, and the positions of the inputs that it updates."""
    with limiting_length(converter.MOST_OPS, lambda: converter.too_long(caller_location())):
        program = trace_program(request, args)
    program, tables = prefetch_captured(program)
    count = len(program.inputs)
    program, captured = pass_captured(program)
    if not any(map(_jax.is_ref, captured)) and not request.is_on_mesh:
        return program, tables, captured, []
    # Cores share their inputs, so what one writes there the others must see.
    shared = [n for n in range(count if request.is_on_mesh else 0) if n not in request.aliases]
    candidates = [*shared, *(count + n for n, x in enumerate(captured) if _jax.is_ref(x))]
    updated = sorted(Use.of(program).written.intersection(candidates))
    return update_in_place(program, updated) if updated else program, tables, captured, updated


def _update(ref: Any, value: jax.Array) -> None:
    aval: _jax.Aval = jax.typeof(ref)
    if axes := jax.typeof(value).manual_axis_type.varying - aval.inner_aval.manual_axis_type.varying:
        names = tuple(sorted(axes, key=str))
        raise SpecError.here(
            "The kernel writes values that vary between devices to a Ref whose type does not vary.",
            cause=f"Its operands vary along {names}, and can reach that Ref.",
            fix=f"Make the Ref with jax.new_ref(lax.pcast(value, {names}, to='varying')).",
        )
    # Under `vmap`, JAX 0.10 lines up the batch axes of a value and a Ref only if the write has an index.
    ref[slice(None) if value.ndim else ...] = value


def _given(grid: Any, in_specs: Any, out_specs: Any, scratch_shapes: Any) -> str:
    """The first of these arguments that is not at its default."""
    is_given = {
        "grid": not isinstance(grid, tuple | list) or len(grid) > 0,
        "in_specs": in_specs is not no_block_spec,
        "out_specs": out_specs is not no_block_spec,
        "scratch_shapes": bool(scratch_shapes),
    }
    return next((name for name, given in is_given.items() if given), "")


def parse_params(params: Any, backend: str | None) -> CompilerParams | None:
    if backend not in (None, "mosaic_tpu", "triton", "mosaic_gpu"):
        cause = 'Pallas knows "mosaic_tpu", "triton" and "mosaic_gpu".'
        fix = "Leave it out: Tilax compiles every kernel for the device that it runs on."
        raise SpecError.here(f"backend={backend!r} is unknown.", cause=cause, fix=fix)
    if isinstance(params, Mapping) and all(isinstance(value, CompilerParams) for value in params.values()):
        params = params.get(backend, next(iter(params.values()), None))
    if params is None or isinstance(params, CompilerParams):
        return params
    raise SpecError.here(
        "compiler_params is not a dialect's CompilerParams.",
        cause=f"It has type {type(params).__module__}.{type(params).__name__}.",
        fix="Use CompilerParams from tilax.tpu or tilax.triton, or call tilax.install() before importing Pallas.",
    )


def _check_arrays(leaves: list[Any]) -> None:
    for position, leaf in enumerate(leaves):
        if _jax.is_ref(leaf):
            raise SpecError.here(
                f"Argument {position} of the call is a Ref.",
                cause="pallas_call takes arrays.",
                fix="Pass ref[...], or let the kernel close over the Ref to update it in place.",
            )
        if not isinstance(jax.typeof(leaf), jax.core.ShapedArray):
            raise UnsupportedError.here(
                f"Argument {position} of the call is not an array.",
                cause=f"It is a {type(leaf).__name__}.",
                fix="Pass the arrays that it holds, or register its class as a pytree.",
            )
