"""Making, reading and writing Refs."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from tilax.frontend.converter import Converter, Equation, Item, rule
from tilax.frontend.values import Array, Bundle, Kind
from tilax.frontend.views import Indexed, Memory, View, transformed
from tilax.ir import Value, dtypes, ops

_KINDS: tuple[Kind, ...] = ("plain", "empty")


def _unflatten(eq: Equation, leaves: Sequence[Item]) -> Any:
    return jax.tree.unflatten(eq.params["tree"], leaves)


def _read(cx: Converter, view: View, mask: Value | None = None, volatile: bool = False) -> Array:
    return Bundle() if 0 in view.shape else view.read(cx, view.whole(mask), volatile)


def _exchange(cx: Converter, eq: Equation, view: View, value: Array, mask: Value | None = None) -> Array | None:
    if isinstance(value, Bundle):
        return value
    old = _read(cx, view, mask) if eq.is_used else None
    # JAX lets a Python number of the right kind through in its default type.
    view.write(cx, view.whole(mask), cx.convert(value, view.dtype))
    return old


@rule("get", kinds=_KINDS, compact=True)
def _get(cx: Converter, eq: Equation, ref: View, *leaves: Item) -> Array:
    return _read(cx, transformed(cx, ref, _unflatten(eq, leaves)))


@rule("swap", kinds=_KINDS, compact=True)
def _swap(cx: Converter, eq: Equation, ref: View, value: Array, *leaves: Item) -> Array | None:
    return _exchange(cx, eq, transformed(cx, ref, _unflatten(eq, leaves)), value)


@rule("tilax_load", kinds=_KINDS, compact=True)
def _masked_load(cx: Converter, eq: Equation, ref: View, *leaves: Item) -> Array:
    transforms, mask, other = _unflatten(eq, leaves)
    value = _read(cx, transformed(cx, ref, transforms), mask, eq.params["volatile"])
    if isinstance(value, Bundle) or mask is None or other is None or _is_zero(cx, other):
        return value
    return cx.select(mask, value, other)


def _is_zero(cx: Converter, value: Value) -> bool:
    op = cx.definitions.get(value)
    if isinstance(op, ops.Elementwise) and op.function == "convert":
        return _is_zero(cx, op.operands[0])
    return isinstance(op, ops.Constant) and op.value == 0 and math.copysign(1, op.value) > 0


@rule("tilax_swap", kinds=_KINDS, compact=True)
def _masked_swap(cx: Converter, eq: Equation, ref: View, *leaves: Item) -> Array | None:
    transforms, mask, value = _unflatten(eq, leaves)
    return _exchange(cx, eq, transformed(cx, ref, transforms), value, mask)


@rule("addupdate", kinds=_KINDS, compact=True)
def _addupdate(cx: Converter, eq: Equation, ref: View, value: Array, *leaves: Item) -> tuple[()]:
    view = transformed(cx, ref, _unflatten(eq, leaves))
    if isinstance(value, Bundle):
        return ()
    value = cx.convert(value, view.dtype)
    if any(isinstance(step, Indexed) and step.may_repeat for step in view.chain()):
        buffer, window = view.locate(cx, view.whole())
        cx.emit(
            ops.Atomic(
                None, "or" if view.dtype == dtypes.BOOL else "add", buffer, window, cx.convert(value, buffer.dtype)
            )
        )
    else:
        total = cx.apply("or" if view.dtype == dtypes.BOOL else "add", view.read(cx, view.whole()), value)
        view.write(cx, view.whole(), total)
    return ()


@rule("new_ref empty_ref", kinds=_KINDS, compact=True)
def _new_ref(cx: Converter, eq: Equation, value: Array | None = None) -> View:
    ref = Memory.allocate(cx, "a local Ref", eq.output.shape, eq.output.dtype, zeroed=value is None)
    if isinstance(value, Value):
        ref.write(cx, ref.whole(), value)
    return ref


@rule("freeze", kinds=_KINDS)
def _freeze(cx: Converter, eq: Equation, ref: View) -> Array:
    return _read(cx, ref)


@rule("free_ref", kinds=_KINDS)
def _free_ref(cx: Converter, eq: Equation, ref: View) -> tuple[()]:
    return ()
