"""Dots, softmaxes and reductions as kernels spell them, each drawn on both sides of what a rewrite asks for.

Weights are powers of two, or else 0 and 1, so that sums of them are exact in any order too.
"""

from fuzz.values import Counter, listed

SIDES = (8, 16, 16, 12, 32, 17, 24, 9, 3, 1)
_LENGTHS = (32, 64, 48, 33, 100, 16)


def _dot_types(s):
    operand = s.pick(["f32", "f32", "f32", "bf16", "i8", "f16", "u8", "i32", "i16"])
    return operand, "i32" if operand[0] in "iu" else "f32"


def dot(x, y, dtype, spec="...mk,...kn->...mn"):
    return f"jnp.einsum('{spec}', {x}, {y}, preferred_element_type={dtype})"


def iota(shape, axis):
    return f"lax.broadcasted_iota(i32, {shape}, {axis % len(shape)})"


def _limit(s, size, others):
    """Where a mask ends: a template with a field for the iota of each axis in `others`."""
    kind = s.pick(["constant", "scalar", *others, *others])
    if kind == "constant":
        return str(s.number(0, size))
    if kind == "scalar":
        return f"({s.index(size + 1)})"
    return f"{s.pick([1, 1, 2, max(1, size // 4), -1])} * {{{kind}}} + {s.number(0, size // 2)}"


def _kept(s, limit, shape, axis, sign="<"):
    rows = iota(shape, -2) if len(shape) > 1 else "0"
    return s.let(f"{iota(shape, axis)} {sign} {limit.format(batch=iota(shape, 0), row=rows)}", shape, "bool")


def matmul(s):
    """The summed axis is walked by the grid, by loops, or by both."""
    (operand, dtype), m, n, k = _dot_types(s), s.pick(SIDES), s.pick(SIDES), s.pick([16, 32, 16, 8, 3])
    axes = list(range(len(s.grid)))
    depth = axes.pop() if axes and axes[-1] not in s.parallel and s.indent == 1 and s.one_in(2) else None
    rows, columns, *_ = (*axes, None, None)
    short = [s.number(0, size - 1) if s.may("zeros", 4) else 0 for size in (m, n, k)]
    loops = [s.number(2, 3) for _ in range(s.pick([0, 1, 1, 1, 2]))]
    steps = loops[0] * loops[-1] ** (len(loops) - 1) if loops else 1
    x = s.input((m, steps * k), operand, follows=(rows, depth), short=(short[0], short[2]))
    is_transposed, is_packed = s.one_in(3), s.may("packed", 4)
    order = slice(None, None, -1 if is_transposed else 1)
    weights = "i4" if is_packed else operand
    y = s.input((steps * k, n)[order], weights, follows=(depth, columns)[order], short=(short[2], short[1])[order])
    out = s.output((m, n), dtype, follows=(rows, columns), short=short[:2], shared={depth})

    def product(step):
        other = s.pick([step] * 5 + [f"{steps - 1} - ({step})", "0"])
        left = s.let(f"{x.name}[:, pl.ds(({step}) * {k}, {k})]", (m, k), operand)
        right = s.let(f"{y.name}[{', '.join([f'pl.ds(({other}) * {k}, {k})', ':'][order])}]", (k, n)[order], weights)
        right = f"{right}.astype(i32).astype({operand})" if is_packed else right
        return dot(left, right, dtype, "mk,nk->mn" if is_transposed else "mk,kn->mn")

    def walk(start, trips, step):
        if not trips:
            return s.let(f"{start} + {product(step)}", (m, n), dtype)
        name, counter, total = s.fresh("body"), s.fresh("k"), s.fresh("c")
        with s.function(f"def {name}({counter}, {total}):"):
            s.emit(f"return {walk(total, trips[1:], f'({step}) * {trips[0]} + {counter}')}")
        return s.let(f"lax.fori_loop(0, {trips[0]}, {name}, {start})", (m, n), dtype)

    def finish(total):
        bias = s.loaded((1, n), dtype) if s.one_in(3) else f"{dtype}(1)"
        s.emit(f"{out.name}[...] = " + s.pick([f"{total}", f"jnp.maximum({total}, {bias})", f"{total} * 2 + {bias}"]))

    zeros, known = f"jnp.zeros({(m, n)}, {dtype})", len(s.tiles)
    if depth is None:
        finish(walk(s.pick([zeros, zeros, s.loaded((m, n), dtype)]), loops, "0"))
    else:
        total = s.buffer((m, n), dtype) if s.one_in(2) else out
        with s.when(f"g{depth} {s.pick(['== 0', '< 1'])}"):
            s.emit(f"{total.name}[...] = {zeros}")
        s.emit(f"{total.name}[...] = {walk(f'{total.name}[...]', loops, '0')}")
        with s.when(f"g{depth} == {s.grid[depth] - 1}"):
            finish(f"{total.name}[...]")
    del s.tiles[known:]  # Their bounds are not tracked.


def masked_dot(s):
    """Masks on the operands and on the result end at a constant, at a scalar, or where the batch or the row says."""
    (operand, dtype), (m, k, n) = _dot_types(s), (s.pick(SIDES) for _ in range(3))
    batch = s.pick([(), (2,), (3,), (4,)])
    others = ["batch"] * len(batch)
    limit, masks_loads = _limit(s, k, others), not s.one_in(3)

    def side(shape, axis):
        ref, fill = s.input(shape, operand).name, f"{operand}({int(s.one_in(8))})"
        if s.one_in(8):
            return f"{ref}[...]"
        mask = _kept(s, _limit(s, k, [*others, "row"]) if s.one_in(6) else limit, shape, axis)
        return (
            f"pl.load({ref}, ..., mask={mask}, other={fill})"
            if masks_loads
            else f"jnp.where({mask}, {ref}[...], {fill})"
        )

    shape = (*batch, m, n)
    x = s.let(dot(side((*batch, m, k), -1), side((*batch, k, n), -2), dtype), shape, dtype, 64 * k)
    axis = s.pick([-1, -1, -2])
    mask = _kept(s, _limit(s, shape[axis], others + ["row"] * (axis == -1)), shape, axis, s.pick(["<", "<=", ">"]))
    kind = s.pick(["plain", "select", "select", "store"])
    if kind == "store":
        s.emit(f"pl.store({s.output(shape, dtype, filled=False).name}, ..., {x}, mask={mask})")
    else:
        s.result(s.let(f"jnp.where({mask}, {x}, {dtype}(0))", shape, dtype, x.bound) if kind == "select" else x)


def ragged_batch(s):
    """Each matrix of a batch has a length of its own along one axis of the dot."""
    (operand, dtype), batch = _dot_types(s), s.number(2, 3)
    sizes = {"m": s.pick([3, 8, 9]), "k": s.pick([8, 12, 16]), "n": s.pick([8, 9, 16])}
    ragged = s.pick("kkkmn")
    step = sizes[ragged] // batch
    limit = s.pick([f"{step} * ({{batch}} + 1)", f"{step} * {{batch}} + 1", f"{sizes[ragged]} - {step} * {{batch}}"])

    def side(axes):
        shape = (batch, *(sizes[axis] for axis in axes))
        ref = s.input(shape, operand).name
        if ragged not in axes:
            return f"{ref}[...]"
        return f"pl.load({ref}, ..., mask={_kept(s, limit, shape, 1 + axes.index(ragged))}, other={operand}(0))"

    right = s.pick(["kn", "nk"])
    text = dot(side("mk"), side(right), dtype, f"bmk,b{right}->bmn")
    s.result(s.let(text, (batch, sizes["m"], sizes["n"]), dtype, 2**10))


def recurrence(s):
    """A loop multiplies its carry by weights that stay the same, unless it writes to them."""
    rows, n, dtype = s.pick([3, 8, 13]), s.pick([8, 9, 16]), s.pick(["f32", "i32"])
    weights, name = s.input((n, n), dtype).name, s.fresh("body")
    if is_written := s.one_in(4):
        s.emit(f"{(copy := s.buffer((n, n), dtype).name)}[...] = {weights}[...]")
        weights = copy
    start, spec = s.loaded((rows, n), dtype), s.pick(["mk,kn->mn", "mk,nk->mn"])
    with s.function(f"def {name}(k, c):"):
        s.emit(f"c = jnp.fmod({dot('c', f'{weights}[...] * 2', dtype, spec)}, {dtype}(7))")
        if is_written:
            s.emit(f"{weights}[0] = c[0]")
        s.emit("return c")
    s.result(s.let(f"lax.fori_loop(0, {s.pick([2, 3, s.index(3)])}, {name}, {start})", (rows, n), dtype, 8))


def limited_result(s):
    """A branch or a loop gives both a tile and the scalar that says how much of it is wanted."""
    (operand, dtype), n = _dot_types(s), s.pick(SIDES[:-2])
    x, y, seed = s.tile((n, n), operand), s.tile((n, n), operand), s.loaded((), "i32")
    pairs = [f"({seed} % {n}, {dot(x, y, dtype)})", f"(({seed} * {seed}) % {n}, {dot(y, x, dtype)})"]
    if s.one_in(3):
        step = f"lambda _, c: ((c[0] * 3 + 1) % {n}, c[1] + {dot(y, x, dtype)})"
        control = f"lax.fori_loop(0, {s.index(3)}, {step}, {pairs[0]})"
    else:
        control = f"lax.cond({s.pick([f'{seed} > 0', s.condition()])}, lambda: {pairs[0]}, lambda: {pairs[1]})"
    s.emit(f"{(limit := s.fresh('v'))}, {(tile := s.fresh('v'))} = {control}")
    mask = _kept(s, limit, (n, n), s.pick([0, 1]))
    s.result(s.let(f"jnp.where({mask}, {tile}, {dtype}(0))", (n, n), dtype, 3 * 64 * n))


def _scores(s, shape, scale, kind):
    """Whole multiples of `scale` from -3 to 3, some of them masked, and the mask."""
    rows, length = shape
    if s.one_in(4):
        raw = dot(s.loaded((rows, 8), "f32"), s.loaded((length, 8), "f32"), "f32", "mk,nk->mn")
    else:
        raw = s.loaded(shape, "f32")
    scores = f"jnp.fmod({raw}, f32(4))"
    if s.one_in(2):  # The maximum comes late.
        scores = f"jnp.minimum({scores}, ({iota(shape, 1)} * 4 // {length}).astype(f32))"
    masks = {
        "prefix": lambda: _kept(s, str(s.number(length // 2, length - 1)), shape, 1, ">="),
        "edge": lambda: _kept(s, _limit(s, length, ["row"]), shape, 1, s.pick(["<", ">"])),
        "whole row": lambda: _kept(s, "0", shape, 0, "!="),
        "any": lambda: s.loaded(shape, "bool"),
    }
    # Each kind of sum is most at risk under one mask.
    risks = {"guarded": ("whole row", "f32(-np.inf)"), "logits": ("prefix", "np.finfo(f32).min")}
    mask, fill = s.pick(list(masks)), s.pick(["f32(-np.inf)", "f32(-np.inf)", "np.finfo(f32).min", None])
    if kind in risks and s.one_in(2):
        mask, fill = risks[kind]
    scores, keep = f"{scores} * f32({scale})", masks[mask]()
    return s.let(f"jnp.where({keep}, {scores}, {fill})" if fill else scores, shape, "f32"), keep


def softmax(s):
    """Sums of weights, in one go or with a running maximum. A row that has no finite answer gives -1."""
    rows, length, known = s.pick([2, 3, 1, 2, 8]), s.pick([64, 100, 130, 33]), len(s.tiles)
    (exp, scale), shape = s.pick([("jnp.exp2", 1), ("jnp.exp", 1000)]), (rows, length)
    kind, width = s.pick(["sum", "guarded", "logits", "values", "dot", "dot", "narrowed"]), s.pick(SIDES)
    width, lanes = width if kind == "dot" else 1, s.pick([1, 1, 4])  # TPU kernels keep the maximum in many lanes.

    def total(weights, scores, keep):
        if kind == "dot":
            operand = s.pick(["f32", "bf16"])
            return dot(f"{weights}.astype({operand})", s.loaded((length, width), operand), "f32")
        terms = {
            "sum": lambda: weights,
            "guarded": lambda: f"jnp.where({keep}, {weights}, f32(0))",
            "logits": lambda: f"{weights} * {scores}",
            "values": lambda: f"{weights} * {s.loaded(shape, 'f32')}",
            # Beyond float16, but for the weight.
            "narrowed": lambda: f"({weights} * jnp.where({scores} < 3, f32(2**16), f32(2**10))).astype(f16)",
        }[kind]()
        return f"jnp.sum({terms}, 1, f32, keepdims=True)"

    def weights(scores, peak):
        guards = ["jnp.where({0} == -np.inf, f32(0), {0})", "jnp.where(jnp.isfinite({0}), {0}, f32(0))"]
        shift = s.pick([*guards, f"jnp.maximum({{0}}, f32({-scale}))"]).format(peak) if s.one_in(3) else peak
        exponents = [f"({scores} - {shift}) * 2", f"({shift} - {scores}) / -0.5"]
        return s.let(f"{exp}({s.pick(exponents) if s.one_in(4) else f'{scores} - {shift}'})", shape, "f32")

    if s.one_in(3):
        name, counter = s.fresh("body"), Counter(s.fresh("k"), s.number(2, 3))
        with s.function(f"def {name}({counter.name}, carry):"):
            s.emit(f"{counter.name} = jnp.asarray({counter.name}, i32)")
            s.counters.append(counter)
            scores, keep = _scores(s, shape, scale, kind)
            peak = s.let(f"jnp.maximum(carry[0], jnp.max({scores}, 1, keepdims=True))", (rows, lanes), "f32")
            part = total(weights(scores, f"{peak}[:, :1]" if lanes > 1 else peak), scores, keep)
            s.emit(f"return {peak}, {exp}(carry[0] - {peak})[:, :1] * carry[1] + {part}")
        first = [
            f"jnp.full({(rows, lanes)}, {s.pick(['-np.inf', -3 * scale])}, f32)",
            f"jnp.zeros({(rows, width)}, f32)",
        ]
        answer = f"lax.fori_loop(0, {counter.limit}, {name}, {listed(first)})[1]"
    else:
        scores, keep = _scores(s, shape, scale, kind)
        tile = weights(scores, f"jnp.max({scores}, 1, keepdims=True)")
        answer = total(tile, scores, keep) + f" / jnp.sum({tile}, 1, keepdims=True)" * s.one_in(2)
    x = s.let(answer, (rows, width), "f32")
    s.result(s.let(f"jnp.where(jnp.isfinite({x}), {x}, f32(-1))", x.shape, "f32"))
    del s.tiles[known:]


def reduction(s):
    """A long axis is reduced, and perhaps a second time by what waits for the first total."""
    dtype, shape = s.pick(["f32", "i32", "f32", "u32"]), (s.pick([1, 2, 3, 8]), s.pick(_LENGTHS))
    x, axes = s.tile(shape, dtype), s.pick([(1,), (1,), (0, 1), (0,)])
    small = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    forms = ["jnp.sum({x}, {axes}, {dtype}, keepdims=True)", "jnp.max({x}, {axes}, keepdims=True)"]
    total = s.let(s.pick(forms).format(x=x, axes=axes, dtype=dtype), small, dtype, 2**13)
    if s.one_in(2):
        x = s.let(f"{x} - {total}", shape, dtype, 2**14)
        total = s.let(s.pick(forms).format(x=x, axes=axes, dtype=dtype), small, dtype, 2**24)
        s.result(s.pick([total, x]))
    s.result(total)


def expression(s):
    s.result(s.value(s.shape(), s.dtype(), s.number(2, 3)))


def signed_division(s):
    """Long runs of consecutive integers, which a compiler may take to have runs of equal quotients."""
    shape = s.pick([(128,), (64,), (4, 64), (64, 8), (256,), (100,), (2, 16, 16)])
    x = s.divided_range(shape)
    if s.one_in(3):
        x = s.let(f"{s.input((5,), 'i32').name}[{x} % 5]", shape, "i32")
    s.result(x)


def regrouping(s):
    """A reshape that splits or merges axes, between two computations."""
    a, b, c, dtype = s.number(2, 4), s.pick([2, 3, 8]), s.pick(SIDES), s.pick(["i32", "f32"])
    shapes = [(a * b, c), (a, b, c), (b, a, c), (a, b * c), (a, c, b)]
    before = s.pick(shapes)
    after = s.pick([shape for shape in shapes + shapes[:3] if shape is not before])
    x = s.let(f"({s.tile(before, dtype)} * 2).reshape({after})", after, dtype, 16)
    if s.one_in(2):
        x = s.let(f"jnp.sum({x}, {(axis := s.number(0, 1))}, {dtype})", after[:axis] + after[axis + 1 :], dtype, 2**13)
    s.result(x)


def special_floats(s):
    """Infinities, NaN and negative zero, where an algebraic shortcut or a skipped lane would lose them."""
    shape, known = (s.pick(SIDES), s.pick(SIDES + _LENGTHS[:2])), len(s.tiles)

    def special(shape):
        x, rare = s.loaded(shape, "f32"), s.pick(["np.inf", "-np.inf", "np.nan", "-0.0"])
        return s.let(f"jnp.where({x} == 8, f32({rare}), {x})", shape, "f32")

    x, y, axis = special(shape), special(shape), s.number(0, 1)
    line = tuple(1 if n == axis else size for n, size in enumerate(shape))
    forms = [f"{x} * f32(0)", f"{x} - {x}", f"f32(1) / ({x} + f32(0))", f"f32(1) / (f32(0) - {x})", f"f32(1) / -{x}"]
    forms += [f"jnp.maximum({x}, {y})", f"jnp.minimum({x}, f32(np.inf))", f"jnp.where({x} == {x}, {y}, f32(3))"]
    forms += [f"jnp.where(~({x} < {y}), {x}, {y})", f"lax.cummax({x}, {axis}, False)", f"jnp.cumsum({x}, {axis})"]
    choices = [(form, shape) for form in forms]
    choices += [(f"jnp.{name}({x}, {axis}, keepdims=True)", line) for name in ("max", "min", "sum")]
    choices.append((f"jnp.argmax({x}, {axis}, keepdims=True).astype(f32)", line))
    if s.one_in(3):
        rows = s.pick(SIDES)
        left = (rows, shape[1])
        masked = f"jnp.where({_kept(s, _limit(s, shape[1], ['row']), left, 1)}, {s.loaded(left, 'f32')}, f32(0))"
        choices = [(dot(masked, f"{x}.T", "f32"), (rows, shape[0]))]
    s.result(s.let(*s.pick(choices), "f32"))
    del s.tiles[known:]
