"""The primitive that stands for a call in eager mode. It runs on real arrays, and refuses to be compiled."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tilax import _jax
from tilax.backends.interpreter.machine import initial_memory
from tilax.errors import Location, SpecError, warn
from tilax.frontend import build_kernel
from tilax.frontend.team import talks
from tilax.language.memory import stays_in_place
from tilax.language.params import TritonCompilerParams
from tilax.launch.checking import requested_checks
from tilax.launch.eager import refuse_invalid_values
from tilax.launch.operands import from_storage, to_storage
from tilax.launch.options import COMPILED
from tilax.launch.prepared import KernelEffect
from tilax.launch.primitive import call_p
from tilax.launch.switch import Switch
from tilax.stepping import refusals
from tilax.stepping.body import Body, StandIn, body_p
from tilax.stepping.control import keep_types_in_control_flow
from tilax.stepping.steps import Stepper, Walk
from tilax.stepping.tracebacks import users_traceback
from tilax.tracing.batching import batch_program
from tilax.tracing.captures import pass_captured
from tilax.tracing.jaxprs import run
from tilax.tracing.kernel import Request, retraced_body
from tilax.tracing.program import Program

eager_call_p = Primitive("tilax_eager_call")
eager_call_p.multiple_results = True
_jax.hide_frames(os.path.dirname(__file__))  # So `jax.debug.breakpoint` goes up through the user's frames alone.


def with_stand_in(request: Request) -> Request:
    """The same call, with its body put off."""
    if request.place:
        raise refusals.gpu_threads(request.loc)
    if requested_checks(interpret=False):
        raise refusals.in_checker(request.loc)
    if jax.sharding.get_abstract_mesh().manual_axes:
        raise refusals.on_devices(request.loc)
    keep_types_in_control_flow()
    return replace(request, kernel=StandIn(request.kernel))


def bind_eagerly(request: Request, program: Program, tables: int, switch: Switch, operands: Sequence[Any]) -> Any:
    """`program` is the trace of what `with_stand_in` gave. Its first `tables` inputs are not passed to the body."""
    assert isinstance(request.kernel, StandIn)
    if talks(program):
        raise refusals.cores_meet(program.loc, "Its cores share a semaphore.")
    body = request.kernel.body
    body.reads_past_bounds = program.reads_past_bounds
    if not isinstance(program.compiler_params, TritonCompilerParams):
        body.snapshots = [n - tables for n, _ in program.aliases if not stays_in_place(program.inputs[n].memory_space)]
    return eager_call_p.bind(*operands, program=program, body=body, start=switch.start)


@eager_call_p.def_effectful_abstract_eval
def _result_types(*operands: _jax.Aval, program: Program, **_: Any) -> tuple[list[_jax.Aval], set[KernelEffect]]:
    """Any body may print or stop, so a call is kept even if nothing uses its results."""
    results = [
        jax.core.ShapedArray(program.batched_shape(position, output.shape), output.dtype)
        for position, output in enumerate(program.outputs, len(operands))
    ]
    return results, {KernelEffect()}


@eager_call_p.def_impl
def _run(*operands: Any, program: Program, body: Body, start: tuple[int, ...] | None) -> list[jax.Array]:
    assert body.closure
    if start is not None:
        _check_start(start, program, operands)
    with body.closure.as_it_was():
        with _jax.using(program.settings), _jax.tracing_with(None):
            kernel = build_kernel(program)
        with jax.enable_x64(True):
            held = [np.asarray(to_storage(x, buffer)) for x, buffer in zip(operands, kernel.inputs, strict=True)]
        memory = initial_memory(kernel, held)
        try:
            with np.errstate(all="ignore"), _jax.tracing_with(None):
                Stepper(memory, Walk(program.name, start)).run(kernel.body)
        except Exception as error:
            error.__traceback__ = users_traceback(error)
            raise
    with jax.enable_x64(True):
        pairs = zip(kernel.outputs, program.outputs, strict=True)
        results = [from_storage(_jax.array_of(memory[buffer]), output.dtype) for buffer, output in pairs]
    refuse_invalid_values(results, program.name, program.loc)
    return results


def _check_start(start: tuple[int, ...], program: Program, operands: Sequence[Any]) -> None:
    dynamic = iter(operands)
    grid = tuple(int(np.max(next(dynamic), initial=0)) if axis.size is None else axis.size for axis in program.grid)
    if len(start) != len(grid) or not all(0 <= n < size for n, size in zip(start, grid, strict=True)):
        last = f" Its last point is {tuple(size - 1 for size in grid)}." if grid and min(grid) > 0 else ""
        raise SpecError(
            f"Eager mode cannot start at {start}, which is not a point of the grid of {program.name}.",
            program.loc,
            cause=f"The grid is {grid}.{last}",
            fix="Give an index for each axis, counted from 0. If the point is meant for another kernel, name that one:"
            " tilax.eager(start, kernel=name), or TILAX_EAGER=name:point.",
        )


def _refuse_lowering(ctx: _jax.LoweringContext, *operands: Any, program: Program, **_: Any) -> Any:
    raise refusals.compiled_around(program.name, program.loc)


def _batch(axis: Any, operands: Sequence[Any], axes: Sequence[int | None], *, program: Program, **params: Any) -> Any:
    if all(position is None for position in axes):
        return eager_call_p.bind(*operands, program=program, **params), [None] * len(program.outputs)
    program, moved = batch_program(program, axis.size, operands, axes)
    return eager_call_p.bind(*moved, program=program, **params), [0] * len(program.outputs)


def _compiled(program: Program, body: Body) -> tuple[list[Any], dict[str, Any]]:
    """The further operands and the parameters of the same call outside eager mode."""
    assert body.closure
    with body.closure.as_it_was():
        traced = body.traced
    if isinstance(traced, Exception):
        reason = str(traced).partition("\n")[0]
        raise refusals.untraceable_derivative(program.name, program.loc, reason) from traced
    if any(isinstance(x, jax.core.Tracer | jax.Ref) for x in traced.consts):
        raise refusals.hidden_operand(program.loc)
    _warn_of_derivative(program.name, program.loc)

    def apply(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
        if eqn.primitive is body_p:
            return _jax.run_jaxpr(traced, traced.consts, operands)
        return _jax.bind_equation(eqn, operands)

    def expanded(*refs: Any) -> None:
        run(program.body, refs, apply)

    with _jax.using(program.settings):
        real, captured = pass_captured(replace(program, body=retraced_body(program, expanded, 0, [])))
    end, unbatched = program.num_scalars + len(program.inputs), (None,) * len(captured)
    batches = tuple(replace(x, axes=(*x.axes[:end], *unbatched, *x.axes[end:])) for x in program.batches)
    varying = (frozenset[Any](),) * len(program.outputs)
    return captured, {"program": replace(real, batches=batches), "backend": COMPILED, "varying": varying}


def _warn_of_derivative(name: str, loc: Location | None) -> None:
    warn(
        f"The derivative of {name} is compiled, although eager mode is on.",
        loc,
        cause="Tilax derives it, so it has no Python to stop in. The kernel itself runs eagerly.",
        fix="To look inside a backward pass, write it as a kernel of its own, with jax.custom_vjp.",
    )


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, program: Program, body: Body, start: Any) -> Any:
    captured, params = _compiled(program, body)
    results = eager_call_p.bind(*primals, program=program, body=body, start=start)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in captured]
    _, slopes = ad.primitive_jvps[call_p]([*primals, *captured], [*tangents, *zeros], **params)
    return results, slopes


def _transpose(cotangents: Sequence[Any], *operands: Any, program: Program, body: Body, start: Any) -> Any:
    captured, params = _compiled(program, body)
    return ad.primitive_transposes[call_p](cotangents, *operands, *captured, **params)[: len(operands)]


mlir.register_lowering(eager_call_p, _refuse_lowering)
batching.fancy_primitive_batchers[eager_call_p] = _batch
ad.primitive_jvps[eager_call_p] = _jvp
ad.primitive_transposes[eager_call_p] = _transpose
