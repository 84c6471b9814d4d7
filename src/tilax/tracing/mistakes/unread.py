"""A Ref, or a view of one, in the place of the array that it holds."""

import ast
import builtins
import functools
import inspect
import math
import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np

from tilax import _jax
from tilax.compat.patches import wrap
from tilax.errors import is_user_code
from tilax.language.grid import current_grid
from tilax.language.views import Choice
from tilax.tracing.mistakes.advice import Advice
from tilax.tracing.mistakes.failure import Failure
from tilax.tracing.mistakes.source import is_ref, quoted

_CAUSE = "A Ref is a place in memory. Operators, methods and functions work on the array that is read from it."
_COMPARED = "A view of a Ref cannot be compared with an array or a number"

# JAX's and Python's words for this mistake and no other.
_CERTAIN = re.compile(
    r"got a Ref of type|Attempting to pass a Ref|Cannot store a Ref into|TransformedRefs cannot be abstractified"
    r"|(valid indices\. Got|must be a scalar, got) \w+\(Ref\{|Cannot return `Ref`s from"
    r"|(operand type|not supported between|requires ndarray|argument must be).*[.']TransformedRef'"
    r"|'TransformedRef' object cannot be interpreted"
    f"|{_COMPARED}"
)
# Words that other mistakes share.
_LIKELY = re.compile(
    r"operand type|not supported between|requires ndarray or scalar|__jax_array__|is not a valid JAX type"
    r"|Tracer'> is not iterable"
)

_ARRAY_MODULES = jnp, jnp.linalg, jnp.fft, jax.lax, jax.nn, jax.random, jax.scipy.special, np, math
# The functions of those modules that may be given a Ref: they look only at its type, or pass it on.
_TAKES_REFS = re.compile(r".*_like|shape|ndim|size|dtype|result_type|cond|switch|.*_loop|scan|map|platform_dependent")
_NUMERIC_BUILTINS = ("abs", "all", "any", "divmod", "float", "int", "max", "min", "pow", "range", "round", "sum")


def _unread_ref(failure: Failure) -> Advice | None:
    operands = failure.operands
    if failure.call and isinstance(failure.call.func, ast.Attribute) and _lacks_array_method(failure):
        operands = [*operands, failure.call.func.value]
    refs = [node for node in operands if is_ref(failure.value(node))]
    if failure.call:
        forbids_refs = _takes_only_arrays(failure.callee) or _stores_by_method(failure, failure.call)
    else:
        forbids_refs = bool(_LIKELY.search(failure.text)) or _rejects_operator(failure)
    is_certain = _CERTAIN.search(failure.text) or is_ref(failure.converted) or _lacks_array_method(failure)
    if not (is_certain or (refs and forbids_refs) or _meets_unnamed_ref(failure)):
        return None
    if failure.call and not forbids_refs:
        rightful = failure.call.args[:1] if _takes_ref_first(failure.callee) else []
        refs = [node for node in refs if node not in rightful][-1:]
    names = list(dict.fromkeys(quoted(node, "ref") for node in refs))
    if not names:
        return Advice("A Ref is used as if it were an array.", _CAUSE, _read_it("ref"))
    subject = f"{names[0]} is a Ref, and is" if len(names) == 1 else f"{' and '.join(names)} are Refs, and are"
    return Advice(f"{subject} used without being read.", _CAUSE, _fix(failure, refs[0]))


def _takes_only_arrays(function: Any) -> bool:
    name = getattr(function, "__name__", None)
    if not isinstance(name, str) or _TAKES_REFS.fullmatch(name):
        return False
    modules = (*_ARRAY_MODULES, builtins) if name in _NUMERIC_BUILTINS else _ARRAY_MODULES
    return any(vars(module).get(name) is function for module in modules)


def _stores_by_method(failure: Failure, call: ast.Call) -> bool:
    """Whether this is `ref.addupdate(other_ref)` or the like."""
    if not (isinstance(call.func, ast.Attribute) and call.func.attr in ("set", "swap", "addupdate") and call.args):
        return False
    return is_ref(failure.value(call.func.value)) and is_ref(failure.value(call.args[0]))


def _takes_ref_first(function: Any) -> bool:
    """As `store` and the atomics do."""
    return inspect.isfunction(function) and "ref" in next(iter(inspect.signature(function).parameters), "")


def _rejects_operator(failure: Failure) -> bool:
    """Whether an operator failed with a Ref on its other side. No operator of an array takes one."""
    is_operator = isinstance(failure.node, ast.BinOp | ast.AugAssign) and failure.operation == "BINARY_OP"
    return is_operator and isinstance(failure.error, TypeError) and bool(failure.below)


def _lacks_array_method(failure: Failure) -> bool:
    """A tracer asks its type for each operator and method, so a Ref lacks `_mul` where an array has `__mul__`."""
    error = failure.error
    if not isinstance(error, AttributeError) or not (name := error.name):
        return False
    is_of_ref = isinstance(error.obj, jax.ref.AbstractRef) or is_ref(error.obj)
    return is_of_ref and (hasattr(jax.Array, name) or hasattr(jax.Array, f"_{name}__"))


def _meets_unnamed_ref(failure: Failure) -> bool:
    """Whether the value that was rejected is a Ref, though no name in the source shows it."""
    if not _LIKELY.search(failure.text):
        return False
    if failure.below:
        return any(map(is_ref, failure.below[-1].f_locals.values()))
    # Two traced arrays take every operator, so one of these tracers is a Ref.
    return len(re.findall(r"Tracer'", failure.text)) == 2 and any(map(is_ref, failure.frame.f_locals.values()))


def _fix(failure: Failure, ref: ast.AST) -> str:
    name = quoted(ref, "ref")
    match failure.node:
        case ast.AugAssign(target=target, op=op, value=value) if target is ref:
            update = ast.unparse(ast.AugAssign(ast.Name(f"{name}[...]"), op, ast.Name(quoted(value, "value"))))
            return f"To update what it holds, write {update}."
        case ast.BinOp(op=ast.Add(), left=left, right=right) if left is ref and _may_be_offsets(failure, right):
            return (
                f"{_read_it(name)} A Ref is not a pointer: to select elements, write {name}[offsets], or"
                f" {name}.at[offsets] in a masked load or store."
            )
    if failure.callee is range and isinstance(ref, ast.Name):
        return (
            f"Read it, and loop with @pl.loop(0, {name}[{_first_element(failure.value(ref))}]). To make it a Python"
            " int, bind it with functools.partial(kernel, n=n), and do not pass it to the call."
        )
    return _read_it(name)


def _first_element(ref: Any) -> str:
    return ", ".join("0" * len(ref.shape)) or "..."


def _may_be_offsets(failure: Failure, node: ast.AST) -> bool:
    value = failure.value(node)
    if isinstance(value, jax.Array) and not is_ref(value):
        return jnp.issubdtype(value.dtype, jnp.integer)
    return value is None and not isinstance(node, ast.Subscript)


def _read_it(name: str) -> str:
    return f"Read it first: {name}[...] gives the whole array, and {name}[i] a part."


@functools.cache
def refuse_comparing_views() -> None:
    """`view == 0` would be Python's False, with no error to explain. On a whole Ref it raises."""

    def compare(equals: Any, view: Any, other: Any) -> Any:
        is_array = isinstance(other, int | float | complex | np.generic | np.ndarray | jax.Array) and not is_ref(other)
        if is_array and current_grid.value is not None and is_user_code(sys._getframe(2).f_code):
            raise TypeError(_COMPARED)
        return equals(view, other)

    for kind in (_jax.TransformedRef, Choice):
        wrap(kind, "__eq__", compare)


RULES = (_unread_ref,)
