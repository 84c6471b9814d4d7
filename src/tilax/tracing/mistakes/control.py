"""Mistakes in the functions under `when`, `loop` and JAX's own branches and loops."""

import ast
import re
from collections.abc import Iterator

from jax import lax

from tilax.language import control
from tilax.tracing.mistakes.advice import Advice
from tilax.tracing.mistakes.failure import Failure
from tilax.tracing.mistakes.source import last_name

SCOPE_CAUSE = "The body of a branch or a loop is a function, and what it computes exists only inside it."
BRANCH_FIX = (
    "Compute it outside with jnp.where(condition, new, old), return it from lax.cond, or keep it in a Ref: make"
    " ref = jax.new_ref(value) before the branch, and assign ref[...] in it."
)
LOOP_FIX = (
    "Carry it: under @pl.loop(start, stop, init_carry=value), the function takes (i, value) and returns the next value,"
    " and its name holds the last. Or keep it in a Ref from jax.new_ref(value)."
)
_FIXES = {"when": BRANCH_FIX, "loop": LOOP_FIX}
_FORMS = {
    "when": "Write @pl.when(condition) above a function with no parameters. It runs on the spot.",
    "loop": "Write @pl.loop(start, stop) above a function of the index, as in def _(i). It runs on the spot.",
}


def _decorator_of(failure: Failure, node: ast.AST) -> str:
    """The name of the decorator, if `node` is a function under `when` or `loop`."""
    decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else []
    return next(filter(None, (_control_name(failure, decorator) for decorator in decorators)), "")


def _control_name(failure: Failure, node: ast.AST | None) -> str:
    function = failure.value(node.func) if isinstance(node, ast.Call) else None
    return "when" if function is control.when else "loop" if function is control.loop else ""


def _bodies(failure: Failure) -> Iterator[tuple[ast.FunctionDef, str]]:
    """The functions under `when` or `loop` within the one that failed."""
    own = next((node for node in failure.path if isinstance(node, ast.FunctionDef)), None)
    for node in ast.walk(own) if own else ():
        if node is not own and isinstance(node, ast.FunctionDef) and (kind := _decorator_of(failure, node)):
            yield node, kind


def _assigns(function: ast.AST, name: str) -> bool:
    return any(isinstance(x, ast.Name) and x.id == name and isinstance(x.ctx, ast.Store) for x in ast.walk(function))


def _assigned_in_body(failure: Failure) -> Advice | None:
    """`total += x` in a body, or the use after it of a name that it assigns."""
    if not (isinstance(failure.error, NameError) and isinstance(failure.node, ast.Name)):
        return None
    name = failure.node.id
    if isinstance(failure.error, UnboundLocalError):
        own = next((node for node in failure.path if isinstance(node, ast.FunctionDef)), None)
        is_outer = any(name in frame.f_locals for frame in failure.above if frame.f_globals is failure.frame.f_globals)
        if own and is_outer and (kind := _decorator_of(failure, own)):
            summary = f"The function under pl.{kind} cannot update {name}, which is outside it."
            return Advice(summary, f"{SCOPE_CAUSE} `nonlocal` does not help.", _FIXES[kind])
        return None
    for body, kind in _bodies(failure):
        if _assigns(body, name):
            return Advice(f"{name} is assigned under pl.{kind}, and used outside it.", SCOPE_CAUSE, _FIXES[kind])
    return None


def _used_as_statement(failure: Failure) -> Advice | None:
    """`with pl.when(c):`, `for i in pl.loop(0, n):`, or a call of the function that has already run."""
    if not isinstance(failure.error, TypeError) or failure.below:
        return None
    if failure.text == "'NoneType' object is not callable":
        for body, kind in _bodies(failure):
            if body.name == last_name(failure.call):
                cause = f"pl.{kind} runs the function where it is defined, and binds its name to None."
                return Advice(f"{body.name} is called after pl.{kind} has run it.", cause, "Remove the call.")
    if re.search("context manager|not iterable", failure.text):
        candidates = (
            [x.context_expr for x in failure.node.items] if isinstance(failure.node, ast.With) else failure.operands
        )
        for node in candidates:
            if kind := _control_name(failure, node):
                return Advice(f"pl.{kind} is used as a statement.", "It is a decorator.", _FORMS[kind])
    return None


def _body_parameters(failure: Failure) -> Advice | None:
    """The error is raised as `when` or `loop` calls the body, so the body has no frame."""
    is_of_call = isinstance(failure.error, TypeError) and re.search(r"\(\) (takes|missing) .*positional", failure.text)
    if not (is_of_call and failure.below and failure.below[-1].f_globals is vars(control)):
        return None
    if failure.below[-1].f_code.co_qualname.startswith("when."):
        fix = "Give it no parameters. It can use the Refs and values around it."
        return Advice("The function under pl.when has the wrong parameters.", "It is called with none.", fix)
    cause = "It is called with the index, and then the carry if there is an init_carry."
    fix = "Write def _(i), or with init_carry, def _(i, carry)."
    return Advice("The function under pl.loop has the wrong parameters.", cause, fix)


def _details(failure: Failure) -> str:
    """JAX's account of how two types differ, without its heading and its advice."""
    paragraphs = [" ".join(text.split()) for text in str(failure.error).split("\n\n")[1:]]
    return " ".join(text for text in paragraphs if not text.startswith("Revise")) or failure.text


def _carry_changes(failure: Failure) -> Advice | None:
    found = re.search(r"carry input and carry output must have (equal types|the same pytree)", failure.text)
    if not (isinstance(failure.error, TypeError) and found):
        return None
    # JAX counts the index of `fori_loop` as a part of the carry.
    cause = re.sub(r"(component )?loop_carry\[[12]\](\S*) ", r"\2 ", _details(failure)).replace("  ", " ")
    if found[1] == "equal types":
        fix = (
            "Start with the shape and dtype that the body returns, as in jnp.zeros(shape, dtype) in place of 0, or"
            " convert the result with .astype."
        )
        return Advice("The carry of a loop changes its shape or dtype.", cause, fix)
    fix = "Return the next carry from the body, with as many parts as the first."
    return Advice("The body of a loop does not return its carry.", cause, fix)


def _branches_differ(failure: Failure) -> Advice | None:
    if not (isinstance(failure.error, TypeError) and re.match(r"(cond|switch) branch\w* .*must have", failure.text)):
        return None
    fix = "Return the same shapes and dtypes from each, as in jnp.zeros_like(x) in place of 0."
    return Advice("The branches return different types.", _details(failure), fix)


def _array_as_bound(failure: Failure) -> Advice | None:
    is_counted = failure.callee is lax.fori_loop or any(frame.f_globals is vars(control) for frame in failure.below)
    if not (is_counted and failure.text.startswith("cond_fun must return a boolean scalar")):
        return None
    fix = "Read one element, as in n_ref[0]. n_ref[...] keeps the axes of the Ref."
    return Advice("A bound of a loop is an array.", "It must be a scalar, with no axes.", fix)


def _unrolls_traced_count(failure: Failure) -> Advice | None:
    if not failure.text.startswith("Can only use `unroll` in `fori_loop`"):
        return None
    fix = "Leave out unroll, or loop to a Python int and skip the extra steps with pl.when."
    return Advice("A loop with a traced bound cannot be unrolled.", "Its number of steps is not yet known.", fix)


RULES = (
    _assigned_in_body,
    _used_as_statement,
    _body_parameters,
    _carry_changes,
    _branches_differ,
    _array_as_bound,
    _unrolls_traced_count,
)
