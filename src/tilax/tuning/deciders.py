"""Taint analysis: which arguments of a function decide how much work it does, and are not mere data."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
from jax.extend.core import Literal

from tilax import _jax
from tilax.analysis.influence import Node, influenced
from tilax.errors import Location
from tilax.frontend import build_kernel
from tilax.ir import Kernel, Op, Value, Window, ops, traverse
from tilax.launch.primitive import call_p
from tilax.tracing.jaxprs import called_jaxpr
from tilax.tracing.program import Program

Sources: TypeAlias = frozenset[Hashable]
_CACHED_BYTES = 2**16  # A table of this size stays in a cache, so a lookup costs the same at any index.


@dataclass(frozen=True)
class Decision:
    what: str
    loc: Location | None


def find_deciders(jaxpr: Any, sources: Sequence[Hashable | None]) -> dict[Hashable, Decision]:
    """`sources` names each argument that is to be followed. The result has something that each decides, if any."""
    follower = _Follower()
    follower.run(jaxpr, [frozenset() if source is None else frozenset([source]) for source in sources])
    return follower.found


class _Follower:
    def __init__(self) -> None:
        self.found: dict[Hashable, Decision] = {}

    def run(self, closed: Any, given: Sequence[Sources]) -> list[Sources]:
        """The sources of a jaxpr's results."""
        jaxpr, _ = _jax.open_jaxpr(closed)
        known: dict[Any, Sources] = defaultdict(frozenset, zip(jaxpr.invars, given, strict=True))

        def read(atom: Any) -> Sources:
            return frozenset() if isinstance(atom, Literal) else known[atom]

        for eqn in jaxpr.eqns:
            operands = list(map(read, eqn.invars))
            if everything := frozenset[Hashable]().union(*operands):
                known.update(zip(eqn.outvars, self._apply(eqn, operands, everything), strict=True))
                refs = [x for x in eqn.invars if isinstance(x.aval, jax.ref.AbstractRef)]
                known.update(dict.fromkeys(refs if eqn.primitive.name != "get" else (), everything))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: _jax.Eqn, operands: list[Sources], everything: Sources) -> list[Sources]:
        name, params, loc = eqn.primitive.name, eqn.params, _jax.equation_location(eqn, None)
        if eqn.primitive is call_p:
            return self._kernel(params["program"], operands)
        if name == "cond":
            self._note(operands[0], Decision("which branch runs", loc))
            branches = [self.run(branch, operands[1:]) for branch in params["branches"]]
            return [operands[0].union(*results) for results in zip(*branches, strict=True)]
        if name == "while":
            count, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            carried = self._loop(params["body_jaxpr"], operands[count:], end - count, len(eqn.outvars))
            (goes_on,) = self.run(params["cond_jaxpr"], operands[:count] + carried)
            self._note(goes_on, Decision("how often a loop runs", loc))
            return [sources | goes_on for sources in carried]
        if name == "scan":
            return self._loop(params["jaxpr"], operands, *_jax.scan_counts(params))
        called = params["jaxpr"] if name == "shard_map" else called_jaxpr(eqn)
        return [everything] * len(eqn.outvars) if called is None else self.run(called, operands)

    def _loop(self, body: Any, operands: list[Sources], first: int, count: int) -> list[Sources]:
        """Iterate to a fixed point. The `count` operands from `first` on are carried, as are the first results."""
        while True:
            results, carried = self.run(body, operands), operands[first : first + count]
            joined = [old | new for old, new in zip(carried, results, strict=False)]
            if joined == carried:
                return joined + results[count:]
            operands = operands[:first] + joined + operands[first + count :]

    def _kernel(self, program: Program, operands: Sequence[Sources]) -> list[Sources]:
        with _jax.using(program.settings):
            kernel = build_kernel(program)
        results: list[Sources] = [frozenset()] * len(kernel.outputs)
        for buffer, sources in zip(kernel.inputs, operands, strict=False):
            if sources:
                tainted = influenced(kernel, [buffer])
                self._note(sources, next(_decisions(kernel, tainted), None))
                results = [
                    old | sources if x in tainted else old for x, old in zip(kernel.outputs, results, strict=True)
                ]
        return results

    def _note(self, sources: Sources, decision: Decision | None) -> None:
        if decision:
            self.found = dict.fromkeys(sources, decision) | self.found


def _decisions(kernel: Kernel, tainted: set[Node]) -> Iterator[Decision]:
    """The weightiest come first."""
    everything, definitions = list(traverse.walk(kernel.body)), traverse.definitions(kernel.body)
    for op in everything:
        if isinstance(op, ops.For | ops.While):
            deciding = (*traverse.deciding(op), *op.body.yields[: isinstance(op, ops.While)])
            if not tainted.isdisjoint(deciding):
                is_grid = isinstance(op, ops.For) and op.grid_axis is not None
                yield Decision("the size of a grid" if is_grid else "how often a loop runs", op.loc)
    for op in everything:
        if isinstance(op, ops.If) and op.condition in tainted:
            yield Decision("which branch runs", op.loc)
        elif isinstance(op, ops.Access):
            if op.buffer.space == "operand" and _picks_memory(op, tainted):
                yield Decision(f"which part of {op.buffer.name} is used", op.loc)
            elif _skips_lanes(op.window, tainted, definitions):
                yield Decision(f"how much of {op.buffer.name} is used", op.loc)


def _picks_memory(op: ops.Access, tainted: set[Node]) -> bool:
    """Whether it takes a block at a tainted index, or single elements from an array that is more than a small table."""
    indices = [value for position in op.window.index for value in position.values if value in tainted]
    is_block = any(value.size == 1 for value in indices) and any(n > 1 for n in op.window.shape)
    return is_block or (bool(indices) and op.buffer.size * op.buffer.dtype.itemsize > _CACHED_BYTES)


def _skips_lanes(window: Window, tainted: set[Node], definitions: Mapping[Value, Op]) -> bool:
    """Whether one tainted number, such as a length, turns off many lanes. A test of each element saves no work."""
    indices = {value for position in window.index for value in position.values}  # Their guards only check bounds.
    lengths = {value for guard in window.guards if guard.lanes for value in guard.values} - indices
    pending, seen, lanes = [*lengths, window.mask], set(), math.prod(window.shape)
    while pending:
        if (value := pending.pop()) is None or value in seen or value not in tainted:
            continue
        if value.size < lanes or lanes == 1:
            return True
        seen.add(value)
        if isinstance(op := definitions.get(value), ops.Elementwise | ops.Reindex | ops.Reshape | ops.Index):
            pending += traverse.operands(op)
    return False
