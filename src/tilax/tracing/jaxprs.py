"""Running and flattening jaxprs, an equation at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from tilax import _jax

CALLS = ("jit", "closed_call", "eval_jaxpr", "call", "custom_jvp_call", "custom_vjp_call", "remat2")


def is_jaxpr(item: Any) -> bool:
    return isinstance(item, Jaxpr | ClosedJaxpr)


def called_jaxpr(eqn: _jax.Eqn) -> Any:
    """The jaxpr that `eqn` merely applies to its operands, or None."""
    return eqn.params.get("jaxpr") or eqn.params.get("call_jaxpr") if eqn.primitive.name in CALLS else None


def all_equations(jaxpr: Any) -> Iterator[_jax.Eqn]:
    """The equations of a kernel at any depth, with those of the pipelines in it. A shared jaxpr is visited once."""
    pending, seen = [jaxpr], set()
    while pending:
        current = _jax.open_jaxpr(pending.pop())[0]
        if id(current) in seen:
            continue
        seen.add(id(current))
        for eqn in current.eqns:
            yield eqn
            pending.extend(jaxprs_in_params(eqn.params))
            if "program" in eqn.params:
                pending.append(eqn.params["program"].body)


def variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def read(values: dict[Any, Any], atoms: Iterable[Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]


def run_equations(eqns: Iterable[_jax.Eqn], values: dict[Any, Any]) -> None:
    """Add the results of `eqns` to `values`, which holds what they use."""
    for eqn in eqns:
        values.update(zip(eqn.outvars, _jax.bind_equation(eqn, read(values, eqn.invars)), strict=True))


def arguments(closed: Any, args: Sequence[Any]) -> dict[Any, Any]:
    """The values of a jaxpr's constants and parameters."""
    jaxpr, constants = _jax.open_jaxpr(closed)
    return dict(zip(jaxpr.constvars, constants, strict=True)) | dict(zip(jaxpr.invars, args, strict=True))


def flattened(closed: _jax.ClosedJaxpr, opens: Callable[[_jax.Eqn], bool]) -> _jax.ClosedJaxpr:
    """The same function, with each call for which `opens` is true replaced by its equations, at any depth of calls."""

    def run(inner: Any, args: Sequence[Any]) -> list[Any]:
        values, (jaxpr, _) = arguments(inner, args), _jax.open_jaxpr(inner)
        for eqn in jaxpr.eqns:
            if (called := called_jaxpr(eqn)) is not None and opens(eqn):
                values.update(zip(eqn.outvars, run(called, read(values, eqn.invars)), strict=True))
            else:
                run_equations([eqn], values)
        return read(values, jaxpr.outvars)

    return jax.make_jaxpr(lambda *args: run(closed, args))(*closed.in_avals)
