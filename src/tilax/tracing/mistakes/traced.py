"""A traced value where Python, NumPy or a shape needs its contents."""

import ast
import math
import re

import jax
import numpy as np
from jax import lax

from tilax.tracing.mistakes.advice import Advice
from tilax.tracing.mistakes.failure import Failure, is_traced
from tilax.tracing.mistakes.source import is_ref, last_name, quoted

_CAUSE = (
    "Python runs once, as the kernel is traced. What comes from program_id, a grid or loop index, or a Ref has no value"
    " until later."
)
_LOGIC_FIX = "Combine conditions with &, | and ~, and put each comparison in brackets: (i > 0) & (i < n)."
_NUMBER_FIX = "Use a Python int: a constant, ref.shape, or a parameter that is bound with functools.partial."
_PRINT_FIX = 'To see it, write pl.debug_print("x is {}", x).'

_BUILTINS = {
    "min": "Use jnp.minimum(a, b), or jnp.min(x) for an array.",
    "max": "Use jnp.maximum(a, b), or jnp.max(x) for an array.",
    "any": "Use jnp.any(x), or | between conditions.",
    "all": "Use jnp.all(x), or & between conditions.",
    "sorted": "Use jnp.sort(x).",
    "bool": "Use x != 0. To branch on it, use @pl.when(x != 0) or jnp.where.",
    "int": "Leave it as it is, since indices and pl.ds take traced integers, or convert with .astype(jnp.int32).",
    "float": "Leave it as it is, or convert with .astype(jnp.float32).",
    "complex": "Use lax.complex(real, imag).",
    "item": f"Leave it as it is: a traced scalar works in arithmetic, and as an index. {_PRINT_FIX}",
    "tolist": f"Index the array for its elements, as in x[0]. {_PRINT_FIX}",
}


def _truth_test(failure: Failure) -> Advice | None:
    if not (failure.converts_directly and failure.conversion and failure.conversion.f_code.co_name == "__bool__"):
        return None
    if "CALL" in failure.operation:
        return None
    owner, test = _tested(failure.path)
    has_logic = test is not None and _has_logic(test)
    condition = "condition" if has_logic else quoted(test, "condition")
    choose = f"jnp.where({condition}, a, b)"
    match owner:
        case ast.While():
            keyword = "`while`"
            fix = "Use lax.while_loop(condition, body, carry), or @pl.loop(start, stop) if the count is known first."
        case ast.Assert():
            keyword = "`assert`"
            fix = f'Use pl.debug_check({condition}, "message"), which runs under pl.enable_debug_checks(True).'
        case _ if failure.converted.size > 1:
            keyword = "`if`" if owner else "condition"
            fix = f"Choose in each lane with {choose}. To branch once, reduce it: @pl.when(jnp.any({condition}))."
        case ast.IfExp():
            keyword, fix = "`if`", f"Choose with {choose}. To run statements, put them under @pl.when({condition})."
        case _:
            keyword = "`if`" if owner else "condition"
            fix = (
                f"Put the branch in a function under @pl.when({condition}), and any `else` under the opposite"
                f" condition. To choose between values, use {choose} or lax.cond."
            )
    if has_logic:
        fix = f"{_LOGIC_FIX} {fix}"
    if has_logic and owner is None:
        return Advice("Python's `and`, `or`, `not` and `in` cannot test a traced value.", _CAUSE, fix)
    return Advice(f"A Python {keyword} cannot test {_traced_name(test)}.", _CAUSE, fix)


def _traced_name(node: ast.AST | None) -> str:
    return f"`{text}`, which is traced" if (text := quoted(node, "")) else "a traced value"


def _tested(path: tuple[ast.AST, ...]) -> tuple[ast.AST | None, ast.AST | None]:
    """The statement or expression that branches, if any, and its whole condition.

    The span of a jump is that of the statement in Python 3.11, and of a part of the condition from 3.12.
    """
    test = None
    for node in path:
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert) and test in (None, node.test):
            return node, node.test
        if test is not None and not isinstance(node, ast.BoolOp) and not _is_not(node):
            break
        test = node
    return None, test


def _is_not(node: ast.AST) -> bool:
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def _has_logic(test: ast.AST) -> bool:
    """Whether Python must take a truth value to work out the condition itself."""
    if isinstance(test, ast.Compare):
        is_membership = isinstance(test.ops[0], ast.In | ast.NotIn)
        return len(test.ops) > 1 or is_membership or isinstance(test.left, ast.Tuple | ast.List)
    return isinstance(test, ast.BoolOp) or _is_not(test)


def _python_index(failure: Failure) -> Advice | None:
    is_key = re.search(r"unhashable type: '\w*Tracer'", failure.text) is not None and not failure.below
    is_indexing = failure.subscript is not None or failure.operation.endswith(("_SUBSCR", "_SLICE"))
    if not (is_indexing and (failure.converts_directly or is_key)):
        return None
    base = failure.subscript and failure.subscript.value
    name, container = quoted(base, "items"), failure.value(base)
    held = container if isinstance(container, list | tuple) else [failure.value(x) for x in getattr(base, "elts", ())]
    if any(map(is_ref, held)):
        fix = f"Choose among Refs with pl.select_ref(i, *{name})."
    elif is_key or any(map(callable, held)):
        fix = "Choose among functions with lax.switch(i, branches), or among values with jnp.asarray(values)[i]."
    else:
        index = (
            "pl.ds(start, size)" if any(isinstance(x, ast.Slice) for x in ast.walk(failure.node or ast.Pass())) else "i"
        )
        fix = f"Make it a JAX array first: jnp.asarray({name})[{index}]."
    kind = (
        "NumPy array" if failure.conversion and failure.conversion.f_code.co_name == "__array__" else "Python container"
    )
    return Advice(f"A {kind} cannot be indexed by a traced value.", _CAUSE, fix)


def _range(failure: Failure) -> Advice | None:
    is_range = failure.callee is range
    if not (failure.converts_directly and failure.call and is_range):
        return None
    bounds = [quoted(node, "n") for node in failure.call.args]
    arguments = ["0", *bounds] if len(bounds) == 1 else [*bounds[:2], *(f"step={step}" for step in bounds[2:])]
    fix = (
        f"Put the body in a function of the index, under @pl.loop({', '.join(arguments)}). To carry a value from step"
        " to step, give it init_carry, or use lax.fori_loop."
    )
    return Advice("Python's `range` cannot take a traced bound.", _CAUSE, fix)


def _python_function(failure: Failure) -> Advice | None:
    if "unsupported format string passed to" in failure.text and "Tracer." in failure.text:
        return Advice("A traced value cannot be formatted.", _CAUSE, _PRINT_FIX)
    callee, name = failure.callee, last_name(failure.call)
    own_name = getattr(callee, "__name__", "")
    is_numpy = callee is not None and vars(np).get(own_name) is callee
    # NumPy hides some errors of a conversion under its own.
    is_method = name in ("item", "tolist") and isinstance(failure.error, jax.errors.ConcretizationTypeError)
    if not (failure.converts_directly or is_method or (is_numpy and "Tracer" in failure.text)):
        return None
    summary = f"`{failure.callee_name}` cannot take a traced value."
    if is_numpy or (callee is not None and vars(math).get(own_name) is callee):
        fix = f"Use jnp.{own_name}." if hasattr(jax.numpy, own_name) else "Use a function of jax.numpy or jax.lax."
        if failure.conversion is None or failure.conversion.f_code.co_name == "__index__" or own_name == "arange":
            fix += " Sizes must still be Python ints."
        return Advice(summary, _CAUSE, fix)
    if name in _BUILTINS:
        return Advice(summary, _CAUSE, _BUILTINS[name])
    assert failure.conversion is not None
    fixes = {
        "__bool__": "Branch with @pl.when(condition), and choose with jnp.where, jnp.minimum or jnp.maximum.",
        "__index__": f"In place of `range`, use @pl.loop(start, stop). For a size: {_NUMBER_FIX}",
        "__array__": "Use the function of jax.numpy in place of NumPy's.",
    }
    fix = fixes.get(failure.conversion.f_code.co_name, "Keep it an array: use jax.numpy, and convert with .astype.")
    return Advice("Python or NumPy needs the contents of a traced value.", _CAUSE, fix)


def _static_argument(failure: Failure) -> Advice | None:
    """A function of JAX needs a size, an axis or the like."""
    is_shape = failure.text.startswith("Shapes must be 1D sequences") and "Tracer" in failure.text
    kinds = jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError
    whole = str(failure.error)
    is_parameter = "parameters to jaxpr equations must have __hash__" in whole and "Tracer" in whole
    if not (is_shape or is_parameter or isinstance(failure.error, kinds)):
        return None
    if "jnp.arange argument" in whole:
        summary = "A bound of jnp.arange is traced."
        fix = "Write start + jnp.arange(size), with a Python int for the size. If the length varies, mask the rest."
    elif "size argument of" in whole:
        summary = f"The result of `{failure.callee_name}` has a size that depends on the data."
        fix = "Pass size=, or keep the shape and choose in each lane with jnp.where(condition, a, b)."
    elif failure.callee in (lax.slice, lax.slice_in_dim):
        summary = f"A bound of `{failure.callee_name}` is traced."
        fix = "Use lax.dynamic_slice, or index with pl.ds(start, size). The size is a Python int."
    elif is_shape:
        summary = f"`{failure.callee_name}` is given a shape that is traced."
        fix = f"{_NUMBER_FIX} If the length varies, take the largest, and mask with jnp.arange(size) < n."
    else:
        summary, fix = f"`{failure.callee_name}` needs a Python value, and is given a traced one.", _NUMBER_FIX
    names = [quoted(node, "") for node in failure.operands if is_traced(x := failure.value(node)) and not x.ndim]
    known = f" Here that is {names[0]}." if len(names) == 1 and names[0] else ""
    cause = "Sizes, axes and options are fixed when a kernel compiles, before a traced value is known."
    return Advice(summary, cause + known, fix)


RULES = (_truth_test, _python_index, _range, _python_function, _static_argument)
