"""Fusing into kernels that know nothing of the fuser."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from tilax import _jax
from tilax.fuser._plan import Plan, plan_fusion
from tilax.fuser._types import retyped
from tilax.language.specs import Blocked
from tilax.launch.primitive import call_p
from tilax.tracing.jaxprs import arguments, flattened, read, run_equations, variables
from tilax.tracing.program import Fused, Operand, Program

_BODIES = {"scan": ("jaxpr",), "while": ("body_jaxpr",), "cond": ("branches",)}


def has_kernel(jaxpr: Any) -> bool:
    """Whether a jaxpr holds a `pallas_call`, at any depth."""
    eqns = _jax.open_jaxpr(jaxpr)[0].eqns
    return any(eqn.primitive is call_p or any(map(has_kernel, jaxprs_in_params(eqn.params))) for eqn in eqns)


def run_fused(closed: _jax.ClosedJaxpr, args: Sequence[Any], *, debug: bool) -> list[Any]:
    """Apply `closed`, with the ops around each of its kernels moved into that kernel where this pays.

    Its derivatives are those of `closed` as it stands, so custom rules and `stop_gradient` keep their meaning.
    """
    constants, count = list(closed.consts), len(closed.consts)
    types = [*map(jax.typeof, constants), *closed.in_avals]
    has_refs = any(isinstance(aval, jax.ref.AbstractRef) for aval in types)

    def plain(*operands: Any) -> list[Any]:
        return _jax.run_jaxpr(closed, operands[:count], operands[count:])

    if (fused := _fuse(jax.make_jaxpr(plain)(*types), debug, opens_derivatives=not has_refs)) is None:
        return plain(*constants, *args)
    if has_refs:
        return fused(*constants, *args)
    run = jax.custom_jvp(fused)
    run.defjvp(lambda primals, tangents: _jvp(plain, primals, tangents), symbolic_zeros=True)
    return list(run(*constants, *args))


def _jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    varied = {n: x for n, x in enumerate(tangents) if not isinstance(x, jax.custom_derivatives.SymbolicZero)}

    def of_varied(values: dict[int, Any]) -> Any:
        return function(*(values.get(n, x) for n, x in enumerate(primals)))

    return jax.jvp(of_varied, ({n: primals[n] for n in varied},), (varied,))


@dataclass(frozen=True, eq=False)
class _Step:
    """Stands among equations for a function that replaces some."""

    run: Callable[..., Sequence[Any]]
    invars: Sequence[Any]
    outvars: Sequence[Any]
    effects: Any


def _fuse(closed: _jax.ClosedJaxpr, debug: bool, *, opens_derivatives: bool) -> Callable[..., list[Any]] | None:
    """None if there is nothing to fuse."""

    def opens(eqn: _jax.Eqn) -> bool:
        shardings = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
        is_placed = any(isinstance(x, jax.sharding.Sharding) for x in shardings) or _is_marked(eqn)
        return not is_placed and (opens_derivatives or eqn.primitive.name == "jit")

    flat = flattened(closed, opens)
    jaxpr, _ = _jax.open_jaxpr(flat)
    eqns = [_fuse_bodies(eqn, debug, opens_derivatives) for eqn in _live(jaxpr.eqns, jaxpr.outvars)]
    for call in [eqn for eqn in eqns if getattr(eqn, "primitive", None) is call_p]:
        later = _dependents(eqns, call)
        plan = Plan() if isinstance(call.params["program"], Fused) else plan_fusion(eqns, call, jaxpr.outvars, later)
        if debug:
            lines = dict.fromkeys(plan.notes) or ["there is nothing around it to fuse"]
            print(f"Kernel {call.params['program'].name}:", *lines, sep="\n  ")
        if plan.producers or plan.consumers:
            rest = [eqn for eqn in eqns if eqn is not call and eqn not in plan.consumers]
            needed = {x for eqn in rest for x in variables(eqn.invars)} | set(variables(jaxpr.outvars))
            step = _fused_call(
                [x for x in eqns if x is call or x in plan.producers | plan.consumers], call, plan, needed
            )
            eqns = _live([*(x for x in rest if x not in later), step, *(x for x in rest if x in later)], jaxpr.outvars)

    def run(*args: Any) -> list[Any]:
        values = arguments(flat, args)
        for eqn in eqns:
            if isinstance(eqn, _Step):
                values.update(zip(eqn.outvars, eqn.run(*read(values, eqn.invars)), strict=True))
            else:
                run_equations([eqn], values)
        return read(values, jaxpr.outvars)

    return run if any(isinstance(eqn, _Step) for eqn in eqns) else None


def _is_marked(eqn: _jax.Eqn) -> bool:
    return any(key.startswith("_xla_") for key in eqn.ctx.xla_metadata or ())


def _live(eqns: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    needed, kept = set(variables(results)), []
    for eqn in reversed(eqns):
        if eqn.effects or not needed.isdisjoint(eqn.outvars):
            needed.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _dependents(eqns: Sequence[Any], call: _jax.Eqn) -> set[Any]:
    """What must stay after `call`: whatever uses its results, and effects, which keep their order."""
    reached, found = set(call.outvars), set()
    for eqn in eqns[eqns.index(call) + 1 :]:
        if eqn.effects or not reached.isdisjoint(variables(eqn.invars)):
            reached.update(eqn.outvars)
            found.add(eqn)
    return found


def _fuse_bodies(eqn: _jax.Eqn, debug: bool, opens_derivatives: bool) -> Any:
    """A loop or a branch, with the kernels within it fused."""
    changed = False

    def visit(body: Any) -> Any:
        nonlocal changed
        fused = _fuse(body, debug, opens_derivatives=opens_derivatives) if has_kernel(body) else None
        changed |= fused is not None
        return body if fused is None else jax.make_jaxpr(fused)(*body.in_avals)

    given = {key: eqn.params[key] for key in _BODIES.get(eqn.primitive.name, ())}
    bodies = {key: tuple(map(visit, x)) if isinstance(x, tuple) else visit(x) for key, x in given.items()}
    return (
        _Step(lambda *args: _jax.bind_equation(eqn, args, **bodies), eqn.invars, eqn.outvars, eqn.effects)
        if changed
        else eqn
    )


def _fused_call(members: Sequence[_jax.Eqn], call: _jax.Eqn, plan: Plan, needed: set[Any]) -> _Step:
    inner: Program = call.params["program"]
    made = {x for eqn in members for x in eqn.outvars}
    inputs = list(dict.fromkeys(x for eqn in members for x in variables(eqn.invars) if x not in made))
    consumed = {x for eqn in plan.consumers for x in variables(eqn.invars)}
    results = [x for x in call.outvars if x in needed or x not in consumed]
    results += [x for eqn in members if eqn in plan.consumers for x in eqn.outvars if x in needed]
    # An aliased operand gets an input of its own, as the same array may also be read through another.
    aliased = {inner.num_scalars + i: results.index(call.outvars[o]) for i, o in inner.aliases}
    operands = [*inputs, *(call.invars[position] for position in aliased)]

    def graph(*args: Any) -> list[Any]:
        values, own = dict(zip(inputs, args, strict=False)), dict(zip(aliased, args[len(inputs) :], strict=True))
        for eqn in members:
            given = [own.get(n, x) if eqn is call else x for n, x in enumerate(read(values, eqn.invars))]
            values.update(zip(eqn.outvars, _jax.bind_equation(eqn, given), strict=True))
        return read(values, results)

    def whole(aval: _jax.Aval, dtype: Any) -> Operand:
        return Operand("fused", aval.shape, dtype, tuple(map(Blocked, aval.shape)))

    program = Fused(
        inner.name,
        inner.body,
        (),
        tuple(whole(x.aval, x.aval.dtype) for x in operands),
        tuple(whole(plan.stored_like.get(x, x).aval, x.aval.dtype) for x in results),
        aliases=tuple(enumerate(aliased.values(), len(inputs))),
        graph=jax.make_jaxpr(graph)(*(x.aval for x in operands)),
        **{name: getattr(inner, name) for name in ("compiler_params", "debug", "loc", "checks", "may_interpret")},
    )
    varying = tuple(frozenset(x.aval.manual_axis_type.varying) for x in results)

    def run(*args: Any) -> list[Any]:
        stored = _jax.bind_equation(call, args, program=program, varying=varying)
        return [
            retyped(value.reshape(x.aval.shape) if x in plan.stored_like else value, x.aval)
            for x, value in zip(results, stored, strict=True)
        ]

    return _Step(run, operands, results, call.effects)
