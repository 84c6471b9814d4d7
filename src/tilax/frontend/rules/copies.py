"""Copies and semaphores."""

import math
from collections.abc import Sequence

from tilax.frontend.converter import EVERY_KIND, Converter, Equation, Item, rule
from tilax.frontend.peers import on_peer
from tilax.frontend.rules.refs import add_into
from tilax.frontend.transforms import views_and_values
from tilax.frontend.views import View, storage_type
from tilax.ir import Affine, Value, Window, dtypes, lanes, ops

_CHUNK_SIZE = 4096  # Elements. A copy whose size is traced moves chunks of about this many, as far as it needs.


@rule("tilax_copy", kinds=EVERY_KIND, compact=True)
def _copy(cx: Converter, eq: Equation, *leaves: Item) -> None:
    (source, destination), (_, peer) = views_and_values(cx, eq, leaves)
    destination = on_peer(cx, destination, peer)
    sizes = _common_sizes(cx, source, destination)

    def move() -> None:
        if not any(size.is_constant and size.constant <= 0 for size in sizes):
            _move(cx, source, destination, sizes, eq.params["add"])

    cx.copy("async" if eq.params["signals"] else "sync", move)


def _move(cx: Converter, source: View, destination: View, sizes: Sequence[Affine], add: bool) -> None:
    chunk = [size.constant if size.is_constant else 1 for size in sizes]
    traced = [axis for axis, size in enumerate(sizes) if not size.is_constant]
    for axis in reversed(traced):
        chunk[axis] = max(1, min(source.shape[axis], destination.shape[axis], _CHUNK_SIZE // math.prod(chunk)))
    shape = tuple(chunk)

    def move(counters: dict[int, Value]) -> None:
        if len(counters) < len(traced):
            axis = traced[len(counters)]
            trips = cx.apply("div", cx.index(sizes[axis] + shape[axis] - 1), shape[axis])
            cx.loop(0, trips, lambda counter: move({**counters, axis: counter}))
            return
        index = tuple(x + Affine.of(counters.get(axis, 0)) * shape[axis] for axis, x in enumerate(lanes(shape)))
        window = Window(shape, index, tuple(sizes[axis] - 1 - index[axis] for axis in traced if shape[axis] > 1))
        if add:
            add_into(cx, destination, window, source.read(cx, window))
        else:
            destination.write(cx, window, source.read(cx, window))

    move({})


def _common_sizes(cx: Converter, source: View, destination: View) -> list[Affine]:
    """The size of a copy along each axis, asserted to be the same on both sides and not negative."""
    sizes = []
    for axis, (read, written) in enumerate(zip(source.sizes(cx), destination.sizes(cx), strict=True)):
        guards = tuple(g for g in (read, read - written, written - read) if g.values or g.constant < 0)
        if guards:
            cx.require(
                cx.all_hold(*guards),
                f"The copy from {source.name} to {destination.name} has a bad size.",
                (f"Along axis {axis} it reads ", cx.index(read), " elements and writes ", cx.index(written), "."),
                "Give both sides the same size, and keep it from going negative.",
            )
        sizes.append(read if read == written else Affine.of(cx.apply("min", cx.index(read), cx.index(written))))
    return sizes


def _bytes(cx: Converter, view: View) -> Value:
    """The size of a view, wrapped to an int32 as counts are."""
    inner_shape, dtype = storage_type((), view.dtype)
    sizes = view.sizes(cx)
    bits = math.prod(size.constant for size in sizes if size.is_constant) * math.prod(inner_shape) * dtypes.bits(dtype)
    total = cx.index(bits if bits % 8 else bits // 8)
    for size in sizes:
        if not size.is_constant:
            total = cx.apply("mul", total, cx.index(size))
    return cx.convert(cx.apply("div", total, 8) if bits % 8 else total, dtypes.INT32)


@rule("tilax_semaphore_signal tilax_copy_signal", kinds=EVERY_KIND, compact=True)
def _signal(cx: Converter, eq: Equation, *leaves: Item) -> None:
    (semaphore, *counted), (amount, peer) = views_and_values(cx, eq, leaves)
    buffer, place = on_peer(cx, semaphore, peer).locate(cx, semaphore.whole())
    cx.emit(ops.Signal(buffer, place, _bytes(cx, *counted) if counted else amount, eq.params["ends"]))


@rule("tilax_semaphore_wait tilax_copy_wait", kinds=EVERY_KIND, compact=True)
def _wait(cx: Converter, eq: Equation, *leaves: Item) -> None:
    (semaphore, *counted), amounts = views_and_values(cx, eq, leaves)
    needed, taken = (_bytes(cx, *counted),) * 2 if counted else amounts
    buffer, place = semaphore.locate(cx, semaphore.whole())
    cx.emit(ops.Wait(buffer, place, needed, taken, semaphore.name, counts_bytes=bool(counted)))
