"""Copies, semaphores, scoped Refs, and the views that only they need."""

import warnings

import jax
import numpy as np
import pytest

import tilax as pl
from tilax import tpu as pltpu
from tilax.errors import TilaxWarning
from tilax.ir import Order, ops, traverse
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize
from tilax.passes.target import Target

DMA, REGULAR = pltpu.SemaphoreType.DMA, pltpu.SemaphoreType.REGULAR
X = np.arange(40 * 300, dtype=np.float32).reshape(40, 300)


def update(body, x, *scalars, scratch=()):
    """Run `body(x_ref, out_ref, *scalars, *scratch)`, where the output starts as -1."""

    def kernel(x_ref, _, scalar_refs, out_ref, *rest):
        body(x_ref, out_ref, *(ref[...] for ref in scalar_refs), *rest)

    call = pl.pallas_call(kernel, x, scratch_shapes=scratch, input_output_aliases={1: 0})
    return call(x, np.full_like(x, -1), scalars)


def test_traced_sizes(backend):
    def body(x_ref, out_ref, start, rows, columns, sem):
        # The inner view ends where its Ref does, so the unused lanes of a piece lie outside both.
        source = x_ref.at[pl.ds(start, 20)].at[pl.ds(20 - rows, rows), pl.ds(300 - columns, columns)]
        pltpu.async_copy(source, out_ref.at[pl.ds(1, rows), pl.ds(2, columns)], sem).wait()

    run = jax.jit(lambda *scalars: update(body, X, *scalars, scratch=[DMA]))
    for start, rows, columns in [(20, 19, 298), (3, 1, 7), (99, 0, 5), (0, 4, 0)]:
        expected = np.full_like(X, -1)
        expected[1 : 1 + rows, 2 : 2 + columns] = X[start + 20 - rows : start + 20, 300 - columns :]
        np.testing.assert_array_equal(run(start, rows, columns), expected)


def test_a_wait_counts_bytes_and_copies_can_add(backend):
    def body(x_ref, out_ref, n, sems):
        for row in range(3):
            pltpu.async_copy(x_ref.at[row], out_ref.at[2 - row], sems.at[n], src_sem=sems.at[0], add=True)
        out_ref[9, 0] = pl.semaphore_read(sems.at[n]).astype(np.float32)
        dummy = x_ref.at[:3].bitcast(np.int16)
        pltpu.make_async_copy(dummy, dummy, sems.at[n], src_sem=sems.at[0]).wait()
        pltpu.sync_copy({"a": pl.select_ref(n, x_ref.at[5], x_ref.at[6]).at[:8]}, {"a": out_ref.at[4, 8:16]})

    expected = np.full_like(X, -1)
    expected[:3], expected[9, 0], expected[4, 8:16] = X[2::-1] - 1, 3 * 300 * 4, X[6, :8]
    np.testing.assert_array_equal(update(body, X, 1, scratch=[DMA((2,))]), expected)


def test_scopes_and_padding(backend):
    def kernel(x_ref, out_ref):
        total = pl.get_global(pltpu.SMEM((), np.float32))
        total[...] += 1

        @pl.with_scoped(pltpu.VMEM((4,), np.float32), sem=REGULAR)
        def fill(scale, local, sem):
            assert jax.numpy.issubdtype(sem.dtype, pl.semaphore)
            pl.semaphore_signal(sem, 2)
            pltpu.async_copy(local.at[:2], local.at[2:], sem)
            pl.semaphore_wait(sem, 2, decrement=False)
            local[...] += pl.pad_ref(x_ref.at[pl.ds(pl.program_id(0), 2)], (4,)).memory_space_cast(pltpu.VMEM)[...]
            out_ref[pl.program_id(0)] = local[...] * scale + pl.semaphore_read(sem)
            pl.semaphore_wait(sem, 3)

        fill(total[...])

    out = pl.pallas_call(kernel, X[:2, :4], grid=2)(np.float32([1, 2, 3]))
    np.testing.assert_array_equal(out, [[4, 5, 3, 3], [7, 9, 3, 3]])


def test_refs_of_complex_numbers_and_keys(backend):
    def kernel(z_ref, key_ref, out_ref, bits_ref, local):
        pltpu.sync_copy(z_ref.at[1:], local)
        local.addupdate(z_ref[:2] * 1j, np.s_[:])
        out_ref[...] = local[...]
        keys = jax.new_ref(key_ref[...])
        keys[0] = keys[2]
        bits_ref[...] = jax.random.key_data(keys[...])

    z, keys = (X[:3, :5] + 2j * X[3:6, :5]).astype(np.complex64), jax.random.split(jax.random.key(0), 3)
    data = np.asarray(jax.random.key_data(keys))
    out, bits = pl.pallas_call(kernel, (z[:2], data), scratch_shapes=[pltpu.VMEM((2, 5), np.complex64)])(z, keys)
    np.testing.assert_array_equal(out, z[1:] + z[:2] * 1j)
    np.testing.assert_array_equal(bits, data[[2, 1, 2]])


def never_started(x_ref, out_ref, n, sem):
    pltpu.make_async_copy(x_ref, out_ref, sem).wait()


def never_awaited(x_ref, out_ref, n, sem):
    pltpu.async_copy(x_ref, out_ref, sem)


def left_in_scope(x_ref, out_ref, n, sem):
    pl.run_scoped(lambda local: pl.semaphore_signal(local, n), REGULAR)


def too_long(x_ref, out_ref, n, sem):
    pltpu.sync_copy(x_ref.at[pl.ds(38, n)], out_ref.at[pl.ds(0, n)])


def negative(x_ref, out_ref, n, sem):
    pltpu.sync_copy(x_ref.at[pl.ds(0, -n)], out_ref.at[pl.ds(0, -n)])


def unequal(x_ref, out_ref, n, sem):
    pltpu.sync_copy(x_ref.at[:2], out_ref.at[:3])


def wrong_kind(x_ref, out_ref, n, sem):
    pl.semaphore_wait(sem)


def remote(x_ref, out_ref, n, sem):
    pltpu.async_remote_copy(x_ref, out_ref, sem, sem, 1).wait()


@pytest.mark.parametrize("backend", ["interpreter", pytest.param("cpu", marks=pytest.mark.slow)], indirect=True)
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (never_started, "would never end.*needs 48000 bytes"),
        (never_awaited, "not 0 when its scope ends.*It is 48000"),
        (left_in_scope, "not 0 when its scope ends.*It is 3"),
        (too_long, "out of bounds.*38 to 40"),
        (negative, "bad size"),
        (unequal, "differ in shape"),
        (wrong_kind, "REGULAR or BARRIER"),
        (remote, "device id is out of range"),
    ],
)
def test_mistakes_name_the_line(backend, body, message):
    with pytest.raises(Exception, match=f"(?s){message}") as caught:
        np.asarray(update(body, X, 3, scratch=[DMA]))
    assert f"test_copies.py:{body.__code__.co_firstlineno + 1}" in str(caught.value)


def copy_rows(semantics, *, ahead):
    """Each step copies its own row. It starts that copy itself, or the step before does."""

    def kernel(x_ref, out_ref, buffer, sems):
        i = pl.program_id(0)

        def copy(row):
            return pltpu.make_async_copy(x_ref.at[row], buffer, sems.at[row % 2])

        if ahead:
            pl.when(i == 0)(lambda: copy(0).start())
        elif semantics == "parallel":
            pl.loop(0, i + 1)(lambda _: copy(i).start())
            pl.loop(0, i)(lambda _: copy(i).wait())
        else:
            copy(i).start()
        copy(i).wait()
        out_ref[...] = buffer[...]
        if ahead:
            pl.when(i < 39)(lambda: copy(i + 1).start())

    return pl.pallas_call(
        kernel,
        X,
        grid=40,
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec((None, 300), lambda i: (i, 0)),
        scratch_shapes=[pltpu.VMEM((300,), np.float32), DMA((2,))],
        compiler_params=pltpu.CompilerParams(dimension_semantics=[semantics]),
    )


@pytest.mark.parametrize("semantics", ["parallel", "arbitrary"])
def test_semaphores_leave_an_axis_parallel(semantics):
    (kernel,) = trace_kernels(copy_rows(semantics, ahead=False), X)
    with warnings.catch_warnings(action="error"):
        optimized = optimize(kernel, Target(can_stop=True))
    assert next(op for op in traverse.walk(optimized.body) if isinstance(op, ops.For)).order is Order.PARALLEL


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
def test_copies_that_cross_a_parallel_axis_run_in_order(backend):
    with pytest.warns(TilaxWarning, match="declared parallel"):
        np.testing.assert_array_equal(copy_rows("parallel", ahead=True)(X), X)


def test_a_semaphore_passes_between_calls(backend):
    place = pl.BlockSpec(memory_space=pltpu.SEMAPHORE)
    whole = pl.BlockSpec(memory_space=pl.ANY)

    def start(x_ref, out_ref, sem):
        pltpu.async_copy(x_ref, out_ref, sem)

    def finish(_, sem, out_ref):
        pltpu.make_async_copy(out_ref, out_ref, sem).wait()

    out, sem = pl.pallas_call(start, (X, DMA(())), out_specs=(whole, place))(X)
    assert sem == X.nbytes
    out = pl.pallas_call(finish, X, in_specs=(whole, place), input_output_aliases={0: 0})(out, sem)
    np.testing.assert_array_equal(out, X)


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_a_grid_size_may_be_the_one_element_of_an_smem_operand(backend):
    def kernel(n_ref, out_ref):
        out_ref[0] = n_ref[0] + pl.program_id(0)

    n = jax.numpy.array([5])
    assert pl.pallas_call(kernel, pltpu.SMEM((1,), np.int32), grid=(n,))(n) == 9


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_both_sides_of_a_branch_may_use_one_semaphore(backend):
    def kernel(x_ref, out_ref, sem):
        sides = [lambda row=row: pltpu.async_copy(x_ref.at[row], out_ref, sem).wait() for row in (0, 1)]
        jax.lax.cond(x_ref[0, 0] > 0, *sides)

    x = np.int32([[0, 1], [2, 3]])
    assert pl.pallas_call(kernel, x[0], scratch_shapes=[DMA])(x).tolist() == [2, 3]


@pytest.mark.parametrize("rows", [0, 3])
def test_an_empty_copy_adds_nothing_to_a_regular_semaphore(rows):
    def body(x_ref, out_ref, rows, sem):
        for size in rows, 0, 2:
            pltpu.async_copy(x_ref.at[pl.ds(0, size)], out_ref.at[pl.ds(0, size)], sem)
        count = pl.semaphore_read(sem)
        pl.semaphore_wait(sem, count)
        out_ref[-1, 0] = count.astype(np.float32)

    assert update(body, X, np.int32(rows), scratch=[REGULAR])[-1, 0] == (2 if rows else 1)
