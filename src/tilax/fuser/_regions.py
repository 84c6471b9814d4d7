"""Choosing the equations that go into each fusion of one fusible."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tilax import _jax
from tilax.fuser._graph import Graph, is_pure_array_op
from tilax.fuser._marks import CUSTOM, FUSIBLE, find_mark, is_call_of
from tilax.fuser._refs import READ, WRITES, is_access, is_ref_type
from tilax.fuser._rules import rules_for
from tilax.tracing.jaxprs import called_jaxpr, variables


@dataclass(frozen=True)
class Subgraph:
    """One fusion: the equations that lead from `params` and captured values to `results`."""

    members: list[_jax.Eqn]
    params: Sequence[Any]
    results: Sequence[Any]


class Neighbourhood(Graph):
    """The equations around a fusible. Those in `left_out` go into none of its fusions."""

    def __init__(self, eqns: Sequence[_jax.Eqn], results: Sequence[Any], call: _jax.Eqn) -> None:
        super().__init__(eqns, results, call)
        self.left_out: dict[_jax.Eqn, str] = {}  # With the reason for each.

    def input_fusion(self, argument: Any) -> Subgraph:
        return Subgraph(self.in_order(self._producers([argument], ())), (), [argument])

    def output_fusion(self, group: Sequence[Any], *, may_write: bool) -> Subgraph:
        inside, members = set(group), list[_jax.Eqn]()
        for eqn in self.in_order(self.late - {self.call}):
            operands = variables(eqn.invars)
            if inside.isdisjoint(operands) or any(self.is_late(var) and var not in inside for var in operands):
                continue
            if eqn.primitive.name in WRITES and not (may_write and self._can_write_early(eqn)):
                self.left_out.setdefault(eqn, "It must keep its place among the function's other effects.")
            elif self._admits(eqn, pushed=True):
                members.append(eqn)
                inside.update(eqn.outvars)
        written = [eqn.invars[0] for eqn in members if eqn.primitive.name in WRITES]
        sides = [var for eqn in members for var in variables(eqn.invars) if var not in inside]
        made = [*group, *(var for eqn in members for var in eqn.outvars)]
        escaping = [var for var in made if not self.users[var].issubset(members)]
        results = list(dict.fromkeys([*(var for var in variables(self.results) if var in inside), *escaping]))
        if not members:
            return Subgraph([], group, group)
        return Subgraph(self.in_order({*members, *self._producers(sides, written)}), group, results)

    def _can_write_early(self, write: _jax.Eqn) -> bool:
        """Whether a write can happen in the kernel: as the Ref's last use and only write, overtaking no effect."""
        ref, earlier = write.invars[0], self.eqns[: self.position[write]]
        is_alone = self.users[ref] <= {write, *(eqn for eqn in earlier if eqn.primitive.name == READ)}
        overtaken = (eqn for eqn in earlier if eqn in self.late and self.has_effect(eqn))
        return is_alone and all(is_access(eqn) and eqn.invars[0] is not ref for eqn in overtaken)

    def _producers(self, atoms: Iterable[Any], written: Sequence[Any]) -> set[_jax.Eqn]:
        """The equations that can be recomputed in the kernel. They also stay outside, if anything there needs them."""
        members, pending = set(), variables(atoms)
        while pending:
            eqn = self.makers.get(var := pending.pop())
            if eqn is None or eqn in members or is_ref_type(var.aval):
                continue
            reads_written = eqn.primitive.name == READ and eqn.invars[0] in written
            if is_access(eqn) and not (self.is_read_only(eqn.invars[0]) or reads_written):
                self.left_out.setdefault(eqn, "Its Ref changes while the function runs.")
            elif self._admits(eqn, pushed=False):
                members.add(eqn)
                pending += variables(eqn.invars)
        return members

    def _admits(self, eqn: _jax.Eqn, *, pushed: bool) -> bool:
        if is_call_of(FUSIBLE, eqn):
            return False
        if reason := self.obstacle(eqn):
            self.left_out.setdefault(eqn, reason)
        elif not (is_access(eqn) or _works_on_blocks(eqn, pushed)):
            self.left_out.setdefault(eqn, f"It has no form that works on blocks{' of its operand' if pushed else ''}.")
        return eqn not in self.left_out


def _works_on_blocks(eqn: _jax.Eqn, pushed: bool) -> bool:
    if not is_pure_array_op(eqn):
        return False
    if find_mark(CUSTOM, eqn) or eqn.primitive.name in ("stack", "unstack"):
        return True
    if (called := called_jaxpr(eqn)) is not None:
        # Not all of a call's ops need be on the kernel's path. If one that is cannot be pushed, the push says so.
        return all(_works_on_blocks(inner, False) for inner in called.eqns)
    return (rules_for(eqn).push if pushed else rules_for(eqn).pull) is not None
