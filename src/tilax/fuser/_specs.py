"""Pulling and pushing block specs through a function."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from tilax.errors import SpecError, caller_location
from tilax.fuser._blocks import Block, from_spec, full_shape, kernel_shape, to_spec
from tilax.fuser._equations import trace_fusion
from tilax.fuser._positions import Prefetch
from tilax.fuser._propagate import Pull, push
from tilax.fuser._refusals import Misfit
from tilax.language.keywords import formerly
from tilax.language.specs import BlockSpec, no_block_spec
from tilax.tracing.jaxprs import variables

Function = Callable[..., Any]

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
        plan = Pull(closed, outs, prefetch)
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
        outs = push(closed, ins, prefetch, strict=strict_mode)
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


@formerly(block_specs="specs")
def filter_no_block_specs(values: Any, block_specs: Any) -> tuple[Any, Any]:
    """Both trees, with None wherever the spec is `no_block_spec`."""

    def filtered(tree: Any) -> Any:
        return jax.tree.map(lambda spec, x: None if spec is no_block_spec else x, block_specs, tree)

    return filtered(values), filtered(block_specs)


@formerly(block_specs="specs", scalar_prefetch_smem_refs="refs")
def block_spec_with_prefetch(block_specs: Any, scalar_prefetch_smem_refs: Sequence[Any]) -> Any:
    """Specs whose index maps get these Refs after their arguments, for a pipeline inside a kernel."""
    refs = scalar_prefetch_smem_refs

    def bound(spec: Any) -> BlockSpec:
        if spec is no_block_spec:
            return BlockSpec()
        return spec.replace(index_map=lambda *ids: spec.index_map(*ids, *refs)) if spec.index_map else spec

    return jax.tree.map(bound, block_specs)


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
            caller_location(),
            cause=f"The specs are {tree}, and the {noun} are {jax.tree.structure(arrays)}.",
            fix="Give a spec for each array.",
        ) from None
    return [spec for spec, part in zip(leaves, parts, strict=True) for _ in jax.tree.leaves(part)]


def _unsqueezed(value: Any, block: Block) -> Any:
    if [n for n in jnp.shape(value) if n != 1] != [n for n in full_shape(block) if n != 1]:
        raise SpecError(
            "A fusion got a block of the wrong shape.",
            caller_location(),
            cause=f"It has shape {jnp.shape(value)}, and its spec gives {kernel_shape(block)}.",
            fix="Read each input with the spec that pull_block_spec returned for it.",
        )
    return jnp.reshape(value, full_shape(block))
