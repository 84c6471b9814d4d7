"""`emit_pipeline` and its buffers."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu
from tilax.call import trace_kernels
from tilax.ir import Order, ops, traverse
from tilax.passes import optimize
from tilax.passes.target import Target

pytestmark = pytest.mark.parametrize(
    "backend",
    ["interpreter", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cpu", "triton-interpreter"))],
    indirect=True,
)

X = np.arange(20 * 12, dtype=np.float32).reshape(20, 12) % 17
ROWS = pl.BlockSpec((4, 12), lambda i: (i, 0))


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
                c_ref[...] = a_ref[...] + 1000 * core + 100 * step.local_index[0] + 20 * step[0] + pl.program_id(0)

            row = pl.BlockSpec((None, 12), lambda r: (r, 0))
            pltpu.emit_pipeline(inner, grid=(4,), in_specs=row, out_specs=row)(refs["x"], block_ref)

        options = {"core_axis": 0, "dimension_semantics": [pltpu.PARALLEL], "_explicit_indices": True}
        pltpu.emit_pipeline(outer, grid=(5,), in_specs=[{"x": ROWS}], out_specs=ROWS, **options)({"x": x_ref}, out_ref)

    block, row = np.divmod(np.arange(20)[:, None], 4)
    expected = X + 1000 * (block // 3) + 100 * (block % 3) + 20 * block + row
    np.testing.assert_array_equal(call(kernel, 0 * X, X, grid=2), expected)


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
