"""Moving blocks through a jaxpr, an equation at a time by the rules of `_rules.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Literal

from tilax import _jax
from tilax.fuser._blocks import Block, full_shape, same_blocks, whole
from tilax.fuser._custom import pull_custom, push_custom
from tilax.fuser._marks import CUSTOM, find_mark, scalar_p, split_operands, write_p
from tilax.fuser._positions import MapArguments, Prefetch, Scalar
from tilax.fuser._refusals import Misfit, NoRule
from tilax.fuser._rules import OpSite, rules_for
from tilax.language.elementwise import is_elementwise
from tilax.tracing.jaxprs import needed, variables

AtomBlock = tuple[Any, Block]  # A block of a variable or literal.


@dataclass(frozen=True)
class _Need:
    """Why a block is needed: for which result, and through which op that moved it."""

    result: int
    mover: _jax.Eqn | None = None


@dataclass(frozen=True)
class _BlockStep:
    operands: Sequence[AtomBlock]
    results: Sequence[AtomBlock]
    compute: Callable[..., Any]


class Pull:
    """Which block of each input the given blocks of a jaxpr's results need, and how to compute them."""

    def __init__(self, closed: _jax.ClosedJaxpr, outs: Sequence[Block], prefetch: Prefetch) -> None:
        self.jaxpr, constants = _jax.open_jaxpr(closed)
        self.outs = outs
        self.constants = dict(zip(self.jaxpr.constvars, constants, strict=True))
        self.eqns = needed(self.jaxpr.eqns, self.jaxpr.outvars)
        self.scalars = _scalars(self.eqns, prefetch)
        self.wanted: dict[Any, dict[Block, _Need]] = {}
        self.steps: list[_BlockStep] = []
        for result, (atom, block) in enumerate(zip(self.jaxpr.outvars, outs, strict=True)):
            self._want(atom, block, _Need(result))
        for eqn in reversed(self.eqns):
            self._pull(eqn)

    def run(self, point: MapArguments, blocks: Sequence[Any]) -> list[Any]:
        given = self.constants | dict(zip(self.jaxpr.invars, blocks, strict=True))
        made: dict[AtomBlock, Any] = {}

        def value(atom: Any, block: Block) -> Any:
            return atom.val if isinstance(atom, Literal) else given[atom] if atom in given else made[atom, block]

        for step in reversed(self.steps):
            results = step.compute(point, *(value(atom, block) for atom, block in step.operands))
            made.update(zip(step.results, results if isinstance(results, list) else [results], strict=True))
        return list(map(value, self.jaxpr.outvars, self.outs))

    def _want(self, atom: Any, block: Block, origin: _Need) -> None:
        if not isinstance(atom, Literal):
            self.wanted.setdefault(atom, {}).setdefault(block, origin)

    def _add(self, eqn: _jax.Eqn, step: _BlockStep, origin: _Need) -> None:
        self.steps.append(step)
        for atom, block in step.operands:
            self._want(atom, block, origin if is_elementwise(eqn) else _Need(origin.result, eqn))

    def _pull(self, eqn: _jax.Eqn) -> None:
        wanted = [(n, *entry) for n, var in enumerate(eqn.outvars) for entry in self.wanted.get(var, {}).items()]
        if not wanted and not eqn.effects:
            return
        if wanted and (mark := find_mark(CUSTOM, eqn)):
            first, block, origin = wanted[0]
            if len(eqn.outvars) > 1 and len({n for n, _, _ in wanted}) < len(wanted):
                raise Misfit(eqn, "Two paths need different blocks of one of its results.")
            shapes, known = [var.aval.shape for var in eqn.outvars], {n: block for n, block, _ in wanted}
            together = [known.get(n, block if x == shapes[first] else whole(x)) for n, x in enumerate(shapes)]
            for outs in [together] if len(shapes) > 1 else [[block] for _, block, _ in wanted]:
                sources, compute = pull_custom(eqn, mark, outs, self.outs)
                operands = list(zip(split_operands(eqn, mark)[1], sources, strict=True))
                self._add(eqn, _BlockStep(operands, list(zip(eqn.outvars, outs, strict=True)), compute), origin)
            return
        if (rule := rules_for(eqn).pull) is None:
            raise NoRule(eqn, "A block of its result cannot be computed from blocks of its operands.")
        for result, block, origin in wanted:
            pulled, compute = rule(OpSite(eqn, self.scalars), block, result)
            operands = list(zip(eqn.invars, pulled, strict=False))
            self._add(eqn, _BlockStep(operands, [(eqn.outvars[result], block)], compute), origin)

    def input_block(self, var: Any, *, strict: bool) -> tuple[Block, _Need] | None:
        """The one block of an input that is needed, if any is."""
        if var not in self.wanted:
            return None
        (block, origin), *others = self.wanted[var].items()
        for other, path in others:
            if not same_blocks(block, other, strict=strict):
                movers = [eqn for eqn in (path.mover, origin.mover) if eqn]
                cause = f"Two paths need different blocks of one input, of type {var.aval.str_short()}."
                raise Misfit(min(movers, key=lambda eqn: eqn.primitive is write_p, default=None), cause)
        return block, origin


def push(
    closed: _jax.ClosedJaxpr, ins: Sequence[Block | None], prefetch: Prefetch, *, strict: bool
) -> list[Block | None]:
    """The block of each result that these blocks of the inputs determine. None stands for a side input."""
    jaxpr, _ = _jax.open_jaxpr(closed)
    eqns = needed(jaxpr.eqns, jaxpr.outvars)
    scalars, used = _scalars(eqns, prefetch), {var for eqn in eqns for var in variables(eqn.invars)}
    known = {var: block for var, block in zip(jaxpr.invars, ins, strict=True) if block is not None}

    def blocks_of(atoms: Sequence[Any]) -> list[Block | None]:
        return [None if isinstance(atom, Literal) else known.get(atom) for atom in atoms]

    for eqn in eqns:
        blocks, site = blocks_of(eqn.invars), OpSite(eqn, scalars)
        if eqn.primitive is write_p and site.shape(1) != site.shape(0):
            # Its blocks leave out the rest of the Ref, which only the alias preserves.
            is_alone = eqn.invars[0] in jaxpr.invars and eqn.outvars[0] not in used
            site.require(is_alone, "It writes a part of a Ref that the fusion also writes elsewhere, or reads later.")
        if all(block is None for block in blocks):
            continue
        if mark := find_mark(CUSTOM, eqn):
            known.update(zip(eqn.outvars, push_custom(eqn, mark, blocks), strict=True))
        elif rule := rules_for(eqn).push:
            known.update(zip(eqn.outvars, rule(site, blocks), strict=True))
        else:
            raise NoRule(eqn, "A block of its operand does not determine a block of its result.")

    outs = blocks_of(jaxpr.outvars)
    complete = [whole(x.aval.shape) if block is None else block for x, block in zip(jaxpr.outvars, outs, strict=True)]
    back = Pull(closed, complete, prefetch)
    for var, given in zip(jaxpr.invars, ins, strict=True):
        if given is None:
            continue
        pulled = back.input_block(var, strict=strict)
        if pulled and not same_blocks(given, pulled[0], strict=strict):
            cause = f"It needs a block {full_shape(pulled[0])} other than the block {full_shape(given)} that is given."
            raise Misfit(pulled[1].mover, cause)
    return outs


def _scalars(eqns: Sequence[_jax.Eqn], prefetch: Prefetch) -> dict[Any, Scalar]:
    return {eqn.outvars[0]: Scalar(**eqn.params, prefetch=prefetch) for eqn in eqns if eqn.primitive is scalar_p}
