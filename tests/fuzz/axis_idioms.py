"""Kernels whose vectors are best laid along another axis than the last of one program."""

import itertools

from fuzz.values import SMALL


def small_programs(s):
    """Each program has a few elements, and the data decides which branches it takes and how long its loops run."""
    shape = s.pick([(), (), (2,), (3,), (2, 2)])
    out, outer = s.output(shape, s.pick(["i32", "f32"]), filled=False), s.memories
    s.memories = [s.input(shape, s.dtype()), s.input((s.number(2, 5),), "i32"), out]
    sizes, s.sizes = s.sizes, [2, 3, 1]
    s.block(2, most=3)
    s.memories, s.sizes = outer, sizes


def column_walk(s):
    """A loop reads and writes a column in each step, and may read one that it wrote."""
    rows, steps, dtype = s.pick([2, 3, 8, 9]), s.pick([2, 3, 5, 8, 9, 17]), s.pick(["i32", "f32"])
    x, out = s.input((rows, steps), dtype).name, s.output((rows, steps), dtype, filled=False).name
    source = s.pick([x, x, x, out, s.let(f"{x}[...] * 2", (rows, steps), dtype, 2 * SMALL)])
    body, k = s.fresh("body"), s.fresh("k")
    lower, upper = s.pick([(0, steps), (0, steps), (1, steps), (1, steps), (s.index(2), f"i32(1) + {s.index(steps)}")])
    here, there = (s.pick([k, k, f"{steps - 1} - {k}", f"{k} // 2"]) for _ in range(2))
    with s.function(f"def {body}({k}, c):"):
        s.emit(f"c = jnp.maximum(c - 1, {source}[:, {here}])")
        if lower == 1 and s.one_in(2):
            s.emit(f"c = jnp.minimum(c + 2, {out}[:, {s.pick([f'{k} - 1', f'{k} - 1', f'{steps} - {k}'])}])")
        if s.one_in(4):
            s.emit(f"c = jnp.minimum(c, {x}[{s.input((steps,), 'i32').name}[{k}] % {rows}, 0] + 4)")
        if s.one_in(6):
            with s.when(f"{k} != 1"):
                s.emit(f"{out}[:, {there}] = c")
        else:
            s.emit(f"{out}[:, {there}] = c")
        s.emit("return c")
    s.result(s.let(f"lax.fori_loop({lower}, {upper}, {body}, jnp.zeros({rows}, {dtype}))", (rows,), dtype, 2**10))


def short_rows(s):
    """Any statements on tiles that have many rows of a few lanes."""
    shape = (s.pick([8, 9, 16, 24]), *s.pick([(2,), (3,), (5,), (8,), (2, 2), (3, 2)]))
    out, outer = s.output(shape, s.pick(["i32", "f32"]), filled=False), s.memories
    s.memories = [s.input(shape, s.dtype()), out]
    sizes, s.sizes = s.sizes, [*shape]
    s.observe(s.value(shape, out.dtype, 3), out)
    s.block(1)
    s.memories, s.sizes = outer, sizes


def fields(s):
    """The columns of short rows are read and written one by one, and at times one is missed or read back."""
    rows, record, dtype = s.pick([3, 8, 16, 17]), s.pick([(2,), (3,), (5,), (9,), (2, 3)]), s.pick(["i32", "f32"])
    x, out = s.input((rows, *record), dtype).name, s.output((rows, *record), dtype, filled=False).name
    places = [", ".join(map(str, place)) for place in itertools.product(*map(range, record))]
    for place in places[s.one_in(5) :]:
        source = out if s.one_in(4 * len(places)) else x
        s.emit(f"{out}[:, {place}] = {x}[:, {place}] - {source}[:, {s.pick(places)}] * 2")
