"""Small kernels that have a fault if `bug` is true, and are otherwise right.

The report must match the pattern, and point at the line that ends in `# here`.
"""

import jax
import jax.numpy as jnp
import numpy as np

import tilax as pl
from tilax import tpu as pltpu
from tilax import triton as plgpu

BUGS = {}
X = np.arange(32, dtype=np.float32).reshape(4, 8)
ROW = pl.BlockSpec((1, 8), lambda i: (i, 0))
FIRST_ROW = pl.BlockSpec((1, 8), lambda i: (0, 0))
THREE_ROWS = pl.BlockSpec((3, 8), lambda i: (i, 0))
TILE, DMA, REGULAR = pltpu.VMEM((4, 8), jnp.float32), pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR


def reports(pattern):
    return lambda case: BUGS.setdefault(case.__name__, (case, pattern))[0]


def call(kernel, shape=(4, 8), axes=None, scratch=(), x=X, **options):
    params = axes and pltpu.CompilerParams(dimension_semantics=axes)
    out = jax.ShapeDtypeStruct(shape, jnp.float32)
    return pl.pallas_call(kernel, out, compiler_params=params, scratch_shapes=scratch, **options)(x)


def on_cores(body, scratch=()):
    mesh = pltpu.create_tensorcore_mesh("c", num_cores=2)
    return pl.kernel(body, jax.ShapeDtypeStruct(X.shape, X.dtype), mesh=mesh, scratch_types=scratch)(X)


def on_devices(kernel, scratch):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d"), "check_vma": False}
    return jax.shard_map(lambda x: call(kernel, scratch=scratch, x=x), mesh=mesh, **specs)(np.concatenate([X, -X]))


def to_the_other(source, destination, send, receive):
    return pltpu.make_async_remote_copy(source, destination, send, receive, (1 - jax.lax.axis_index("d"),))


# Out of bounds.


@reports(r"x_ref is out of bounds.*index is 4.*grid point \(3,\)")
def read_of_the_next_row(bug):
    def kernel(x_ref, o_ref):
        i = pl.program_id(0)
        o_ref[i] = x_ref[i + 1 if bug else (i + 1) % 4]  # here

    return call(kernel, grid=4)


@reports(r"o_ref is out of bounds.*indices 3 to 4")
def write_of_a_slice_past_the_end(bug):
    def kernel(x_ref, o_ref):
        o_ref[pl.ds(pl.program_id(0) * (2 + bug), 2)] = x_ref[:2]  # here

    return call(kernel, grid=2)


@reports(r"x_ref is out of bounds.*index is 8")
def gather_with_no_mask(bug):
    def kernel(x_ref, o_ref):
        n = jnp.arange(16)
        o_ref[...] = plgpu.load(x_ref.at[0, n], mask=n < 8 + bug, other=0)  # here

    return call(kernel, (16,))


@reports(r"index_map of x_ref selects is out of bounds.*returns 4")
def index_map_that_counts_elements(bug):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    halves = pl.BlockSpec((2, 8), lambda i: (i * (4 if bug else 1), 0))  # here
    return call(kernel, grid=2, in_specs=[halves], out_specs=pl.BlockSpec((2, 8), lambda i: (i, 0)))


@reports(r"o_ref is out of bounds")
def atomic_at_an_index_from_data(bug):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.zeros(8)
        plgpu.atomic_add(o_ref, (x_ref[1].astype(jnp.int32) % (9 if bug else 8),), jnp.ones(8))  # here

    return call(kernel, (8,))


@reports(r"out of bounds")
def copy_from_past_the_end(bug):
    def kernel(x_ref, o_ref):
        pltpu.sync_copy(x_ref.at[pl.ds(pl.program_id(0) + bug, 4)], o_ref)  # here

    return call(kernel, grid=1)


# Unwritten memory.


@reports(r"Unwritten memory reaches o_ref\[0, 0:8\].*grid point \(0,\) reads o_ref\[0, 0:8\]")
def sum_into_an_output_never_cleared(bug):
    def kernel(x_ref, o_ref):
        @pl.when(pl.program_id(0) == (4 if bug else 0))
        def _():
            o_ref[...] = jnp.zeros((1, 8))

        o_ref[...] += x_ref[...]  # here

    return call(kernel, (1, 8), grid=4, in_specs=[ROW], out_specs=FIRST_ROW)


@reports(r"Unwritten memory reaches o_ref.*reads acc\[0:4, 0:8\].*It is stored at")
def accumulator_never_cleared(bug):
    def kernel(x_ref, o_ref, acc):
        if not bug:
            acc[...] = jnp.zeros((4, 8))
        acc[...] += x_ref[...]  # here
        o_ref[...] = acc[...]

    return call(kernel, scratch=[TILE])


@reports(r"reaches o_ref\[3, 0:8\].*reads tmp\[3, 0:8\]")
def scratch_written_in_part(bug):
    def kernel(x_ref, o_ref, tmp):
        tmp[:3] = x_ref[:3]
        rows = jax.lax.broadcasted_iota(jnp.int32, (4, 8), 0)
        o_ref[...] = jnp.where(rows < 3 + bug, tmp[...], 0)  # here

    return call(kernel, scratch=[TILE])


@reports(r"Unwritten memory reaches")
def scratch_cleared_by_multiplying(bug):
    def kernel(x_ref, o_ref, acc):
        old = acc[...]  # here
        o_ref[...] = (old * 0 if bug else jnp.zeros_like(old)) + x_ref[...]

    return call(kernel, scratch=[TILE])


@reports(r"Unwritten memory reaches.*a local Ref")
def scoped_scratch_read_through_a_loop(bug):
    def kernel(x_ref, o_ref):
        def body(tmp):
            tmp[: 4 - bug] = x_ref[: 4 - bug]
            o_ref[...] = jax.lax.fori_loop(0, 4, lambda i, total: total + tmp[i], jnp.zeros(8))  # here

        pl.run_scoped(body, TILE)

    return call(kernel, (8,))


@reports(r"Unwritten memory decides a branch")
def flag_never_set(bug):
    def kernel(x_ref, o_ref, flag):
        o_ref[...] = x_ref[...]
        if not bug:
            flag[0] = 1

        @pl.when(flag[0] == 1)  # here
        def _():
            o_ref[0] = x_ref[1]

    return call(kernel, scratch=[pltpu.SMEM((1,), jnp.int32)])


@reports(r"Unwritten memory reaches o_ref\[0:8\]")
def index_never_set(bug):
    def kernel(x_ref, o_ref, where):
        where[0] = 1
        o_ref[...] = x_ref[where[int(bug)]]  # here

    return call(kernel, (8,), scratch=[pltpu.SMEM((2,), jnp.int32)])


@reports(r"Unwritten memory reaches")
def atomic_into_an_output_never_cleared(bug):
    def kernel(x_ref, _, o_ref):
        plgpu.atomic_add(o_ref, (slice(None),), x_ref[pl.program_id(0)])  # here

    aliases, zeros = {} if bug else {1: 0}, jnp.zeros(8)
    return pl.pallas_call(kernel, zeros, grid=4, input_output_aliases=aliases, compiler_params=plgpu.CompilerParams())(
        X, zeros
    )


@reports(r"A masked-off lane reaches o_ref")
def masked_load_with_no_other(bug):
    def kernel(x_ref, o_ref):
        row = plgpu.load(x_ref.at[0], mask=jnp.arange(8) < 5, other=None if bug else 0)  # here
        o_ref[...] = jnp.full(8, row.sum())

    return call(kernel, (8,))


@reports(r"An empty array reaches o_ref\[3, 0:8\]")
def empty_array_that_a_loop_does_not_fill(bug):
    def kernel(x_ref, o_ref):
        start = pl.empty((4, 8), jnp.float32)  # here
        o_ref[...] = jax.lax.fori_loop(0, 4 - bug, lambda i, rows: rows.at[i].set(x_ref[i]), start)

    return call(kernel)


@reports(r"Another program's scratch reaches")
def running_sum_along_a_parallel_axis(bug):
    def kernel(x_ref, o_ref, acc):
        acc[...] = jnp.where(pl.program_id(0) == 0, 0, acc[...]) + x_ref[...]  # here
        o_ref[...] = acc[...]

    axes, acc = ["parallel" if bug else "arbitrary"], pltpu.VMEM((1, 8), jnp.float32)
    return call(kernel, axes=axes, scratch=[acc], grid=4, in_specs=[ROW], out_specs=ROW)


# Edge padding.


def _inside(x):
    rows = pl.program_id(0) * 3 + jax.lax.broadcasted_iota(jnp.int32, x.shape, 0)
    return jnp.where(rows < 4, x, 0)


@reports(r"Edge padding reaches o_ref\[1, 0:8\].*grid point \(1,\).*x_ref")
def sum_over_an_edge_block(bug):
    def kernel(x_ref, o_ref):
        x = x_ref[...]  # here
        o_ref[...] = (x if bug else _inside(x)).sum(0, keepdims=True)

    return call(kernel, (2, 8), grid=2, in_specs=[THREE_ROWS], out_specs=ROW)


@reports(r"Edge padding reaches")
def dot_with_one_side_masked(bug):
    def kernel(x_ref, o_ref):
        x = x_ref[...]  # here
        o_ref[0] = _inside(x).T @ (x if bug else _inside(x))

    return call(
        kernel, (2, 8, 8), grid=2, in_specs=[THREE_ROWS], out_specs=pl.BlockSpec((1, 8, 8), lambda i: (i, 0, 0))
    )


@reports(r"Edge padding reaches o_ref\[3, 0:8\]")
def scan_from_the_edge(bug):
    def kernel(x_ref, o_ref):
        o_ref[...] = jax.lax.cumsum(x_ref[...], 0, reverse=bug)  # here

    return call(kernel, grid=2, in_specs=[THREE_ROWS], out_specs=THREE_ROWS)


@reports(r"Edge padding reaches")
def softmax_along_the_ragged_axis(bug):
    def kernel(x_ref, o_ref):
        o_ref[...] = jax.nn.softmax(x_ref[...], 0 if bug else 1)  # here

    return call(kernel, grid=2, in_specs=[THREE_ROWS], out_specs=THREE_ROWS)


@reports(r"Edge padding reaches o_ref\[3, 0:8\]")
def padding_of_an_input_that_is_updated(bug):
    def kernel(x_ref, o_ref):
        x_ref[0] = x_ref[0] * 2
        x = x_ref[...]  # here
        o_ref[...] = x[::-1] if bug else x

    return call(kernel, grid=2, in_specs=[THREE_ROWS], out_specs=THREE_ROWS)


# Outputs never written.


def _copy(x_ref, o_ref):
    o_ref[...] = x_ref[...]


@reports(r"never writes o_ref\[3, 0:8\]")
def grid_rounded_down(bug):
    return pl.pallas_call(_copy, X, grid=2 - bug, in_specs=[THREE_ROWS], out_specs=THREE_ROWS)(X)  # here


@reports(r"never writes o_ref\[1:4, 0:8\]")
def index_map_that_ignores_the_grid(bug):
    return pl.pallas_call(_copy, X, grid=4, in_specs=[ROW], out_specs=FIRST_ROW if bug else ROW)(X)  # here


@reports(r"never writes o_ref\[0:4, 0:8\]")
def last_step_off_by_one(bug):
    def kernel(x_ref, o_ref):
        pl.when(pl.program_id(0) == pl.num_programs(0) - (not bug))(lambda: _copy(x_ref, o_ref))

    return pl.pallas_call(kernel, X, grid=3)(X)  # here


@reports(r"never writes 31 elements of o_ref\[0:4, 0:8\]")
def store_with_too_small_a_mask(bug):
    def kernel(x_ref, o_ref):
        plgpu.store(o_ref, x_ref[...], mask=x_ref[...] < (1 if bug else 32))

    return pl.pallas_call(kernel, X)(X)  # here


# Races between programs.


@reports(r"grid point \(0,\) and grid point \(1,\) both write o_ref\[0, 0:8\].*axis 0 is declared parallel")
def programs_that_share_an_output_block(bug):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]  # here

    return call(kernel, (1, 8), ["parallel" if bug else "arbitrary"], grid=4, in_specs=[ROW], out_specs=FIRST_ROW)


@reports(r"grid point \(0, 1\) reads o_ref.*which grid point \(0, 0\) writes.*axis 1")
def reduction_axis_declared_parallel(bug):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.where(pl.program_id(1) == 0, 0, o_ref[...]) + x_ref[...]  # here

    rows, axes = pl.BlockSpec((3, 8), lambda i, k: (i, 0)), ["parallel", "parallel" if bug else "arbitrary"]
    return call(kernel, axes=axes, grid=(2, 2), in_specs=[rows], out_specs=rows)


@reports(r"both write o_ref\[2, 0:8\]")
def slices_that_overlap(bug):
    def kernel(x_ref, o_ref):
        i = pl.program_id(0)
        mask = (jnp.arange(3) < 2 + bug * (1 - i))[:, None]
        plgpu.store(o_ref.at[2 * i + jnp.arange(3)], x_ref[:3], mask=mask)  # here

    return pl.pallas_call(kernel, X, grid=2, compiler_params=plgpu.CompilerParams())(X)


@reports(r"grid point \(1,\) writes \w_ref\[1, 0:8\], which grid point \(0,\) reads")
def stencil_in_place(bug):
    def kernel(x_ref, o_ref):
        i = pl.program_id(0)
        total = x_ref[i] + x_ref[jnp.minimum(i + 1, 3)]
        o_ref[i] = total  # here

    aliases, params = {0: 0} if bug else {}, plgpu.CompilerParams()
    return pl.pallas_call(kernel, X, grid=4, input_output_aliases=aliases, compiler_params=params)(X)


@reports(r"A race")
def histogram_without_atomics(bug):
    def kernel(x_ref, _, o_ref):
        if bug:
            o_ref[...] += x_ref[pl.program_id(0)]  # here
        else:
            plgpu.atomic_add(o_ref, (slice(None),), x_ref[pl.program_id(0)])

    zeros, params = jnp.zeros(8), plgpu.CompilerParams()
    return pl.pallas_call(kernel, zeros, grid=4, input_output_aliases={1: 0}, compiler_params=params)(X, zeros)


def _total_by_atomics(kernel):
    zeros, params = jnp.zeros(8), plgpu.CompilerParams()
    return pl.pallas_call(kernel, zeros, grid=4, input_output_aliases={1: 0}, compiler_params=params)(X, zeros)


@reports(r"grid point \(1,\) updates \w+\[0:8\], which grid point \(0,\) writes")
def atomics_on_what_the_first_program_clears(bug):
    def kernel(x_ref, _, o_ref):
        if bug:
            pl.when(pl.program_id(0) == 0)(lambda: o_ref.set(jnp.zeros(8)))
        plgpu.atomic_add(o_ref, (slice(None),), x_ref[pl.program_id(0)])  # here

    return _total_by_atomics(kernel)


@reports(r"grid point \(3,\) reads \w+\[0:8\], which grid point \(2,\) updates")
def last_program_reads_the_total_of_atomics(bug):
    def kernel(x_ref, _, o_ref):
        plgpu.atomic_add(o_ref, (slice(None),), x_ref[pl.program_id(0)])

        @pl.when(pl.program_id(0) == 3)
        def _():
            plgpu.atomic_add(o_ref, (slice(None),), o_ref[...] if bug else x_ref[0])  # here

    return _total_by_atomics(kernel)


@reports(r"grid point \(1,\) reads \w+\[0:8\], which grid point \(0,\) writes")
def update_outside_its_lock(bug):
    def kernel(x_ref, _, __, o_ref, lock):
        if not bug:
            jax.lax.while_loop(lambda _: plgpu.atomic_cas(lock, 0, 1) != 0, lambda _: None, None)
        o_ref[...] += x_ref[pl.program_id(0)]  # here
        plgpu.atomic_xchg(lock, (), 0)

    state, params = (jnp.zeros(8), jnp.int32(0)), plgpu.CompilerParams()
    return pl.pallas_call(kernel, state, grid=4, input_output_aliases={1: 0, 2: 1}, compiler_params=params)(X, *state)


@reports(r"A race.*vmap element 1")
def race_under_vmap(bug):
    def scatter(rows_ref, o_ref):
        o_ref[rows_ref[pl.program_id(0)]] = jnp.ones(8)  # here

    rows = np.array([[0, 1, 2, 3], [0, 1, 2, 0 if bug else 3]], np.int32)
    return jax.vmap(lambda x: call(scatter, axes=["parallel"], grid=4, x=x))(rows)


# Races between cores and devices.


@reports(r"core 0 and core 1 both write \w+\[0:2, 0:8\]")
def cores_that_write_the_same_half(bug):
    def body(x_ref, o_ref):
        half = pl.ds(2 * jax.lax.axis_index("c") * (not bug), 2)
        pltpu.sync_copy(x_ref.at[half], o_ref.at[half])  # here

    return on_cores(body)


@reports(r"core 1 reads \w+\[0:2, 0:8\], which core 0 writes.*No semaphore")
def core_that_reads_before_it_waits(bug):
    def body(x_ref, o_ref, ready):
        @pl.when(jax.lax.axis_index("c") == 0)
        def _():
            o_ref[:2] = x_ref[:2]
            pl.semaphore_signal(ready, core_index=1)

        @pl.when(jax.lax.axis_index("c") == 1)
        def _():
            pl.when(not bug)(lambda: pl.semaphore_wait(ready))
            o_ref[2:] = o_ref[:2]  # here
            pl.when(bug)(lambda: pl.semaphore_wait(ready))

    return on_cores(body, [REGULAR])


@reports(r"device 1.*inbox\[0:4, 0:8\]")
def device_that_clears_its_inbox_with_no_barrier(bug):
    def kernel(x_ref, o_ref, inbox, send, receive, ready):
        inbox[...] = jnp.zeros((4, 8))  # here
        if not bug:
            pl.semaphore_signal(ready, device_id=(1 - jax.lax.axis_index("d"),))
            pl.semaphore_wait(ready)
        copy = to_the_other(x_ref, inbox, send, receive)
        copy.start()
        copy.wait()
        o_ref[...] = inbox[...]

    return on_devices(kernel, [TILE, DMA, DMA, REGULAR])


@reports(r"device 1, the kernel reads inbox.*copy that writes there is in flight.*starts at device 0")
def device_that_awaits_only_its_send(bug):
    def kernel(x_ref, o_ref, inbox, send, receive):
        copy = to_the_other(x_ref, inbox, send, receive)
        copy.start()
        copy.wait_send()
        is_hasty = bug & (jax.lax.axis_index("d") == 1)
        pl.when(~is_hasty)(copy.wait_recv)
        o_ref[...] = inbox[...]  # here
        pl.when(is_hasty)(copy.wait_recv)

    return on_devices(kernel, [TILE, DMA, DMA])


@reports(r"writes outbox.*copy that reads there is in flight")
def device_that_reuses_its_outbox(bug):
    def kernel(x_ref, o_ref, outbox, send, receive):
        outbox[...] = x_ref[...]
        copy = to_the_other(outbox, o_ref, send, receive)
        copy.start()
        copy.wait_recv() if bug else copy.wait_send()
        outbox[...] = jnp.zeros((4, 8))  # here
        copy.wait_send() if bug else copy.wait_recv()

    return on_devices(kernel, [TILE, DMA, DMA])


# Copies in flight.


@reports(r"reads tmp\[0:4, 0:8\] while a copy that writes there is in flight")
def destination_read_too_soon(bug):
    def kernel(x_ref, o_ref, tmp, sem):
        copy = pltpu.async_copy(x_ref, tmp, sem)
        pl.when(not bug)(copy.wait)
        o_ref[...] = tmp[...]  # here
        pl.when(bug)(copy.wait)

    return call(kernel, scratch=[TILE, DMA])


@reports(r"writes tmp\[1, 0:8\] while a copy that reads there is in flight")
def source_written_too_soon(bug):
    def kernel(x_ref, o_ref, tmp, sem):
        tmp[...] = x_ref[...]
        copy = pltpu.async_copy(tmp.at[:2], o_ref, sem)
        tmp[2 - bug] = jnp.zeros(8)  # here
        copy.wait()

    return call(kernel, (2, 8), scratch=[TILE, DMA])


@reports(r"grid point \(0,\), the kernel reads slots\[1, 0:8\] while a copy")
def double_buffer_that_reads_the_wrong_slot(bug):
    def kernel(x_ref, o_ref, slots, sems):
        i = pl.program_id(0)

        def fetch(n):
            return pltpu.make_async_copy(x_ref.at[n], slots.at[n % 2], sems.at[n % 2])

        pl.when(i == 0)(fetch(0).start)
        pl.when(i < 3)(fetch(i + 1).start)
        fetch(i).wait()
        o_ref[i] = slots[(i + bug) % 2]  # here

    return call(kernel, scratch=[pltpu.VMEM((2, 8), jnp.float32), DMA((2,))], grid=4)


@reports(r"a copy reads tmp.*while a copy that writes there")
def copy_of_a_copy_not_yet_landed(bug):
    def kernel(x_ref, o_ref, tmp, sems):
        first = pltpu.async_copy(x_ref, tmp, sems.at[0])
        pl.when(not bug)(first.wait)
        pltpu.async_copy(tmp, o_ref, sems.at[1]).wait()  # here
        pl.when(bug)(first.wait)

    return call(kernel, scratch=[TILE, DMA((2,))])


# Semaphores.


@reports(r"A wait on sem would never end")
def wait_for_a_copy_never_started(bug):
    def kernel(x_ref, o_ref, sem):
        copy = pltpu.make_async_copy(x_ref, o_ref, sem)
        pl.when(not bug)(copy.start)
        copy.wait()  # here

    return call(kernel, scratch=[DMA])


@reports(r"count of sem is not 0")
def copy_never_awaited(bug):
    def kernel(x_ref, o_ref, sem):
        copy = pltpu.async_copy(x_ref, o_ref, sem)  # here
        if not bug:
            copy.wait()

    return call(kernel, scratch=[DMA])


@reports(r"Deadlock.*device 0.*device 1")
def devices_that_both_wait_first(bug):
    def kernel(x_ref, o_ref, sem):
        def signal():
            pl.semaphore_signal(sem, device_id=(1 - jax.lax.axis_index("d"),))

        pl.when(not bug)(signal)
        pl.semaphore_wait(sem)  # here
        pl.when(bug)(signal)
        o_ref[...] = x_ref[...]

    return on_devices(kernel, [REGULAR])


@reports(r"count of sem is not 0")
def core_that_signals_twice(bug):
    def body(x_ref, o_ref, sem):
        core = jax.lax.axis_index("c")
        pl.semaphore_signal(sem, 1 + bug, core_index=1 - core)  # here
        pl.semaphore_wait(sem)
        o_ref[pl.ds(2 * core, 2)] = x_ref[:2]

    return on_cores(body, [REGULAR])


# Promises, and NaNs.


@reports(r"multiple_of is false.*value is 2, which is not a multiple of 4.*grid point \(1,\)")
def start_that_is_not_a_multiple(bug):
    def kernel(x_ref, o_ref):
        rows = pl.ds(pl.multiple_of(pl.program_id(0) * 2, 4 if bug else 2), 2)  # here
        o_ref[rows] = x_ref[rows]

    return call(kernel, grid=2)


@reports(r"multiple_of is false.*value is 1,")
def run_that_starts_off_a_multiple(bug):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[0, pl.multiple_of(jnp.arange(4) + (1 if bug else 4), 4)]  # here

    return call(kernel, (4,))


@reports(r"debug_check failed: too large")
def check_that_fails(bug):
    def kernel(x_ref, o_ref):
        pl.debug_check(x_ref[...] < 32 - bug, "too large")  # here
        o_ref[...] = x_ref[...]

    return call(kernel)


@reports(r"A NaN reaches o_ref\[0, 0:8\].*first NaN in sub")
def softmax_of_a_row_that_is_all_masked(bug):
    def kernel(x_ref, o_ref):
        x = jnp.where(x_ref[...] > 7, x_ref[...], -jnp.inf if bug else -1e30)
        shifted = x - x.max(1, keepdims=True)  # here
        o_ref[...] = jnp.exp(shifted) / jnp.exp(shifted).sum(1, keepdims=True)

    return call(kernel)


@reports(r"A NaN reaches o_ref\[0, 0\].*first NaN in div")
def zero_over_zero(bug):
    def kernel(x_ref, o_ref):
        ratio = x_ref[...] / x_ref[...]  # here
        o_ref[...] = ratio if bug else jnp.where(jnp.isnan(ratio), 1, ratio)

    return call(kernel)
