"""Draws what threads, warps, blocks and the points of a grid do together, but for rings of copies."""

from fuzz.channels import Channel, in_warps
from fuzz.choreography import TABLE, Actor, Count, Nest, Scope, fold, indented

# Control.


def loop(s):
    count = s.count(4)
    with s.tally(count) as base, s.loop(count, base):
        s.block()


def persistent_loop(s):
    with s.persistent_loop(s.grid_names, s.points):
        s.block()


def branch(s):
    with s.branch():
        s.block()


def told_count(s):
    """A loop whose trip count one thread works out from its tile, and tells the others."""
    teller, p, name = s.actor(), s.here.position, s.fresh("n")
    channel = Channel(s, teller, list(map(Actor, range(s.threads))), s.here.most)
    slot = f"{s.declare('count', f'plgpu.SMEM(({channel.depth},), i32)')}[{channel.slot(p)}]"
    s.tallies.append(name)
    s.do([teller], *channel.acquire(p), f"{slot} = acc[0, 0] % 3", *channel.publish(p))
    s.do(None, *channel.receive(p), f"{name} = {slot}", *channel.release(p))
    count = Count(name, 2, frozenset(["g", "b", "time"]))
    with s.tally(count) as base, s.loop(count, base):
        s.block()


def warps(s):
    """The warps start from their thread's tile, which then takes in theirs. Other threads may join in."""
    thread = s.actor()
    own = [thread._replace(warp=w) for w in range(4)]
    kept = s.declare("kept", f"plgpu.SMEM({4, *s.tile}, i32)")
    actors = own[: s.number(2, 4)] + [x for x in s.here.actors if x != thread and s.one_in(2)]
    with s.nest(in_warps, warps_of=thread.thread, actors=tuple(actors)):
        s.do(own, "acc = acc + w")
        s.block()
        s.do(own, f"{kept}[w] = acc")
    s.do([thread], fold(f"{kept}[0] + {kept}[1] * 5 - {kept}[2] + {kept}[3] * 7"))


def collective_scope(s):
    scope = Scope()
    with s.scoped(scope.buffers, is_collective=True, scope=scope, position="0", most=1):
        s.block()
        s.here.body[:] = scope.first + s.here.body + scope.last


# One thread.


def compute(s):
    counter = s.pick(["g", "t", *(x.text for x in s.here.counters)])
    forms = [
        fold(counter),
        fold(f"table[{counter} % {TABLE}]"),
        "acc = acc ^ (acc >> 3)",
        "acc = acc + acc.sum(0, dtype=i32)",
        "acc = lax.while_loop(lambda x: x[0, 0] % 4 != 0, lambda x: x + 1, acc)",
    ]
    s.do(s.some(), s.pick(forms))


def shares(s):
    """Each works on its own rows of an array, which are evenly spaced or nearly so."""
    (rows, columns), own = s.tile, s.pick(["t", "t", "3 - t", "t * t", "t ^ 1", "2 * t + 1"])
    x, y = s.input((10 * rows, columns), "i32"), s.workspace((s.points, s.blocks, 10 * rows, columns), "i32")
    part, scale = f"pl.ds(({own}) * {rows}, {rows})", s.pick(["2", "t", "(t == 1)", "(t + g)", "(t // 2)"])
    s.do(s.here.actors, fold(f"{x}[{part}] * {scale}"), f"{y}[g, b, {part}] += acc")


def accumulate(s):
    """Into an array that everyone shares, in any order."""
    kind, (rows, columns) = s.pick(["add", "max", "min", "xor"]), s.tile
    total, actor = s.workspace((2 * rows, columns), "i32"), s.actor()
    if s.one_in(3):
        s.do(s.some(), f"plgpu.atomic_{kind}({total}.at[pl.ds(g % 2 * {rows}, {rows})], acc)")
        return
    target = f"{total}.at[pl.ds({s.pick(['0', f'g * {rows - 1}', 'g + b - 1'])}, {rows})]"
    s.do([actor], *_send(s, target, f", reduction_op={kind!r}"))


def _send(s, target, options=""):
    staged = s.declare("staged", f"plgpu.SMEM({s.tile}, i32)")
    copy = f"plgpu.copy_smem_to_gmem({staged}, {target}{options})"
    return [f"{staged}[...] = acc", "plgpu.commit_smem()", copy, "plgpu.wait_smem_to_gmem(0)"]


# Hand-overs.


def _hand_over(s, sender, receivers):
    p, value = s.here.position, s.pick(["acc", "acc + 1", "acc >> 1"])
    channel = Channel(s, sender, receivers, s.here.most, plain=True)
    if s.one_in(5) and s.here.scope is s.top:
        place = f"{s.workspace((s.points, s.blocks, channel.depth, *s.tile), 'i32')}.at[g, b, {channel.slot(p)}]"
        write = _send(s, place) if s.one_in(2) else [f"{place}[...] = {value}"]
    else:
        place = f"{s.declare('slots', f'plgpu.SMEM({channel.depth, *s.tile}, i32)')}.at[{channel.slot(p)}]"
        write = [f"{place}[...] = {value}"]
    s.do([sender], *channel.acquire(p), *write, *channel.publish(p))
    got = s.fresh("got")

    def receive():
        s.do(receivers, *channel.receive(p), f"{got} = {place}[...]", *channel.release(p), fold(got))

    return receive


def hand_over(s):
    sender = s.actor()
    _hand_over(s, sender, s.some(but=[sender]))()


def round_trip(s):
    """There and back, or both ways at once. A tile that the sender has read stays live meanwhile."""
    a, before = s.actor(), s.fresh("before")
    b = s.actor(but=[a])
    s.do([a], f"{before} = acc * 7 + {s.pick(['1', 'table[5]', 'acc[0, 0]'])}")
    there = _hand_over(s, a, [b])
    if s.one_in(2):
        there()
        _hand_over(s, b, [a])()
    else:
        _hand_over(s, b, [a])()
        there()
    s.do([a], fold(before))


def shared_tile(s):
    """Everyone writes a row, meets, reads them all, and meets again."""
    actors = s.here.actors
    rows = s.declare("rows", f"plgpu.SMEM({len(actors), s.tile[1]}, i32)")
    meetings = [s.declare("meet", f"plgpu.Barrier(num_arrivals={len(actors)})") for _ in range(2)]
    first, second = ([f"plgpu.barrier_arrive({x})", f"plgpu.barrier_wait({x})"] for x in meetings)
    for n, actor in enumerate(actors):
        s.do([actor], f"{rows}[{n if s.here.in_warps else 't'}] = acc[0]")
    s.do(actors, *first, fold(f"{rows}[...].sum(0, dtype=i32)"), *second)


def lock(s):
    """A semaphore guards a tile that all add to. One of them then waits for the count of those that have."""
    actors, (held, done) = s.some(), (s.declare("count", "plgpu.SemaphoreType.REGULAR((1,))") + ".at[0]" for _ in "ab")
    total, reader = s.declare("total", f"plgpu.SMEM({s.tile}, i32)"), s.actor()
    s.do([reader], f"{total}[...] = acc", f"pl.semaphore_signal({held})")
    s.do(actors, f"pl.semaphore_wait({held})", f"{total}[...] += acc", f"pl.semaphore_signal({held})")
    s.do(actors, f"pl.semaphore_signal({done}, 2)")
    s.do([reader], f"pl.semaphore_wait({done}, {2 * len(actors)})", f"pl.semaphore_wait({held})")
    again = s.declare("again", "plgpu.Barrier()")
    s.do([reader], fold(f"{total}[...]"), f"plgpu.barrier_arrive({again})")
    s.do(actors, f"plgpu.barrier_wait({again})")


def mixed_waits(s):
    """A thread awaits one phase of a barrier, and its warps the next."""
    sender, receiver = s.actor(), s.actor()
    channel, own = Channel(s, sender, [receiver], 2 * s.here.most), [receiver._replace(warp=w) for w in range(4)]
    slots = s.declare("slots", f"plgpu.SMEM({channel.depth, *s.tile}, i32)")
    kept = s.declare("kept", f"plgpu.SMEM({4, *s.tile}, i32)")
    for n, is_warps in enumerate(s.pick([(False, True), (True, False), (True, True)])):
        p = f"(2 * ({s.here.position}) + {n})"
        slot = f"{slots}[{channel.slot(p)}]"
        s.do([sender], *channel.acquire(p), f"{slot} = acc + {n}", *channel.publish(p))
        if is_warps:
            with s.nest(in_warps, warps_of=receiver.thread):
                s.do(own, *channel.receive(p), f"{kept}[w] = {slot} * w")
            s.do([receiver], fold(f"{kept}[...].sum(0, dtype=i32)"), *channel.release(p))
        else:
            s.do([receiver], *channel.receive(p), fold(slot), *channel.release(p))


def between_blocks(s):
    """Each block stores to the next one's memory, or reads or writes it in place."""
    way, sender, receiver, p = s.pick(["store", "read", "write"]), s.actor(), s.actor(), s.here.position
    channel = Channel(s, sender, [receiver], s.here.most, across=["free"] + ["full"] * (way != "store"))
    slots, slot = s.declare("slots", f"plgpu.SMEM({channel.depth, *s.tile}, i32)"), channel.slot(p)
    following = f"(b + 1) % {s.blocks}"
    own, theirs = f"{slots}[{slot}]", f'plgpu.cluster_ref({slots}, {{"b": {following}}})[{slot}]'
    write = [f"{theirs if way == 'write' else own} = acc", *channel.publish(p)]
    if way == "store":
        target = f"{slots}.at[{slot}], {channel.full}.at[{slot}]"
        write = [f'plgpu.async_store_smem(acc, {target}, cluster_idx={following}, cluster_dim="b")']
    s.do([sender], *channel.acquire(p), *write)
    s.do([receiver], *channel.receive(p), fold(theirs if way == "read" else own), *channel.release(p))


def across_grid(s):
    """Each point of the grid hands a tile to another: all at once, or along a chain that runs either way."""
    sender, p, points = s.actor(), s.here.position, s.points
    tiles, ready = s.workspace((s.here.most, points, s.blocks, *s.tile), "i32"), s.fresh("ready")
    s.preamble.append(f"{ready} = pl.get_global(plgpu.SemaphoreType.REGULAR({points, s.blocks}))")
    step = s.pick([1, points - 1])
    other, got = f"(g + {step}) % {points}", s.fresh("got")
    give = [f"{tiles}[{p}, g, b] = acc", f"pl.semaphore_signal({ready}.at[g, b])"]
    wait = f"pl.semaphore_wait({ready}.at[{other}, b]{s.pick(['', f', {p} + 1, decrement=False'])})"
    if s.one_in(2):
        s.do([sender], *give)
        s.do([s.actor()], wait, fold(f"{tiles}[{p}, {other}, b]"))
        return
    take = [f"def {got}():", *indented([wait, f"return {tiles}[{p}, {other}, b]"])]
    s.do([sender], *take, fold(f"lax.cond(g != {s.number(0, points - 1)}, {got}, lambda: acc)"), *give)


# Pipelines.


def _pipeline(s, *, may_store, is_manual=None):
    """The lines that define its body, its arguments, and its operands."""
    (rows, columns), body = s.tile, s.fresh("step")
    grid = [s.count(3, steady=True) for _ in range(s.number(1, 2))]
    indices, delay = "ij"[: len(grid)], s.pick([0, 0, 1])
    specs, operands, lines, names = [], [], [], []
    for n in range(s.number(1, 2)):
        operands.append(s.input((s.number(2, 4) * rows - s.pick([0, 1]), 2 * columns - s.pick([0, 1])), "i32"))
        row = s.pick(["i", "i + g", f"table[i % {TABLE}]", "2 - i"])
        index = f"lambda {', '.join(indices)}: ({row}, {s.pick(['0', indices[-1]])})"
        specs.append(f"plgpu.BlockSpec({s.tile}, {index}, delay_release={delay})")
        names.append(f"block{n}")
        lines += [f"block{n}[0] = carry[0]"] * (may_store and s.one_in(5))
        lines.append(f"carry = carry * 3 + block{n}[...] + indices[-1]")
    options = f"grid=({', '.join(x.text for x in grid)},), in_specs=[{', '.join(specs)}]"
    options += f", max_concurrent_steps={delay + s.number(1, 3)}"
    if may_store and s.one_in(2):
        steps = grid[0].most * grid[-1].most
        operands.append(s.workspace((s.points * s.blocks * steps * rows, columns - s.pick([0, 1])), "i32"))
        place = f"(g * {s.blocks} + b) * {steps} + i" + f" * {grid[-1].most} + j" * (len(grid) - 1)
        options += f", out_specs=[plgpu.BlockSpec({s.tile}, lambda {', '.join(indices)}: ({place}, 0))]"
        names.append("result")
        lines.append("result[...] = carry")
    consumed = [f"consumed{n}" for n in range(len(specs)) if is_manual and not delay]
    lines += ["plgpu.commit_smem()"] * bool(consumed)
    lines += [f"plgpu.barrier_arrive({name})  # Of the pipeline." for name in consumed]
    options += f", manual_consumed_barriers={bool(consumed)}" * (is_manual is not None)
    header = f"def {body}({', '.join(['indices', *names, *consumed, 'carry'])}):"
    return [header, *indented([*lines, "return carry"])], f"{body}, {options}", ", ".join(operands)


def pipeline(s):
    lines, arguments, operands = _pipeline(s, may_store=True)
    s.do([s.actor()], *lines, f"acc = plgpu.emit_pipeline({arguments}, init_carry=acc)({operands})")


def specialised_pipeline(s):
    lines, arguments, operands = _pipeline(s, may_store=s.threads == 2, is_manual=s.one_in(2))
    kept, context = s.declare("kept", f"plgpu.SMEM({s.threads, *s.tile}, i32)"), s.fresh("context")
    options = f'memory_registers=40, wg_axis="t", num_compute_wgs={s.threads - 1}, compute_context={context}'
    lines += [f"def {context}(steps, acc=acc):", f"    {kept}[t] = steps(acc)"]
    lines.append(f"plgpu.emit_pipeline_warp_specialized({arguments}, {options})({operands})")
    s.here.body.append(Nest(lambda *_: lines, [], is_collective=True))
    s.do(map(Actor, range(s.threads - 1)), f"acc = {kept}[t]")
