"""Tracing one fusible with the code around it, and with less of that code each time that some is refused."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tilax import _jax
from tilax.call.tracing import function_name
from tilax.errors import SpecError
from tilax.fuser._equations import rebind, type_of
from tilax.fuser._fusible import Fusion
from tilax.fuser._marks import FUSIBLE, Mark, split_operands
from tilax.fuser._refusals import Refusal
from tilax.fuser._regions import Neighbourhood, Subgraph
from tilax.tracing.jaxprs import read, run_equations, variables

_serial = itertools.count()


def result_groups(eqn: _jax.Eqn, mark: Mark) -> list[Any]:
    """The variables of a fusible's results, as a tree for each group."""
    return list(mark.owner.groups(mark.out_tree.unflatten(eqn.outvars)))


class Expansion:
    """One fusible of a jaxpr. `equations` gives the jaxpr's equations after fusing into it."""

    def __init__(
        self, eqns: Sequence[_jax.Eqn], results: Sequence[Any], eqn: _jax.Eqn, mark: Mark, strict: bool
    ) -> None:
        self.around = Neighbourhood(eqns, results, eqn)
        self.eqn, self.mark, self.strict = eqn, mark, strict
        self.groups = result_groups(self.eqn, mark)
        self.serial = next(_serial)
        self.inputs: list[Subgraph] = []
        self.outputs: list[Subgraph] = []
        self.applied: set[_jax.Eqn] = set()

    def equations(self, outer: Sequence[Any]) -> list[_jax.Eqn]:
        around = self.around
        while True:
            self.inputs = [around.input_fusion(atom) for atom in split_operands(self.eqn, self.mark)[1]]
            self.outputs = [
                around.output_fusion(jax.tree.leaves(g), may_write=len(self.groups) == 1) for g in self.groups
            ]
            members = {eqn for fusion in (*self.inputs, *self.outputs) for eqn in fusion.members}
            if not members:
                return list(around.eqns)
            try:
                return around.replaced(self._trace(outer), members)
            except Refusal as refusal:
                blamed = [eqn for eqn in members if self._scope(eqn) in refusal.scopes]
                around.left_out |= dict.fromkeys(blamed or members, refusal.reason)
            except jax.errors.UnexpectedTracerError:
                reason = "The fusible captures a value that the function computes. Pass it as an argument."
                around.left_out |= dict.fromkeys(members, reason)
            except _NotApplied as ignored:
                around.left_out |= dict.fromkeys(ignored.args, "The fusible does not apply its output fusion.")

    def report(self) -> str:
        def names(eqns: Sequence[_jax.Eqn]) -> str:
            return ", ".join(eqn.params.get("name", eqn.primitive.name) for eqn in eqns) or "nothing"

        lines = [f"Fused into {function_name(self.mark.owner.function)}:"]
        for side, fusions in (("input", self.inputs), ("output", self.outputs)):
            lines += [f"  {side} {k}: {names(fusion.members)}" for k, fusion in enumerate(fusions)]
        for eqn in self.around.in_order(self.around.left_out):
            loc = _jax.equation_location(eqn, None)
            lines.append(f"  not {names([eqn])}{f' at {loc}' if loc else ''}: {self.around.left_out[eqn]}")
        return "\n".join(lines)

    def _scope(self, eqn: _jax.Eqn) -> str:
        """Names a fused op, so that a refusal can say which it means."""
        return f"fusion{self.serial}_op{self.around.position[eqn]}"

    def _captured(self, fusion: Subgraph) -> list[Any]:
        eqns = fusion.members
        own = {*fusion.params, *(var for eqn in eqns for var in eqn.outvars)}
        return [var for var in variables([*(x for eqn in eqns for x in eqn.invars), *fusion.results]) if var not in own]

    def _trace(self, outer: Sequence[Any]) -> _jax.Eqn:
        """An equation for the fusible together with its fusions."""
        captured = [var for fusion in (*self.inputs, *self.outputs) for var in self._captured(fusion)]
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
                _jax.function_location(self.mark.owner.function) or _jax.equation_location(self.eqn, None),
                cause=f"It returns {describe(found)}, and they give {describe(wanted)}.",
                fix="Take the kernel's out_shape from the fusion, as in jax.eval_shape(fusion, result_type).",
            )


class _NotApplied(Exception):
    """The fusible never called the output fusion with these equations."""
