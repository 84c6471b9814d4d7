"""Indices made from an iota, as kernels in the Triton style write them."""

_LENGTHS = (16, 17, 24, 33, 48, 64, 70)


def _offsets(s, count):
    """An integer tile that is linear in pieces, which wrap, change sign and carry at any lane."""
    dtype = s.pick(["i32"] * 5 + ["u32", "i64"])
    s.x64 |= dtype == "i64"
    starts = [s.loaded((), dtype), s.loaded((), dtype, extreme=s.one_in(2)), f"{dtype}({s.number(0, 9)})"]
    starts += [f"(g{axis} * {s.pick([count, count, 8])}).astype({dtype})" for axis in range(len(s.grid))]
    step = s.pick(["+", "+", "+", "-", "+ 2 *"])
    x = s.let(f"{s.pick(starts[::-1])} {step} jnp.arange({count}, dtype={dtype})", (count,), dtype)
    for _ in range(s.pick([0, 1, 1, 2, 3])):
        n = f"{dtype}({s.pick([16, 19, 32, count, 2 * count, 3 * count, 5])})"
        if s.one_in(4):
            n = f"({starts[0]} % {dtype}(40) + {dtype}(1))"
        forms = [f"{x} % {n}", f"{x} // {n}", f"{x} // {n} * {dtype}(3) + {x} % {n}", f"lax.rem({x}, {n})"]
        forms += [f"jnp.minimum({x}, {n})", f"jnp.maximum({x}, {n})", f"{x} & {dtype}(31)", f"{x} >> {dtype}(4)"]
        forms += [f"{x} // {dtype}(2)", f"{x} ^ {dtype}({s.pick([1, 5, 16])})"]
        forms += [f"jnp.where({x} {s.pick(['<', '==', '>='])} {n}, {x} - {n}, {s.pick([x, n])})", f"{n} - {x}"]
        x = s.let(s.pick(forms), (count,), dtype)
    return x


def regular_indices(s):
    """They read, write and add, under a mask or wrapped into range. A negative one counts from the end."""
    count, size, rows = s.pick(_LENGTHS), s.pick([40, 64, 100]), s.pick([(), (), (2,)])
    at, shape, dtype = _offsets(s, count), (*rows, count), s.pick(["f32", "i32", "bf16"])
    lowest = -size * s.number(0, 1) * (at.dtype != "u32")
    mask = f"jnp.broadcast_to(({at} >= {lowest}) & ({at} < {size}), {shape})"
    if s.one_in(3):
        at, mask = s.let(f"{at} % {at.dtype}({size})", at.shape, at.dtype), f"jnp.ones({shape}, bool)"
    if s.one_in(6):
        table = s.input((size,), "i32").name
        page = f"pl.load({table}.at[{at} // {at.dtype}(16)], ..., mask=({at} >= 0) & ({at} < {size}), other=i32(0))"
        at = s.let(f"{page} % {size - 16} + ({at} % {at.dtype}(16)).astype(i32)", at.shape, "i32")
    index, kind = f"{':, ' * len(rows)}{at}", s.pick(["load", "load", "sum", "store", "add", "carry"])
    if kind in ("store", "add"):
        dtype = "i32" if kind == "add" else dtype
        out, x = s.output((*rows, size), dtype, filled=False).name, s.loaded(shape, dtype)
        s.emit(f"pl.{'store' if kind == 'store' else 'atomic_add'}({out}.at[{index}], ..., {x}, mask={mask})")
        return
    ref = s.input((*rows, size), dtype).name
    if kind == "carry":
        body, inside = s.fresh("body"), f"jnp.broadcast_to((c[0] >= 0) & (c[0] < {size}), {shape})"
        with s.function(f"def {body}(k, c):"):
            loaded = f"pl.load({ref}.at[{':, ' * len(rows)}c[0]], ..., mask={inside}, other={dtype}(1))"
            s.emit(f"return c[0] + {at.dtype}({s.number(1, count)}), c[1] + {loaded}")
        s.result(s.let(f"lax.fori_loop(0, 3, {body}, ({at}, jnp.zeros({shape}, {dtype})))[1]", shape, dtype, 24))
        return
    x = s.let(f"pl.load({ref}.at[{index}], ..., mask={mask}, other={dtype}({s.number(0, 1)}))", shape, dtype, 8)
    s.result(s.let(f"jnp.sum({x}.astype(i32), axis=-1, dtype=i32)", rows, "i32") if kind == "sum" else x)


def one_hot(s):
    """Rows and columns of a value are read and written through a comparison with an iota."""
    shape, dtype, trips = (s.pick([4, 9, 16]), s.pick([8, 17, 3])), s.pick(["f32", "i32"]), s.number(2, 3)
    x, body = s.loaded(shape, dtype), s.fresh("body")
    labels = s.loaded((shape[0], 1), "i32")

    def hot(axis):
        iota = f"lax.broadcasted_iota(i32, {shape}, {axis})"
        place = s.pick(["k", "k", f"k * 5 - {s.number(0, 2)}", f"{labels}[0, 0] % 20", *[f"{labels} % 20"] * axis])
        test = f"({iota} {s.pick(['=='] * 5 + ['>', '<='])} {place})"
        return test + s.pick(["", "", "", " & (c > 0)", f" & (lax.broadcasted_iota(i32, {shape}, {1 - axis}) > k)"])

    with s.function(f"def {body}(k, c):"):
        axis, name = s.number(0, 1), s.pick(["sum", "sum", "max", "min"])
        kept = f"jnp.where({hot(axis)}, c, {dtype}({s.pick([0, 0, 0, 0, 1])}))"
        s.emit(f"line = jnp.fmod(jnp.{name}({kept}, axis={axis}, keepdims=True).astype({dtype}), {dtype}(9))")
        new = s.pick(["line", "line - c", "jnp.flip(c, 0)", "jnp.roll(c, 1, 1)"])
        s.emit(f"return jnp.where({s.pick([f'{hot(s.number(0, 1))}, {new}, c', f'~({hot(axis)}), c, {new}'])})")
    s.result(s.let(f"lax.fori_loop(0, {trips}, {body}, {x})", shape, dtype, 64))


def rotating_carries(s):
    """Tiles trade places from step to step, and are shifted or padded on the way."""
    shape, dtype = s.pick([(130,), (40,), (20, 8), (13, 5), (2, 120)]), s.pick(["f32", "i32"])
    tiles, body = [s.loaded(shape, dtype) for _ in range(s.number(1, 3))], s.fresh("body")

    def shifted():
        x, y = (f"c[{s.number(0, len(tiles) - 1)}]" for _ in range(2))
        axis, n = s.number(0, len(shape) - 1), s.number(1, 2)
        if shape[axis] <= n:
            return x
        before, kept = ":, " * axis, f"{':, ' * axis}:{-n}"
        widths = [(n, 0) if k == axis else (0, 0) for k in range(len(shape))]
        joined = f"jnp.concatenate([{y}[{before}{-n}:], -{x}[{kept}]], {axis})"
        return s.pick([x, x, f"jnp.roll({x}, {s.pick([n, -n])}, {axis})", joined, f"jnp.pad(-{x}, {widths})[{kept}]"])

    with s.function(f"def {body}(k, c):"):
        steps = [s.pick([shifted(), shifted(), f"{shifted()} - {shifted()}"]) for _ in tiles]
        s.emit(f"d = {', '.join(steps)},")
        s.emit(s.pick(["return d", "return d", "return lax.cond(k % 2 == 0, lambda: d, lambda: c[::-1])"]))
    s.emit(f"{body} = lax.fori_loop(0, {s.pick(['3', '4', s.index(4)])}, {body}, ({', '.join(map(str, tiles))},))")
    for n in range(len(tiles)):
        s.result(s.let(f"{body}[{n}]", shape, dtype, 128))


def gathered_rows(s):
    """Loaded indices choose rows of a table, all at once or one in each step."""
    count, rows, width, body = s.number(2, 5), s.number(2, 6), s.pick([16, 9, 32]), s.fresh("body")
    ids, table = s.input((count,), "i32").name, s.input((rows, width), "i32").name
    with s.function(f"def {body}(k, c):"):
        s.emit(f"return c * 2 + {table}[{ids}[k] % {rows}]")
    forms = [f"lax.fori_loop(0, {count}, {body}, jnp.zeros({width}, i32))"]
    mask = f"jnp.broadcast_to({s.pick([f'{ids}[...] > 0', f'{ids}[...] % 2 == 0'])}, ({width}, {count})).T"
    for chosen in (
        f"{table}[{ids}[...] % {rows}]",
        f"pl.load({table}.at[{ids}[...] % {rows}], ..., mask={mask}, other=i32(1))",
    ):
        forms.append(f"jnp.sum({chosen}, 0, dtype=i32)")
    s.result(s.let(s.pick(forms), (width,), "i32"))
