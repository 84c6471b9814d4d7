"""The slots and the copies of a `BufferedRef`, as kernels that subclass and drive it see them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.hijax import TransformedRef

import tilax as pl
from tilax import tpu as pltpu
from tilax.errors import SpecError
from tilax.ir import traverse
from tilax.launch.primitive import trace_kernels
from tilax.passes import optimize
from tilax.passes.target import Target

pytestmark = pytest.mark.parametrize(
    "backend", ["interpreter", pytest.param("cpu", marks=pytest.mark.slow)], indirect=True
)

X = np.arange(1, 41, dtype=np.float32).reshape(10, 4)
ROWS = pl.BlockSpec((2, 4), lambda i: (i, 0))
PLAIN = pltpu.BufferedRef.output(ROWS, X.dtype)


def subclass(**methods):
    return jax.tree_util.register_dataclass(
        dataclasses.dataclass(frozen=True)(type("Own", (pltpu.BufferedRef,), methods))
    )


Copying = subclass(copy_in=lambda self, *args: pltpu.BufferedRef.copy_in(self, *args))


def pipeline(source, target=PLAIN, step=lambda a, b, *_: b.set(a[...]), prepare=lambda a, x_ref: a, out=X, **options):
    """A pipeline of five steps through these buffers. `step` gets the blocks, the buffers and the output."""

    def kernel(x_ref, out_ref):
        def run(a, b):
            a = prepare(a, x_ref)
            walk = pltpu.emit_pipeline(lambda *blocks: step(*blocks, a, b, out_ref), grid=(5,), **options)
            walk(x_ref, out_ref, allocations=(a, b))

        pl.run_scoped(run, source, target)

    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    return pl.pallas_call(kernel, out, in_specs=[anywhere], out_specs=anywhere)


@pytest.mark.parametrize("kind", [pltpu.BufferedRef, Copying])
@pytest.mark.parametrize("steps_per_block", [1, 2])
def test_blocks_take_the_slots_in_turn(backend, kind, steps_per_block):
    def step(_, block, source, *rest):
        block[...] = source.window_ref[pl.program_id(0) // steps_per_block % 3]

    spec = ROWS if steps_per_block == 1 else pl.BlockSpec((2, 4), lambda i: (i // 2, 0))
    expected = X.reshape(5, 2, 4)[np.arange(5) // steps_per_block].reshape(X.shape)
    np.testing.assert_array_equal(pipeline(kind.input(spec, X.dtype, 3), step=step)(X), expected)


def test_a_body_may_send_the_slot_of_an_output_itself(backend):
    def step(x_block, block, _, target, out_ref):
        assert isinstance(x_block, TransformedRef)
        block[...] = -x_block[...]
        i = pl.program_id(0)
        pltpu.sync_copy(target._window_ref_at(i % 3), out_ref.at[target.compute_slice((i,))])

    silent = subclass(copy_out=lambda *_: None, wait_out=lambda *_: None).output(ROWS, X.dtype, 3)
    np.testing.assert_array_equal(pipeline(pltpu.BufferedRef.input(ROWS, X.dtype), silent, step)(X), -X)


def test_slots_of_one_axis_lie_end_to_end_and_the_last_copy_is_short(backend):
    def step(x_block, block, source, *_):
        block[...] = x_block[...] + source.window_ref[pl.ds(pl.program_id(0) % 2 * 9, 9)]

    spec, x = pl.BlockSpec((9,), lambda i: i), X.ravel()
    sending = subclass(wait_out=lambda self, *args: pltpu.BufferedRef.wait_out(self, *args)).output(spec, x.dtype)
    np.testing.assert_array_equal(pipeline(Copying.input(spec, x.dtype), sending, step, out=x)(x), 2 * x)


@pytest.mark.parametrize(
    "source",
    [
        pltpu.BufferedRef.input(ROWS, X.dtype).with_spec(pl.BlockSpec((2, 4), lambda i: (4 - i, 0))),
        subclass(compute_index=lambda self, i: (4 - i, 0)).input(ROWS, X.dtype),
        subclass(get_dma_slice=lambda self, _, point: self.compute_slice((4 - point[0],))).input(ROWS, X.dtype),
        Copying.input(pl.BlockSpec((2, 4), lambda i: (4 - i, 0)), X.dtype, source_memory_space=pltpu.VMEM),
    ],
)
def test_the_buffer_chooses_the_block_whatever_the_pipeline_was_told(backend, source):
    out = pipeline(source, in_specs=[ROWS], out_specs=[ROWS])(X)
    np.testing.assert_array_equal(out, X.reshape(5, 2, 4)[::-1].reshape(X.shape))


@pytest.mark.parametrize("awaits", [False, True])
def test_prefetched_blocks_are_not_loaded_again(backend, awaits):
    def prefetch(source, x_ref):
        source = source.with_window_ref(pl.empty_ref_like(pltpu.VMEM((3, 2, 4), X.dtype))).initialize_slots()
        for block in (4, 3):
            source.copy_in(x_ref, (block,))
            if not awaits:
                source.wait_in(x_ref, (block,))
            source = source.advance_copy_in_slot().advance_wait_in_slot().advance_wait_in_slot(False)
        return dataclasses.replace(source, await_prefetch=awaits)

    out = pipeline(pltpu.BufferedRef.input(ROWS, X.dtype, 3, prefetched_count=2), prepare=prefetch)(X)
    np.testing.assert_array_equal(out, X.reshape(5, 2, 4)[[4, 3, 2, 3, 4]].reshape(X.shape))


def test_taking_slots_in_turn_lets_the_passes_remove_the_window(backend):
    (kernel,) = trace_kernels(pipeline(Copying.input(ROWS, X.dtype)), X)
    kept = traverse.scratch(optimize(kernel, Target(can_stop=True)).body)
    assert all(buffer.dtype == np.int32 for buffer in kept) and len(kept) <= 1  # The semaphores.


def test_fields_counts_and_lookahead(backend):
    both = pltpu.BufferedRef.input_output(ROWS, X.dtype, (3, 2), grid_rank=2, use_lookahead=True)
    assert (both.buffer_count, both.in_buffer_count, both.out_buffer_count) == (4, 3, 2)
    assert both.with_slot_index(copy_out_slot=7).advance_copy_out_slot().current_copy_out_slot == 0
    ahead = both.initialize_slots().with_next_fetch((0, 2)).advance_next_fetch((2, 3))
    assert jnp.stack(ahead.next_fetch_indices).tolist() == [1, 0]
    with pytest.raises(SpecError, match="does not look ahead"):
        _ = PLAIN.next_fetch_indices
    rest = None, PLAIN.window_ref, *[None] * 6, PLAIN.sem_sends, None, False, True
    for counts in [2], [0, 2]:
        assert pltpu.BufferedRef(ROWS, pltpu.BufferType.OUTPUT, *counts, *rest) == PLAIN
