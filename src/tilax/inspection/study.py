"""Putting together the report on each kernel."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilax import _jax
from tilax.analysis.work import count_work
from tilax.errors import TilaxWarning, UnsupportedError
from tilax.inspection import hotspots, parse_target
from tilax.inspection.axes import report_axes
from tilax.inspection.blocks import Values, unfused, walk_grid
from tilax.inspection.build import build_cpu, build_cuda
from tilax.inspection.calls import Call, Calls
from tilax.inspection.report import Check, KernelReport, Report
from tilax.inspection.sharding import report_sharding
from tilax.inspection.speed import time_call
from tilax.inspection.trips import count_runs
from tilax.ir import Kernel, ops, to_text, traverse
from tilax.launch.custom_call import Gpu
from tilax.launch.operands import launch
from tilax.launch.options import COMPILED, use_backend
from tilax.launch.primitive import call_p
from tilax.launch.switch import is_eager
from tilax.passes.manager import History, recorded_passes
from tilax.timing import measure

_IDLE = "it did not run with these arguments"


@contextmanager
def _compiled_as_usual() -> Iterator[None]:
    """JAX's aids to debugging would run a program op by op."""
    if is_eager():
        fix = "Call explain outside tilax.eager(), and unset TILAX_EAGER."
        raise UnsupportedError.here("explain cannot be used in eager mode.", cause="That compiles no kernel.", fix=fix)
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        yield


@_compiled_as_usual()
def study_function(f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], target: str | None) -> Report:
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {n: x for n, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)}

    def of_arrays(*traced: Any) -> Any:
        given = dict(zip(arrays, traced, strict=True))
        positional, named = jax.tree.unflatten(tree, [given.get(n, x) for n, x in enumerate(leaves)])
        return f(*positional, **named)

    calls = Calls()
    with use_backend(COMPILED):
        watched = calls.watched(jax.make_jaxpr(of_arrays)(*arrays.values()))
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays.values()):
        return study_calls(calls.finish(), target, "only the shapes of the arguments were given")
    with recorded_passes() as histories:
        if any(_is_local(target) or _has_moving_blocks(call) for call in calls):
            run = jax.jit(lambda constants, values: _jax.run_jaxpr(watched, constants, values))
            jax.block_until_ready(run(list(watched.consts), list(arrays.values())))
    return study_calls(calls.finish(), target, done=histories if _is_local(target) else ())


@_compiled_as_usual()
def study_calls(calls: Sequence[Call], target: str | None, idle: str = _IDLE, done: Sequence[History] = ()) -> Report:
    """`idle` says why a call may have no operands. `done` has the passes that ran to compile the calls."""
    gpu, is_local = _gpu(target), _is_local(target)
    name = "cpu" if gpu is None else f"sm_{gpu.capability}"
    elsewhere = "there is no GPU here" if jax.default_backend() == "cpu" else f"JAX is not using {name}"
    absent = "" if is_local else elsewhere
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", TilaxWarning)  # The report says the same.
        kernels = [_study(call, gpu, absent or (idle if call.operands is None else ""), done) for call in calls]
    return Report(name, measure.machine() if is_local else "", kernels)


def _gpu(target: str | None) -> Gpu | None:
    platform, capability = parse_target(target)
    device = jax.local_devices()[0]
    if platform == "cpu" or (platform is None and device.platform == "cpu"):
        return None
    if device.platform != "cpu":
        present = Gpu(int(device.compute_capability.replace(".", "")), getattr(device, "core_count", None))
        if capability in (None, present.capability):
            return present
    return Gpu() if capability is None else Gpu(capability)


def _is_local(target: str | None) -> bool:
    return _gpu(target) == _gpu(None)


def _has_moving_blocks(call: Call) -> bool:
    """Whether it takes a run to know where the blocks are."""
    program = call.program and unfused(call.program, [])[0]
    return bool(program and (program.num_prefetch or any(axis.size is None for axis in program.grid)))


def _study(call: Call, gpu: Gpu | None, unmeasured: str, done: Sequence[History]) -> KernelReport:
    kernel, program = call.prepared.kernel, call.program
    unknown: Values = [None] * len(kernel.inputs)
    values = call.operands or unknown
    walk = walk_grid(program, values) if program else None
    if refusal := call.prepared.refusal:
        reason = f"only the interpreter can run it. {str(refusal).splitlines()[0]}"
        stages, work = [("frontend", to_text(kernel))], count_work(call.prepared.lowered)
        return KernelReport(kernel.name, kernel.loc, [], [], [], work, None, reason, stages, "", walk)
    checks, choices = call.prepared.checks, call.prepared.choices
    built = build_cuda(kernel, gpu.capability, gpu.sms, checks, choices) if gpu else build_cpu(kernel, choices, done)
    if program and (inner := unfused(program, values)[0]) is not program:
        program = replace(inner, batches=program.batches + inner.batches)
    optimized, operands = built.histories[0][-1][1], call.operands or []
    work, unmeasured = count_work(optimized), unmeasured or _why_not_repeatable(kernel)
    if not (unmeasured or work.exact):
        work = count_work(optimized, count_runs(call.prepared, optimized, operands))
    axes, speed = report_axes(program, built.histories[0]), None if unmeasured else time_call(_runner(call), work)
    hot = hotspots.on_gpu(built, axes) if gpu else hotspots.on_cpu(built, program, axes, speed, operands)
    texts = [(name, to_text(stage)) for name, stage in built.stages]
    return KernelReport(
        name=kernel.name,
        loc=kernel.loc,
        axes=axes,
        tiles=built.tiles,
        checks=_checks(built.final),
        work=work,
        speed=speed,
        unmeasured=unmeasured,
        passes=[stage for n, stage in enumerate(texts) if not n or stage[1] != texts[n - 1][1]],
        code=built.code,
        walk=walk,
        remarks=built.remarks,
        sharding=report_sharding(call.prepared, call.plans) if call.program else (),
        hotspots=hot,
    )


def _checks(kernel: Kernel) -> list[Check]:
    found = []
    for op in traverse.walk(kernel.body):
        if isinstance(op, ops.Assert) and op.kind == "bounds":
            found.append(Check("stops", op.summary, op.loc))
        elif isinstance(op, ops.Access) and not op.window.is_total:
            what = "load from" if isinstance(op, ops.Load) else "write to"
            how = "has a mask" if op.window.mask is not None else "tests for an edge"
            found.append(Check("masks", f"A {what} {op.buffer.name} {how}.", op.loc))
    return list(dict.fromkeys(found))


def _why_not_repeatable(kernel: Kernel) -> str:
    if kernel.team and kernel.team.devices > 1:
        return "it cannot run apart from the other devices"
    return "it prints" if any(isinstance(op, ops.Print) for op in traverse.walk(kernel.body)) else ""


def _runner(call: Call) -> Callable[[], Any]:
    def run(*operands: jax.Array) -> Any:
        if call.program is None:
            return launch(call.prepared, COMPILED, operands)
        varying = (frozenset[str](),) * len(call.program.outputs)
        return call_p.bind(*operands, program=call.program, backend=COMPILED, varying=varying)

    return partial(jax.jit(run), *map(jnp.asarray, call.operands or ()))
