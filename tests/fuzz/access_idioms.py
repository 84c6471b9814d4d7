"""Accesses that shuffles can serve: the fields of records, reversed rows and small tables."""

_COUNTS = (4, 8, 9, 16, 17, 33, 40)


def _dtype(s):
    dtype = s.pick(["f32", "i32", "bf16", "u8", "i16", "i8", "bool", "i64"])
    s.x64 |= dtype == "i64"
    return dtype


def fields(s):
    """Strided loads and stores. They may fill their records, leave gaps, overlap, or read what another has stored."""
    count, step, rows, dtype = s.pick(_COUNTS), s.pick([2, 2, 3, 3, 4, 5, 8]), s.pick([(), (2,), (5,)]), _dtype(s)
    shape, size = (*rows, count), count * step + s.pick([0, 0, 1, step])
    source, out = s.input((*rows, size), dtype).name, s.output((*rows, size), dtype, filled=False).name
    masks = [None, None, s.loaded(shape, "bool"), f"jnp.broadcast_to(jnp.arange({count}) < {s.index(count)}, {shape})"]
    mask, is_backwards = s.pick(masks), s.one_in(4)

    def place(ref, field):
        first = field if not s.one_in(8) else s.number(0, size - 1 - step * (count - 1))
        records = f"({count - 1} - jnp.arange({count}))" if is_backwards != s.one_in(8) else f"jnp.arange({count})"
        return f"{ref}.at[{':, ' * len(rows)}{first} + {step} * {records}], ..."

    order = list(range(step))
    for _ in range(step - s.one_in(5)):
        field, own = order.pop(s.number(0, len(order) - 1)), s.pick(masks) if s.one_in(10) else mask
        options = f", mask={own}, other={dtype}(1)" if own and s.one_in(2) else ""
        loaded = f"pl.load({place(out if s.one_in(6) else source, s.number(0, step - 1))}{options})"
        s.emit(f"pl.store({place(out, field)}, {loaded}{f', mask={own}' if own else ''})")


def records(s):
    """Whole tiles whose last axis is short."""
    count, step, rows, dtype = s.pick(_COUNTS), s.number(2, 4), s.pick([(), (3,)]), _dtype(s)
    shape = (*rows, count, step)
    x, column = s.loaded(shape, dtype), s.loaded((*rows, count), dtype)
    forms = [f"jnp.flip({x}, -1)", f"jnp.flip({x}, -2)", f"jnp.maximum({x}, {s.loaded((step,), dtype)})"]
    forms += [f"jnp.minimum({x}, {column}[..., None])", f"jnp.minimum({x}, {x}.max(-1, keepdims=True))"]
    forms.append(f"jnp.stack([{', '.join(s.pick([str(column), f'{x}[..., {n}]']) for n in range(step))}], -1)")
    y = s.let(s.pick(forms), shape, dtype, 8)
    s.result(s.let(f"{y}.reshape(*{rows}, -1)", (*rows, count * step), dtype, 8) if s.one_in(2) else y)


def repeats(s):
    """Offsets that are divided by a small number, as where two codes share a byte. The start may be out of step."""
    step, dtype = s.pick([2, 2, 3, 4]), _dtype(s)
    count, pair = step * s.pick([4, 16, 17, 24]) + s.one_in(8), s.loaded((2,), dtype)
    starts = [0, 0, step, 1, -step, s.index(4), *(f"g{axis} * {count}" for axis in range(len(s.grid)))]
    at = s.let(f"(jnp.arange({count}) + {s.pick(starts[::-1])}).astype(i32)", (count,), "i32", 500)
    table, out = s.input((200,), dtype).name, s.output((count,), dtype, filled=False).name
    value = f"jnp.where({at} % {step} == 0, {table}[{at} // {step}], jnp.maximum({table}[{at} // 64], {pair}[1]))"
    limit = f"jnp.arange({count}) {s.pick(['<', '>='])} {s.index(count)}"
    s.emit(f"pl.store({out}, ..., {value}{f', mask={limit}' if s.one_in(2) else ''})")


def small_table(s):
    """A gather from a few entries: a whole Ref, each row of one, a stretch of a long one, a value, or repeats."""
    count, size, rows, dtype = s.pick(_COUNTS), s.pick([3, 4, 8, 13, 16, 24, 32, 33]), s.number(2, 3), _dtype(s)
    shape, kind = (rows, count), s.pick(["ref", "rows", "stretch", "value", "halves"])
    at = s.let(f"{s.loaded(shape, 'i32', extreme=True)} % {size}", shape, "i32", size)
    if kind == "halves":
        table, places = s.input((100,), dtype).name, f"(jnp.arange({count}) + {s.index(190)}) // {s.number(2, 5)}"
        at = s.let(f"jnp.broadcast_to(({places}).astype(i32) % {s.pick([100, 70, 105])}, {shape})", shape, "i32", 105)
        text = f"pl.load({table}.at[{at}], ..., mask={at} < 100, other={dtype}(1))"
    elif kind == "rows":
        text = f"jnp.take_along_axis({s.loaded((rows, size), dtype)}, {at}, 1)"
    elif kind == "value":
        text = f"jnp.take({s.loaded((rows, size), dtype)}.reshape(-1), {at} + {s.number(0, size)})"
    else:
        length = size if kind == "ref" else 100
        index = f"({at} + {s.number(0, 2)})" if kind == "ref" else f"(({at} & 7) + {s.index(10)} * 11)"
        table = s.input((length,), dtype).name
        text = f"pl.load({table}.at[{index}], ..., mask={index} < {length}, other={dtype}(1))"
    s.result(s.let(text, shape, dtype, 8))
