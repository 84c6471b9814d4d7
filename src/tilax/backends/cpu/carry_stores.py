"""Predictive commoning: what a step of a loop reads back from the step before is carried as a value.

    for %t in 1 .. 512                        for %t in 1 .. 512 with %h = load @o[l0, 0]
      %h = load @o[l0, %t - 1]          =>      store @o[l0, %t], f %h
      store @o[l0, %t], f %h                    yield f %h

Sound if the store is the loop's only write to its buffer, its lanes do not meet, every step makes the load and then the
store, and the window depends on the step through the counter alone. The loop must not synchronise. The first load
cannot rely on the loop's checks, or on its running at all, so guards keep it in range.
"""

from collections.abc import Callable
from dataclasses import replace

from tilax.analysis.effects import accesses, defined_in, effects
from tilax.analysis.windows import injective, range_guards, window_values
from tilax.ir import Affine, Block, Builder, Value, Window, ops
from tilax.ir.builder import like


def carry_stores(b: Builder, loop: ops.For, is_wanted: Callable[[ops.Store], bool]) -> ops.For:
    """The loop with more results after its own. The first loads go to `b`."""
    for store in [op for op in loop.body.ops if isinstance(op, ops.Store) and is_wanted(op)]:
        if load := _reader(loop, store):
            loop = _carried(b, loop, load, store)
    return loop


def _at(window: Window, counter: Value, step: Affine) -> Window:
    return window.map_expressions(lambda x: x.substitute(lambda atom: step if atom is counter else atom))


def _reader(loop: ops.For, store: ops.Store) -> ops.Load | None:
    before = _at(store.window, loop.counter, Affine.of(loop.counter) - 1)
    earlier = loop.body.ops[: loop.body.ops.index(store)]
    loads = [op for op in earlier if isinstance(op, ops.Load) and op.buffer is store.buffer and op.window == before]
    if not loads or loads[0].other or not injective(store.window) or effects([loop]).synchronises:
        return None
    is_only_write = all(op is store or isinstance(op, ops.Load) for op in accesses([loop])[store.buffer])
    is_fresh = any(isinstance(op, ops.Allocate) and op.buffer is store.buffer for op in earlier)
    is_steady = (defined_in(loop) - {loop.counter}).isdisjoint(window_values(store.window))
    return loads[0] if is_only_write and is_steady and not is_fresh else None


def _carried(b: Builder, loop: ops.For, load: ops.Load, store: ops.Store) -> ops.For:
    first, shape = _at(load.window, loop.counter, loop.lower), load.window.shape
    init = b.load(load.buffer, replace(first, guards=(*first.guards, *range_guards(first, load.buffer.shape))))
    end = Builder(store.loc)
    stored = end.broadcast(store.value, shape)
    if not store.window.is_total:
        stored = end.select(end.active(store.window), stored, end.constant(0, stored.dtype))
    kept = (op for op in loop.body.ops if op is not load)
    body = Block((*loop.body.params, load.result), (*kept, *end.ops), (*loop.body.yields, stored))
    return replace(loop, results=(*loop.results, *like([init])), inits=(*loop.inits, init), body=body)
