"""Parting a fusion into a pure function, and the values that a kernel must be given for it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from tilax import _jax
from tilax.fuser._equations import READ, is_access, is_ref_type, rebind, scope_of, trace_fusion
from tilax.fuser._marks import CUSTOM, marking, scalar_p, write_p
from tilax.fuser._refusals import Misfit, NoRule
from tilax.tracing.jaxprs import all_equations, needed, read, run_equations, variables

Function = Callable[..., Any]
Values = tuple[Any, ...]


def get_fusion_values(fusion: Function, *args: Any, **kwargs: Any) -> tuple[Function, Values, Values]:
    """`(fn, values, scalars)`, where `fn(values, *args, **kwargs)` computes the fusion. `args` are example types.

    `scalars` set the position of a block, and are for scalar prefetch. `values` are the other captured arrays.
    """
    return _part(fusion, args, kwargs, reads=False, writes=False)[:3]


def get_stateful_input_fusion_values(fusion: Function, *args: Any, **kwargs: Any) -> tuple[Function, Values, Values]:
    """Like `get_fusion_values`, but `values` may hold Refs that the fusion reads. `fn` takes arrays in their place."""
    return _part(fusion, args, kwargs, reads=True, writes=False)[:3]


def get_stateful_output_fusion_values(
    fusion: Function, *args: Any, **kwargs: Any
) -> tuple[Function, Values, Values, dict[int, int]]:
    """`(fn, values, scalars, aliases)`. If the fusion writes Refs, `fn` returns `(out, new_contents)`.

    `aliases` maps the flat position of each such extra output to the position of its Ref in `values`.
    """
    return _part(fusion, args, kwargs, reads=True, writes=True)


def evaluate(f: Function, *, allow_transpose: bool = True) -> Function:
    """`f`, with a check that it has no loop or branch, and no transpose unless that is allowed."""

    @functools.wraps(f)
    def checked(*args: Any, **kwargs: Any) -> Any:
        closed, types = jax.make_jaxpr(lambda: f(*args, **kwargs), return_shape=True)()
        for eqn in all_equations(closed):
            if eqn.primitive.name in ("scan", "while", "cond"):
                raise NoRule(eqn, "`evaluate` takes no loops or branches.")
            if eqn.primitive.name == "transpose" and not allow_transpose:
                raise Misfit(eqn, "The kernel's author set allow_transpose=False.")
        return jax.tree.unflatten(jax.tree.structure(types), _jax.run_jaxpr(closed, closed.consts, []))

    return checked


def _part(
    fusion: Function, args: Any, kwargs: Any, *, reads: bool, writes: bool
) -> tuple[Function, Values, Values, dict[int, int]]:
    closed, types = trace_fusion(fusion, args, kwargs, keep_derivatives=True)
    captured = list(closed.consts)
    out_tree: Any = jax.tree.structure(types)
    pure, written = _without_refs(closed, reads=reads, writes=writes)
    jaxpr, constants = _jax.open_jaxpr(pure)
    sources = dict(zip(jaxpr.invars, captured, strict=False)) | dict(zip(jaxpr.constvars, constants, strict=True))
    params = jaxpr.invars[len(captured) :]

    early = {var: x for var, x in sources.items() if not _jax.is_ref(x)}
    starts = _early_starts(needed(jaxpr.eqns, jaxpr.outvars), set(early))
    run_equations(needed([eqn for eqn in jaxpr.eqns if not eqn.effects], starts), early, rebind)
    scalars = tuple(early[var] for var in starts)

    eqns = needed(jaxpr.eqns, jaxpr.outvars, known=starts)
    used = {*variables(jaxpr.outvars), *(var for eqn in eqns for var in variables(eqn.invars))}
    passed = [var for var in sources if var in used and var not in starts]

    def fn(values: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        known = dict(zip([*passed, *params], [*values, *jax.tree.leaves((args, kwargs))], strict=True))
        for position, (var, scalar) in enumerate(zip(starts, scalars, strict=True)):
            known[var] = scalar_p.bind(scalar, fusion=fn, position=position) if CUSTOM in marking.value else scalar
        run_equations(eqns, known, _apply)
        results = read(known, jaxpr.outvars)
        out = out_tree.unflatten(results[: out_tree.num_leaves])
        return (out, tuple(results[out_tree.num_leaves :])) if written else out

    aliases = {out_tree.num_leaves + n: passed.index(jaxpr.invars[k]) for n, k in enumerate(written)}
    return fn, tuple(sources[var] for var in passed), scalars, aliases


def _apply(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
    if eqn.primitive is write_p and CUSTOM not in marking.value:
        return [lax.dynamic_update_slice(operands[0], operands[1], operands[2:])]
    return rebind(eqn, operands)


def _without_refs(closed: _jax.ClosedJaxpr, *, reads: bool, writes: bool) -> tuple[_jax.ClosedJaxpr, list[int]]:
    """A pure function of the constants, then the arguments. It also returns the constants at the given positions."""
    jaxpr, _ = _jax.open_jaxpr(closed)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    refs = {var for var in jaxpr.constvars if is_ref_type(var.aval)}
    written: list[int] = []
    for eqn in jaxpr.eqns:
        if refs.isdisjoint(variables(eqn.invars)):
            continue
        if not reads:
            raise Misfit(eqn, "It uses a Ref, and the kernel takes only arrays.", _STATEFUL_FIX)
        if not is_access(eqn):
            raise NoRule(eqn, "It uses a Ref other than to read or write it.")
        if eqn.primitive.name != READ and not writes:
            raise Misfit(eqn, "It writes a Ref in an input fusion.", _STATEFUL_FIX)
        if eqn.primitive.name != READ and inputs.index(eqn.invars[0]) not in written:
            written.append(inputs.index(eqn.invars[0]))

    def pure(*args: Any) -> list[Any]:
        values = dict(zip(inputs, args, strict=True))

        def apply(eqn: _jax.Eqn, operands: list[Any]) -> Sequence[Any]:
            if not (is_access(eqn) and eqn.invars[0] in refs):
                return _jax.bind_equation(eqn, operands)
            results, values[eqn.invars[0]] = _access(eqn, operands)
            return results

        run_equations(jaxpr.eqns, values, apply)
        return read(values, [*jaxpr.outvars, *(inputs[k] for k in written)])

    avals = [var.aval.inner_aval if var in refs else var.aval for var in inputs]
    return trace_fusion(pure, avals, {}, keep_derivatives=True)[0], written


_STATEFUL_FIX = (
    "Use get_stateful_input_fusion_values to read Refs, and get_stateful_output_fusion_values to write them."
)


def _early_starts(eqns: Sequence[_jax.Eqn], early: set[Any]) -> list[Any]:
    """The starts of dynamic windows that follow from `early` alone."""
    starts = []
    for eqn in eqns:
        if eqn.primitive.name in ("dynamic_slice", write_p.name):
            starts += [var for var in variables(eqn.invars[2 if eqn.primitive is write_p else 1 :]) if var in early]
        if not eqn.effects and early.issuperset(variables(eqn.invars)):
            early.update(eqn.outvars)
    return list(dict.fromkeys(starts))


def _access(eqn: _jax.Eqn, operands: Sequence[Any]) -> tuple[list[Any], Any]:
    """A read or write of a Ref, as ops on the array that stands for it. Gives its results and the new contents."""
    name, contents = eqn.primitive.name, operands[0]
    indices = operands[1:] if name == READ else operands[2:]
    starts, sizes = _window(eqn, indices, contents.shape)
    with scope_of(eqn):
        old = contents if sizes == contents.shape else lax.dynamic_slice(contents, starts, sizes)
        if name != READ:
            new = jnp.reshape(operands[1], sizes)
            contents = write_p.bind(contents, old + new if name == "addupdate" else new, *starts)
        return [jnp.reshape(old, var.aval.shape) for var in eqn.outvars], contents


def _window(eqn: _jax.Eqn, indices: Sequence[Any], shape: tuple[int, ...]) -> tuple[list[Any], tuple[int, ...]]:
    transforms = jax.tree.unflatten(eqn.params["tree"], indices)
    if not transforms:
        return [0] * len(shape), shape
    if len(transforms) > 1 or not hasattr(transforms[0], "indices"):
        raise NoRule(eqn, "It goes through a view of the Ref.")
    starts, sizes = [], []
    for index in transforms[0].indices:
        is_slice = hasattr(index, "stride")
        if (index.stride != 1 or not isinstance(index.size, int)) if is_slice else jnp.ndim(index):
            raise NoRule(eqn, "It selects something other than a rectangle of the Ref.")
        starts.append(index.start if is_slice else index)
        sizes.append(index.size if is_slice else 1)
    traced = next((x.dtype for x in starts if isinstance(x, jax.core.Tracer)), jnp.int32)
    starts = [lax.convert_element_type(x, traced) for x in starts]
    return list(map(_from_the_front, starts, shape)), tuple(sizes)


def _from_the_front(start: Any, length: int) -> Any:
    """A negative start counts from the end."""
    return lax.select(start < 0, start + jnp.asarray(length).astype(start.dtype), start)
