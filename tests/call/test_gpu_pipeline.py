"""The Mosaic GPU dialect's two pipelines. The checker traces them with other buffers, so it runs most cases too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.gpu_kernels import counting, ints, launch, ops_of, send

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax.ir import ops, traverse

X = counting(6, 8)
ROW = plgpu.BlockSpec((None, 8), lambda i: (i, 0))
CHECKER = plgpu.InterpretGPUParams(detect_races=True)


def ways(*backends):
    cases = [*((name, False) for name in backends), ("cpu", CHECKER)]
    return pytest.mark.parametrize(("backend", "interpret"), cases, ids=[*backends, "checker"], indirect=["backend"])


def specialized(body, workers, **options):
    fixed = {"memory_registers": 40, "wg_axis": "thread", "num_compute_wgs": workers}
    return plgpu.emit_pipeline_warp_specialized(body, **{"grid": (6,), "in_specs": [ROW], **fixed, **options})


@ways("interpreter", "cpu")
def test_edge_blocks_read_zeros_and_the_body_may_write_its_input(backend, interpret):
    x = counting(5, 7)
    tile = plgpu.BlockSpec((4, 4), lambda i, j: (i, j), transforms=[plgpu.TilingTransform((2, 4))])
    halo = pl.BlockSpec((pl.Element(4, (1, 0)), pl.Element(4)), lambda i, j: (4 * i, 4 * j - 2))

    @launch((x, ints(), x), interpret=interpret)
    def run(x_ref, out_ref, total_ref, after_ref):
        def body(indices, block, shifted, out, total):
            block[...] += shifted[...]
            out[...] = block[...] + 1000 * indices[1]
            return total + (shifted[...] == 0).sum()

        specs = {"in_specs": [tile, halo], "out_specs": [tile]}
        total_ref[...] = plgpu.emit_pipeline(body, grid=(2, 2), init_carry=0, **specs)(x_ref, x_ref, out_ref)
        after_ref[...] = x_ref[...]

    shifted = np.pad(x, [(1, 2), (2, 0)])[:, :8]
    expected = x + shifted[:5, :7] + 1000 * (np.arange(7) // 4), (shifted == 0).sum(), x
    jax.tree.map(np.testing.assert_array_equal, run(x), expected)


@ways("interpreter")
def test_traced_sizes_nesting_and_an_output_that_stays(backend, interpret):
    @launch((), interpret=interpret)
    def run(steps_ref, x_ref, out_ref):
        def inner(first, indices, row, out):
            pl.when(indices[0] == 0)(lambda: out.set(jnp.full(8, first)))
            out[...] += row[...]

        def outer(indices, whole, first):
            (i,) = indices
            assert whole.shape == X.shape
            specs = {"in_specs": [ROW], "out_specs": [pl.BlockSpec((None, 8), lambda _: (i, 0))]}
            plgpu.emit_pipeline(functools.partial(inner, first[...]), grid=(steps_ref[i],), **specs)(whole, out_ref)

        specs = [pl.BlockSpec(memory_space=plgpu.GMEM), pl.BlockSpec((None, None), lambda i: (i, 0))]
        plgpu.emit_pipeline(outer, grid=(3,), in_specs=specs)(x_ref, x_ref)

    out = jax.new_ref(jnp.full((3, 8), -1))
    run(np.int32([6, 0, 2]), X, out)
    np.testing.assert_array_equal(out[...], [1 + X.sum(0), [-1] * 8, 17 + X[:2].sum(0)])


@ways("interpreter")
def test_an_output_block_keeps_its_contents_while_its_index_stays(backend, interpret):
    @launch(ints(3, 8), interpret=interpret)
    def run(x_ref, out_ref):
        def body(indices, row, out):
            pl.when(indices[0] % 2 == 0)(lambda: out.set(row[...]))

        halves = pl.BlockSpec((None, 8), lambda i: (i // 2, 0))
        plgpu.emit_pipeline(body, grid=(6,), in_specs=[ROW], out_specs=[halves])(x_ref, out_ref)

    np.testing.assert_array_equal(run(X), X[::2])


def test_indices_are_int32_under_any_settings():
    @launch(X, grid={"i": 1}, interpret=CHECKER)
    def run(x_ref, out_ref):
        @plgpu.nd_loop((1,), collective_axes="i")
        def _(info):
            def body(indices, row, out):
                assert {x.dtype for x in (*indices, *info.index, info.local_index)} == {np.dtype(np.int32)}
                out[...] = row[...]

            plgpu.emit_pipeline(body, grid=(6,), in_specs=[ROW], out_specs=[ROW])(x_ref, out_ref)

    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        np.testing.assert_array_equal(run(X), X)


def test_an_accumulator_is_a_carry(backend):
    a, b = (counting(*shape, dtype=np.float16) % 5 for shape in [(32, 48), (48, 16)])
    specs = [plgpu.BlockSpec((32, 16), lambda k: (0, k)), plgpu.BlockSpec((16, 16), lambda k: (k, 0))]

    @launch(jax.ShapeDtypeStruct((32, 16), np.float32), threads=3)
    def run(a_ref, b_ref, out_ref):
        rows = pl.ds(16 * lax.axis_index("thread"), 16)

        def body(_, left, right, carry):
            plgpu.wgmma(carry[0], left.at[rows], right)
            plgpu.wgmma_wait(0)
            return carry[0], carry[1] + 1

        @pl.with_scoped(plgpu.ACC((16, 16)))
        def context(steps, acc):
            last, count = steps((acc, 0.0))
            out_ref[rows] = last[...] + count

        pipeline = specialized(body, 2, grid=(3,), in_specs=specs, compute_context=context)
        memory = pipeline.get_allocations(a_ref, b_ref)
        pl.run_scoped(lambda memory: pipeline(a_ref, b_ref, allocations=memory), memory, collective_axes="thread")

    np.testing.assert_array_equal(run(a, b), a.astype(np.float32) @ b + 3)
    if backend == "interpreter":  # The steps of one thread wait for no other.
        loops = [op for op in ops_of(run, a, b) if isinstance(op, ops.For)]
        assert not any(isinstance(op, ops.Await) for op in traverse.walk(loops[-1].body))


@ways("interpreter")
@pytest.mark.parametrize("delay", [0, 1])
def test_manual_barriers_over_several_runs(delay, backend, interpret):
    spec = ROW.replace(delay_release=delay, collective_axes=("x",))

    @launch(ints(2, 2, 3, 8), threads=2, cluster={"x": 2}, interpret=interpret)
    def run(x_ref, out_ref):
        def body(indices, blocks, out, produced, consumed):
            for barrier in produced.values():
                plgpu.barrier_wait(barrier)
            out[...] = blocks["a"][...] * blocks["b"][...]
            for barrier in consumed.values():
                plgpu.barrier_arrive(barrier, predicate=indices[0] >= delay)

        manual = {"manual_produced_barriers": True, "manual_consumed_barriers": True}
        pipeline = specialized(body, 1, grid=(3,), in_specs=[{"a": spec, "b": spec}], out_specs=[ROW], **manual)

        @pl.loop(0, 2)
        def _(n):
            pipeline({"a": x_ref.at[pl.ds(3 * n, 3)], "b": x_ref}, out_ref.at[lax.axis_index("x"), n])

        @pl.when(lax.axis_index("thread") == 1)  # All output has landed, for the memory thread too.
        def _():
            out_ref[lax.axis_index("x")] += 1

    np.testing.assert_array_equal(run(X), [X.reshape(2, 3, 8) * X[:3] + 1] * 2)


@ways("interpreter", "cpu")
def test_compute_threads_see_each_other_s_writes_to_a_block(backend, interpret):
    @launch(X, plgpu.Barrier(num_arrivals=2), threads=3, interpret=interpret)
    def run(x_ref, out_ref, written):
        own, other = pl.ds(4 * lax.axis_index("thread"), 4), pl.ds(4 - 4 * lax.axis_index("thread"), 4)

        def body(indices, row):
            row[own] *= -1
            plgpu.barrier_arrive_and_wait(written)
            out_ref[indices[0], own] = row[other]

        specialized(body, 2)(x_ref)

    np.testing.assert_array_equal(run(X), -np.roll(X, 4, 1))


@ways("interpreter")
@pytest.mark.parametrize("in_body", [False, True])
def test_a_thread_may_overwrite_the_array_once_it_has_the_block(in_body, backend, interpret):
    @launch((), threads=3, interpret=interpret)
    def run(x_ref):
        own = pl.ds(4 * lax.axis_index("thread"), 4)

        def body(indices, row, total):
            if in_body:
                x_ref[indices[0], own] = jnp.full(4, row[...].sum())
            return total + row[...].sum()

        def context(steps):
            x_ref[5, own] = jnp.full(4, steps(0))

        specialized(body, 2, compute_context=context)(x_ref)

    x_ref = jax.new_ref(jnp.asarray(X))
    run(x_ref)
    expected = np.repeat(X.sum(1, keepdims=True), 8, 1) if in_body else X.copy()
    expected[5] = X.sum()
    np.testing.assert_array_equal(x_ref[...], expected)


@ways("interpreter")
def test_only_the_memory_thread_need_be_ordered_after_the_data(backend, interpret):
    @launch((X, X), plgpu.SMEM.like(X), threads=3, interpret=interpret)
    def run(x_ref, doubled_ref, out_ref, tile):
        def body(indices, row):
            own = pl.ds(4 * lax.axis_index("thread"), 4)
            out_ref[indices[0], own] = row[own]

        pipeline = specialized(body, 2, pipeline_state=plgpu.PipelinePipeline.STOP)

        @functools.partial(pl.run_scoped, memory=pipeline.get_allocations(doubled_ref), collective_axes="thread")
        def _(memory):
            @pl.when(lax.axis_index("thread") == 2)
            def _():
                tile[...] = 2 * x_ref[...]
                send(tile, doubled_ref)

            pipeline(doubled_ref, allocations=memory)

    np.testing.assert_array_equal(run(X)[1], 2 * X)


@ways("interpreter")
@pytest.mark.parametrize("threads", [1, 2])
def test_a_collective_product_reads_the_blocks_of_both_pipelines(threads, backend, interpret):
    a, b = (counting(*shape, dtype=np.float16) % 5 for shape in [(16, 24), (24, 16)])
    barriers = plgpu.ClusterBarrier(collective_axes=("x",)), plgpu.Barrier(orders_tensor_core=True)
    options = {"cluster": {"x": 2}, "threads": threads, "interpret": interpret}

    @launch(jax.ShapeDtypeStruct((2, 8, 16), np.float32), plgpu.TMEM((8, 16), np.float32), *barriers, **options)
    def run(a_ref, b_ref, out_ref, acc, fetched, done):
        block = lax.axis_index("x")

        def body(indices, left, right):
            plgpu.barrier_arrive_and_wait(fetched)
            plgpu.tcgen05_mma(acc, left, right, done, accumulate=indices[0] > 0, collective_axis="x")
            plgpu.barrier_wait(done)

        specs = [pl.BlockSpec((8, 8), lambda k: (block, k)), pl.BlockSpec((8, 8), lambda k: (k, block))]
        emit = plgpu.emit_pipeline if threads == 1 else functools.partial(specialized, workers=1)
        emit(body, grid=(3,), in_specs=specs)(a_ref, b_ref)
        pl.when(lax.axis_index("thread") == 0)(lambda: out_ref.at[block].set(plgpu.async_load_tmem(acc)))

    np.testing.assert_array_equal(run(a, b).reshape(16, 16), a.astype(np.float32) @ b)


def test_a_pipeline_has_a_gradient():
    a, b = (counting(*shape, dtype=np.float32) % 5 for shape in [(8, 16), (16, 8)])
    specs = [pl.BlockSpec((8, 8), lambda k: (0, k)), pl.BlockSpec((8, 8), lambda k: (k, 0))]

    @launch(a @ b, plgpu.ACC((4, 8)), threads=3)
    def run(a_ref, b_ref, out_ref, acc):
        rows = pl.ds(4 * lax.axis_index("thread"), 4)
        specialized(lambda _, x, y: plgpu.wgmma(acc, x.at[rows], y), 2, grid=(2,), in_specs=specs)(a_ref, b_ref)
        pl.when(lax.axis_index("thread") < 2)(lambda: out_ref.at[rows].set(acc[...]))

    weights = counting(8, 8, dtype=np.float32)
    gradients = jax.vjp(run, a, b)[1](weights)
    jax.tree.map(np.testing.assert_array_equal, gradients, (weights @ b.T, a.T @ weights))


def reads_after_freeing(indices, row, out, produced, consumed):
    plgpu.barrier_wait(produced)
    plgpu.barrier_arrive(consumed)
    out[...] = row[...]


def never_waits(indices, row, out, produced, consumed):
    out[...] = row[...]
    plgpu.barrier_arrive(consumed)


def never_frees(indices, row, out, produced, consumed):
    plgpu.barrier_wait(produced)
    out[...] = row[...]


def adds_to_its_output(indices, row, out, produced, consumed):
    plgpu.barrier_wait(produced)
    out[...] += row[...]
    plgpu.barrier_arrive(consumed)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (reads_after_freeing, "row.*in reads_after_freeing"),
        (never_waits, "row.*in never_waits"),
        (never_frees, "Deadlock.*the consumed barrier of row"),
        (adds_to_its_output, "reaches"),
    ],
)
def test_the_checker_sees_the_life_of_each_block(body, text):
    manual = {"manual_produced_barriers": True, "manual_consumed_barriers": True}
    run = launch(X, threads=2, interpret=CHECKER)(lambda *refs: specialized(body, 1, out_specs=[ROW], **manual)(*refs))
    with pytest.raises(Exception, match=f"(?s){text}"):
        jax.block_until_ready(run(X))


def ignore(*args):
    pass


def plain(body=ignore, **options):
    return plgpu.emit_pipeline(body, **{"grid": (6,), "in_specs": [ROW], **options})


@pytest.mark.parametrize(
    ("use", "error", "text"),
    [
        (lambda x, tile: plain(grid=(2, 0)), ValueError, "too small"),
        (lambda x, tile: plain(in_specs=[ROW.replace(delay_release=1)]), ValueError, "must exceed delay_release"),
        (lambda x, tile: ROW.replace(delay_release=-1), ValueError, "not a count"),
        (lambda x, tile: plain()(x, x), ValueError, "do not match its specs"),
        (lambda x, tile: plain()(tile), ValueError, "needs a Ref in GMEM"),
        (lambda x, tile: plain()(x[...]), TypeError, "takes Refs"),
        (lambda x, tile: plain()(x.at[0]), ValueError, "rank of its array"),
        (lambda x, tile: plain(in_specs=[ROW.replace(memory_space=plgpu.TMEM)])(x), ValueError, "memory space"),
        (lambda x, tile: plain(lambda i, row, carry: row, init_carry=tile)(x), ValueError, "changes a Ref"),
        (lambda x, tile: specialized(ignore, 3)(x), ValueError, "no memory thread"),
        (lambda x, tile: specialized(ignore, 2, memory_thread_idx=0), ValueError, "after its compute threads"),
        (lambda x, tile: specialized(ignore, 2, compute_context=ignore)(x), ValueError, "its argument once"),
        (lambda x, tile: specialized(ignore, 2, pipeline_state=0)(x), ValueError, "needs allocations"),
        (lambda x, tile: specialized(ignore, 2, out_specs=[ROW])(x, x), NotImplementedError, "output blocks"),
    ],
)
def test_mistakes_name_their_line(use, error, text):
    with pytest.raises(error, match=rf"(?s){text}.*test_gpu_pipeline.py.*Fix: "):
        launch(X, plgpu.SMEM.like(X), threads=3)(use)()
