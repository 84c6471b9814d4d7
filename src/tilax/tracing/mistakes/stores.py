"""A store that does not fit its Ref, or that is aimed at something else."""

import ast
import re

from tilax.errors import SpecError
from tilax.tracing.mistakes.advice import Advice
from tilax.tracing.mistakes.failure import Failure
from tilax.tracing.mistakes.source import is_ref, quoted

_UPDATES = {"add": "+=", "subtract": "-=", "multiply": "*=", "mul": "*=", "divide": "/="}


def _mismatch(failure: Failure) -> Advice | None:
    pattern = r"Invalid (shape|dtype) for `(?:swap|addupdate)`\. (.*?)\s*(?:Transforms:.*)?$"
    if not (isinstance(failure.error, ValueError) and (found := re.match(pattern, failure.text))):
        return None
    name = quoted(failure.subscript and failure.subscript.value, "ref")
    if found[1] == "dtype":
        fix = f"A store does not convert. Use value.astype({name}.dtype), or give the Ref another dtype in out_shape."
    elif "Value shape: ()" in found[2]:
        fix = f"A store does not broadcast. Use jnp.full_like({name}, value), or jnp.full for a part of the Ref."
    else:
        fix = (
            "A store does not broadcast. Use jnp.broadcast_to or .reshape, or change the Ref: it has the shape in its"
            " BlockSpec, and without one that of the whole array."
        )
    return Advice(f"Invalid {found[1]} for the Ref that this value is stored in.", found[2], fix, kind=SpecError)


def _store_to_value(failure: Failure) -> Advice | None:
    if not failure.text.startswith("JAX arrays are immutable"):
        return None
    target = failure.subscript
    name, index = quoted(target and target.value, "x"), _index(target)
    match target:
        case ast.Subscript(value=ast.Subscript(value=base) as read) if is_ref(failure.value(base)):
            ref = quoted(base, "ref")
            fix = f"Index the Ref once, or go through a view: {ref}.at[{_index(read)}][{index}] = value."
        case _:
            update = f"{name} = {name}.at[{index}].set(value)"
            fix = f"Write to a Ref, as in ref[{index}] = value, or make a new array: {update}."
    summary = f"{quoted(target and target.value, 'The target')} is an array, and cannot be assigned into."
    return Advice(summary, "Reading a Ref gives a copy, which cannot change. Only a Ref can.", fix)


def _index(node: ast.Subscript | None) -> str:
    return ast.unparse(ast.Subscript(ast.Name(""), node.slice))[1:-1] if node else "i"


def _update_through_at(failure: Failure) -> Advice | None:
    """`.at` of a Ref, used as that of an array."""
    cause = "On a Ref, .at[...] only selects a view. Assignment writes to it."
    match failure.node:
        case ast.Subscript(value=ast.Attribute(attr="at", value=base), ctx=ast.Store()) as view:
            if is_ref(failure.value(base)) and "does not support item assignment" in failure.text:
                name = quoted(base, "ref")
                return Advice(f"{name}.at cannot be assigned into.", cause, f"Write {name}[{_index(view)}] = value.")
        case ast.Attribute(attr=method, value=ast.Subscript(value=ast.Attribute(attr="at", value=base)) as view):
            if is_ref(failure.value(base)) and isinstance(failure.error, AttributeError) and method in _UPDATES:
                name = quoted(base, "ref")
                fix = f"Write {name}[{_index(view)}] {_UPDATES[method]} value."
                return Advice(f"A view of {name} has no method {method}.", cause, fix)
    return None


RULES = (_mismatch, _store_to_value, _update_through_at)
