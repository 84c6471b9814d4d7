"""Functions that fuse as one op, by their author's rules."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp

from tilax import _jax
from tilax.errors import SpecError, caller_location, function_location
from tilax.fuser._blocks import Block, block_dims, block_indices, from_spec, full_shape, kernel_shape, to_spec
from tilax.fuser._marks import CUSTOM, Mark, is_marking, marked_call, split_operands
from tilax.fuser._positions import MapArguments
from tilax.fuser._refusals import Misfit, NoRule
from tilax.language.grid import current_grid
from tilax.language.keywords import formerly
from tilax.language.specs import BlockSpec, no_block_spec

Function = Callable[..., Any]


def _no_index(*block_indices: Any) -> None:
    """The transform of a block that has none."""


@dataclass(unsafe_hash=True)
class BlockIndexTransform:
    """A block whose index is a function of the block indices of the fusion's results, a tuple for each."""

    block_shape: Sequence[Any] | None
    block_index_transform: Function = _no_index
    _: KW_ONLY
    memory_space: Any = None
    pipeline_mode: Any = None

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class EvalContext:
    """What an eval rule knows of the blocks that it computes."""

    out_block_specs: tuple[BlockSpec, ...]
    _point: MapArguments

    @property
    def out_block_indices(self) -> tuple[Any, ...]:
        return tuple(spec.index_map(*self._point) for spec in self.out_block_specs if spec.index_map)


class custom_fusion:
    """Wraps a pure function so that it fuses as one op. Elsewhere it acts as `fun`."""

    eval_rule: Function | None = None
    pull_block_spec_rule: Function | None = None
    push_block_spec_rule: Function | None = None
    pallas_impl: Function | None = None

    def __init__(self, fun: Function) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.fun = fun

    @formerly(eval_rule="rule")
    def def_eval_rule(self, eval_rule: Function) -> Function:
        """`eval_rule(ctx, *blocks)` returns the block of each result."""
        self.eval_rule = eval_rule
        return eval_rule

    @formerly(pull_block_spec_rule="rule")
    def def_pull_block_spec(self, pull_block_spec_rule: Function) -> Function:
        """`rule(outs)` returns a `BlockIndexTransform` for each argument, given one for each result."""
        self.pull_block_spec_rule = pull_block_spec_rule
        return pull_block_spec_rule

    @formerly(push_block_spec_rule="rule")
    def def_push_block_spec(self, push_block_spec_rule: Function) -> Function:
        """`rule(in_specs)` returns a `BlockSpec` for each result. Only an output fusion needs it."""
        self.push_block_spec_rule = push_block_spec_rule
        return push_block_spec_rule

    @formerly(pallas_impl="function")
    def def_pallas_impl(self, pallas_impl: Function) -> Function:
        """Replaces `fun` inside kernels."""
        self.pallas_impl = pallas_impl
        return pallas_impl

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.eval_rule is None or self.pull_block_spec_rule is None:
            raise SpecError(
                "A custom_fusion was called before it had its rules.",
                caller_location(),
                cause=f"It has no {'eval' if self.eval_rule is None else 'pull'} rule.",
                fix="Call def_eval_rule and def_pull_block_spec first.",
            )
        if is_marking(CUSTOM):
            bound = inspect.signature(self.fun).bind(*args, **kwargs)
            bound.apply_defaults()  # The rules see every parameter, in order.
            return marked_call(CUSTOM, self, lambda a, k: self.fun(*a, **k), (bound.args, bound.kwargs))
        in_kernel = current_grid.value is not None
        return (self.pallas_impl if in_kernel and self.pallas_impl else self.fun)(*args, **kwargs)


class _Indices(tuple[Any, ...]):
    """The block indices of a result, which remember their point: a block may also depend on prefetched scalars."""

    point: MapArguments


@dataclass(frozen=True, eq=False)
class _Transform:
    block: Block
    finals: Sequence[Block]

    def __call__(self, *indices: Any) -> tuple[Any, ...]:
        if self.block in self.finals:
            return tuple(indices[self.finals.index(self.block)])
        if not isinstance(indices[0], _Indices):
            raise Misfit(None, "The pull rule of a custom_fusion changes the indices that it passes on.")
        return block_indices(self.block, indices[0].point)


def pull_custom(
    eqn: _jax.Eqn, mark: Mark, outs: Sequence[Block], finals: Sequence[Block]
) -> tuple[list[Block], Function]:
    """The blocks of the arguments, and a function of a point and those blocks. `finals` are the fusion's results."""
    custom, (captured, args) = mark.owner, split_operands(eqn, mark)
    if captured and custom.pallas_impl is None:
        raise NoRule(eqn, "It captures arrays, which a kernel cannot.", "Pass them as arguments.")

    def block_of(entry: Any, shape: Sequence[int]) -> Block:
        if not isinstance(entry, BlockIndexTransform):
            return from_spec(no_block_spec if entry is None else entry, shape)
        transform = entry.block_index_transform
        if isinstance(transform, _Transform):
            return from_spec(to_spec(transform.block).replace(block_shape=entry.block_shape), shape)

        def index_map(*point: Any) -> Any:
            indices = [_Indices(block_indices(block, point)) for block in finals]
            for index in indices:
                index.point = point
            return transform(*indices)

        return from_spec(BlockSpec(entry.block_shape, index_map), shape)

    given = tuple(BlockIndexTransform(block_dims(block), _Transform(block, finals)) for block in outs)
    entries = _entries(custom.pull_block_spec_rule, len(args), "argument", given)
    sources = [block_of(entry, atom.aval.shape) for entry, atom in zip(entries, args, strict=True)]

    def compute(point: MapArguments, *blocks: Any) -> list[Any]:
        context = EvalContext(tuple(to_spec(block) for block in outs), point)
        operands = map(jnp.reshape, blocks, map(kernel_shape, sources))
        results = _entries(custom.eval_rule, len(outs), "result", context, *operands)
        return list(map(jnp.reshape, results, map(full_shape, outs)))

    return sources, compute


def push_custom(eqn: _jax.Eqn, mark: Mark, blocks: Sequence[Block | None]) -> list[Block]:
    if mark.owner.push_block_spec_rule is None:
        raise NoRule(eqn, "It has no push rule.", "Call def_push_block_spec.")
    captured, _ = split_operands(eqn, mark)
    given = tuple(no_block_spec if block is None else to_spec(block) for block in blocks[len(captured) :])
    specs = _entries(mark.owner.push_block_spec_rule, len(eqn.outvars), "result", given)
    return [from_spec(spec, var.aval.shape) for spec, var in zip(specs, eqn.outvars, strict=True)]


def _entries(rule: Function, count: int, noun: str, *args: Any) -> Sequence[Any]:
    result = rule(*args)
    if not isinstance(result, tuple | list) or len(result) != count:
        raise SpecError(
            "A rule of a custom_fusion returns the wrong number of entries.",
            function_location(rule) or caller_location(),
            cause=f"It returns {jax.tree.structure(result)}, and the function has {count} {noun}(s).",
            fix=f"Return a flat sequence with an entry for each {noun}, even if there is one.",
        )
    return result
