"""Dots that a CPU does not pack: those of a few rows, and those in a loop that may run transposed."""

from fuzz.arithmetic_idioms import SIDES, dot, iota
from fuzz.values import listed


def thin_dot(s):
    """A few rows times a right operand that is scaled, masked or gathered, and lies either way round."""
    rows, columns, depth = (
        s.pick([1, 2, 8, 3, 5, 12, 16]),
        s.pick([16, 32, 9, 37, 64, 70]),
        s.pick([64, 128, 33, 100]),
    )
    spec, shape = s.pick([("mk,kn->mn", (depth, columns)), ("mk,nk->mn", (columns, depth))])
    known, source = len(s.tiles), s.input(shape, s.pick(["f32", "bf16", "i8", "f16"])).name
    index = f"abs({s.loaded(shape[:1], 'i32')}) % {shape[0]}, :" if s.one_in(3) else "..."
    right = f"jnp.clip({source}[{index}].astype(f32), -8, 8)" if s.one_in(2) else f"{source}[{index}].astype(f32)"
    if s.one_in(3):
        right = f"{right} * {s.loaded(s.pick([(shape[0], 1), (1, shape[1])]), 'f32')}"
    if s.one_in(3):
        right = f"jnp.where({iota(shape, s.pick([0, 1]))} < {s.index(40)}, {right}, f32(0))"
    if s.one_in(4):
        result = columns, rows
        product = dot(right, s.loaded((rows, depth), "f32"), "f32", f"{spec[3:5]},mk->nm")
    else:
        product, result = dot(s.loaded((rows, depth), "f32"), right, "f32", spec), (rows, columns)
    start = f"{s.loaded(result, 'f32')} + " * s.one_in(2)
    s.result(s.let(start + product, result, "f32"))
    del s.tiles[known:]  # Their bounds are not tracked.


def loop_of_dots(s):
    """The same queries meet each block of keys, and the rows of their scores are reduced."""
    rows, block, depth, width = s.pick([32, 16, 8, 3]), *(s.pick(SIDES[:8]) for _ in range(3))
    steps, known = s.pick([4, 2, 5]), len(s.tiles)
    q, scores = s.loaded((rows, depth), "f32"), (rows, block)
    keys, values = (s.input((steps * block, n), "f32").name for n in (depth, width))
    bias = s.input(s.pick([(steps, 1, block), (steps, rows, 1), (steps, 1, block), (steps, *scores)]), "f32").name
    name, part, is_flat = s.fresh("body"), f"pl.ds(j * {block}, {block})", s.one_in(2)
    column = "[:, None]" * is_flat
    with s.function(f"def {name}(j, c):"):
        x = f"{dot(q, f'{keys}[{part}, :]', 'f32', 'mk,nk->mn')}{f' + {bias}[j]' * s.one_in(2)}"
        if s.one_in(2):
            x = f"jnp.where({iota(scores, 1)} + j {s.pick(['>', '!=', '<='])} {iota(scores, 0)}, {x}, f32(-1))"
        x = s.let(x, scores, "f32")
        peak = s.let(f"jnp.maximum(c[0], jnp.max({x}, 1, keepdims={not is_flat}))", (rows, 1), "f32")
        weights = s.let(f"jnp.maximum({x} - {peak}{column} + 8, f32(0))", scores, "f32")
        kept = f"jnp.where((c[0] == {peak}){column}, c[1], f32(0))"
        s.emit(f"return {peak}, {kept} + {dot(weights, f'{values}[{part}, :]', 'f32')}")
    first = [f"jnp.zeros({(rows,) if is_flat else (rows, 1)}, f32)", s.loaded((rows, width), "f32").name]
    trips = steps if s.one_in(2) else f"abs({s.loaded((1,), 'i32')}[0]) % {steps}"  # It may not run at all.
    last = s.let(f"lax.fori_loop(0, {trips}, {name}, {listed(first)})", (), "f32")
    s.result(s.let(f"{last}[1] + {last}[0]{column}", (rows, width), "f32"))
    del s.tiles[known:]
