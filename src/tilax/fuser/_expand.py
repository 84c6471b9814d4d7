"""Tracing one fusible with the code around it, and with less of that code each time that some is refused."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from tilax import _jax
from tilax.call.tracing import function_name
from tilax.errors import SpecError
from tilax.fuser._equations import rebind, run_some, type_of
from tilax.fuser._fusible import Fusion
from tilax.fuser._marks import FUSIBLE, Mark, split_operands
from tilax.fuser._refusals import Refusal
from tilax.fuser._regions import Neighbourhood, Region
from tilax.tracing.jaxprs import read, variables

_serial = itertools.count()


def result_groups(eqn: _jax.Eqn, mark: Mark) -> list[Any]:
    """The variables of a fusible's results, as a tree for each group."""
    return list(mark.owner.groups(mark.out_tree.unflatten(eqn.outvars)))


class Expansion:
    """One fusible of a jaxpr. `equations` gives the jaxpr's equations after fusing into it."""

    def __init__(
        self, eqns: Sequence[_jax.Eqn], results: Sequence[Any], position: int, mark: Mark, strict: bool
    ) -> None:
        self.around = Neighbourhood(eqns, results, position)
        self.eqns, self.eqn, self.mark, self.strict = eqns, eqns[position], mark, strict
        self.groups = result_groups(self.eqn, mark)
        self.scope = f"fusion{next(_serial)}_op"  # Names each fused op, so that a refusal can say which it means.
        self.inputs: list[Region] = []
        self.outputs: list[Region] = []
        self.applied: set[int] = set()

    def equations(self, outer: Sequence[Any]) -> list[_jax.Eqn]:
        around = self.around
        while True:
            self.inputs = [around.input_region(atom) for atom in split_operands(self.eqn, self.mark)[1]]
            self.outputs = [
                around.output_region(jax.tree.leaves(g), may_write=len(self.groups) == 1) for g in self.groups
            ]
            if not (members := self._members()):
                return list(self.eqns)
            try:
                call = self._trace(outer)
                break
            except Refusal as refusal:
                blamed = [n for n in members if f"{self.scope}{n}" in refusal.scopes]
                around.left_out |= dict.fromkeys(blamed or members, refusal.reason)
            except jax.errors.UnexpectedTracerError:
                reason = "The fusible captures a value that the function computes. Pass it as an argument."
                around.left_out |= dict.fromkeys(members, reason)
            except _NotApplied as ignored:
                around.left_out |= dict.fromkeys(ignored.args, "The fusible does not apply its output fusion.")
        after = sorted(around.late - members - {around.position})
        return [*(eqn for n, eqn in enumerate(self.eqns) if n not in around.late), call, *(self.eqns[n] for n in after)]

    def report(self) -> str:
        def names(positions: Sequence[int]) -> str:
            return (
                ", ".join(self.eqns[n].params.get("name", self.eqns[n].primitive.name) for n in positions) or "nothing"
            )

        lines = [f"Fused into {function_name(self.mark.owner.function)}:"]
        for side, regions in (("input", self.inputs), ("output", self.outputs)):
            lines += [f"  {side} {k}: {names(region.members)}" for k, region in enumerate(regions)]
        for n, reason in sorted(self.around.left_out.items()):
            loc = _jax.equation_location(self.eqns[n], None)
            lines.append(f"  not {names([n])}{f' at {loc}' if loc else ''}: {reason}")
        return "\n".join(lines)

    def _members(self) -> set[int]:
        return {n for region in (*self.inputs, *self.outputs) for n in region.members}

    def _captured(self, region: Region) -> list[Any]:
        eqns = [self.eqns[n] for n in region.members]
        own = {*region.params, *(var for eqn in eqns for var in eqn.outvars)}
        return [var for var in variables([*(x for eqn in eqns for x in eqn.invars), *region.results]) if var not in own]

    def _trace(self, outer: Sequence[Any]) -> _jax.Eqn:
        """An equation for the fusible together with its fusions."""
        captured = [var for region in (*self.inputs, *self.outputs) for var in self._captured(region)]
        operands = list(dict.fromkeys([*captured, *variables(split_operands(self.eqn, self.mark)[0])]))
        results = [var for region in self.outputs for var in region.results]
        self.applied.clear()

        def call(*args: Any) -> list[Any]:
            values = dict(zip(operands, args, strict=True))
            inputs = [self._input(region, values) for region in self.inputs]
            outputs = [
                self._output(region, group, values) for region, group in zip(self.outputs, self.groups, strict=True)
            ]
            return jax.tree.leaves(self.mark.owner.call(self.mark.in_tree.unflatten(inputs), outputs))

        with self.eqn.ctx.manager:
            closed = jax.make_jaxpr(call)(*(var.aval for var in operands))
        if any(isinstance(x, jax.core.Tracer) and all(x is not y for y in outer) for x in closed.consts):
            raise jax.errors.UnexpectedTracerError("The fusible captures a tracer of a trace that has ended.")
        if ignored := [n for region in self.outputs for n in region.members if n not in self.applied]:
            raise _NotApplied(*ignored)
        self._check(closed.out_avals, [var.aval for var in results])
        params = {"name": FUSIBLE, "jaxpr": closed}
        return self.eqn.replace(invars=operands, outvars=results, params=params, effects=closed.effects)

    def _function(self, region: Region, captured: dict[Any, Any]) -> Callable[..., list[Any]]:
        def function(*args: Any) -> list[Any]:
            values = captured | dict(zip(region.params, jax.tree.leaves(args), strict=True))
            for n in region.members:
                with jax.named_scope(f"{self.scope}{n}"):
                    run_some([self.eqns[n]], values, rebind)
            return read(values, region.results)

        return function

    def _input(self, region: Region, captured: dict[Any, Any]) -> Fusion[..., Any]:
        function = self._function(region, captured)
        return Fusion(lambda: function()[0], ((), {}), type_of(region.results[0].aval))

    def _output(self, region: Region, group: Any, captured: dict[Any, Any]) -> Fusion[..., Any] | None:
        if not region.members:
            return None

        def function(*args: Any) -> tuple[Any, ...]:
            self.applied.update(region.members)
            return tuple(self._function(region, captured)(*args))

        in_type = jax.tree.map(lambda var: type_of(var.aval), group)
        return Fusion(function, ((in_type,), {}), tuple(type_of(var.aval) for var in region.results), self.strict)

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
    """The fusible never called the output fusion with the equations at these positions."""
