"""Making, reading and writing Refs."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilax.errors import SpecError
from tilax.frontend.converter import EVERY_KIND, Converter, Equation, Item, rule
from tilax.frontend.indexed import Indexed
from tilax.frontend.semaphores import check_drained
from tilax.frontend.transforms import transformed, views_and_values
from tilax.frontend.values import Array, Bundle, parts
from tilax.frontend.views import Memory, View, space_of
from tilax.ir import Affine, Value, Window, dtypes, ops
from tilax.language.gpu.memory import REGS, TMEM, BarrierMemory
from tilax.language.gpu.views import Direct
from tilax.language.memory import holds_semaphores
from tilax.language.scoped import BarrierSpace, Global


def _view(cx: Converter, eq: Equation, ref: View, leaves: Sequence[Item]) -> View:
    """The view that one of JAX's own reads or writes selects."""
    transforms = eq.params["tree"].unflatten(leaves)
    if not cx.gpu.copy_starts and not any(isinstance(x, Direct) for x in transforms):
        _before_indexing(cx, ref, eq.inputs[0].memory_space)
    return transformed(cx, ref, transforms)


def _before_indexing(cx: Converter, ref: View, space: Hashable) -> None:
    """What the user's own indexing means in those of a GPU's spaces that are not plain memory."""
    if space is REGS:
        cx.emit(ops.Fence("wgmma_wait", 0))
    elif space == TMEM:
        cause, fix = "It is in TMEM.", "Use async_load_tmem or async_store_tmem, on a view made with .at."
        raise SpecError(f"{ref.name} cannot be indexed for a value.", cx.loc, cause=cause, fix=fix)
    elif isinstance(space, BarrierMemory):
        cause, fix = "It holds barriers, which are not arrays.", "Select one with .at[i], for barrier_wait."
        raise SpecError(f"{ref.name} cannot be indexed for a value.", cx.loc, cause=cause, fix=fix)


def _read(cx: Converter, view: View, mask: Value | None = None, volatile: bool = False) -> Array:
    return Bundle() if 0 in view.shape else view.read(cx, view.whole(mask), volatile)


def _exchange(cx: Converter, eq: Equation, view: View, value: Array, mask: Value | None = None) -> Array | None:
    if 0 in view.shape:
        return Bundle()
    with cx.updating():
        old = _read(cx, view, mask) if eq.is_used else None
    # JAX lets a Python number of the right kind through in its default type.
    view.write(cx, view.whole(mask), cx.convert(value, view.dtype) if isinstance(value, Value) else value)
    return old


@rule("get", kinds=EVERY_KIND, compact=True)
def _get(cx: Converter, eq: Equation, ref: View, *leaves: Item) -> Array:
    return _read(cx, _view(cx, eq, ref, leaves))


@rule("swap", kinds=EVERY_KIND, compact=True)
def _swap(cx: Converter, eq: Equation, ref: View, value: Array, *leaves: Item) -> Array | None:
    return _exchange(cx, eq, _view(cx, eq, ref, leaves), value)


@rule("tilax_load", kinds=EVERY_KIND, compact=True)
def _masked_load(cx: Converter, eq: Equation, *leaves: Item) -> Array:
    (view,), (mask, other) = views_and_values(cx, eq, leaves)
    value = _read(cx, view, mask, eq.params["volatile"])
    if mask is not None and other is None:
        shape = eq.output.shape
        return cx.undefined(value, Window(shape, ()), Window(shape, (), mask=mask), "masked", view.name)
    if mask is None or all(_is_zero(cx, part) for part in parts(other)):
        return value
    if isinstance(value, Bundle):
        return Bundle(tuple(cx.select(mask, x, y) for x, y in zip(value.parts, other.parts, strict=True)))
    return cx.select(mask, value, other)


def _is_zero(cx: Converter, value: Value) -> bool:
    op = cx.definitions.get(value)
    if isinstance(op, ops.Elementwise) and op.function == "convert":
        return _is_zero(cx, op.operands[0])
    return isinstance(op, ops.Constant) and op.value == 0 and math.copysign(1, op.value) > 0


@rule("tilax_swap", kinds=EVERY_KIND, compact=True)
def _masked_swap(cx: Converter, eq: Equation, *leaves: Item) -> Array | None:
    (view,), (mask, value) = views_and_values(cx, eq, leaves)
    return _exchange(cx, eq, view, value, mask)


@rule("addupdate", kinds=EVERY_KIND, compact=True)
def _addupdate(cx: Converter, eq: Equation, ref: View, value: Array, *leaves: Item) -> None:
    view = _view(cx, eq, ref, leaves)
    if 0 not in view.shape:
        add_into(cx, view, view.whole(), cx.convert(value, view.dtype) if isinstance(value, Value) else value)


def add_into(cx: Converter, view: View, window: Window, value: Array) -> None:
    """Repeated indices all count."""
    kind: ops.AtomicKind = "or" if view.dtype == dtypes.BOOL else "add"
    if any(isinstance(step, Indexed) and step.may_repeat for step in view.chain()):
        buffer, window = view.locate(cx, window)
        for n, part in enumerate(parts(value)):
            place = window if isinstance(value, Value) else replace(window, index=(*window.index, Affine.of(n)))
            cx.emit(ops.Atomic(None, kind, buffer, place, cx.convert(part, buffer.dtype)))
    else:
        with cx.updating():
            old = view.read(cx, window)
        totals = [cx.apply(kind, x, y) for x, y in zip(parts(old), parts(value), strict=True)]
        view.write(cx, window, totals[0] if isinstance(value, Value) else Bundle(tuple(totals)))


@rule("tilax_atomic", kinds=("plain", "empty"), compact=True)
def _atomic(cx: Converter, eq: Equation, *leaves: Item) -> Array | None:
    (view,), (mask, (value, expected)) = views_and_values(cx, eq, leaves)
    if 0 in view.shape:
        return Bundle()
    if dtypes.bits(view.dtype) < 8:
        raise cx.unsupported(f"An atomic update of {view.dtype}", "Give the Ref a type of 8 bits or more.")
    buffer, window = view.locate(cx, view.whole(mask))
    if not buffer.size:
        return cx.constant(0, view.dtype)
    old = Value(window.shape, buffer.dtype) if eq.is_used else None
    cx.emit(ops.Atomic(old, eq.params["kind"], buffer, window, value, expected))
    return old


@rule("new_ref empty_ref", kinds=EVERY_KIND, compact=True)
def _new_ref(cx: Converter, eq: Equation, value: Array | None = None) -> View:
    space = eq.output.memory_space
    if isinstance(space, BarrierSpace):
        name = "the barrier semaphore" + ("" if space.tag is None else f" {space.tag!r}")
        return Memory(name, (), dtypes.INT32, cx.lasting_scalar(name, dtypes.INT32, "semaphore"))
    name = "a local semaphore" if holds_semaphores(space) else "a local Ref"
    kind = space_of(space) if value is None else "temporary"
    ref = Memory.allocate(cx, name, eq.output.shape, eq.output.dtype, kind, zeroed=value is None)
    if isinstance(space, Global) and ref.buffer.size:
        cx.ops.pop()
        cx.globals.append(ops.Allocate(ref.buffer, loc=cx.loc))
    if value is not None and ref.buffer.size:
        ref.write(cx, ref.whole(), value)
    return ref


@rule("freeze", kinds=EVERY_KIND)
def _freeze(cx: Converter, eq: Equation, ref: View) -> Array:
    return _read(cx, ref)


@rule("tilax_end_scope", kinds=EVERY_KIND)
def _end_scope(cx: Converter, eq: Equation, semaphore: Memory) -> None:
    if not cx.talks:  # A team checks once all its members have finished.
        check_drained(cx, semaphore, cx.ops)
