"""An index that a Ref or a value cannot take."""

import ast
import inspect
from typing import Any

import jax
import numpy as np

from tilax.errors import BoundsError
from tilax.language.access import Slice, load
from tilax.tracing.mistakes.advice import Advice
from tilax.tracing.mistakes.failure import Failure, is_traced
from tilax.tracing.mistakes.source import is_ref, quoted
from tilax.tracing.program import ZERO_READS_FIX

_MASK_FIX = "Keep every lane, and mask the rest: jnp.where(jnp.arange(size) < n, x, 0), or mask= in a load or store."


def _indexed_name(failure: Failure, default: str) -> str:
    """`x_ref`, if `x_ref[i]` or `x_ref.at[i]` failed."""
    base = failure.subscript and failure.subscript.value
    return quoted(base.value if isinstance(base, ast.Attribute) and base.attr == "at" else base, default)


def _traced_slice(failure: Failure) -> Advice | None:
    is_refused = failure.conversion is not None or (isinstance(failure.error, IndexError) and "static" in failure.text)
    slices = [x for x in failure.passed() if isinstance(x, slice) and any(map(is_traced, (x.start, x.stop, x.step)))]
    if not (is_refused and slices):
        return None
    name = _indexed_name(failure, "x")
    summary = f"A slice of {_indexed_name(failure, 'an array')} has a traced bound."
    cause = (
        "The length of a Python slice follows from its bounds, and every shape must be known when a kernel compiles."
    )
    if is_traced(slices[0].step):
        fix = f"Index with an array: {name}[start + step * jnp.arange(size)]. In pl.ds, only the start may be traced."
        return Advice(summary, cause, fix)
    if not is_traced(slices[0].start):
        return Advice(summary, cause, f"Slice a fixed size, as in pl.ds(start, size). {_MASK_FIX}")
    fix = f"Write {_as_ds(failure)} in place of the slice. Its start may be traced, and its size is a Python int."
    if isinstance(failure.error, IndexError):  # A Ref fails in another way.
        fix += " On a value, lax.dynamic_slice and lax.dynamic_update_slice do the same."
    return Advice(summary, cause, fix)


def _as_ds(failure: Failure) -> str:
    """`pl.ds(i, 4)`, if the only slice with a start is `i : i + 4`, and likewise for `i * 4 : (i + 1) * 4`."""
    index = ast.walk(failure.subscript.slice) if failure.subscript else ()
    match [node for node in index if isinstance(node, ast.Slice) and node.lower]:
        case [ast.Slice(lower=ast.expr() as lower, upper=upper, step=None)]:
            size = _length(lower, upper)
            known = "size" if is_traced(failure.value(size)) else quoted(size, "size")
            return f"pl.ds({quoted(lower, 'start')}, {known})"
    return "pl.ds(start, size)"


def _length(lower: ast.expr, upper: ast.expr | None) -> ast.expr | None:
    match lower, upper:
        case _, ast.BinOp(op=ast.Add(), left=start, right=size) if ast.dump(start) == ast.dump(lower):
            return size
        case ast.BinOp(op=ast.Mult(), left=a, right=b), ast.BinOp(op=ast.Mult(), left=c, right=d):
            factors = {ast.unparse(c), ast.unparse(d)}
            for count, size in ((a, b), (b, a)):
                if factors == {f"{ast.unparse(count)} + 1", ast.unparse(size)}:
                    return size
    return None


def _traced_size(failure: Failure) -> Advice | None:
    if failure.text == "Non-static stride in `dslice`":
        fix = "Index with an array: ref[start + stride * jnp.arange(size)]."
        return Advice("The stride of pl.ds is traced.", "Only its start may be.", fix)
    is_refused = isinstance(failure.error, AssertionError) or failure.text.startswith("Shapes must be")
    if is_refused and any(isinstance(x, Slice) and is_traced(x.size) for x in failure.passed()):
        return Advice(
            "The size of pl.ds is traced, in a read or a write.",
            "pl.ds(start, size) takes a size, not an end, and only a copy can have a size that is traced.",
            f"Give it a Python int. If the length varies, take the largest. {_MASK_FIX}",
        )
    return None


def _is_mask(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and not is_ref(x) and x.dtype == np.bool_ and x.ndim > 0


def _boolean_index(failure: Failure) -> Advice | None:
    is_refused = isinstance(failure.error, jax.errors.NonConcreteBooleanIndexError)
    if (
        not is_refused
        and failure.subscript
        and failure.text.startswith(("Invalid shape for `swap`", "Cannot broadcast"))
    ):
        is_refused = any(map(_is_mask, _index_of(failure)))
    if not is_refused:
        return None
    name = _indexed_name(failure, "x")
    is_store = failure.subscript is not None and isinstance(failure.subscript.ctx, ast.Store)
    kept = f"{name}[...] = jnp.where(mask, value, {name}[...])" if is_store else f"jnp.where(mask, {name}, 0)"
    return Advice(
        f"A boolean mask is used as an index of {_indexed_name(failure, 'an array')}.",
        "How many elements it selects depends on the data, and every shape must be known when a kernel compiles.",
        f"Keep the shape, and choose in each lane: {kept}.",
    )


def _index_of(failure: Failure) -> tuple[Any, ...]:
    """The items between the brackets, which are the second argument of the method that Python called."""
    if not (failure.subscript and failure.below):
        return ()
    names, rest, _, held = inspect.getargvalues(failure.below[0])
    arguments = [*map(held.get, names), *held.get(rest or "", ())]
    index = arguments[1] if len(arguments) > 1 else ()
    return index if isinstance(index, tuple) else (index,)


def _only_for_values(failure: Failure) -> Advice | None:
    """What NumPy's indexing has, and that of a Ref lacks."""
    name, index = _indexed_name(failure, "ref"), _index_of(failure)
    subject = _indexed_name(failure, "A Ref")
    if failure.text.startswith("slice must have a step >= 1"):
        cause = "A Ref takes only positive steps."
        return Advice(f"{subject} is sliced backwards.", cause, f"Read it, and reverse the value: {name}[...][::-1].")
    if failure.text.startswith("`indices` must not be longer than `shape`"):
        if any(item is None for item in index):
            cause = "A Ref cannot gain an axis as it is indexed."
            fix = f"Read it, and add the axis to the value: {name}[...][:, None]."
            return Advice(f"{subject} is indexed with None.", cause, fix)
        return Advice(
            f"{subject} is given more indices than it has axes.",
            f"Its shape is {failure.text.rpartition('shape=')[2]}.",
            "Give one index for each axis of the block. An axis whose size in the BlockSpec is None is not in the Ref.",
        )
    is_on_ref = failure.subscript is not None and is_ref(failure.value(failure.subscript.value))
    if is_on_ref and any(isinstance(item, list) for item in index):
        cause = "A Ref takes ints, slices, pl.ds and integer arrays."
        return Advice(f"{subject} is indexed with a list.", cause, f"Make it an array: {name}[jnp.array([0, 2])].")
    return None


def _float_index(failure: Failure) -> Advice | None:
    if not failure.text.startswith("Indexer must have integer or boolean type"):
        return None
    summary = f"An index of {_indexed_name(failure, 'an array')} is not an integer."
    return Advice(summary, f"{failure.text}.", "Divide with //, or convert with .astype(jnp.int32).")


def _out_of_bounds(failure: Failure) -> Advice | None:
    if not (isinstance(failure.error, ValueError) and failure.text.startswith("Out of bound")):
        return None
    fix = "Keep a static slice inside the Ref. To mask an overhang, index with jnp.arange."
    readers = [inspect.unwrap(jax.ref.get).__code__, load.__code__]  # A view alone may yet be written.
    if any(frame.f_code in readers for frame in failure.below):
        fix += ZERO_READS_FIX
    return Advice("A slice of a Ref is out of bounds.", failure.text, fix, kind=BoundsError)


RULES = (_traced_slice, _traced_size, _boolean_index, _only_for_values, _float_index, _out_of_bounds)
