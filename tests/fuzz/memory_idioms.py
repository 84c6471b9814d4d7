"""Scratch, copies and indices as kernels use them, each drawn on both sides of what a rewrite asks for."""

from fuzz.arithmetic_idioms import SIDES


def _dtype(s):
    return s.pick(["i32", "f32"])


def _loop(s, trips, start="None"):
    """The header of a loop's body, its counter, and the call that runs it. The carry is `c`."""
    name, counter = s.fresh("body"), s.fresh("k")
    return f"def {name}({counter}, c):", counter, f"lax.fori_loop(0, {trips}, {name}, {start})"


def outliving_value(s):
    """Rows are read, their places are overwritten, and only then are parts of them used."""
    rows, width, dtype = s.number(2, 3), s.pick(SIDES[:-1]), _dtype(s)
    ref = s.output((rows, width), dtype, filled=False).name
    if s.one_in(3):
        s.emit(f"{(ref := s.buffer((rows, width), dtype).name)}[...] = {s.tile((rows, width), dtype)}")
    held = [s.let(f"{ref}[{row}]", (width,), dtype, 8) for row in range(rows)]
    for _ in range(s.number(1, 3)):
        source = s.pick([*held, *held, f"{held[0]} * 2", f"jnp.flip({held[-1]})"])
        line = f"{ref}[{s.index(rows) if s.one_in(4) else s.number(0, rows - 1)}] = {source}"
        if s.one_in(4):
            with s.when(s.condition()):
                s.emit(line)
        else:
            s.emit(line)
    for x in held:
        start = s.number(0, width - 2)
        stop = s.number(start + 1, width - 1)
        s.result(s.let(f"{x}[{start}:{stop}]", (stop - start,), dtype, 8))
    s.result(s.let(f"{ref}[...]", (rows, width), dtype, 16))


def state(s):
    """Scratch that only some steps refresh, or that they refresh in part, whatever the axes are declared to be."""
    shape, dtype = (s.number(2, 4), s.pick(SIDES)), _dtype(s)
    ref = s.buffer(shape, dtype).name
    for _ in range(s.number(1, 2)):
        x, row = s.tile(shape, dtype), s.index(shape[0])
        line = s.pick([f"{ref}[...] = {x}", f"{ref}[...] = {x}", f"{ref}[{row}] = {x}[0]", f"{ref}[...] += {x}"])
        with s.when("True" if s.one_in(5) else s.condition()):
            s.emit(line)
    s.result(s.let(f"{ref}[...]", shape, dtype, 2**14))
    if s.one_in(4):
        with s.when(s.condition()):
            s.emit(f"{ref}[...] = jnp.zeros({shape}, {dtype})")


def bookkeeping(s):
    """A few integers in scratch, which the data says when to update, choose what each step reads."""
    rows, width, slots = s.number(2, 5), s.pick(SIDES), s.number(2, 3)
    x, counts = s.input((rows, width), "i32").name, s.buffer((slots,), "i32").name
    out, data = s.output((width,), "i32", filled=False).name, s.loaded((), "i32")

    def update():
        source = s.pick([f"{data}", f"{data}", f"{counts}[{s.index(slots)}] + 1", f"{counts}[0] + {out}[0]"])
        with s.when(f"{data} % {s.number(2, 3)} == 0"):
            s.emit(f"{counts}[{s.index(slots)}] = {source}")

    update()
    with s.when(s.condition() if s.one_in(3) else "True"):
        s.emit(f"{out}[...] = {x}[{counts}[{s.index(slots)}] % {rows}] + {counts}[0]")
    if s.one_in(2):
        update()


def prefetching(s):
    """Pages are copied some steps ahead into slots that rotate, along a loop or the last axis of the grid."""
    on_grid = s.grid and s.indent == 1 and s.one_in(3)
    steps, slots, pages = s.grid[-1] if on_grid else s.number(2, 6), s.pick([2, 2, 3]), s.pick([1, 3, 4, 3, 2, 3, 4])
    ahead, page, dtype = min(steps, s.number(1, slots - 1)), (s.pick([2, 4, 1]), s.pick([16, 8, 5])), _dtype(s)
    source, table = s.input((steps * pages, *page), dtype).name, s.input((steps * pages,), "i32").name
    ref, semaphores, copies = s.buffer((slots, pages, *page), dtype).name, s.semaphores(slots), s.fresh("copies")
    number = s.pick([f"n * {pages} + p", f"{table}[n * {pages} + p] % {steps * pages}"])
    view = f"{source}.at[{number}{s.skew(pages)}]"
    while s.overruns and s.one_in(2):  # Each view has its own edges.
        view += f".at[pl.ds({table}[n] % 3 - {s.number(0, 2)}, {page[0]})]"
    ends = f"{view}, {ref}.at[n % {slots}, p], {semaphores}.at[n % {slots}]"
    s.emit(f"{copies} = lambda n: [pltpu.make_async_copy({ends}) for p in range({pages})]")
    prologue = f"for n in range({ahead}): [copy.start() for copy in {copies}(n)]"
    shape = s.pick([(pages, *page), (pages * page[0], page[1])])

    def step(k):
        with s.when(f"{k} + {ahead} < {steps}"):
            s.emit(f"[copy.start() for copy in {copies}({k} + {ahead})]")
        s.emit(f"[copy.wait() for copy in {copies}({k})]")
        skew = s.number(1, slots - 1) if s.may("zeros", 6) else 0
        return s.let(f"{ref}[({k} + {skew}) % {slots}].reshape({shape})", shape, dtype, 8)

    if on_grid:
        k = f"g{len(s.grid) - 1}"
        with s.when(f"{k} {s.pick(['== 0', '< 1'])}"):
            s.emit(prologue)
        s.result(step(k))
        return
    s.emit(prologue)
    header, k, call = _loop(s, steps, f"jnp.zeros({shape}, {dtype})")
    with s.function(header):
        s.emit(f"return c * 2 + {step(k)}")
    s.result(s.let(call, shape, dtype, 2**10))


def staged_copies(s):
    """Runs of rows go through slots of scratch, and the data chooses slots and lengths. Some stay unwritten."""
    slots, rows, width, steps, dtype = s.number(2, 5), s.number(2, 4), s.pick(SIDES), s.number(2, 3), _dtype(s)
    x, table = s.input((rows, width), dtype).name, s.input((2 * steps,), "i32").name
    out, ref = s.output((steps, rows, width), dtype, filled=False).name, s.buffer((slots, rows, width), dtype).name
    if "zeros" not in s.features:
        s.emit(f"{ref}[...] = jnp.ones({ref}.shape, {dtype})")
    header, k, call = _loop(s, steps)
    with s.function(header):
        first, second = f"{table}[{k}]", f"{table}[{k} + {steps}]"
        s.emit(f"wanted = jnp.arange({rows})[:, None] <= {second} % {rows}")
        s.emit(f"pl.store({ref}, {first} % {slots}, {x}[...], mask=wanted)")
        s.emit(f"{out}[{k}] = {ref}[{second} % {slots}{s.skew(slots)}]{s.pick(['', '', '', ' + 1'])}")
    s.emit(call)


def checkpoint(s):
    """One arm of a branch passes a tile on. The other saves it, and computes with it."""
    shape, dtype = (s.pick(SIDES), s.pick([1, 1, 16])), _dtype(s)
    x, out, save = s.tile(shape, dtype), s.output(shape, dtype, filled=False).name, s.fresh("save")
    with s.function(f"def {save}():"):
        s.emit(f"{out}[...] = {x}")
        s.emit(f"return {x} * 2")
    arms = s.pick([f"{save}, lambda: {x}", f"lambda: {x}, {save}"])
    s.result(s.let(f"lax.cond({s.loaded((), 'i32')} % 2 == 0, {arms})", shape, dtype, 16))


def unrolled(s):
    """Python loops of copies and scalar code, whose numbers step evenly or not, and whose scalars outlive a step."""
    steps, width, dtype = s.number(2, 6), s.pick(SIDES), _dtype(s)
    x, numbers = s.input((steps, width), dtype).name, s.input((2 * steps,), "i32").name
    out, counts = s.output((steps, width), dtype, filled=False).name, s.output((2 * steps,), "i32", filled=False).name
    kept, total, before = s.fresh("kept"), s.fresh("total"), s.fresh("before")

    def row():
        return s.pick(["n", "n", f"{steps - 1} - n", "n // 2", f"n * n % {steps}", "0", f"{total} % {steps}"])

    s.emit(f"{kept}, {total}, {before} = [], {numbers}[0], {numbers}[1]")
    for _ in range(s.number(1, 3)):
        lines = [f"{kept}.append({numbers}[{s.pick(['n', '2 * n + 1', row()])}] + {s.pick(['n', '1', total])})"]
        earlier = s.pick([f"{kept}[-1]", f"{kept}[n]", f"{kept}[n]", f"{kept}[n // 2]", f"{kept}[0]"])
        choices = [
            f"{total} = {total} + {earlier}",
            f"{total}, {before} = {before} - {earlier}, {total}",
            f"{counts}[{row()}] += {earlier}",
            f"{out}[{row()}] = {x}[{earlier} % {steps}]",
            f"pltpu.sync_copy({x}.at[{row()}], {out}.at[{row()}])",
            f"pl.when({earlier} > n)(lambda: {counts}.__setitem__({row()}, {total}))",
        ]
        lines += [s.pick(choices) for _ in range(s.number(1, 3))]
        s.emit(f"for n in range({steps}): {'; '.join(lines)}")
    s.emit(f"{counts}[{2 * steps - 1}] += {total} + {before} + {kept}[{s.number(0, steps - 1)}]")


def row_scan(s):
    """A loop takes its rows from scratch and leaves its results there."""
    shape, dtype = (s.number(2, 6), s.pick([16, 32, 20, 8])), _dtype(s)
    rows, first = shape[0], s.buffer(shape, dtype).name
    second = first if s.one_in(3) else s.buffer(shape, dtype).name
    s.emit(f"{first}[...] = {s.tile(shape, dtype)}")
    out = s.output(shape, dtype, filled=not s.one_in(3)).name
    header, k, call = _loop(s, rows - s.may("zeros", 6), f"jnp.zeros({shape[1:]}, {dtype})")
    places = [k] * 4 + [f"{rows - 1} - {k}", f"({k} + 1) % {rows}"]
    place = s.pick(places)
    with s.function(header):
        s.emit(f"c = c + {first}[{place}]")
        s.emit(f"{second}[{s.pick(places) if s.one_in(6) else place}] = c")
        s.emit("return c")
    last = s.let(call, shape[1:], dtype, 2**12)
    if s.one_in(6):
        s.emit(f"{s.pick([out, second])}[0] = {last}")
    forms = ["{}", "{} * 2", f"{{}} + {last}", "jnp.flip({}, 0)"]
    s.emit(f"{out}[...] = " + s.pick(forms).format(f"{second}[...]"))


def row_map(s):
    """A loop whose trips are independent, or nearly, and use a tile from outside."""
    shape, dtype = (s.number(2, 6), s.pick(SIDES)), _dtype(s)
    rows, x = shape[0], s.input(shape, dtype).name
    out, outer = s.output(shape, dtype, filled=False).name, s.within(s.value(shape[1:], dtype, 1), 2**10)
    header, k, call = _loop(s, rows)
    with s.function(header):
        earlier = s.pick([f"{x}[{k}]"] * 3 + [f"{out}[{k}]", f"{out}[({k} + 1) % {rows}]"])
        s.emit(f"{out}[{s.pick([k, k, k, f'{k} // 2'])}] = {earlier} + {outer}")
    s.emit(call)


def replicas(s):
    """A carried tile that is the same along its rows, unless one term spoils that."""
    shape, steps, dtype = (s.pick(SIDES), s.pick([4, 8, 16])), s.number(2, 4), _dtype(s)
    x = s.input((steps, *shape), dtype).name
    header, k, call = _loop(s, steps, f"jnp.ones({shape}, {dtype})")
    with s.function(header):
        term = s.pick([f"jnp.max({x}[{k}], 1, keepdims=True)", f"{x}[{k}][:, :1]", f"{x}[{k}][:1]", f"{x}[{k}]"])
        s.emit(f"return {s.pick(['c', 'c', 'jnp.flip(c, 1)', 'jnp.roll(c, 1, 0)'])} + {term}")
    s.result(s.let(call, shape, dtype, 64))


def shared_workspace(s):
    """An output that every step of the undeclared axes uses as scratch."""
    shape, dtype = (s.pick(SIDES),), _dtype(s)
    shared = set(range(len(s.grid))) - s.parallel
    work, x = s.output(shape, dtype, shared=shared, filled=False).name, s.tile(shape, dtype)
    with s.when(s.condition() if s.one_in(5) else "True"):
        s.emit(f"{work}[...] = {x}")
    header, _, call = _loop(s, f"{s.loaded((), 'i32')} % 3")
    with s.function(header):
        s.emit(f"{work}[...] += {x}")
    s.emit(call)
    s.result(s.let(f"{work}[...]", shape, dtype, 2**14))


def histogram(s):
    """All programs update one table with atomics."""
    bins, count, dtype = s.pick([2, 5, 8]), s.pick([16, 33, 64]), s.pick(["i32", "f32", "f32", "u32"])
    table = s.output((bins,), dtype, shared=range(len(s.grid)), filled=False).name
    kind = s.pick(["add", "max", "min"] + ["xor"] * (dtype != "f32"))
    if s.one_in(4):
        s.emit(f"pl.atomic_{kind}({table}, ..., {s.tile((bins,), dtype)})")
    elif s.one_in(3):  # Each program scatters into its own table, and the last lane to name a place wins.
        own, places = s.output((bins,), dtype, filled=False).name, s.tile((count,), "i32")
        s.emit(f"{own}[{places} % {bins}] = {s.tile((count,), dtype)}")
    else:
        mask = f", mask={s.loaded((count,), 'bool')}" if s.one_in(3) else ""
        places, x = s.tile((count,), "i32"), s.tile((count,), dtype)
        s.emit(f"pl.atomic_{kind}({table}.at[{places} % {bins}], ..., {x}{mask})")


def triangle(s):
    """A loop that grows longer from program to program."""
    counter, width, dtype = s.pick(s.counters) if s.counters else None, s.pick(SIDES), _dtype(s)
    x = s.input((counter.limit if counter else 3, width), dtype).name
    header, k, call = _loop(s, f"{counter.name} + 1" if counter else 3, f"jnp.zeros({width}, {dtype})")
    with s.function(header):
        s.emit(f"return c + {x}[{k}]")
    s.result(s.let(call, (width,), dtype, 64))


def pipeline(s):
    """`emit_pipeline` over blocks, with a second axis that sums."""
    block, dtype = (s.pick([2, 4, 8]), s.pick(SIDES)), _dtype(s)
    grid, short = (s.number(1, 3), s.number(1, 3)), s.number(0, block[0] - 1) * s.one_in(3)
    x = s.input((grid[0] * block[0] - short, grid[1] * block[1]), dtype).name
    out, name = s.output((grid[0] * block[0] - short, block[1]), dtype).name, s.fresh("step")
    with s.function(f"def {name}(a, b):"):
        with s.when("pl.program_id(1) == 0"):
            s.emit(f"b[...] = jnp.zeros({block}, {dtype})")
        s.emit(f"b[...] = b[...] * 2 + a[...] + pl.program_id(0).astype({dtype})")
    read = s.pick(["(i, j)", "(i, 0)", *["(i + 1, j - 1)"] * 2 * s.overruns])
    specs = [f"[pl.BlockSpec({block}, lambda i, j: {index})]" for index in (read, "(i, 0)")]
    s.emit(f"pltpu.emit_pipeline({name}, grid={grid}, in_specs={specs[0]}, out_specs={specs[1]})({x}, {out})")


def wild_indices(s):
    """Integers from the ends of their types decide masks, branches and places."""
    index, size, count = s.pick(["i64", "u64", "i64", "u64", "i32", "u32"]), s.pick([8, 5, 17]), s.pick(SIDES)
    s.x64 |= index[1:] == "64"
    a, b = (s.loaded((count,), index, extreme=True) for _ in range(2))
    places = s.let(s.pick([f"{a}", f"{a}", f"{a} + {b}", f"{a} - {index}(2)", f"{a} * {index}(2)"]), (count,), index)
    inside = f"({places} < {size})" + f" & ({places} >= 0)" * (index[0] == "i")
    x, compared = s.input((count,), "f32").name, f"{places} {s.pick(['<', '<=', '>', '=='])} {b}"
    kind = s.pick(["store", "load", "compare", "compare", "branch"])
    if kind == "store":
        table = s.output((2, size), "f32", filled=False).name
        s.emit(f"pl.store({table}.at[1, {places}], ..., {x}[...], mask={inside})")
    elif kind == "branch":
        out = s.output((count,), "f32", filled=False).name
        with s.when(f"{a}[0] {s.pick(['<', '>='])} {b}[0]"), s.when(f"{places}[0] > {s.pick([f'{b}[0]', '1'])}"):
            s.emit(f"{out}[...] = {x}[...]")
    else:
        view, mask = (f"{s.input((size,), 'f32').name}.at[{places}]", inside) if kind == "load" else (x, compared)
        s.result(s.let(f"pl.load({view}, ..., mask={mask}, other=f32(9))", (count,), "f32", 9))
