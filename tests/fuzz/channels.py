"""The ways in which a random kernel guards a ring of slots that one actor fills and others read."""

from fuzz.choreography import Actor, Nest, Step, indented, when

_MOST_SLOTS = 8


class Channel:
    """Each method gives the lines for use number `p` of the ring. There are at most `most` uses.

    A slot is known to be free in one of these ways:
      "one way"   no slot is used twice
      "guarded"   the sender waits, but for the first use of each slot
      "primed"    the receivers free every slot at the start, and the sender always waits
      "own"       the sender is the only receiver
    """

    def __init__(
        self,
        s,
        sender,
        receivers,
        most,
        *,
        fills=1,
        least=1,
        across=(),
        tensor_core=False,
        plain=False,
        is_leaders=False,
    ):
        """`across` names which of "full" and "free" are the cluster's, or its leader's. `plain` allows semaphores."""
        self.s, self.sender, self.across, self.is_leaders = s, sender, across, is_leaders
        must_drain = bool(across) or s.here.scope is not s.top
        ways = ["primed"] + ["guarded"] * 2 * (not must_drain) + ["one way"] * (most <= _MOST_SLOTS and not across)
        is_alone = list(receivers) == [sender] and not across and not tensor_core
        self.way = "own" if is_alone and not s.one_in(4) else s.pick(ways)
        self.depth = max(most, least) if self.way == "one way" else max(least, s.pick([2, 1, 2, 3, 4]))
        self.counts = plain and len(receivers) == 1 and not across and s.one_in(3)
        self.keeps_count = self.counts and s.one_in(2)
        self.waits = self._declare("waits", 1, False) if self.keeps_count and s.one_in(2) else None  # So far.
        self.remainder = s.pick(["{} % {}", "lax.rem({}, {})"])
        self.full = self._declare("full", fills, tensor_core)
        if self.way in ("primed", "guarded"):
            self.free = self._declare("free", len(receivers), tensor_core)
        if self.way == "primed":
            lines = tuple(line for slot in range(self.depth) for line in self.release(slot))
            s.here.scope.first += [Step((Actor(x.thread),), lines) for x in receivers]
        if self.way == "primed" and must_drain:
            self._drain(s.here.scope)
        s.drawn |= {self.way, "semaphores" if self.counts else "barriers"}

    def _declare(self, name, arrivals, tensor_core):
        options = f"num_arrivals={arrivals}, num_barriers={self.depth}" + ", orders_tensor_core=True" * tensor_core
        if self.counts:
            return self.s.declare(name, f"plgpu.SemaphoreType.REGULAR(({self.depth},))")
        if name in self.across:
            options += ", leader_tracked=True" * self.is_leaders
            return self.s.declare(name, f'plgpu.ClusterBarrier(collective_axes=("b",), {options})')
        return self.s.declare(name, f"plgpu.Barrier({options})")

    def _drain(self, scope):
        """No phase may be left when memory is allocated again, and no block may end while another reaches it."""
        step = Step((self.sender,), tuple(line for slot in range(self.depth) for line in self.acquire(slot)))
        if self.sender.warp is not None:
            step = Nest(in_warps, [step], warps_of=self.sender.thread)
        scope.last.append(step)

    def slot(self, p):
        return str(p) if self.way == "one way" or str(p) in map(str, range(self.depth)) else self._wrapped(p)

    def _wrapped(self, p):
        return self.remainder.format(f"({p})", self.depth)

    def _arrive(self, name, p):
        return [f"{'pl.semaphore_signal' if self.counts else 'plgpu.barrier_arrive'}({name}.at[{self.slot(p)}])"]

    def _wait(self, name, p, needed=None):
        s, ref = self.s, f"{name}.at[{self.slot(p)}]"
        wait = f"plgpu.barrier_wait({ref})"
        if self.counts:
            wait = f"pl.semaphore_wait({ref}{f', {needed}, decrement=False' if needed else ''})"
        if not (s.polls and s.one_in(2)):
            return [wait]
        s.drawn.add("polling")
        if self.counts:
            return [f"lax.while_loop(lambda _: pl.semaphore_read({ref}) < {needed or 1}, lambda _: 0, 0)", wait]
        test = f"plgpu.barrier_test({ref})"
        return s.pick(
            [
                [f"lax.while_loop(lambda done: ~done, lambda _: {test}, jnp.bool_(False))"],
                [f"lax.while_loop(lambda _: ~{test}, lambda _: 0, 0)"],
                when(f"~{test}", [wait]),
            ]
        )

    def acquire(self, p):
        if self.is_leaders:
            return when("b == 0", self._wait(self.free, p))
        if self.way == "guarded":
            return when(f"{p} >= {self.depth}", self._wait(self.free, p))
        return self._wait(self.free, p) if self.way == "primed" else []

    def publish(self, p):
        return self._arrive(self.full, p)

    def receive(self, p):
        if self.waits:
            own = f"{self.waits}.at[{self.slot(p)}]"
            wait = f"pl.semaphore_wait({self.full}.at[{self.slot(p)}], pl.semaphore_read({own}), decrement=False)"
            return [f"pl.semaphore_signal({own})", wait]
        return self._wait(self.full, p, f"({p}) // {self.depth} + 1" if self.keeps_count else None)

    @property
    def is_freed(self):
        return self.way in ("primed", "guarded")

    def release(self, p):
        return self._arrive(self.free, p) if self.is_freed else []


def in_warps(lines, *_):
    return ["@plgpu.warp_map", "def _(w):", *indented(lines)] if lines else []
