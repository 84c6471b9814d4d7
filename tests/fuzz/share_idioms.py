"""Programs or threads that each work on their own rows or columns of a product, which `join_tiles` stacks."""


def share_of_product(s, own, shape, axis, steps, left, right, extra):
    """Lines that set `share`, an f32 tile, for member `own`, whose part lies along `axis`.

    `left` and `right` are the operands at step `j`, `extra` is a tile of the member's, and `limit` is a shared scalar.
    """
    rows, columns = shape

    def iota(along):
        return f"jnp.arange({shape[along]}, dtype=i32)[{['None, :', ':, None'][along == 0]}]"

    size, body = shape[axis], s.fresh("body")
    place = f"({iota(axis)} + {s.pick([f'{own} * {size}'] * 5 + [own, f'{own} * {size + 1}', '0'])})"
    changes = [
        f"x + {extra}",
        f"jnp.where({place} >= {iota(1 - axis)} + j, x, f32(-1))",
        f"jnp.where({place} < limit * 5, x, {extra})",
        f"x - x.max({1 - axis}, keepdims=True)",
        f"x + ({place} % 3).astype(f32)",
        f"x + {iota(s.pick([0, 1]))}.astype(f32)",
        f"x + jnp.float32({own})",
        f"x - x.max({s.pick([axis, None])}, keepdims=True)",
        f"x + x[{s.pick([':1', ':, :1', '-1:', ':, -1:', '::-1', ':, ::-1'])}]",
        f"x.T.reshape{shape}",
        f"x.reshape({rows * columns}).reshape{shape}",
        f"jnp.concatenate([x[:, 1:], {extra}[:, :1]], 1)",
        f"jnp.concatenate([{extra}[:1], x[:-1]], 0)",
        f"jnp.cumsum(jnp.clip(x, -2, 2), {s.pick([0, 1])})",
        f"lax.cond({s.pick(['j', 'limit', own])} % 2 == 0, lambda: x * 2, lambda: {s.pick(['x', extra, 'x * 0'])})",
    ]

    def changed():
        return [f"x = {s.pick(changes)}" for _ in range(s.pick([0, 1, 1, 2]))]

    step = [f"x = {left} @ {right}", *changed()]
    if s.one_in(2):
        step += [
            f"top = jnp.maximum(peak, x.max({1 - axis}, keepdims=True))",
            "x = jnp.maximum(x - top + 8, f32(0))",
            f"x = {f'x @ jnp.ones({columns, columns}, f32)' if s.one_in(2) else 'x'}",
            "return top, jnp.where(top == peak, total, f32(0)) + x",
        ]
    else:
        step.append(s.pick(["return peak, total + x"] * 6 + ["return peak + 1, x", "return peak, total"]))
    first = s.pick([f"jnp.zeros({shape}, f32)"] * 2 + [extra, f"jnp.zeros({shape}, f32) + {iota(axis)}.astype(f32)"])
    carry = f"(jnp.zeros({(rows, 1) if axis == 0 else (1, columns)}, f32), {first})"
    trips = s.pick([steps] * 6 + [f"limit % {steps + 1}", f"({own} + 1) % {steps + 1}"])
    counted = f"lambda c: (c[0] + 1, {body}(*c)), (jnp.int32(0), {carry})"
    loops = [f"lax.fori_loop(0, {trips}, {body}, {carry})"] * 3 + [f"{body}(0, {carry})"]
    loops.append(f"lax.while_loop(lambda c: c[0] < {trips}, {counted})[1]")
    lines = [f"def {body}(j, carry):", "    peak, total = carry", *(f"    {line}" for line in step)]
    return [*lines, f"peak, x = {s.pick(loops)}", "j = 1", *changed(), f"share = x{' + peak' * s.one_in(2)}"]


def in_slices(s, scratch, target, shape):
    """Lines that store `share` in two halves, by way of scratch."""
    axis = s.pick([0, 1])
    halves = [f"{':, ' * axis}{part}" for part in (f":{shape[axis] // 2}", f"{shape[axis] // 2}:")]
    return [
        f"{scratch}[...] = share",
        *(f"{target}[{half}] = {scratch}[{half}] + {n}" for n, half in enumerate(halves)),
    ]


def shared_operand(s):
    """An axis of the grid cuts one operand, and every step of it reads the whole of the other."""
    along = s.pick([axis for axis, n in enumerate(s.grid) if n > 1] or [None])
    axis, steps, depth = s.pick([0, 1]), s.number(1, 3), 8
    shape, follows = (s.pick([8, 4, 3, 16]), s.pick([8, 16, 5])), [along if n == axis else None for n in range(2)]
    short = [int(n == axis and along is not None and s.may("zeros", 6)) for n in range(2)]
    shared = [along] * (along is not None)
    left = s.input((shape[0], steps * depth), "f32", follows=[follows[0], None], short=[short[0], 0], shared=shared)
    right = s.input((steps * depth, shape[1]), "f32", follows=[None, follows[1]], short=[0, short[1]], shared=shared)
    extra, part = s.input(shape, "f32", follows=follows, short=short), f"pl.ds(j * {depth}, {depth})"
    s.emit(f"limit = abs({s.input((1,), 'f32', shared=shared).name}[0]).astype(i32)")
    operands = f"{left.name}[:, {part}]", f"{right.name}[{part}, :]", f"{extra.name}[...]"
    lines = share_of_product(s, "0" if along is None else f"g{along}", shape, axis, steps, *operands)
    target = s.output(shape, "f32", follows=follows, short=short).name
    lines += in_slices(s, s.buffer(shape, "f32").name, target, shape) if s.one_in(5) else [f"{target}[...] = share"]
    for line in lines:
        s.emit(line)


def threads_product(s):
    """The same for the threads of a block."""
    axis, steps, depth, (rows, columns), threads = s.pick([0, 0, 1]), s.number(1, 3), 8, s.tile, s.threads
    whole = (rows * threads, columns) if axis == 0 else (rows, columns * threads)
    left, right = s.input((whole[0], steps * depth), "f32"), s.input((s.points, steps * depth, whole[1]), "f32")
    down, across = (f"pl.ds(t * {n}, {n})" if k == axis else ":" for k, n in enumerate(s.tile))
    part, extra = f"pl.ds(j * {depth}, {depth})", f"{s.input(whole, 'f32')}[{down}, {across}]"
    operands = f"{left}[{down}, {part}]", f"{right}[g, {part}, {across}]", extra
    target = f"{s.workspace((s.points, s.blocks, *whole), 'f32')}.at[g, b, {down}, {across}]"
    lines = ["limit = table[6]", *share_of_product(s, "t", s.tile, axis, steps, *operands)]
    if s.one_in(3):
        lines += in_slices(s, f"{s.declare('sums', f'plgpu.SMEM({threads, *s.tile}, f32)')}.at[t]", target, s.tile)
    else:
        lines.append(f"{target}[...] = share")
    s.do(s.here.actors, *lines)
