"""Fusing into one fusible: tracing it with the code around it, and with less each time that some is refused."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from tilax import _jax
from tilax.errors import SpecError, function_location
from tilax.fuser._equations import WRITES, is_access, rebind, type_of
from tilax.fuser._fusible import Fusion
from tilax.fuser._graph import OUT_OF_ORDER, Graph, free_variables, is_pure_array_op
from tilax.fuser._marks import CUSTOM, FUSIBLE, Mark, find_mark, is_call_of, split_operands
from tilax.fuser._refusals import Refusal
from tilax.fuser._rules import rules_for
from tilax.tracing.jaxprs import called_jaxpr, read, run_equations, variables
from tilax.tracing.kernel import function_name

_serial = itertools.count()


@dataclass(frozen=True)
class Subgraph:
    """One fusion: the equations that lead from `params` and captured values to `results`."""

    members: list[_jax.Eqn]
    params: Sequence[Any]
    results: Sequence[Any]


def result_groups(eqn: _jax.Eqn, mark: Mark) -> list[Any]:
    """The variables of a fusible's results, as a tree for each group."""
    return list(mark.owner.groups(mark.out_tree.unflatten(eqn.outvars)))


class Expansion:
    """One fusible of a jaxpr. `equations` gives the jaxpr's equations after fusing into it."""

    def __init__(self, graph: Graph, mark: Mark, strict: bool) -> None:
        self.graph, self.eqn, self.mark, self.strict = graph, graph.call, mark, strict
        self.groups = result_groups(self.eqn, mark)
        self.serial = next(_serial)
        self.inputs: list[Subgraph] = []
        self.outputs: list[Subgraph] = []
        self.left_out: dict[_jax.Eqn, str] = {}  # What goes into no fusion, and why.
        self.applied: set[_jax.Eqn] = set()

    def equations(self, outer: Sequence[Any]) -> list[_jax.Eqn]:
        while True:
            self.inputs = [Subgraph(self._producers([x]), (), [x]) for x in split_operands(self.eqn, self.mark)[1]]
            self.outputs = [self._output_subgraph(jax.tree.leaves(group)) for group in self.groups]
            members = {eqn for fusion in (*self.inputs, *self.outputs) for eqn in fusion.members}
            if not members:
                return list(self.graph.eqns)
            try:
                return self.graph.replaced(self._trace(outer), members)
            except Refusal as refusal:
                blamed = [eqn for eqn in members if self._scope(eqn) in refusal.scopes]
                self.left_out |= dict.fromkeys(blamed or members, refusal.reason)
            except jax.errors.UnexpectedTracerError:
                reason = "The fusible captures a value that the function computes. Pass it as an argument."
                self.left_out |= dict.fromkeys(members, reason)
            except _NotApplied as ignored:
                self.left_out |= dict.fromkeys(ignored.args, "The fusible does not apply its output fusion.")

    def report(self) -> str:
        def names(eqns: Sequence[_jax.Eqn]) -> str:
            return ", ".join(eqn.params.get("name", eqn.primitive.name) for eqn in eqns) or "nothing"

        lines = [f"Fused into {function_name(self.mark.owner.function)}:"]
        for side, fusions in (("input", self.inputs), ("output", self.outputs)):
            lines += [f"  {side} {k}: {names(fusion.members)}" for k, fusion in enumerate(fusions)]
        for eqn in self.graph.in_order(self.left_out):
            loc = _jax.equation_location(eqn, None)
            lines.append(f"  not {names([eqn])}{f' at {loc}' if loc else ''}: {self.left_out[eqn]}")
        return "\n".join(lines)

    def _producers(self, atoms: Sequence[Any], written: Sequence[Any] = ()) -> list[_jax.Eqn]:
        """The equations that can be recomputed in the kernel. They also stay outside, if anything there needs them."""
        return self.graph.producers(atoms, lambda eqn, _: self._admits(eqn, written, pushed=False))

    def _output_subgraph(self, group: Sequence[Any]) -> Subgraph:
        graph = self.graph
        consumers = graph.consumers(group, lambda eqn: self._admits(eqn, (), pushed=True))
        if not consumers:
            return Subgraph([], group, group)
        made = [*group, *(var for eqn in consumers for var in eqn.outvars)]
        escaping = [var for var in made if not graph.users[var].issubset(consumers)]
        results = list(dict.fromkeys([*(var for var in variables(graph.results) if var in escaping), *escaping]))
        sides = [var for var in free_variables(consumers) if var not in group]
        written = [eqn.invars[0] for eqn in consumers if eqn.primitive.name in WRITES]
        return Subgraph(graph.in_order([*consumers, *self._producers(sides, written)]), group, results)

    def _admits(self, eqn: _jax.Eqn, written: Sequence[Any], *, pushed: bool) -> bool:
        if is_call_of(FUSIBLE, eqn):
            return False
        if pushed and eqn.primitive.name in WRITES and len(self.groups) > 1:
            self.left_out.setdefault(eqn, OUT_OF_ORDER)
        elif reason := self.graph.obstacle(eqn, written):
            self.left_out.setdefault(eqn, reason)
        elif not (is_access(eqn) or _works_on_blocks(eqn, pushed)):
            self.left_out.setdefault(eqn, f"It has no form that works on blocks{' of its operand' if pushed else ''}.")
        return eqn not in self.left_out

    def _scope(self, eqn: _jax.Eqn) -> str:
        """Names a fused op, so that a refusal can say which it means."""
        return f"fusion{self.serial}_op{self.graph.position[eqn]}"

    def _trace(self, outer: Sequence[Any]) -> _jax.Eqn:
        """An equation for the fusible together with its fusions."""
        fusions = (*self.inputs, *self.outputs)
        captured = [var for x in fusions for var in free_variables(x.members, x.results) if var not in x.params]
        operands = list(dict.fromkeys([*captured, *variables(split_operands(self.eqn, self.mark)[0])]))
        results = [var for fusion in self.outputs for var in fusion.results]
        self.applied.clear()

        def call(*args: Any) -> list[Any]:
            values = dict(zip(operands, args, strict=True))
            inputs = [self._input(fusion, values) for fusion in self.inputs]
            outputs = [
                self._output(fusion, group, values) for fusion, group in zip(self.outputs, self.groups, strict=True)
            ]
            return jax.tree.leaves(self.mark.owner.call(self.mark.in_tree.unflatten(inputs), outputs))

        with _jax.context_of(self.eqn):
            closed = jax.make_jaxpr(call)(*(var.aval for var in operands))
        if any(isinstance(x, jax.core.Tracer) and all(x is not y for y in outer) for x in closed.consts):
            raise jax.errors.UnexpectedTracerError("The fusible captures a tracer of a trace that has ended.")
        if ignored := [eqn for fusion in self.outputs for eqn in fusion.members if eqn not in self.applied]:
            raise _NotApplied(*ignored)
        self._check(closed.out_avals, [var.aval for var in results])
        params = {"name": FUSIBLE, "jaxpr": closed}
        return self.eqn.replace(invars=operands, outvars=results, params=params, effects=closed.effects)

    def _function(self, fusion: Subgraph, captured: dict[Any, Any]) -> Callable[..., list[Any]]:
        def function(*args: Any) -> list[Any]:
            values = captured | dict(zip(fusion.params, jax.tree.leaves(args), strict=True))
            for eqn in fusion.members:
                with jax.named_scope(self._scope(eqn)):
                    run_equations([eqn], values, rebind)
            return read(values, fusion.results)

        return function

    def _input(self, fusion: Subgraph, captured: dict[Any, Any]) -> Fusion[..., Any]:
        function = self._function(fusion, captured)
        return Fusion(lambda: function()[0], ((), {}), type_of(fusion.results[0].aval))

    def _output(self, fusion: Subgraph, group: Any, captured: dict[Any, Any]) -> Fusion[..., Any] | None:
        if not fusion.members:
            return None

        def function(*args: Any) -> tuple[Any, ...]:
            self.applied.update(fusion.members)
            return tuple(self._function(fusion, captured)(*args))

        in_type = jax.tree.map(lambda var: type_of(var.aval), group)
        return Fusion(function, ((in_type,), {}), tuple(type_of(var.aval) for var in fusion.results), self.strict)

    def _check(self, found: Sequence[_jax.Aval], wanted: Sequence[_jax.Aval]) -> None:
        def describe(avals: Sequence[_jax.Aval]) -> str:
            return ", ".join(f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else str(x) for x in avals) or "nothing"

        if describe(found) != describe(wanted):
            raise SpecError(
                "A fusible must return the results of its output fusions.",
                function_location(self.mark.owner.function) or _jax.equation_location(self.eqn, None),
                cause=f"It returns {describe(found)}, and they give {describe(wanted)}.",
                fix="Take the kernel's out_shape from the fusion, as in jax.eval_shape(fusion, result_type).",
            )


class _NotApplied(Exception):
    """The fusible never called the output fusion with these equations."""


def _works_on_blocks(eqn: _jax.Eqn, pushed: bool) -> bool:
    if find_mark(CUSTOM, eqn) or eqn.primitive.name in ("stack", "unstack"):
        return True
    if (called := called_jaxpr(eqn)) is not None:
        # Not all of a call's ops need be on the kernel's path. If one that is cannot be pushed, the push says so.
        return all(is_pure_array_op(inner) and _works_on_blocks(inner, False) for inner in called.eqns)
    return (rules_for(eqn).push if pushed else rules_for(eqn).pull) is not None
