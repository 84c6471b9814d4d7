"""Fusing into kernels that know nothing of the fuser."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tilax import _jax
from tilax.fuser._equations import is_ref_type, retyped
from tilax.fuser._graph import Graph, free_variables
from tilax.fuser._plan import FusionPlan
from tilax.language.specs import Blocked
from tilax.launch.primitive import call_p
from tilax.tracing.jaxprs import inlined, needed, read, retrace, run, run_equations, with_inner
from tilax.tracing.program import Fused, Operand

_BODIES = {"scan": "jaxpr", "while": "body_jaxpr", "cond": "branches"}


def holds_kernel(eqn: _jax.Eqn) -> bool:
    return any(inner.primitive is call_p for inner in with_inner(eqn))


def run_fused(closed: _jax.ClosedJaxpr, *, debug: bool) -> list[Any]:
    """Run a jaxpr without arguments, with the ops around each of its kernels moved into that kernel where this pays.

    Its derivatives are those of `closed` as it stands, so custom rules and `stop_gradient` keep their meaning.
    """
    types = list(map(jax.typeof, closed.consts))
    has_refs = any(map(is_ref_type, types))

    def plain(constants: Sequence[Any]) -> list[Any]:
        return _jax.run_jaxpr(closed, constants, [])

    if _jax.allocates_refs(closed) and not has_refs:  # JAX cannot lower a `custom_jvp` that does.
        if debug:
            print("Nothing is fused automatically, as the function makes a Ref of its own.")
        return plain(closed.consts)
    if (fused := _fuse(jax.make_jaxpr(plain)(types), debug, opens_derivatives=not has_refs)) is None:
        return plain(closed.consts)
    if has_refs:
        return fused(closed.consts)
    custom = jax.custom_jvp(lambda *constants: fused(constants))
    custom.defjvp(functools.partial(_jvp, plain), symbolic_zeros=True)
    return list(custom(*closed.consts))


def _jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    varied = {n: x for n, x in enumerate(tangents) if not isinstance(x, jax.custom_derivatives.SymbolicZero)}

    def of_varied(values: dict[int, Any]) -> Any:
        return function([values.get(n, x) for n, x in enumerate(primals)])

    return jax.jvp(of_varied, ({n: primals[n] for n in varied},), (varied,))


def _fuse(closed: _jax.ClosedJaxpr, debug: bool, *, opens_derivatives: bool) -> Callable[..., list[Any]] | None:
    """The function of a list of arguments that `closed` becomes. None if there is nothing to fuse."""

    def opens(eqn: _jax.Eqn) -> bool:
        is_placed = _jax.states_shardings(eqn) or any(key.startswith("_xla_") for key in _jax.metadata_of(eqn))
        return not is_placed and (opens_derivatives or eqn.primitive.name == "jit")

    def within(param: Any) -> Any:
        """The body of a loop, or the bodies of a branch, with their kernels fused."""
        if isinstance(param, tuple):
            return tuple(map(within, param))
        has_kernel = any(map(holds_kernel, param.eqns))
        fused = _fuse(param, debug, opens_derivatives=opens_derivatives) if has_kernel else None
        return retrace(fused, param) if fused else param

    def with_fused_bodies(eqn: _jax.Eqn) -> _jax.Eqn:
        key = _BODIES.get(eqn.primitive.name)
        if key is None or (bodies := within(eqn.params[key])) == eqn.params[key]:
            return eqn
        return eqn.replace(params={**eqn.params, key: bodies})

    flat = inlined(closed, opens)
    results = _jax.open_jaxpr(flat)[0].outvars
    eqns = list(map(with_fused_bodies, needed(flat.eqns, results)))
    for eqn in eqns if debug else ():
        _report_unreached(eqn)
    # A GPU's threads read back what they and others write, and their copies take the operands for memory.
    for call in [eqn for eqn in eqns if eqn.primitive is call_p and not eqn.params["program"].place]:
        plan = FusionPlan(Graph(eqns, results, call))
        if debug:
            lines = dict.fromkeys(plan.notes) or ["there is nothing around it to fuse"]
            print(f"Kernel {plan.program.name}:", *lines, sep="\n  ")
        if plan.producers or plan.consumers:
            eqns = needed(plan.graph.replaced(_fused_call(plan), plan.consumers), results)
    return None if set(eqns).issubset(flat.eqns) else lambda args: run(flat, args, _apply, eqns)


def _report_unreached(eqn: _jax.Eqn) -> None:
    """The verdict on the kernels of an equation that get no plan."""
    if eqn.primitive is call_p:
        reason = "it is in the Mosaic GPU dialect" if eqn.params["program"].place else ""
    else:
        reason = "" if eqn.primitive.name in _BODIES else f"it is inside a {eqn.primitive.name} that stays whole"
    for inner in with_inner(eqn) if reason else ():
        if inner.primitive is call_p:
            print(f"Kernel {inner.params['program'].name}:\n  nothing around it is fused, as {reason}")


def _apply(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
    """A fused call gives plain arrays, in the shapes that its kernel stores."""
    results = _jax.bind_equation(eqn, operands)
    if not isinstance(eqn.params.get("program"), Fused):
        return results
    return [retyped(x.reshape(var.aval.shape), var.aval) for x, var in zip(results, eqn.outvars, strict=True)]


def _fused_call(plan: FusionPlan) -> _jax.Eqn:
    call, inner = plan.graph.call, plan.program
    members = plan.graph.in_order({call, *plan.producers, *plan.consumers})
    inputs = free_variables(members)
    escaping = {x for eqn in members for x in eqn.outvars if plan.graph.users[x] - plan.consumers}
    results = [x for x in call.outvars if x in escaping or not plan.graph.users[x]]
    results += [x for eqn in members if eqn in plan.consumers for x in eqn.outvars if x in escaping]
    # An aliased operand gets an input of its own, as the same array may also be read through another.
    aliased = {inner.num_scalars + i: results.index(call.outvars[o]) for i, o in inner.aliases}
    operands = [*inputs, *(call.invars[position] for position in aliased)]

    def graph(*args: Any) -> list[Any]:
        values, own = dict(zip(inputs, args, strict=False)), dict(zip(aliased, args[len(inputs) :], strict=True))

        def apply(eqn: _jax.Eqn, given: list[Any]) -> Sequence[Any]:
            return _jax.bind_equation(eqn, [own.get(n, x) for n, x in enumerate(given)] if eqn is call else given)

        run_equations(members, values, apply)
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
    params = {**call.params, "program": program, "varying": varying}
    return call.replace(invars=operands, outvars=results, params=params)
