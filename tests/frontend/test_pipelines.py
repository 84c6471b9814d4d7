"""`emit_pipeline` and its buffers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu
from tilax.ir import Order, ops, traverse
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize
from tilax.passes.target import Target

pytestmark = pytest.mark.parametrize(
    "backend",
    [
        "interpreter",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "triton-interpreter")),
        "ptx",
        "cuda",
    ],
    indirect=True,
)

X = np.arange(20 * 12, dtype=np.float32).reshape(20, 12) % 17
ROWS = pl.BlockSpec((4, 12), lambda i: (i, 0))
BOUNDED_ROWS = pl.BlockSpec((pl.BoundedSlice(4), 12), lambda i: (pl.ds(4 * i, 4), 0))


def call(kernel, out, *args, **options):
    """Every operand stays in place, and the output starts as `out`."""
    whole = pl.BlockSpec(memory_space=pl.ANY)
    specs = {"in_specs": [whole] * (1 + len(args)), "out_specs": whole}
    return pl.pallas_call(kernel, out, input_output_aliases={0: 0}, **specs, **options)(out, *args)


def matmul(a, b):
    def step(a_ref, b_ref, out_ref):
        @pl.when(pl.program_id(2) == 0)
        def _():
            out_ref[...] = jnp.zeros_like(out_ref)

        out_ref[...] += a_ref[...] @ b_ref[...]

    def kernel(_, a_ref, b_ref, out_ref):
        pltpu.emit_pipeline(
            step,
            grid=(pl.cdiv(len(a), 8), pl.cdiv(b.shape[1], 8), pl.cdiv(len(b), 8)),
            in_specs=[pl.BlockSpec((8, 8), lambda i, j, k: (i, k)), pl.BlockSpec((8, 8), lambda i, j, k: (k, j))],
            out_specs=pl.BlockSpec((8, 8), lambda i, j, k: (i, j)),
        )(a_ref, b_ref, out_ref)

    return call(kernel, jnp.zeros((len(a), b.shape[1])), a, b)


def test_matmul_with_edge_blocks(backend):
    np.testing.assert_array_equal(matmul(X, X.T), X @ X.T)


def test_whole_blocks_are_windows_in_parallel_loops(backend):
    (kernel,) = trace_kernels(matmul, *[np.ones((32, 32), np.float32)] * 2)
    assert not any(isinstance(op, ops.Allocate) for op in traverse.walk(kernel.body))
    loops = [op for op in traverse.walk(optimize(kernel, Target(can_stop=True)).body) if isinstance(op, ops.For)]
    assert [loop.order for loop in loops[:2]] == [Order.PARALLEL] * 2


def test_in_place_over_a_view_with_a_traced_grid(backend):
    def step(x_ref, out_ref):
        out_ref[...] = jnp.full(out_ref.shape, pl.num_programs(0), np.float32)
        out_ref[...] += x_ref[...] * pl.program_id(0)

    def kernel(x_ref, n_ref, out_ref):
        rows = pl.ds(n_ref[0], 10)
        run = pltpu.emit_pipeline(step, grid=(n_ref[1],), in_specs=[ROWS], out_specs=[ROWS])
        run(x_ref.at[rows], out_ref.at[rows])

    expected = X.copy()
    expected[10:] = 3 + X[10:] * (np.arange(10) // 4)[:, None]
    np.testing.assert_array_equal(call(kernel, X, np.int32([10, 3])), expected)


def test_nested_pipelines_shared_by_cores(backend):
    def kernel(_, x_ref, out_ref):
        core = pl.program_id(0)

        def outer(step, refs, block_ref):
            def inner(a_ref, c_ref):
                c_ref[...] = a_ref[...] + 1000 * core + 100 * step.local_index + 20 * step[0] + pl.program_id(0)

            row = pl.BlockSpec((None, 12), lambda r: (r, 0))
            pltpu.emit_pipeline(inner, grid=(4,), in_specs=row, out_specs=row)(refs["x"], block_ref)

        options = {"core_axis": 0, "dimension_semantics": [pltpu.PARALLEL], "_explicit_indices": True}
        pltpu.emit_pipeline(outer, grid=(5,), in_specs=[{"x": ROWS}], out_specs=ROWS, **options)({"x": x_ref}, out_ref)

    block, row = np.divmod(np.arange(20)[:, None], 4)
    expected = X + 1000 * (block // 3) + 100 * (block % 3) + 20 * block + row
    np.testing.assert_array_equal(call(kernel, 0 * X, X, grid=2), expected)


def test_cores_that_share_an_axis_see_all_of_it(backend):
    def step(out_ref):
        out_ref[...] = jnp.full(out_ref.shape, 10 * pl.num_programs(0) + pl.program_id(0), np.float32)

    def kernel(_, out_ref):
        pltpu.emit_pipeline(step, grid=(5,), out_specs=ROWS, core_axis=0, dimension_semantics=["parallel"])(out_ref)

    np.testing.assert_array_equal(call(kernel, 0 * X, grid=2)[::4, 0], range(50, 55))


def test_bounded_slices_and_gathers(backend):
    cuts, rows = np.int32([0, 3, 3, 7, 9]), np.arange(16, dtype=np.int32)[::-1]

    def step(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    def kernel(_, x_ref, cuts_ref, rows_ref, out_ref):
        pltpu.emit_pipeline(
            step,
            grid=(4, 2),
            in_specs=pl.BlockSpec((pl.Indirect(4), 8), lambda i, j: (rows_ref.at[pl.ds(4 * i, 4)], j)),
            out_specs=pl.BlockSpec(
                (pl.BoundedSlice(4), 8), lambda i, j: (pl.ds(cuts_ref[i], cuts_ref[i + 1] - cuts_ref[i]), j)
            ),
        )(x_ref, out_ref)

    expected = 0 * X
    expected[:9] = X[[15, 14, 13, 7, 6, 5, 4, 3, 2]]
    np.testing.assert_array_equal(call(kernel, 0 * X, X, cuts, rows), expected)


@pytest.mark.parametrize("overwrites", [False, True])
def test_accumulators(backend, overwrites):
    def step(x_ref, total_ref):
        total_ref[...] += x_ref[...]

    def kernel(_, x_ref, out_ref):
        halves = pl.BlockSpec((4, 12), lambda i: (i // 3, 0))
        run, allocate = pltpu.emit_pipeline_with_allocations(
            step, grid=(5,), in_specs=[ROWS], out_specs=[halves], should_accumulate_out=True
        )
        go = functools.partial(run, x_ref, out_ref, init_accumulators=overwrites)
        pl.run_scoped(go, allocations=allocate(x_ref, out_ref))

    blocks = X.reshape(5, 4, 12)
    expected = np.concatenate([blocks[:3].sum(0), blocks[3:].sum(0)]) + (not overwrites)
    np.testing.assert_array_equal(call(kernel, np.ones((8, 12), np.float32), X), expected)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reversing(pltpu.BufferedRef):
    """Loads the rows of a block last first, and counts its loads."""

    def copy_in(self, refs, point):
        x_ref, count_ref = refs
        count_ref[0] += 1
        slot = self.current_copy_in_slot
        for row in range(4):
            source = x_ref.at[point[0] // 2 * 4 + 3 - row]
            pltpu.async_copy(source, self.window_ref.at[slot, row], self.sem_recvs.at[slot])

    def wait_in(self, refs, point):
        window = self.window_ref.at[self.current_wait_in_slot]
        pltpu.make_async_copy(window, window, self.sem_recvs.at[self.current_wait_in_slot]).wait()


def test_a_subclass_makes_its_own_copies(backend):
    def step(x_ref, out_ref, count_ref):
        out_ref[...] += x_ref[...] * count_ref[0]

    def kernel(_, x_ref, out_ref, count_ref):
        spec = pl.BlockSpec((4, 12), lambda i: (i // 2, 0))

        @pl.with_scoped(Reversing.input(spec, np.float32), pltpu.BufferedRef.input_output(spec, np.float32))
        def run(*allocations):
            pltpu.emit_pipeline(step, grid=(10,))(
                (x_ref, count_ref), out_ref, scratches=[count_ref], allocations=allocations
            )

        run()

    expected = 1 + 2 * X.reshape(5, 4, 12)[:, ::-1] * np.arange(1, 6)[:, None, None]
    out = call(kernel, np.ones_like(X), X, scratch_shapes=[pltpu.SMEM((1,), np.int32)])
    np.testing.assert_array_equal(out, expected.reshape(20, 12))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (pl.BlockSpec((pl.BoundedSlice(4), 12), lambda i: (i, 0)), "wrong kind of index"),
        (pl.BlockSpec((pl.BoundedSlice(4), 12), lambda i: (pl.ds(0, i + 4), 0)), "does not fit its block"),
        (pl.BlockSpec((4, 12), lambda i: (i + 4, 0)), "out of bounds"),
        (pl.BlockSpec((4, 12), lambda i: i), "rank"),
        ([ROWS, ROWS], "structure"),
    ],
)
def test_bad_specs(backend, spec, message):
    def kernel(x_ref, out_ref):
        pltpu.emit_pipeline(lambda x, out: out.set(x[...]), grid=(2,), in_specs=[spec], out_specs=ROWS)(x_ref, out_ref)

    with pytest.raises(Exception, match=f"(?s){message}.*test_pipelines.py"):
        np.asarray(call(kernel, X))


def test_explicit_indices_leave_program_id_to_the_enclosing_grid(backend):
    where = jax.jit(lambda: 10 * pl.program_id(-1) + pl.num_programs(0))  # Cached for each meaning.

    def kernel(_, out_ref):
        def innermost(cell_ref):
            cell_ref[...] = jnp.full(1, where(), np.int32)

        def step(indices, cells_ref):
            pltpu.emit_pipeline(innermost, grid=(2,), out_specs=pl.BlockSpec((1,), lambda n: (n,)))(cells_ref.at[:2])
            cells_ref[2] = where()
            cells_ref[3] = indices.local_index

        cells = pl.BlockSpec((None, None, 4), lambda i, j: (i, j, 0))
        pltpu.emit_pipeline(step, grid=(2, 3), out_specs=cells, _explicit_indices=True)(out_ref.at[pl.program_id(0)])

    expected = [[[[2, 12, 10 * n + 2, 3 * i + j] for j in range(3)] for i in range(2)] for n in range(2)]
    for grid in 2, (jnp.int32(2),):
        np.testing.assert_array_equal(call(kernel, np.zeros((2, 2, 3, 4), np.int32), grid=grid), expected)


@pytest.mark.parametrize("is_bounded", [False, True])
@pytest.mark.parametrize("is_explicit", [False, True])
def test_an_index_map_sees_the_grid_that_the_body_sees(backend, is_bounded, is_explicit):
    def index_map(i):
        block = pl.num_programs(0) - 1 - pl.program_id(0)
        return pl.ds(4 * block, 4) if is_bounded else block, 0

    def kernel(_, x_ref, out_ref):
        spec = pl.BlockSpec((pl.BoundedSlice(4) if is_bounded else 4, 12), index_map)
        options = {"in_specs": spec, "out_specs": ROWS, "_explicit_indices": is_explicit}
        pltpu.emit_pipeline(lambda *refs: refs[-1].set(refs[-2][...]), grid=(5,), **options)(x_ref, out_ref)

    expected = X.reshape(5, 4, 12)[[0] * 5 if is_explicit else [4, 3, 2, 1, 0]]
    np.testing.assert_array_equal(call(kernel, 0 * X, X, grid=2), expected.reshape(X.shape))


@pytest.mark.parametrize(
    ("spec", "reached"),
    [
        (pl.BlockSpec((pl.BoundedSlice(4), 12), lambda i, k: (pl.ds(8 * i, 1 + i), 0)), [0, 8, 9]),
        (pl.BlockSpec((pl.Indirect(4), 16), lambda i, k: (8 * i + jnp.arange(4), 0)), [0, 1, 2, 3, 8, 9, 10, 11]),
    ],
)
def test_an_irregular_output_block_is_a_whole_buffer(backend, spec, reached):
    """Its last lane never reaches the array, lasts from step to step, and starts again with the next block."""

    def kernel(_, out_ref):
        def step(block_ref):
            block_ref[...] += 1
            out_ref[19, 3 * pl.program_id(0) + pl.program_id(1)] = block_ref[-1, -1]

        pltpu.emit_pipeline(step, grid=(2, 3), out_specs=spec)(out_ref)

    expected = X.copy()
    expected[reached] += 3
    expected[19, :6] = 1, 2, 3, 1, 2, 3
    np.testing.assert_array_equal(call(kernel, X), expected)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_irregular_input_block_is_loaded_only_when_it_moves(backend, in_place):
    def step(x_ref, out_ref):
        if not in_place:
            x_ref[...] += 1
        out_ref[...] = 2 * x_ref[...]

    def kernel(_, x_ref, out_ref):
        spec = pl.BlockSpec((pl.BoundedSlice(10), 12), lambda i, k: (pl.ds(10 * i, 10), 0))
        pltpu.emit_pipeline(step, grid=(2, 3), in_specs=spec, out_specs=spec)(out_ref if in_place else x_ref, out_ref)

    np.testing.assert_array_equal(call(kernel, X, X), 2 * X if in_place else 2 * (X + 3))


@pytest.mark.parametrize("accumulates", [False, True])
def test_bounded_slices_leave_a_pipeline_parallel(backend, accumulates):
    def step(x_ref, out_ref):
        out_ref[...] = x_ref[...] + (out_ref[...] if accumulates else 1)

    def kernel(_, x_ref, n_ref, out_ref):
        n = n_ref[0]
        spec = pl.BlockSpec((pl.BoundedSlice(4), 12), lambda i, k: (pl.ds(4 * i, jnp.minimum(4, n - 4 * i)), 0))
        pltpu.emit_pipeline(step, grid=(5, 3), in_specs=spec, out_specs=spec)(x_ref, out_ref)

    (built,) = trace_kernels(functools.partial(call, kernel), X, X, np.int32([18]))
    everything = list(traverse.walk(optimize(built, Target(can_stop=True)).body))
    assert any(isinstance(op, ops.For) and op.order is Order.PARALLEL for op in everything)
    assert accumulates or not any(isinstance(op, ops.Allocate) for op in everything)


def test_a_plain_input_does_not_see_writes_to_a_bounded_output_in_its_memory(backend):
    def step(x_ref, out_ref):
        out_ref[...] = jnp.ones(out_ref.shape)
        out_ref[...] += x_ref[...]

    def kernel(_, out_ref):
        pltpu.emit_pipeline(step, grid=(5,), in_specs=ROWS, out_specs=BOUNDED_ROWS)(out_ref, out_ref)

    np.testing.assert_array_equal(call(kernel, X), X + 1)


@pytest.mark.parametrize("second", [ROWS, BOUNDED_ROWS])
def test_two_output_blocks_of_one_ref_do_not_see_each_other(backend, second):
    def step(x_ref, a_ref, b_ref):
        a_ref[...], b_ref[...] = x_ref[...], 2 * x_ref[...]
        a_ref[...] = b_ref[...] = a_ref[...] + b_ref[...]

    def kernel(_, x_ref, out_ref):
        pltpu.emit_pipeline(step, grid=(5,), in_specs=ROWS, out_specs=[ROWS, second])(x_ref, out_ref, out_ref)

    np.testing.assert_array_equal(call(kernel, X, X), 3 * X)


@pytest.mark.parametrize("dim", [4, pl.BoundedSlice(4)])
@pytest.mark.parametrize("as_input", [False, True])
def test_an_output_block_reaches_its_ref_only_when_it_is_left(backend, dim, as_input):
    """Each of a block's two steps adds the old rows, and the finished rows of the block before."""

    def step(whole_ref, block_ref):
        i = pl.program_id(0)
        pl.when(pl.program_id(1) == 0)(lambda: block_ref.set(jnp.ones((4, 12))))
        block_ref[...] += whole_ref[pl.ds(4 * i, 4)] + (i > 0) * whole_ref[pl.ds(4 * jnp.maximum(i - 1, 0), 4)]

    def kernel(_, out_ref):
        spec = pl.BlockSpec((dim, 12), lambda i, k: (i if dim == 4 else pl.ds(4 * i, 4), 0))
        if as_input:
            whole = pl.BlockSpec(memory_space=pl.ANY)
            pltpu.emit_pipeline(step, grid=(5, 2), in_specs=whole, out_specs=spec)(out_ref, out_ref)
        else:
            pltpu.emit_pipeline(functools.partial(step, out_ref), grid=(5, 2), out_specs=spec)(out_ref)

    expected = 1 + 2 * X.reshape(5, 4, 12)
    for i in range(1, 5):
        expected[i] += 2 * expected[i - 1]
    np.testing.assert_array_equal(call(kernel, X), expected.reshape(X.shape))


def test_an_input_block_does_not_see_what_the_body_writes_to_its_ref(backend):
    def kernel(_, out_ref):
        def step(block_ref):
            rows = out_ref.at[pl.ds(4 * pl.program_id(0), 4)]
            rows[...] = jnp.ones((4, 12))
            rows[...] += block_ref[...]

        pltpu.emit_pipeline(step, grid=(5,), in_specs=ROWS)(out_ref)

    np.testing.assert_array_equal(call(kernel, X), X + 1)


def test_a_body_that_only_reads_the_ref_of_an_input_costs_no_copy(backend):
    def kernel(_, x_ref, out_ref):
        def step(block_ref, result_ref):
            result_ref[...] = block_ref[...] + x_ref[:4]

        pltpu.emit_pipeline(step, grid=(5,), in_specs=ROWS, out_specs=ROWS)(x_ref, out_ref)

    (built,) = trace_kernels(functools.partial(call, kernel), X, X)
    assert not any(isinstance(op, ops.Allocate) for op in traverse.walk(built.body))


@pytest.mark.parametrize(("space", "expected"), [(pltpu.VMEM, 0 * X + 2), (None, X + 1)])
def test_the_blocks_of_a_ref_in_vmem_are_views(backend, space, expected):
    def step(x_ref, out_ref):
        out_ref[...] = jnp.ones(out_ref.shape)
        out_ref[...] += x_ref[...]

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...]
        pltpu.emit_pipeline(step, grid=(5,), in_specs=ROWS, out_specs=ROWS)(out_ref, out_ref)

    np.testing.assert_array_equal(pl.pallas_call(kernel, X, out_specs=pl.BlockSpec(memory_space=space))(X), expected)
