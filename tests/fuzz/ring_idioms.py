"""Draws rings of slots that copies fill, which `forward_feeds` looks for, and rings that it must leave alone."""

import contextlib

from fuzz.channels import Channel
from fuzz.choreography import Count, fold, plus, when

_NEAR_MISSES = ("written slot", "written source", "other prologue", "two copies", "relay", "patched slot", "constants")


class _Ring:
    def __init__(self, s):
        self.s, (rows, columns) = s, s.tile
        self.miss = s.pick(_NEAR_MISSES) if s.one_in(3) else None
        self.producer = s.loader or s.actor()
        self.consumers = [self.producer] if not s.loader and s.one_in(5) else s.some(but=[self.producer])
        if self.miss == "written slot":
            del self.consumers[1:]
        elif self.producer not in (s.loader, *self.consumers) and s.one_in(6):
            self.consumers.append(self.producer)
        has_threads = all(x.warp is None for x in self.consumers)
        self.use = s.pick(["read"] * 4 + ["window"] + ["wgmma"] * has_threads + ["tcgen05"])
        if self.use == "tcgen05":
            del self.consumers[1:]
        if self.miss == "written slot" and self.use in ("window", "tcgen05"):
            self.use = "read"
        self.is_multicast = s.spans_cluster and self.miss in (None, "two copies") and s.one_in(2)
        self.count = s.count(6, least=int(self.use in ("tcgen05", "window")))
        self.channel = Channel(
            s,
            self.producer,
            self.consumers,
            s.here.most * self.count.most,
            fills=1 + (self.miss == "two copies"),
            least=1 + (self.use == "window"),
            across=["free"] * self.is_multicast,
            tensor_core=self.use == "tcgen05",
        )
        self.dtype = s.pick(["f32", "bf16", "i8"] if self.use in ("wgmma", "tcgen05") else ["i32", "f32", "bf16", "i8"])
        self.parts = s.threads if self.miss != "written source" and s.one_in(2) else 1  # A thread reads one of them.
        self.slots = s.declare("ring", f"plgpu.SMEM({self.channel.depth, self.parts * rows, columns}, {self.dtype})")
        self.source = s.source(self.dtype, is_alike=self.is_multicast)
        self.other = s.source(self.dtype, is_alike=self.is_multicast) if s.one_in(2) else self._shifted
        if self.miss == "written source":
            self._write_source()
        self.relay = s.actor(but=self.consumers) if self.miss in ("relay", "patched slot") else None
        if self.relay:
            self.told = s.declare("told", f"plgpu.Barrier(num_barriers={self.channel.depth})")
        s.drawn |= {"ring", self.use, self.miss or "plain ring", *["multicast"] * self.is_multicast}

    def _shifted(self, k, rows):
        return self.source(f"({k} + 1)", rows)

    def _write_source(self):
        s, (rows, columns) = self.s, self.s.tile
        array = s.workspace((s.points, s.blocks, s.here.cost, self.count.most * rows, columns), self.dtype)
        own = f"g, b, ({s.here.position}) % {s.here.cost}"
        part = f"{array}[{own}, pl.ds({s.number(0, self.count.most - 1) * rows}, {rows})]"
        s.do([self.producer], f"{part} = (acc % 5).astype({self.dtype})")
        self.source = lambda k, _: f"{array}.at[{own}, pl.ds({k} * {rows}, {rows})]"

    def fill(self, base, k, *, is_early=False, only_if=None):
        p, channel, rows = plus(base, k), self.channel, self.parts * self.s.tile[0]
        slot, source = channel.slot(p), self.other if is_early and self.miss == "other prologue" else self.source
        copies = [(source(k, (0, rows)), f"{self.slots}.at[{slot}]")]
        if self.miss == "two copies":
            halves = (source, (0, rows // 2)), (self.other, (rows // 2, rows - rows // 2))
            copies = [(x(k, half), f"{self.slots}.at[{slot}, pl.ds{half}]") for x, half in halves]
        options = f"{channel.full}.at[{slot}]" + ', collective_axes="b"' * self.is_multicast
        lines = [f"plgpu.copy_gmem_to_smem({x}, {target}, {options})" for x, target in copies]
        if self.miss == "constants":
            store = f"{self.slots}[{slot}] = jnp.full({rows, self.s.tile[1]}, {self.s.pick([0, 0, 3])}, {self.dtype})"
            is_set = self.s.pick(["0 == 0", "0 == 0", f"{k} == 1", f"{k} > 1"])
            stores = when(is_set, [store, "plgpu.commit_smem()", *channel.publish(p)])
            lines = stores + when(f"~jnp.bool_({is_set})", lines)
        elif only_if and self.s.one_in(3):
            return when(only_if, channel.acquire(p)) + [f"{line[:-1]}, predicate={only_if})" for line in lines]
        return when(only_if, channel.acquire(p) + lines) if only_if else channel.acquire(p) + lines

    def part(self, p):
        rows = self.s.tile[0]
        return f"{self.slots}.at[{self.channel.slot(p)}{f', pl.ds(t * {rows}, {rows})' * (self.parts > 1)}]"

    def receive(self, p):
        s, channel = self.s, self.channel
        if self.relay:
            told, patch = f"{self.told}.at[{channel.slot(p)}]", []
            if self.miss == "patched slot":
                row = f"{self.slots}[{channel.slot(p)}, {s.pick(['0', f'table[2] % {s.tile[0]}'])}]"
                patch = when(
                    s.pick(["True", f"{p} == 1", "table[3] > 0"]), [f"{row} = {row} * 0", "plgpu.commit_smem()"]
                )
            s.do([self.relay], *channel.receive(p), *patch, f"plgpu.barrier_arrive({told})")
            s.do(self.consumers, f"plgpu.barrier_wait({told})")
        else:
            s.do(self.consumers, *channel.receive(p))
        if self.miss == "written slot":
            part = f"{self.slots}[{channel.slot(p)}{s.pick(['', ', 0', ', :, 1:'])}]"
            s.do(self.consumers, f"{part} = -{part}", "plgpu.commit_smem()")

    def read(self, p):
        s, (rows, columns), part = self.s, self.s.tile, self.part(p)
        forms = [
            "[...]",
            "[...]",
            f".transpose((1, 0))[...].reshape{s.tile}",
            f"[...].T.reshape{s.tile}",
            f"[{s.pick([rows - 1, f't % {rows}', f'({p}) % {rows}', f'table[4] % {rows}'])}]",
            f"[:, pl.ds({s.pick([columns - 1, f'({p}) % {columns}'])}, 1)]",
            f"[{s.number(0, rows - 1)}, {s.number(0, columns - 1)}]",
            f"[{s.pick(['1:', '::2'])}].astype(i32).sum(0, dtype=i32)",
        ]
        return [fold(f"{part}{s.pick(forms)}.astype(i32)") for _ in range(s.pick([1, 1, 2]))]

    def consume(self, base, k):
        s, channel, p = self.s, self.channel, plus(base, k)
        self.receive(p)
        slot = self.part(p)
        if self.use == "window":  # The slot before is still held.
            before = f"({p} - 1)"
            earlier = self.part(f"jnp.maximum({before}, {base})") + "[...]"
            s.do(
                self.consumers,
                *self.read(p),
                fold(f"{earlier}.astype(i32)"),
                *when(f"{k} > 0", channel.release(before)),
            )
        elif self.use == "wgmma":
            left = slot + "[...]" * s.one_in(3)
            s.do(self.consumers, f"plgpu.wgmma({self.total}, {left}, {self.weights})", "plgpu.wgmma_wait(0)")
            s.do(self.consumers, *channel.release(p))
        elif self.use == "tcgen05":
            release = [line.replace("barrier_arrive", "tcgen05_commit_arrive") for line in channel.release(p)]
            s.do(
                self.consumers, f"plgpu.tcgen05_mma({self.total}, {slot}, {self.weights}, accumulate={k} > 0)", *release
            )
        else:
            s.do(self.consumers, *self.read(p), *channel.release(p))

    @contextlib.contextmanager
    def consuming(self, base):
        """What the consumers do before and after their loop."""
        s, (rows, columns) = self.s, self.s.tile
        if self.use in ("read", "window"):
            yield
            if self.use == "window":
                last = f"({plus(base, self.count.text)} - 1)"
                s.do(self.consumers, *self.read(last), *self.channel.release(last))
            return
        self.weights = s.weights(self.dtype, self.consumers)
        wide = "i32" if self.dtype == "i8" else "f32"
        if self.use == "wgmma":
            self.total = s.fresh("total")
            with s.scoped({self.total: f"plgpu.ACC({s.tile}, {wide})"}):
                yield
                s.do(self.consumers, fold(f"{self.total}[...].astype(i32)"))
            return
        reader, p = s.actor(), s.here.position
        result = Channel(s, self.consumers[0], [reader], s.here.most, tensor_core=True)
        memory = s.declare("tmem", f"plgpu.TMEM({rows, result.depth * columns}, {wide})")
        self.total = f"{memory}.at[:, pl.ds({result.slot(p)} * {columns}, {columns})]"
        s.do(self.consumers, *result.acquire(p))
        yield
        s.do(self.consumers, f"plgpu.tcgen05_commit_arrive({result.full}.at[{result.slot(p)}])")
        load = fold(f"plgpu.async_load_tmem({self.total}).astype(i32)")
        s.do([reader], *result.receive(p), load, "plgpu.wait_load_tmem()", *result.release(p))

    def prologue(self, base, ahead):
        s, n = self.s, self.count.text
        if s.one_in(2):
            with s.loop(Count(f"jnp.minimum({ahead}, {n})", ahead)) as k:
                s.do([self.producer], *self.fill(base, k, is_early=True))
            return
        for k in range(min(ahead, self.count.most)):
            s.do([self.producer], *self.fill(base, k, is_early=True, only_if=None if n.isdigit() else f"{k} < {n}"))

    def produce(self, base):
        """In a loop of its own, which may be cut in two, or be two that are nested."""
        s, n, most = self.s, self.count.text, self.count.most
        if self.miss == "other prologue" or s.one_in(3):
            self.prologue(base, ahead := s.number(1, self.channel.depth))
            with s.loop(Count(f"({n} - {ahead})", most)) as k:
                s.do([self.producer], *self.fill(base, f"({k} + {ahead})"))
        else:
            with self.steps() as k:
                s.do([self.producer], *self.fill(base, k))

    @contextlib.contextmanager
    def steps(self):
        s, count = self.s, self.count
        if count.text in ("4", "6") and s.one_in(2):
            with s.loop(Count(str(count.most // 2), count.most // 2)) as outer, s.loop(Count("2", 2)) as inner:
                yield f"({outer} * 2 + {inner})"
        else:
            with s.loop(count) as k:
                yield k


def ring(s):
    r = _Ring(s)
    is_apart = r.producer not in r.consumers and not r.relay and not s.one_in(5)
    with s.tally(r.count) as base:
        if is_apart:
            r.produce(base)
            with r.consuming(base), r.steps() as k:
                r.consume(base, k)
            return
        r.prologue(base, ahead := s.number(1, r.channel.depth - (r.use == "window")))
        with r.consuming(base), r.steps() as k:
            r.consume(base, k)
            s.do([r.producer], *r.fill(base, f"({k} + {ahead})", only_if=f"{k} + {ahead} < {r.count.text}"))


def paired_product(s):
    """Two blocks each fetch half of both operands. The first multiplies for both, and each reads its own result."""
    (rows, columns), dtype, count, p = s.tile, s.pick(["f32", "bf16"]), s.count(4, least=1), s.here.position
    producer, issuer, reader = s.actor(), s.actor(), s.actor()
    feed = Channel(s, producer, [issuer], s.here.most * count.most, fills=2, tensor_core=True)
    result = Channel(s, issuer, [reader], s.here.most, across=["free"], tensor_core=True, is_leaders=True)
    shapes = (rows, columns), (columns, columns // 2)
    rings = [s.declare("ring", f"plgpu.SMEM({feed.depth, *shape}, {dtype})") for shape in shapes]
    sources = s.source(dtype, is_alike=True), s.source(dtype, is_alike=True)
    memory = s.declare("tmem", f"plgpu.TMEM({rows, result.depth * columns}, f32, collective=True)")
    total = f"{memory}.at[:, pl.ds({result.slot(p)} * {columns}, {columns})]"

    def commit(barrier):
        return f'plgpu.tcgen05_commit_arrive({barrier}, collective_axis="b")'

    s.do([issuer], *result.acquire(p))
    with s.tally(count) as base, s.loop(count) as k:
        q = plus(base, k)
        slots = [f"{name}.at[{feed.slot(q)}]" for name in rings]
        s.do([producer], *feed.acquire(q))
        for axis, height in enumerate([2 * rows, columns]):
            options = f'collective_axes="b", leader_tracked=plgpu.CopyPartition.PARTITIONED({axis})'
            operands = f"{sources[axis](k, (0, height))}, {slots[axis]}, {feed.full}.at[{feed.slot(q)}]"
            s.do([producer], f"plgpu.copy_gmem_to_smem({operands}, {options})")
        product = f'plgpu.tcgen05_mma({total}, {", ".join(slots)}, accumulate={k} > 0, collective_axis="b")'
        release = [commit(f"{feed.free}.at[{feed.slot(q)}]")] if feed.is_freed else []
        s.do([issuer], *when("b == 0", [*feed.receive(q), product, *release]))
    s.do([issuer], *when("b == 0", [commit(f"{result.full}.at[{result.slot(p)}]")]))
    load = fold(f"plgpu.async_load_tmem({total}).astype(i32)")
    s.do([reader], *result.receive(p), load, "plgpu.wait_load_tmem()", *result.release(p))
