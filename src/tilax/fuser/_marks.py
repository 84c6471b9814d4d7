"""Marks that let the fuser find things again in a jaxpr.

A marked call is a `jit` whose body holds a `mark_p` of its arguments, so JAX already knows how to run and transform it.
A transformation drops the mark, because the call then no longer computes what the mark says.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tilax import _jax
from tilax.language.grid import current_grid
from tilax.tracing.jaxprs import with_inner

FUSIBLE, CUSTOM = "fusible", "custom_fusion"

# The names of the calls to mark. JAX makes this part of its cache keys, so an inner `jit` is traced again.
marking = jax.make_user_context(default_value=())

mark_p = Primitive("tilax_mark")
mark_p.multiple_results = True
mark_p.def_impl(lambda *_, mark: [])
mark_p.def_abstract_eval(lambda *_, mark: [])
mlir.register_lowering(mark_p, lambda *_, mark: [])
ad.primitive_jvps[mark_p] = lambda *_, mark: ([], [])
batching.fancy_primitive_batchers[mark_p] = lambda *_, mark: ([], [])

# These two appear only in the traces that block specs move through, which never run.
scalar_p = Primitive("prefetched_scalar")
scalar_p.def_abstract_eval(lambda scalar, *, fusion, position: scalar)
write_p = Primitive("ref_write")  # A `dynamic_update_slice` whose result is aliased to its operand.
write_p.def_abstract_eval(lambda old, *_: old)


@dataclass(frozen=True, eq=False)
class Mark:
    owner: Any
    in_tree: Any
    out_tree: Any


def is_marking(name: str) -> bool:
    return name in marking.value and current_grid.value is None


def marked_call(name: str, owner: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    def call(*args: Any) -> Any:
        with marking(()):
            result = function(*args)
        leaves, tree = jax.tree.flatten(args)
        mark_p.bind(*leaves, mark=Mark(owner, tree, jax.tree.structure(result)))
        return result

    call.__name__ = name
    with jax.disable_jit(False):
        return jax.jit(call)(*args)


def is_call_of(name: str, eqn: _jax.Eqn) -> bool:
    """Whether `eqn` is a marked call, or what a transformation made of one."""
    return bool(eqn.primitive.name == "jit" and eqn.params["name"] == name)


def find_mark(name: str, eqn: _jax.Eqn) -> Mark | None:
    """The mark of an intact call. Its arguments are its last operands, after whatever it captures."""
    if not is_call_of(name, eqn):
        return None
    jaxpr, _ = _jax.open_jaxpr(eqn.params["jaxpr"])
    for inner in jaxpr.eqns:
        if inner.primitive is mark_p and list(inner.invars) == jaxpr.invars[len(jaxpr.invars) - len(inner.invars) :]:
            return inner.params["mark"] if inner.params["mark"].out_tree.num_leaves == len(eqn.outvars) else None
    return None


def split_operands(eqn: _jax.Eqn, mark: Mark) -> tuple[Sequence[Any], Sequence[Any]]:
    """What a marked call captures, and its arguments."""
    count = len(eqn.invars) - mark.in_tree.num_leaves
    return eqn.invars[:count], eqn.invars[count:]


def holds_fusible(eqn: _jax.Eqn) -> bool:
    return any(is_call_of(FUSIBLE, inner) for inner in with_inner(eqn))
