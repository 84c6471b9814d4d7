"""A value that is made in a branch or a loop, and used outside it.

JAX raises nothing then. It takes the value for one that the kernel closes over, and fails only when the call runs.
"""

import ast
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from tilax import _jax
from tilax.errors import Location, SpecError, report
from tilax.tracing.jaxprs import all_equations
from tilax.tracing.mistakes.advice import error_of_both
from tilax.tracing.mistakes.control import BRANCH_FIX, LOOP_FIX, SCOPE_CAUSE
from tilax.tracing.mistakes.source import nodes_at

_LOOP = "a loop, such as pl.loop", LOOP_FIX
_PLACES = {"cond": ("a branch, such as pl.when", BRANCH_FIX), "scan": _LOOP, "while": _LOOP}
_ELSEWHERE = "an inner function", "Write it to a Ref that is made outside that function, and read the Ref afterwards."


def refuse_escapes(closed: _jax.ClosedJaxpr, made: Sequence[Any]) -> None:
    """Raise if `closed` closes over a tracer from within itself. `made` has the results of all that it traced."""
    jaxpr, constants = _jax.open_jaxpr(closed)
    # By the `id` of the variable that each has in the trace that made it.
    captured = {
        id(_jax.variable_of(x)): var
        for x, var in zip(constants, jaxpr.constvars, strict=True)
        if isinstance(x, jax.core.Tracer)
    }
    if not captured:
        return
    # Some bodies, such as a pipeline's, are traced and then copied, so their variables are in no inner jaxpr.
    for var, maker, owner in itertools.chain(_inner_variables(closed), ((var, None, "") for var in made)):
        if id(var) in captured:
            place, fix = _PLACES.get(owner, _ELSEWHERE)
            source, use = maker and _jax.equation_location(maker, None), _first_use(jaxpr, captured[id(var)], None)
            summary = f"{_name(maker)} is made in {place}, and escapes to a use outside it."
            cause = f"It comes from {source}. {SCOPE_CAUSE}" if source else SCOPE_CAUSE
            error = error_of_both(SpecError, jax.errors.UnexpectedTracerError, report(summary, use, cause, fix))
            error.loc = use
            raise error


def _inner_variables(closed: _jax.ClosedJaxpr) -> Iterator[tuple[Any, _jax.Eqn, str]]:
    """Each variable of an inner jaxpr, the equation that gives it, and the primitive that holds that jaxpr."""
    for owner in all_equations(closed):
        for inner in jaxprs_in_params(owner.params):
            yield from ((var, owner, owner.primitive.name) for var in inner.invars)
            yield from ((var, eqn, owner.primitive.name) for eqn in inner.eqns for var in eqn.outvars)


def _first_use(jaxpr: Any, var: Any, enclosing: Location | None) -> Location | None:
    for eqn in jaxpr.eqns:
        for position, atom in enumerate(eqn.invars, -len(eqn.invars)):
            if atom is not var:
                continue
            here = _jax.equation_location(eqn, enclosing)
            # These pass their last operands on, in order.
            for inner in jaxprs_in_params(eqn.params) if eqn.primitive.name in ("cond", "scan") else ():
                if -position <= len(inner.invars) and (found := _first_use(inner, inner.invars[position], here)):
                    return found
            return here
    return None


def _name(maker: _jax.Eqn | None) -> str:
    """The variable of an outer function that the equation's statement assigns, if there is one."""
    for frame in _jax.user_frames(maker) if maker else ():
        path = nodes_at(frame)
        statement = next((node for node in path if isinstance(node, ast.stmt)), None)
        function = next((node for node in path if isinstance(node, ast.FunctionDef)), None)
        if function and isinstance(statement, ast.Assign | ast.AugAssign):
            outer = {name for x in ast.walk(function) if isinstance(x, ast.Nonlocal | ast.Global) for name in x.names}
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            if isinstance(target, ast.Name) and target.id in outer:
                return f"The value of `{target.id}`"
    return "A value"
