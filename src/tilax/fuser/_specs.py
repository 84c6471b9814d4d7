"""Pulling and pushing block specs through a function, an equation at a time by the rules of `_rules.py`."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from tilax import _jax
from tilax.errors import SpecError
from tilax.fuser._blocks import Block, from_spec, full_shape, kernel_shape, same_blocks, to_spec, whole
from tilax.fuser._custom import pull_custom, push_custom
from tilax.fuser._equations import Misfit, NoRule, trace_fusion
from tilax.fuser._marks import CUSTOM, find_mark, scalar_p, split_operands, write_p
from tilax.fuser._positions import MapArguments, Prefetch, Scalar
from tilax.fuser._rules import OpSite, rules_for
from tilax.language.elementwise import is_elementwise
from tilax.language.specs import BlockSpec, no_block_spec
from tilax.tracing.jaxprs import needed, variables

Function = Callable[..., Any]
AtomBlock = tuple[Any, Block]  # A block of a variable or literal.

_PREFETCH_FIX = "Prefetch the fusion's scalars, and give pull_block_spec a scalar_prefetch_handler and grid_len."


def pull_block_spec(
    f: Function,
    out_block_specs: Any,
    *,
    scalar_prefetch_handler: Function | None = None,
    grid_len: int | None = None,
    strict_mode: bool = True,
    grid: Sequence[Any] | None = None,
) -> Callable[..., tuple[Function, Any, Any]]:
    """Which block of each input of `f` a block of its result needs.

    Call the result with example arguments, to get `(block_fn, arg_specs, kwarg_specs)`. In the kernel,
    `block_fn(program_ids, scalar_prefetch, *blocks)` computes the block. `grid` is an older way to give `grid_len`.
    """
    prefetch = Prefetch(len(grid) if grid_len is None and grid is not None else grid_len, scalar_prefetch_handler)

    def pull(*args: Any, **kwargs: Any) -> tuple[Function, Any, Any]:
        closed, types = trace_fusion(f, args, kwargs)
        specs = _spread(out_block_specs, types, "results")
        outs = [from_spec(spec, aval.shape) for spec, aval in zip(specs, closed.out_avals, strict=True)]
        plan = _Pull(closed, outs, prefetch)
        inputs = [plan.input_block(var, strict=strict_mode) for var in plan.jaxpr.invars]
        if any(var.aval.shape and var in plan.wanted for var in plan.constants):
            raise Misfit(None, "It captures an array.", "Pass it through get_fusion_values first.")
        if plan.scalars and (prefetch.handler is None or prefetch.grid_len is None):
            user = next((eqn for eqn in plan.eqns if not plan.scalars.keys().isdisjoint(variables(eqn.invars))), None)
            raise Misfit(user, "Its start is traced, and the kernel prefetches no scalars for it.", _PREFETCH_FIX)
        in_tree: Any = jax.tree.structure((args, kwargs))
        out_tree: Any = jax.tree.structure(types)

        def block_fn(program_ids: Sequence[Any], scalar_prefetch: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
            leaves = jax.tree.leaves((args, kwargs))
            if len(leaves) != len(inputs):  # None may stand for an unused input.
                leaves = in_tree.flatten_up_to((args, kwargs))
            given = zip(leaves, inputs, strict=True)
            blocks = [pulled and _unsqueezed(x, pulled[0]) for x, pulled in given]
            results = plan.run((*program_ids, *(scalar_prefetch or ())), blocks)
            return out_tree.unflatten(map(jnp.reshape, results, map(kernel_shape, outs)))

        in_specs = [to_spec(x[0], specs[x[1].result]) if x and x[0] else no_block_spec for x in inputs]
        arg_specs, kwarg_specs = in_tree.unflatten(in_specs)
        return block_fn, arg_specs, kwarg_specs

    return pull


def push_block_spec(
    f: Function,
    *specs: Any,
    scalar_prefetch_handler: Function | None = None,
    grid_len: int | None = None,
    strict_mode: bool = True,
    return_out_type: bool = False,
    **kw_specs: Any,
) -> Function:
    """The specs of `f`'s results, given those of its inputs. Call the result with example arguments."""
    prefetch = Prefetch(grid_len, scalar_prefetch_handler)

    def pushed(*args: Any, **kwargs: Any) -> Any:
        closed, types = trace_fusion(f, args, kwargs)
        given = _spread((specs, kw_specs), (args, kwargs), "arguments")
        pairs = zip(given, closed.in_avals, strict=True)
        ins = [None if spec is no_block_spec else from_spec(spec, aval.shape) for spec, aval in pairs]
        like = next((spec for spec in given if spec is not no_block_spec), None)
        outs = _push(closed, ins, prefetch, strict=strict_mode)
        flat = [no_block_spec if block is None else to_spec(block, like) for block in outs]
        result = jax.tree.unflatten(jax.tree.structure(types), flat)
        return (result, types) if return_out_type else result

    return pushed


def push_pull_block_spec(
    f: Function,
    *specs: Any,
    scalar_prefetch_handler: Function | None = None,
    grid_len: int | None = None,
    **kw_specs: Any,
) -> Function:
    """Both steps for an output fusion `f(values, *args, **kwargs)`, given the specs of `args` and `kwargs`.

    Call the result as `f`, to get `(block_fn, value_specs, kwarg_specs, out_type, out_specs)`.
    """
    options: dict[str, Any] = {"scalar_prefetch_handler": scalar_prefetch_handler, "grid_len": grid_len}

    def both(values: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        forward = push_block_spec(f, no_block_spec, *specs, return_out_type=True, **options, **kw_specs)
        out_specs, out_type = forward(values, *args, **kwargs)
        block_fn, (value_specs, *_), kwarg_specs = pull_block_spec(f, out_specs, **options)(values, *args, **kwargs)
        return block_fn, value_specs, kwarg_specs, out_type, out_specs

    return both


def make_scalar_prefetch_handler(*path: Any) -> Function:
    """A function of a kernel's scalar-prefetch arguments, which returns `args[path[0]][path[1]]...`."""
    return lambda *args: functools.reduce(operator.getitem, path, args)


def filter_no_block_specs(values: Any, specs: Any) -> tuple[Any, Any]:
    """Both trees, with None wherever the spec is `no_block_spec`."""

    def filtered(tree: Any) -> Any:
        return jax.tree.map(lambda spec, x: None if spec is no_block_spec else x, specs, tree)

    return filtered(values), filtered(specs)


def block_spec_with_prefetch(specs: Any, refs: Sequence[Any]) -> Any:
    """Specs whose index maps get `refs` after their arguments, for a pipeline inside a kernel."""

    def bound(spec: Any) -> BlockSpec:
        if spec is no_block_spec:
            return BlockSpec()
        return spec.replace(index_map=lambda *ids: spec.index_map(*ids, *refs)) if spec.index_map else spec

    return jax.tree.map(bound, specs)


def _spread(specs: Any, arrays: Any, noun: str) -> list[Any]:
    """A spec for each array. `specs` has as many leaves, or is a prefix."""
    leaves = jax.tree.leaves(specs)
    tree: Any = jax.tree.structure(specs)
    try:
        parts = tree.flatten_up_to(arrays)
    except ValueError:
        if len(leaves) == len(jax.tree.leaves(arrays)):
            return leaves
        raise SpecError(
            f"The block specs do not match the function's {noun}.",
            _jax.caller_location(),
            cause=f"The specs are {tree}, and the {noun} are {jax.tree.structure(arrays)}.",
            fix="Give a spec for each array.",
        ) from None
    return [spec for spec, part in zip(leaves, parts, strict=True) for _ in jax.tree.leaves(part)]


def _unsqueezed(value: Any, block: Block) -> Any:
    if [n for n in jnp.shape(value) if n != 1] != [n for n in full_shape(block) if n != 1]:
        raise SpecError(
            "A fusion got a block of the wrong shape.",
            _jax.caller_location(),
            cause=f"It has shape {jnp.shape(value)}, and its spec gives {kernel_shape(block)}.",
            fix="Read each input with the spec that pull_block_spec returned for it.",
        )
    return jnp.reshape(value, full_shape(block))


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


class _Pull:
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


def _push(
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
    back = _Pull(closed, complete, prefetch)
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
