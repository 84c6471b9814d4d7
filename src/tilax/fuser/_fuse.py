"""`fuse`: tracing a function, fusing into its fusibles, and then into its other kernels."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from tilax import _jax
from tilax.errors import SpecError, caller_location, function_location
from tilax.fuser._automatic import holds_kernel, run_fused
from tilax.fuser._equations import rebind, retyped
from tilax.fuser._expand import Expansion, result_groups
from tilax.fuser._graph import Graph
from tilax.fuser._marks import CUSTOM, FUSIBLE, Mark, find_mark, holds_fusible, is_call_of, is_marking, marking
from tilax.launch.switch import is_eager
from tilax.tracing.jaxprs import called_jaxpr, inlined, is_jaxpr, needed, retrace, run, variables


def fuse(
    f: Callable[..., Any] | None = None,
    *,
    resolve_fusion_dtypes: bool = True,
    debug: bool = False,
    strict_mode: bool = True,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Any:
    """`f`, with the ops around each of its kernels moved into that kernel. An op that cannot move stays outside.

    `f` is traced as by `jax.jit`, which also defines the static arguments. `debug` prints what was fused, why the
    rest was not, and then the jaxpr. `resolve_fusion_dtypes` has no effect, because Tilax has no packed fusion dtypes.
    """
    if f is None:
        statics: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        return functools.partial(fuse, debug=debug, strict_mode=strict_mode, **statics)

    @functools.wraps(f)
    def fused(*args: Any, **kwargs: Any) -> Any:
        # The arguments stay captured, so that a fusible which closes over one can be traced a second time.
        with marking((FUSIBLE, CUSTOM)), jax.disable_jit(False):
            closed, types = jax.make_jaxpr(lambda: f(*args, **kwargs), return_shape=True)()
        try:
            return jax.tree.unflatten(jax.tree.structure(types), run_all(closed))
        finally:
            if debug:  # Last, as it may be long, and each kernel's verdict is what the user came for.
                print(f"\nThe jaxpr before fusion:\n{closed}\n")

    def run_all(closed: _jax.ClosedJaxpr) -> list[Any]:
        if not any(map(_holds_either, closed.eqns)):
            raise SpecError(
                "`fuse` found no kernel to fuse into.",
                function_location(f) or caller_location(),
                cause="The function calls neither a fusible nor pallas_call.",
                fix="Put the kernel's call inside the function, or use jax.jit.",
            )
        with marking(()), jax.disable_jit(False):
            expanded = jax.make_jaxpr(lambda: _FusibleExpander(debug, strict_mode, closed.consts).run(closed, []))()
            return run_fused(expanded, debug=debug)

    jitted = _jax.inlined_jit(fused, static_argnums=static_argnums, static_argnames=static_argnames)

    @functools.wraps(f)
    def call(*args: Any, **kwargs: Any) -> Any:
        # An inner `fuse` merges into the outer one, and eager mode has no trace to fuse.
        return (f if is_marking(FUSIBLE) or is_eager() else jitted)(*args, **kwargs)

    return call


@dataclass(frozen=True)
class _FusibleExpander:
    debug: bool
    strict: bool
    outer: Sequence[Any]  # What the whole function captures. No other tracer outlives its first trace.

    def run(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        """Apply a jaxpr, with what surrounds each of its fusibles fused into it."""
        flat = inlined(closed, _is_plain_jit)
        jaxpr, _ = _jax.open_jaxpr(flat)
        eqns = needed(jaxpr.eqns, jaxpr.outvars)
        calls = [(eqn, mark) for eqn in eqns if (mark := find_mark(FUSIBLE, eqn))]
        for eqn, mark in calls:
            _check_groups(eqn, mark, eqns, jaxpr.outvars)
        for eqn, mark in calls:
            if eqn in eqns:
                expansion = Expansion(Graph(eqns, jaxpr.outvars, eqn), mark, self.strict)
                eqns = needed(expansion.equations(self.outer), jaxpr.outvars)
                if self.debug:
                    print(expansion.report())
        return run(flat, args, self._apply, eqns)

    def _apply(self, eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
        params = eqn.params
        if is_call_of(FUSIBLE, eqn):
            results = run(params["jaxpr"], operands, rebind)
            return [retyped(x, var.aval) for x, var in zip(results, eqn.outvars, strict=True)]
        if not holds_fusible(eqn):
            return rebind(eqn, operands)
        if eqn.primitive.name == "shard_map":
            return _jax.shard_like(eqn, lambda *xs: tuple(self.run(params["jaxpr"], xs)))(*operands)
        return _jax.bind_equation(eqn, operands, **{name: self._inside(x) for name, x in params.items()})

    def _inside(self, param: Any) -> Any:
        """A parameter of a loop, branch or other call. If it is a jaxpr, it is fused on its own."""
        if type(param) is tuple:
            return tuple(map(self._inside, param))
        if not is_jaxpr(param):
            return param
        jaxpr, _ = _jax.open_jaxpr(param)
        fused = retrace(functools.partial(self.run, param), param)
        if any(isinstance(x, jax.core.Tracer) for x in fused.consts) or (fused.consts and jaxpr is param):
            return param  # The equation has no operands for these constants.
        return fused.jaxpr if jaxpr is param else fused


def _holds_either(eqn: _jax.Eqn) -> bool:
    return holds_fusible(eqn) or holds_kernel(eqn)


def _is_plain_jit(eqn: _jax.Eqn) -> bool:
    if eqn.primitive.name not in ("jit", "closed_call") or is_call_of(FUSIBLE, eqn) or find_mark(CUSTOM, eqn):
        return False
    return not (_is_sampler(eqn) or _jax.states_shardings(eqn))


def _is_sampler(eqn: _jax.Eqn) -> bool:
    """A function of `jax.random` stays whole, because a kernel might round its samples differently."""
    return any(_jax.is_key(x.aval) for x in eqn.invars) and _jax.is_from_jax(called_jaxpr(eqn))


def _check_groups(call: _jax.Eqn, mark: Mark, eqns: Sequence[_jax.Eqn], results: Sequence[Any]) -> None:
    """Only another kernel may bring two groups together."""
    groups = {var: {n} for n, group in enumerate(result_groups(call, mark)) for var in jax.tree.leaves(group)}
    if mark.owner.prefix.num_leaves < 2:
        return
    joints: dict[Any, _jax.Eqn] = {}
    for eqn in eqns:
        if _holds_either(eqn):
            continue
        operands = variables(eqn.invars)
        sources = set[int]().union(*(groups.get(var, ()) for var in operands))
        groups |= dict.fromkeys(eqn.outvars, sources)
        if len(sources) > 1:
            joints |= dict.fromkeys(eqn.outvars, next((joints[var] for var in operands if var in joints), eqn))
    for var in variables(results):
        if var in joints:
            first, second, *_ = sorted(groups[var])
            raise SpecError(
                "Outputs must be disjoint in order to use separate output fusions.",
                _jax.equation_location(joints[var], None),
                cause=f"A result depends on groups {first} and {second} of the fusible's output_fusion_prefix.",
                fix="Combine them outside `fuse`, or put them in one group.",
            )
