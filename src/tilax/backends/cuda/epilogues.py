"""Epilogue subtiling: a large accumulator is finished in halves, so that the arithmetic has registers to work in.

    %y: [128, 256] = gelu %acc              store @out[l0, l1], (gelu %acc[l0, l1]): [128, 128]
    store @out[l0, l1], %y          =>      store @out[l0, l1 + 128], (gelu %acc[l0, l1 + 128]): [128, 128]

Sound because no two lanes of the store meet, and what is rematerialised is pure or reads memory that has not changed.
"""

from dataclasses import replace
from itertools import takewhile

from tilax.analysis.axes import keeps_apart
from tilax.analysis.rematerialise import CannotRematerialise, Rematerialiser, is_lanewise
from tilax.ir import Builder, Kernel, Op, Value, Window, lanes, ops
from tilax.ir.remarks import remark
from tilax.ir.rewrite import Replacement, rewrite
from tilax.passes.remove_dead_code import remove_dead_code


def halve_epilogues(kernel: Kernel, least_lanes: int) -> Kernel:
    """Cut each large store by columns, with the elementwise ops and loads since the last effect or loop."""

    def rule(b: Builder, op: Op) -> Replacement:
        if not isinstance(op, ops.Store) or op.value.size < least_lanes:
            return None
        width = op.window.shape[-1]
        if width == 1 or width.bit_count() != 1 or not keeps_apart(op.window, len(op.window.shape) - 1):
            return None
        try:
            halves = _halves(op, b.ops)
        except CannotRematerialise:
            return None
        if not any(isinstance(step, ops.Elementwise) and step.function != "convert" for step in halves):
            return None
        remark("done", f"{op.buffer.name} is computed and stored half a tile at a time, to save registers.", op.loc)
        b.ops += halves
        return ()

    halved = rewrite(kernel, rule)
    return kernel if halved is kernel else remove_dead_code(halved)


def _halves(store: ops.Store, before: list[Op]) -> list[Op]:
    def is_steady(op: Op) -> bool:
        return isinstance(op, ops.PURE) or (isinstance(op, ops.Load) and not op.volatile and op.buffer != store.buffer)

    def is_at_hand(value: Value, window: Window) -> bool:
        return value not in recent or window == Window.whole(value.shape)

    recent = {op.result: op for op in takewhile(is_steady, reversed(before)) if is_lanewise(op)}
    b, shape = Builder(store.loc), (*store.window.shape[:-1], store.window.shape[-1] // 2)
    again = Rematerialiser(b, recent, None, is_at_hand)
    *rows, column = lanes(shape)
    for start in (0, shape[-1]):
        half = Window(shape, (*rows, column + start))
        b.emit(replace(store, value=again.value(store.value, half), window=again.window(store.window, half)))
    return b.ops
