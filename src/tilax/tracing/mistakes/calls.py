"""A function of Tilax called as in another language, or as in another dialect."""

import ast
import inspect
import re
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from tilax.language.grid import num_programs, program_id
from tilax.tracing.mistakes.advice import Advice
from tilax.tracing.mistakes.failure import Failure
from tilax.tracing.mistakes.source import quoted


def _is_ours(name: Any) -> bool:
    return isinstance(name, str) and name.partition(".")[0] == "tilax"


def _wrong_arguments(failure: Failure) -> Advice | None:
    callee = failure.callee
    if not (isinstance(failure.error, TypeError) and not failure.below and inspect.isfunction(callee)):
        return None
    prefix = f"{callee.__qualname__}() "
    if not (_is_ours(callee.__module__) and failure.text.startswith(prefix)):
        return None
    signature = inspect.signature(callee)
    plain = inspect.Signature([x.replace(annotation=x.empty) for x in signature.parameters.values()])
    purpose = " ".join((inspect.getdoc(callee) or "").partition("\n\n")[0].split())
    return Advice(
        f"{failure.callee_name} is called with the wrong arguments.",
        f"{failure.callee_name}() {failure.text.removeprefix(prefix)}.",
        f"Call it as {failure.callee_name}{plain}. {purpose}".strip(),
    )


def _uncalled_function(failure: Failure) -> Advice | None:
    """`pl.program_id * 4` or `pl.program_id.x`, as `blockIdx` would be used."""
    if not re.search("'function'", failure.text) or not isinstance(failure.error, TypeError | AttributeError):
        return None
    indexed = [failure.subscript.value] if failure.subscript else []
    for node in (*failure.operands, *indexed):
        if (function := failure.value(node)) is program_id or function is num_programs:
            name = quoted(node, function.__name__)
            return Advice(
                f"{name} is used without being called.", "It is a function of an axis of the grid.", f"Write {name}(0)."
            )
    return None


def _name_from_numpy(failure: Failure) -> Advice | None:
    """`pl.arange`, as Triton has `tl.arange`."""
    if not (isinstance(failure.error, AttributeError) and isinstance(failure.node, ast.Attribute)):
        return None
    module, name = failure.value(failure.node.value), failure.node.attr
    is_missing = isinstance(module, ModuleType) and failure.text.endswith(f"has no attribute {name!r}")
    if not (is_missing and _is_ours(module.__name__) and name in vars(jnp)):
        return None
    cause = "Between a read and a write, a kernel computes with ordinary JAX."
    return Advice(f"There is no {quoted(failure.node, name)}.", cause, f"Use jnp.{name}.")


RULES = (_wrong_arguments, _uncalled_function, _name_from_numpy)
