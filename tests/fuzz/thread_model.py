"""The Mosaic GPU dialect in NumPy, as far as random kernels use it. It uses nothing of Tilax.

Each thread and warp is a Python thread, and one runs at a time. With a seed, they change places at random at every
barrier, and copies land late.
"""

import functools
import itertools
import math
import operator
import random
import threading
from collections import Counter, namedtuple
from types import SimpleNamespace

import numpy as np

WARPS = 4
_UNDEFINED = 77
_COMBINERS = {"add": np.add, "max": np.maximum, "min": np.minimum, "xor": np.bitwise_xor, None: lambda _, new: new}
Slice = namedtuple("Slice", "start size")
Space = namedtuple("Space", "shape dtype first arrivals is_clusters", defaults=(_UNDEFINED, 1, False))
Spec = namedtuple("Spec", "block_shape index_map delay_release", defaults=(0,))
me = threading.local()


class Deadlock(Exception):
    pass


class Turns:
    def __init__(self, seed):
        self.rng, self.errors = None if seed is None else random.Random(seed), []
        self._waiting, self._back = [], threading.Semaphore(0)

    def spawn(self, function, **identity):
        def member():
            vars(me).update(identity, turns=self, polled=None)
            try:
                self._sleep(turn)
                with np.errstate(all="ignore"):
                    function()
            except Exception as error:
                self.errors.append(error)
            self._back.release()

        self._waiting.append((turn := threading.Semaphore(0), lambda: True))
        threading.Thread(target=member, daemon=True).start()

    def until(self, is_ready):
        if self.rng or not is_ready():
            self._waiting.append((turn := threading.Semaphore(0), is_ready))
            self._back.release()
            self._sleep(turn)

    def _sleep(self, turn):
        turn.acquire()
        if self.errors:
            raise Deadlock

    def run(self):
        while self._waiting:
            if ready := [x for x in self._waiting if self.errors or x[1]()]:
                self._waiting.remove(chosen := self.rng.choice(ready) if self.rng else ready[0])
                chosen[0].release()
                self._back.acquire()
            else:
                self.errors.append(Deadlock())
        if self.errors:
            raise self.errors[0]


class Ref:
    """`parts` has a row of elements for each block of the cluster. An offset of -1 is outside the array."""

    def __init__(self, space, parts, waits, block, offsets):
        self.space, self.parts, self.waits, self.block, self.offsets = space, parts, waits, block, np.asarray(offsets)
        self.shape, self.dtype = self.offsets.shape, parts.dtype

    @staticmethod
    def new(space, blocks=1):
        parts = np.stack([np.full(space.shape, space.first, space.dtype).ravel()] * blocks)
        return Ref(space, parts, Counter(), 0, np.arange(parts.shape[1]).reshape(space.shape))

    def on(self, block):
        return Ref(self.space, self.parts, self.waits, block, self.offsets)

    def _with(self, offsets):
        return Ref(self.space, self.parts, self.waits, self.block, offsets)

    def view(self, index):
        offsets, axis = self.offsets, 0
        for x in () if index is ... else index if type(index) is tuple else (index,):
            n = offsets.shape[axis]
            at = x.start + np.arange(x.size) if isinstance(x, Slice) else np.arange(n)[x] if type(x) is slice else x
            padded = np.insert(offsets, n, -1, axis)
            offsets, axis = padded.take(np.where((at >= 0) & (at < n), at, n), axis), axis + np.ndim(at)
        return self._with(offsets)

    @property
    def at(self):
        return type("At", (), {"__getitem__": lambda _, index: self.view(index)})()

    def transpose(self, permutation):
        return self._with(self.offsets.transpose(permutation))

    def read(self):
        return np.where(self.offsets >= 0, self.parts[self.block, self.offsets], self.dtype.type(0))[()]

    def write(self, value, combiner=None):
        inside = self.offsets >= 0
        combined = np.broadcast_to(_COMBINERS[combiner](self.read(), value), self.shape)
        self.parts[self.block, self.offsets[inside]] = combined[inside]

    def _inside(self, index):
        view = self.view(index)
        assert (view.offsets >= 0).all()
        return view

    def __getitem__(self, index):
        return self._inside(index).read()

    def __setitem__(self, index, value):
        self._inside(index).write(value)


def new_ref(array):
    return Ref.new(Space(array.shape, array.dtype, array))


def kernel(body, *, out_type, scratch_types, seed, num_threads, thread_name, **mesh):
    grid, cluster = mesh["grid"], mesh["cluster"]
    names = *mesh["grid_names"], *mesh["cluster_names"], thread_name
    sizes = dict(zip(names, (*grid, *cluster, num_threads), strict=True))

    def call(*inputs):
        turns, shared = Turns(seed), {}
        outputs = [Ref.new(x) for x in out_type]
        operands = [x if isinstance(x, Ref) else new_ref(x) for x in inputs] + outputs
        for point in np.ndindex(*grid):
            scratch = {name: Ref.new(x, math.prod(cluster)) for name, x in scratch_types.items()}
            for block, place in enumerate(np.ndindex(*cluster)):
                run, scopes = functools.partial(body, *operands, **{k: x.on(block) for k, x in scratch.items()}), {}
                for thread in range(num_threads):
                    indices = dict(zip(names, map(np.int32, (*point, *place, thread)), strict=True))
                    counts = {"entered": itertools.count(), "asked": itertools.count(), "warps": range(WARPS)}
                    turns.spawn(
                        run, indices=indices, sizes=sizes, thread=thread, scopes=scopes, shared=shared, **counts
                    )
        turns.run()
        return [x.read() for x in outputs]

    return call


def warp_map(function):
    finished = []
    for n in range(WARPS):
        identity = vars(me) | {"warps": [n]}
        me.turns.spawn(lambda n=n: finished.append(function(np.int32(n))), **identity)
    me.turns.until(lambda: len(finished) == WARPS)


def run_scoped(function, *spaces, collective_axes=None, **named):
    refs = [Ref.new(x) for x in spaces], {name: Ref.new(x) for name, x in named.items()}
    if collective_axes:
        refs, present = me.scopes.setdefault(next(me.entered), (refs, []))
        present.append(me.thread)
        threads = me.sizes[collective_axes]
        me.turns.until(lambda: len(present) == threads)
    return function(*refs[0], **refs[1])


def signal(semaphore, amount=1):
    semaphore.write(amount, "add")
    me.turns.until(lambda: True)


def semaphore_wait(semaphore, value=1, *, decrement=True):
    me.turns.until(lambda: semaphore.read() >= value)
    semaphore.write(-value * decrement, "add")
    me.polled = None


def semaphore_read(semaphore):
    seen = semaphore.read()
    me.polled = lambda: semaphore.read() != seen
    return seen


def arrive(barrier, collective_axis=None):
    for block in range(len(barrier.parts)) if barrier.space.is_clusters or collective_axis else [barrier.block]:
        signal(barrier.on(block))


def _next_phase(barrier):
    """The warps that wait, and whether their next phase is complete."""
    waiters = [(barrier.block, barrier.offsets.item(), me.thread, warp) for warp in me.warps]
    arrivals = barrier.space.arrivals * (len(barrier.parts) if barrier.space.is_clusters else 1)
    needed = arrivals * (1 + max(barrier.waits[x] for x in waiters))
    return waiters, lambda: barrier.read().item() >= needed


def barrier_wait(barrier):
    waiters, is_complete = _next_phase(barrier)
    me.turns.until(is_complete)
    barrier.waits.update(waiters)


def barrier_test(barrier):
    waiters, me.polled = _next_phase(barrier)
    if has_passed := me.polled():
        barrier.waits.update(waiters)
    return np.bool_(has_passed)


def while_loop(condition, body, carry):
    """A loop that polls sleeps until the answer would change, so that a deadlock shows."""
    me.polled = None
    while condition(carry):
        me.turns.until(me.polled or (lambda: True))
        carry = body(carry)
    me.polled = None
    return carry


def fetch(source, target, barrier, collective_axes=None, leader_tracked=None, predicate=True):
    """`leader_tracked` is the axis that two blocks halve. Each has made half of the leader's arrival."""

    def land():
        if leader_tracked is None:
            target.write(source.read())
            return arrive(barrier)
        target.write(np.split(source.read(), 2, leader_tracked)[target.block])
        signal(barrier.on(0), 0.5)

    if predicate:
        me.turns.spawn(land) if me.turns.rng else land()


def async_store_smem(value, ref, barrier, *, cluster_idx, cluster_dim):
    ref.on(cluster_idx).write(value)
    arrive(barrier.on(cluster_idx))


def product(acc, a, b, accumulate=True, collective_axis=None):
    if collective_axis:
        for block in range(2):
            product(acc.on(block), a.on(block), np.hstack([b.on(0).read(), b.on(1).read()]), accumulate)
        return
    a, b = ((x.read() if isinstance(x, Ref) else x).astype(acc.dtype) for x in (a, b))
    acc.write(a @ b, "add" if accumulate else None)


def _block(ref, spec, indices):
    return ref.view(tuple(Slice(i * n, n) for i, n in zip(spec.index_map(*indices), spec.block_shape, strict=True)))


def emit_pipeline(body, *, grid, in_specs, out_specs=(), init_carry=None, **_):
    def run(*refs):
        carry = init_carry
        for indices in np.ndindex(*grid):
            blocks = [_block(x, spec, indices) for x, spec in zip(refs, [*in_specs, *out_specs], strict=True)]
            copies = [new_ref(x.read()) for x in blocks]
            carry = body(indices, *copies, carry)
            for block, copy in list(zip(blocks, copies, strict=True))[len(in_specs) :]:
                block.write(copy.read())
        return carry

    return run


def specialised_pipeline(body, *, wg_axis, num_compute_wgs, compute_context, manual_consumed_barriers, **options):
    def step(indices, *rest):
        consumed = [Ref.new(_barrier())] * len(options["in_specs"]) * manual_consumed_barriers
        return body(indices, *rest[:-1], *consumed, rest[-1])

    def run(*refs):
        run_scoped(_nothing, collective_axes=wg_axis)
        if me.thread < num_compute_wgs:
            compute_context(lambda carry: emit_pipeline(step, init_carry=carry, **options)(*refs))

    return run


def nd_loop(grid, *, collective_axes, init_carry):
    def run(body):
        carry, own = init_carry, list(np.ndindex(*grid))[axis_index(collective_axes) :: _size(collective_axes)]
        for n, index in enumerate(own):
            carry = body(SimpleNamespace(index=index, local_index=n), carry=carry)
        return carry

    return run


def _size(names):
    return math.prod(me.sizes[name] for name in names)


def axis_index(names):
    names = [names] if isinstance(names, str) else names
    return functools.reduce(lambda index, name: index * me.sizes[name] + me.indices[name], names, np.int32(0))


def fori_loop(lower, upper, body, carry):
    return functools.reduce(lambda carry, i: body(np.int32(i), carry), range(lower, upper), carry)


def vmap(function, in_axes):
    def mapped(*operands):
        pairs = list(zip(operands, in_axes, strict=True))
        size = next(len(x) for x, axis in pairs if axis == 0)
        results = [function(*(x if axis is None else x[n] for x, axis in pairs)) for n in range(size)]
        return [np.stack(x) for x in zip(*results, strict=True)]

    return mapped


def _barrier(num_arrivals=1, num_barriers=1, collective_axes=None, **_):
    return Space((num_barriers,), np.float64, 0, num_arrivals, bool(collective_axes))


def _nothing(*_, **__):
    pass


def modules(seed=None):
    """Stand-ins for what a kernel's script imports."""
    idle = "commit_smem", "wait_smem_to_gmem", "wgmma_wait", "wait_load_tmem"
    plgpu = SimpleNamespace(
        **dict.fromkeys(idle, _nothing),
        **{f.__name__: f for f in (warp_map, barrier_wait, barrier_test, async_store_smem, emit_pipeline, nd_loop)},
        **{f"atomic_{kind}": functools.partial(Ref.write, combiner=kind) for kind in _COMBINERS},
        kernel=functools.partial(kernel, seed=seed),
        SMEM=Space,
        TMEM=lambda shape, dtype, collective=False: Space(shape, dtype),
        CopyPartition=SimpleNamespace(PARTITIONED=int),
        ACC=functools.partial(Space, first=0),
        Barrier=_barrier,
        ClusterBarrier=_barrier,
        SemaphoreType=SimpleNamespace(REGULAR=lambda shape: Space(shape, np.int32, 0)),
        BlockSpec=Spec,
        barrier_arrive=arrive,
        tcgen05_commit_arrive=arrive,
        copy_gmem_to_smem=fetch,
        copy_smem_to_gmem=lambda source, target, reduction_op=None: target.write(source.read(), reduction_op),
        cluster_ref=lambda ref, place: ref.on(*place.values()),
        wgmma=product,
        tcgen05_mma=product,
        async_load_tmem=Ref.read,
        emit_pipeline_warp_specialized=specialised_pipeline,
    )
    pl = SimpleNamespace(
        ds=Slice,
        when=lambda condition: lambda body: body() if condition else None,
        run_scoped=run_scoped,
        get_global=lambda space: me.shared.setdefault(next(me.asked), Ref.new(space)),
        semaphore_signal=signal,
        semaphore_wait=semaphore_wait,
        semaphore_read=semaphore_read,
    )
    lax = SimpleNamespace(
        axis_index=axis_index,
        fori_loop=fori_loop,
        while_loop=while_loop,
        cond=lambda condition, then, otherwise, *operands: (then if condition else otherwise)(*operands),
        rem=operator.mod,
    )
    jax = SimpleNamespace(ShapeDtypeStruct=Space, new_ref=new_ref, vmap=vmap)
    return {"jax": jax, "jnp": np, "lax": lax, "pl": pl, "plgpu": plgpu}
