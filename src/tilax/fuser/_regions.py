"""Choosing the equations that go into each fusion of one fusible."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from tilax import _jax
from tilax.fuser._marks import CUSTOM, FUSIBLE, find_mark, is_call_of
from tilax.fuser._pull_rules import pull_rule
from tilax.fuser._push_rules import push_rule
from tilax.fuser._refs import READ, WRITES, is_access, is_ref_type
from tilax.fuser._types import is_spread
from tilax.tracing.jaxprs import called_jaxpr, variables


@dataclass(frozen=True)
class Region:
    """One fusion: equations, by position, that lead from `params` and captured values to `results`."""

    members: list[int]
    params: Sequence[Any]
    results: Sequence[Any]


class Neighbourhood:
    """The equations around the fusible at `position`.

    Those that are `late` must run after it. All others run before it, so that its output fusions can use them.
    """

    def __init__(self, eqns: Sequence[_jax.Eqn], results: Sequence[Any], position: int) -> None:
        self.eqns, self.results, self.position = eqns, results, position
        self.makers = {var: n for n, eqn in enumerate(eqns) for var in eqn.outvars}
        self.users: dict[Any, list[int]] = {}
        for n, eqn in enumerate(eqns):
            for var in variables(eqn.invars):
                self.users.setdefault(var, []).append(n)
        self.late = {position}
        is_ordered = self._has_effect(position)
        for n in range(position + 1, len(eqns)):
            if any(map(self._is_late, variables(eqns[n].invars))) or (is_ordered and self._has_effect(n)):
                self.late.add(n)
                is_ordered |= self._has_effect(n)
        self.left_out: dict[int, str] = {}  # With the reason for each.

    def input_region(self, argument: Any) -> Region:
        return Region(sorted(self._producers([argument], ())), (), [argument])

    def output_region(self, group: Sequence[Any], *, may_write: bool) -> Region:
        inside, members = set(group), list[int]()
        for n in sorted(self.late - {self.position}):
            eqn = self.eqns[n]
            operands = variables(eqn.invars)
            if inside.isdisjoint(operands) or any(self._is_late(var) and var not in inside for var in operands):
                continue
            if eqn.primitive.name in WRITES and not (may_write and self._can_write_early(n)):
                self.left_out.setdefault(n, "It must keep its place among the function's other effects.")
            elif self._admits(n, pushed=True):
                members.append(n)
                inside.update(eqn.outvars)
        written = [self.eqns[n].invars[0] for n in members if self.eqns[n].primitive.name in WRITES]
        sides = [var for n in members for var in variables(self.eqns[n].invars) if var not in inside]
        made = [*group, *(var for n in members for var in self.eqns[n].outvars)]
        escaping = [var for var in made if not set(self.users.get(var, ())) <= set(members)]
        results = list(dict.fromkeys([*(var for var in variables(self.results) if var in inside), *escaping]))
        return Region(sorted({*members, *self._producers(sides, written)}), group, results if members else group)

    def _is_late(self, var: Any) -> bool:
        return self.makers.get(var) in self.late

    def _is_read_only(self, ref: Any) -> bool:
        return all(self.eqns[n].primitive.name == READ for n in self.users[ref])

    def _has_effect(self, n: int) -> bool:
        eqn = self.eqns[n]
        if eqn.primitive.name == READ:
            return not self._is_read_only(eqn.invars[0])
        return bool(eqn.effects) or any(is_ref_type(x.aval) for x in eqn.invars)

    def _can_write_early(self, n: int) -> bool:
        """Whether a write can happen in the kernel: as the Ref's last use and only write, overtaking no effect."""
        eqn = self.eqns[n]
        is_alone = all(k == n or (k < n and self.eqns[k].primitive.name == READ) for k in self.users[eqn.invars[0]])
        return is_alone and not any(self._has_effect(k) for k in self.late if k < n and self._shares_order(k, eqn))

    def _shares_order(self, n: int, write: _jax.Eqn) -> bool:
        return not is_access(self.eqns[n]) or self.eqns[n].invars[0] is write.invars[0]

    def _producers(self, atoms: Iterable[Any], written: Sequence[Any]) -> set[int]:
        """The equations that can be recomputed in the kernel. They also stay outside, if anything there needs them."""
        members, pending = set(), variables(atoms)
        while pending:
            n = self.makers.get(var := pending.pop())
            if n is None or n in members or is_ref_type(var.aval):
                continue
            eqn = self.eqns[n]
            if is_access(eqn) and not (
                self._is_read_only(eqn.invars[0]) or (eqn.primitive.name == READ and eqn.invars[0] in written)
            ):
                self.left_out.setdefault(n, "Its Ref changes while the function runs.")
            elif self._admits(n, pushed=False):
                members.add(n)
                pending += variables(eqn.invars)
        return members

    def _admits(self, n: int, *, pushed: bool) -> bool:
        eqn = self.eqns[n]
        if is_call_of(FUSIBLE, eqn):
            return False
        if eqn.ctx.xla_metadata != self.eqns[self.position].ctx.xla_metadata:
            self.left_out.setdefault(n, "It has another placement, or other XLA metadata, than the kernel.")
        elif is_spread(eqn):
            self.left_out.setdefault(n, "It works on an array that is sharded, or is on the host.")
        elif not (is_access(eqn) or _works_on_blocks(eqn, pushed)):
            self.left_out.setdefault(
                n, "It has no form that works on blocks" + " of its operand." * pushed + "." * (not pushed)
            )
        return n not in self.left_out


def _works_on_blocks(eqn: _jax.Eqn, pushed: bool) -> bool:
    if eqn.effects or not all(_is_plain_array(x.aval) for x in (*eqn.invars, *eqn.outvars)):
        return False
    if find_mark(CUSTOM, eqn) or eqn.primitive.name in ("stack", "unstack"):
        return True
    if (called := called_jaxpr(eqn)) is not None:
        # Not all of a call's ops need be on the kernel's path. If one that is cannot be pushed, the push says so.
        return all(_works_on_blocks(inner, False) for inner in _jax.open_jaxpr(called)[0].eqns)
    return (push_rule if pushed else pull_rule)(eqn) is not None


def _is_plain_array(aval: _jax.Aval) -> bool:
    """Random keys are not, so every op that draws bits stays outside."""
    is_array = isinstance(aval, jax.core.ShapedArray)
    return is_array and 0 not in aval.shape and not jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
