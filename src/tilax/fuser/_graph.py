"""The dataflow graph around one kernel, and what may move into any kernel. Both planners start from it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from tilax import _jax
from tilax.fuser._refs import READ, is_ref_type
from tilax.tracing.jaxprs import variables


class Graph:
    """`eqns` are in order, give `results`, and include the kernel's `call`.

    The call and what must follow it are `late`. All others can run before it, so that what is fused can use them.
    """

    def __init__(self, eqns: Sequence[_jax.Eqn], results: Sequence[Any], call: _jax.Eqn) -> None:
        self.eqns, self.results, self.call = eqns, results, call
        self.position = {eqn: n for n, eqn in enumerate(eqns)}
        self.makers = {var: eqn for eqn in eqns for var in eqn.outvars}
        self.users: dict[Any, set[_jax.Eqn | None]] = defaultdict(set)  # None stands for the function's caller.
        for user, atoms in (*((eqn, eqn.invars) for eqn in eqns), (None, results)):
            for var in variables(atoms):
                self.users[var].add(user)
        self.late = {call}
        is_ordered = self.has_effect(call)  # Effects keep their order.
        for eqn in eqns[self.position[call] + 1 :]:
            if any(map(self.is_late, variables(eqn.invars))) or (is_ordered and self.has_effect(eqn)):
                self.late.add(eqn)
                is_ordered |= self.has_effect(eqn)

    def in_order(self, eqns: Iterable[_jax.Eqn]) -> list[_jax.Eqn]:
        return sorted(eqns, key=self.position.__getitem__)

    def is_late(self, var: Any) -> bool:
        return self.makers.get(var) in self.late

    def is_read_only(self, ref: Any) -> bool:
        return all(user and user.primitive.name == READ for user in self.users[ref])

    def has_effect(self, eqn: _jax.Eqn) -> bool:
        if eqn.primitive.name == READ:
            return not self.is_read_only(eqn.invars[0])
        return bool(eqn.effects) or any(is_ref_type(x.aval) for x in eqn.invars)

    def obstacle(self, eqn: _jax.Eqn) -> str:
        """Why `eqn` cannot run where the kernel does, whatever it computes. Empty if it can."""
        if _metadata(eqn) != _metadata(self.call):
            return "It has another placement, or other XLA metadata, than the kernel."
        return "It works on an array that is sharded, or is on the host." if _is_spread(eqn) else ""

    def replaced(self, call: _jax.Eqn, absorbed: Iterable[_jax.Eqn]) -> list[_jax.Eqn]:
        """The equations with a fused `call`, which also does the late work in `absorbed`, in place of the kernel's."""
        after = self.late - {self.call, *absorbed}
        return [*(eqn for eqn in self.eqns if eqn not in self.late), call, *self.in_order(after)]


def is_pure_array_op(eqn: _jax.Eqn) -> bool:
    """Random keys do not count as arrays, so every op that draws bits stays outside. Nor do empty ones."""
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if eqn.effects or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        return False
    return not any(0 in aval.shape or jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended) for aval in avals)


def _is_spread(eqn: _jax.Eqn) -> bool:
    """Whether an operand or a result is sharded, a partial sum or on the host. A kernel works on whole arrays."""
    avals = [x.aval for x in (*eqn.invars, *eqn.outvars) if isinstance(x.aval, jax.core.ShapedArray)]
    shardings = [eqn.params.get("sharding"), *(aval.sharding for aval in avals)]
    return any(map(_is_sharded, shardings)) or any(
        aval.manual_axis_type.unreduced or aval.manual_axis_type.reduced or aval.memory_space != jax.memory.Space.Device
        for aval in avals
    )


def _is_sharded(sharding: Any) -> bool:
    if not isinstance(sharding, jax.NamedSharding):
        return False
    spec = sharding.spec
    return bool(spec.unreduced or spec.reduced) or any(axes is not None for axes in spec)


def _metadata(eqn: _jax.Eqn) -> dict[str, Any]:
    """All but `pallas_call(metadata=...)`, which only labels the kernel."""
    return {key: value for key, value in _jax.metadata_of(eqn).items() if key != "kernel_metadata"}
