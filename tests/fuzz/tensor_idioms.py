"""What a GPU's tensor cores and copy engine take: aligned matmuls, shallow dots and causal attention, and near misses.

Each operand of a float32 dot is exact in TF32 too, unless the dot asks for more.
"""

from dataclasses import dataclass

from fuzz.arithmetic_idioms import SIDES, dot, iota
from fuzz.values import listed


def dense_layer(s):
    """Sides that suit the hardware, a loop over the summed axis, and arithmetic on the result."""
    operand = s.pick(["bf16", "f16", "f32", "i8", "bf16", "f32"])
    dtype = "i32" if operand == "i8" else "f32"
    m, n, k = s.pick([16, 64, 16, 64, 32]), s.pick([16, 32, 16]), 32 if operand == "i8" else s.pick([16, 32])
    steps, order = s.pick([2, 1, 3, 4]), slice(None, None, s.pick([1, -1]))
    rows, columns, *_ = *range(len(s.grid)), None, None
    short = [s.pick([1, 4, 8]) * s.may("zeros", 4) for _ in range(3)]
    x = s.input((m, steps * k), operand, follows=(rows, None), short=short[::2]).name
    y = s.input((steps * k, n)[order], operand, follows=(None, columns)[order], short=(short[2], short[1])[order]).name
    out = s.output((m, n), s.pick([dtype, dtype, "bf16"]), follows=(rows, columns), short=short[:2])

    name, part = s.fresh("body"), f"pl.ds(k * {k}, {k})"
    product = dot(f"{x}[:, {part}]", f"{y}[{', '.join([part, ':'][order])}]", dtype, f"mk,{'kn'[order]}->mn")
    products = [product, product.replace(f"{x}[:, {part}]", f"abs({x}[:, {part}])")][: s.pick([1, 1, 2])]  # A gate.
    with s.function(f"def {name}(k, c):"):
        s.emit(f"return {listed([f'c[{n}] + {term}' for n, term in enumerate(products)])}")
    trips = steps if s.one_in(4) else f"i32({steps}) - {s.loaded((1,), 'i32')}[0] % 2"  # It may not run at all.
    totals = f"lax.fori_loop(0, {trips}, {name}, {listed([f'jnp.zeros({(m, n)}, {dtype})'] * len(products))})"
    total = s.let(f"sum({totals})", (m, n), dtype, 64 * k * steps * len(products))
    bias = s.loaded(s.pick([(1, n), (m, 1), (m, n)]), dtype)
    forms = [f"jnp.maximum({total}, {bias})", f"{total} * 2 + {bias}", f"jnp.where({total} > 0, {total}, {bias})"]
    finished = s.let(s.pick([*forms, f"{total} + jnp.flip({total}, 1)"]), (m, n), dtype, 2 * total.bound + 8)
    s.emit(f"{out.name}[...] = {s.cast(finished, out.dtype)}")


def shallow_dot(s):
    """A summed axis too short for a tensor core, as a dot or as the products and the sum that Triton takes for one."""
    operand = s.pick(["f32", "f32", "bf16", "f16", "i8", "i32"])
    dtype = "i32" if operand[0] == "i" else "f32"
    (m, n), k = (s.pick([32, 16, 64, *SIDES[:6]]) for _ in range(2)), s.pick([4, 2, 8, 4, 2, 3, 5, 6, 7])
    x, y, known = s.loaded((m, k), operand), s.loaded((k, n), operand), len(s.tiles)
    kind = s.pick(["dot", "dot", "highest", "products"])
    if operand == "f32" and kind != "dot":
        x = s.let(f"{x} * f32(4097)", x.shape, operand)  # TF32 would lose its last bits.
    forms = {
        "dot": dot(x, y, dtype),
        "highest": f"jnp.einsum('mk,kn->mn', {x}, {y}, preferred_element_type={dtype}, precision='highest')",
        "products": f"jnp.sum({x}.astype({dtype})[:, :, None] * {y}.astype({dtype})[None], 1, {dtype})",
    }
    s.result(s.let(forms[kind], (m, n), dtype))
    del s.tiles[known:]  # Their bounds are not tracked.


def transposed_chain(s):
    """The transpose of a product, after elementwise work, goes into a second dot, as in attention's key gradient."""
    (m, n, k, width), operand = (s.pick([16, 32, 8, 12]) for _ in range(4)), s.pick(["f32", "bf16", "f16"])
    x = s.let(dot(s.loaded((m, k), operand), s.loaded((n, k), operand), "f32", "mk,nk->mn"), (m, n), "f32", 64 * k)
    for _ in range(s.number(0, 2)):
        other = s.loaded(s.pick([(m, 1), (1, n), (m, n)]), "f32")
        masked = f"jnp.where({iota((m, n), 1)} <= {iota((m, n), 0)} + {s.index(4)}, {x}, f32(0))"
        x = s.let(s.pick([f"{x} - {other}", f"jnp.maximum({x}, {other})", masked]), (m, n), "f32", x.bound + 8)
    x = s.cast(s.within(x, 64), operand)
    y = s.loaded((m, width), operand)
    text = s.pick([dot(f"{x}.T", y, "f32"), dot(x, y, "f32", "mn,mk->nk")])
    s.result(s.let(text, (n, width), "f32", 64 * 8 * m))
    if s.one_in(5):
        s.result(x)


def repeated_load(s):
    """`jnp.tile` or `jnp.repeat` of an operand, as TPU attention widens its running maximum and its segment ids."""
    shape, dtype = (s.pick(SIDES), s.pick([4, 8, 16, 3])), s.pick(["f32", "i32"])
    axis, times = s.pick([1, 1, 0]), s.pick([2, 4, 3])
    is_written = s.one_in(5)
    ref = (s.output(shape, dtype, filled=False) if is_written else s.input(shape, dtype)).name
    x = s.let(f"{ref}[...]", shape, dtype, 8)
    if is_written:
        s.emit(f"{ref}[...] = {x} * 2")
    counts = tuple(times if n == axis else 1 for n in range(2))
    wide = tuple(size * count for size, count in zip(shape, counts, strict=True))
    text = s.pick([f"jnp.tile({x}, {counts})", f"jnp.repeat({x}, {times}, {axis})"])
    s.result(s.let(f"{text} + {s.loaded(wide, dtype)}", wide, dtype, 16))


@dataclass
class _Attention:
    """The text of the steps of an online softmax. Before their scale, scores are -3 to 3 times `unit`."""

    s: object
    rows: int
    columns: int
    depth: int
    operand: str
    first_row: str

    def __post_init__(self):
        # `exp` is exact only where it gives 0 or 1, and `exp2` at whole numbers.
        usual = [("exp2", 4, 0.25), ("exp", 4096, 0.125), ("exp2", 16, 0.125), ("exp", 2048, 0.375)]
        others = [("exp2", 1, 1), ("exp2", 1, 2), ("exp", 1, 1000), ("exp2", 2, -0.5), ("exp2", 1, 0)]
        self.exp, self.unit, self.scale = self.s.pick(usual * 3 + others)
        self.shapes = (self.rows, 1), (self.rows, 1), (self.rows, self.depth)

    def start(self):
        """The maximum, the sum of the weights, and the weighted sum."""
        values = self.s.pick(["-np.inf", "-np.inf", "-1e30"]), 0, 0
        return [f"jnp.full({shape}, {value}, f32)" for shape, value in zip(self.shapes, values, strict=True)]

    def _scores(self, q, k):
        if self.s.one_in(3):
            return f"jnp.fmod({dot(q, k, 'f32', 'mk,nk->mn')}, f32(4)) * f32({self.unit})"
        few = f"{iota((self.rows, self.depth), 1)} % {self.depth // 2 - 1} == 0"  # Three columns.
        q = f"jnp.where({few}, jnp.sign({q}) * {self.operand}({self.unit}), {self.operand}(0))"
        return dot(q, f"jnp.sign({k})", "f32", "mk,nk->mn")

    def _visible(self, first_column):
        s, shape = self.s, (self.rows, self.columns)
        row, column = f"{self.first_row} + {iota(shape, 0)}", f"{first_column} + {iota(shape, 1)}"
        edge = f"{row} + {s.pick([0, 0, 0, 1, self.columns // 2, self.columns - 1, self.columns, -1, -9])}"
        causal = [f"{column} <= {edge}", f"{edge} >= {column}", f"{column} < {edge}"]
        band = f"({column} <= {edge}) & ({column} > {edge} - {s.pick([4, self.columns])})"
        return s.pick([*causal, *causal, *causal, band, f"{column} >= {edge}"])

    def step(self, q, k, v, first_column, state):
        s, shape = self.s, (self.rows, self.columns)
        fill = s.pick(["-np.inf"] * 5 + ["-1e30", "-1e30", "np.finfo(f32).min"])
        raw, visible = self._scores(q, k), self._visible(first_column)
        forms = [f"jnp.where({visible}, {raw} * f32({self.scale}), f32({fill}))"] * 6
        forms.append(f"jnp.where({visible}, {raw}, f32({fill})) * f32({self.scale})")
        forms.append(f"jnp.where({visible}, {raw}, f32({-2 * self.unit})) * f32({self.scale})")  # It hides nothing.
        scores = s.let(s.pick(forms), shape, "f32")
        if s.one_in(10):  # A weight of zero does not hide this.
            v = f"jnp.where({v} == 8, {self.operand}(np.inf), {v})"
        peak = s.let(f"jnp.maximum({state[0]}, jnp.max({scores}, 1, keepdims=True))", self.shapes[0], "f32")
        weights = s.let(f"jnp.{self.exp}({scores} - {peak})", shape, "f32")
        decay = s.let(f"jnp.{self.exp}({state[0]} - {peak})", self.shapes[0], "f32")
        total = f"{decay} * {state[1]} + jnp.sum({weights}, 1, keepdims=True)"
        return peak, total, f"{decay} * {state[2]} + {dot(f'{weights}.astype({self.operand})', v, 'f32')}"


def causal_attention(s):
    """Keys are walked by a loop or by the grid, to their end or to the diagonal. What is not finite gives -1."""
    rows, columns = s.pick([(16, 16), (32, 32), (8, 32), (32, 16), (16, 32), (16, 16), (64, 32), (64, 64), (12, 24)])
    depth, operand, known = s.pick([16, 8]), s.pick(["bf16", "f32", "f16", "bf16"]), len(s.tiles)
    axis = 0 if s.grid else None
    on_grid = len(s.grid) == 2 and 1 not in s.parallel and s.indent == 1
    attention = _Attention(s, rows, columns, depth, operand, f"g0 * {rows}" if s.grid else "0")
    steps = s.grid[1] if on_grid else s.pick([2, 1, 3, 2] if columns < 64 else [2, 1])
    keys = {"shape": (columns * (1 if on_grid else steps), depth), "follows": (1 if on_grid else None, None)}
    q = s.input((rows, depth), operand, follows=(axis, None)).name + "[...]"
    k, v = (s.input(dtype=operand, **keys).name for _ in range(2))
    shared = {1} if on_grid else ()
    outputs = [s.output(shape, "f32", follows=(axis, None), shared=shared) for shape in attention.shapes[1:]]

    def finish(state):
        for out, x in zip(outputs, state[1:], strict=True):
            s.emit(f"{out.name}[...] = jnp.where(jnp.isfinite({x}), {x}, f32(-1))")

    if on_grid:
        state = [s.buffer(shape, "f32").name + "[...]" for shape in attention.shapes]
        with s.when("g1 == 0"):
            s.emit(f"{', '.join(state)} = {listed(attention.start())}")
        with s.when(s.pick(["True", f"g1 * {columns} < (g0 + 1) * {rows}"])):
            new = attention.step(q, f"{k}[...]", f"{v}[...]", f"g1 * {columns}", state)
            s.emit(f"{', '.join(state)} = {listed(new)}")
        with s.when(f"g1 == {steps - 1}"):
            finish(state)
    else:
        name, part, result = s.fresh("body"), f"[pl.ds(k * {columns}, {columns})]", s.fresh("v")
        with s.function(f"def {name}(k, c):"):
            new = attention.step(q, k + part, v + part, f"k * {columns}", ["c[0]", "c[1]", "c[2]"])
            s.emit(f"return {listed(new)}")
        trips = s.pick([steps, steps, f"jnp.minimum(({attention.first_row} + {rows - 1}) // {columns} + 1, {steps})"])
        s.emit(f"{result} = lax.fori_loop(0, {trips}, {name}, {listed(attention.start())})")
        finish([f"{result}[{n}]" for n in range(3)])
    del s.tiles[known:]


def normalised_softmax(s):
    """Weights are divided by their sum before they are added up. No scores in a row tie, so each share is 0 or 1."""
    rows, length, known = s.pick([2, 3, 1, 8]), s.pick([64, 100, 130, 33]), len(s.tiles)
    shape, width = (rows, length), s.pick(SIDES)
    scores = s.let(f"({s.loaded(shape, 'f32')} * {length} + {iota(shape, 1)}.astype(f32)) * f32(1000)", shape, "f32")
    weights = s.let(f"jnp.exp({scores} - jnp.max({scores}, 1, keepdims=True))", shape, "f32")
    total = s.let(f"jnp.sum({weights}, 1, keepdims=True)", (rows, 1), "f32")
    division = s.pick([f"/ {total}", f"* (1 / {total})", f"* jnp.reciprocal({total})", f"* (2 / {total})"])
    if s.one_in(2):
        mean = s.let(dot(f"({weights} {division})", s.loaded((length, width), "f32"), "f32"), (rows, width), "f32", 16)
    else:
        terms = f"{weights} * {s.loaded(shape, 'f32')} {division}"
        mean = s.let(f"jnp.sum({terms}, 1, keepdims=True)", (rows, 1), "f32", 16)
    s.result(mean)
    del s.tiles[known:]
