"""Eager mode gives the answers of compiled code, under JAX's transformations too, or else refuses."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.lax import fori_loop

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax import tpu as pltpu

X = np.arange(40, dtype=np.float32).reshape(10, 4)
ROWS = pl.BlockSpec((4, 4), lambda i: (i, 0))
ANY = pl.BlockSpec(memory_space=pl.ANY)


def padding_and_scratch():
    def kernel(x_ref, out_ref, total_ref):
        total_ref[...] += x_ref[...].sum(0)
        out_ref[...] = x_ref[...] + total_ref[...]
        out_ref[0] += out_ref[3]

    scratch = [pltpu.VMEM((4,), np.float32)]
    return pl.pallas_call(kernel, X, grid=3, in_specs=[ROWS], out_specs=ROWS, scratch_shapes=scratch)(X)


def prefetch_and_element_dims():
    def kernel(rows_ref, x_ref, out_ref):
        out_ref[...] = x_ref[...].sum(0) * rows_ref[pl.program_id(0)]

    window = pl.BlockSpec((pl.Element(3, (1, 1)), 4), lambda i, rows: (rows[i], 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (jnp.int32(3),), [window], pl.BlockSpec((None, 4), lambda i, _: (i, 0)))
    return pl.pallas_call(kernel, X[:3], grid_spec=spec)(np.int32([9, 0, 4]), X)


def aliases(writes_input):
    """An input that the kernel never writes keeps its old values. One that it may write is its output's memory."""

    def kernel(x_ref, out_ref):
        out_ref[...] = x_ref[...] + 1
        if writes_input:
            pl.when(pl.program_id(0) == 2)(lambda: x_ref.set(x_ref[...] * 2))

    return pl.pallas_call(kernel, X, grid=3, input_output_aliases={0: 0})(X)


def masks_and_atomics():
    def kernel(x_ref, _, out_ref):
        lanes = pl.ds(4 * pl.program_id(0), 4)
        values = pl.load(x_ref, lanes, mask=4 * pl.program_id(0) + jnp.arange(4) < 10, other=1)
        pl.atomic_add(out_ref, values % 3, values)

    zeros = np.zeros(3, np.int32)
    options = {"input_output_aliases": {1: 0}, "compiler_params": pl.triton.CompilerParams()}
    return pl.pallas_call(kernel, zeros, grid=3, **options)(np.arange(10, dtype=np.int32), zeros)


def copies_across_points():
    def kernel(x_ref, out_ref, buffer_ref, sem):
        i = pl.program_id(0)

        def fetch(n):
            return pltpu.make_async_copy(
                x_ref.at[pl.ds(n, n + 1)], buffer_ref.at[n % 2, pl.ds(0, n + 1)], sem.at[n % 2]
            )

        pl.when(i == 0)(fetch(i).start)
        pl.when(i < 2)(fetch(i + 1).start)
        fetch(i).wait()
        out_ref[...] = buffer_ref[i % 2]

    scratch = [pltpu.VMEM((2, 4, 4), np.float32), pltpu.SemaphoreType.DMA((2,))]
    return pl.pallas_call(kernel, X, grid=3, in_specs=[ANY], out_specs=ROWS, scratch_shapes=scratch)(X)


def random_numbers():
    def kernel(key_ref, out_ref):
        pl.when(pl.program_id(0) == 0)(lambda: pltpu.prng_seed(7))
        key = jax.random.fold_in(key_ref[...], pl.program_id(0))
        out_ref[...] = pltpu.prng_random_bits((4, 4)) ^ jax.random.bits(key, (4, 4)).astype(np.int32)

    return pl.pallas_call(kernel, X.astype(np.int32), grid=3, out_specs=ROWS)(jax.random.key(1))


def types_in_control_flow():
    """With Python's numbers, `~` would give a true value, and nothing would wrap."""

    def kernel(out_ref):
        total = fori_loop(0, 3, lambda i, total: total + jnp.where(~(i == 1), i * 2**30, 5) // 3, 0)
        upper = pl.program_id(0).astype(np.uint8) + 1
        total += fori_loop(upper - 1, upper, lambda i, _: (i - 1).astype(np.int32), 0)
        total += lax.scan(lambda carry, x: (carry + x, None), 1, jnp.zeros(0, np.int32))[0]
        out_ref[pl.program_id(0)] = total + ~lax.cond(total > 0, lambda: True, lambda: False)

    return pl.pallas_call(kernel, np.zeros(3, np.int32), grid=3)()


def bounded_slices_in_a_pipeline():
    def kernel(x_ref, _, out_ref):
        spec = pl.BlockSpec((pl.BoundedSlice(3), 4), lambda j: (pl.ds(3 * j, pl.program_id(0) + 1), 0))
        pltpu.emit_pipeline(lambda x, o: o.set(o[...] + x[...]), grid=3, in_specs=[spec], out_specs=spec)(
            x_ref, out_ref
        )

    return pl.pallas_call(kernel, X, grid=3, in_specs=[ANY, ANY], out_specs=ANY, input_output_aliases={1: 0})(X, -X)


def captured_refs_and_narrow_types():
    total, table = jax.new_ref(jnp.zeros(4, np.complex64)), jnp.asarray(X, jnp.bfloat16)

    def kernel(out_ref):
        total[...] += table[pl.program_id(0)] * 1j
        out_ref[pl.program_id(0)] = pl.program_id(0).astype(jnp.int4)

    return pl.pallas_call(kernel, jnp.zeros(3, jnp.int4), grid=3)(), total[...]


def under_vmap_with_a_closure():
    def scaled(x, factor):
        def kernel(x_ref, out_ref):
            out_ref[...] = x_ref[...] * factor + lax.axis_index("batch")

        return pl.pallas_call(kernel, X, grid=3, in_specs=[ROWS], out_specs=ROWS)(x)

    return jax.vmap(scaled, (None, 0), axis_name="batch")(X, jnp.float32([2, 3]))


def under_checkpoint_with_a_variable_that_changes():
    @jax.checkpoint
    def steps(x):
        def kernel(x_ref, out_ref):
            out_ref[...] = x_ref[...] + n

        for n in range(3):  # noqa: B007  (The kernel reads it.)
            x = pl.pallas_call(functools.partial(kernel), X, grid=3, in_specs=[ROWS], out_specs=ROWS)(x)
        return x

    return steps(X)


def under_scan():
    return lax.scan(lambda x, _: (tripled(x), None), X, length=2)[0]


def tripled(x):
    return pl.pallas_call(lambda x_ref, o_ref: o_ref.set(3 * x_ref[...]), X, grid=3, in_specs=[ROWS], out_specs=ROWS)(x)


CASES = {
    "padding": padding_and_scratch,
    "prefetch": prefetch_and_element_dims,
    "snapshot": functools.partial(aliases, False),
    "written alias": functools.partial(aliases, True),
    "atomics": masks_and_atomics,
    "copies": copies_across_points,
    "random": random_numbers,
    "types": types_in_control_flow,
    "pipeline": bounded_slices_in_a_pipeline,
    "captures": captured_refs_and_narrow_types,
    "vmap": under_vmap_with_a_closure,
    "checkpoint": under_checkpoint_with_a_variable_that_changes,
    "scan": under_scan,
}


@pytest.mark.parametrize("case", CASES)
def test_answers_are_those_of_compiled_code(case):
    compiled = CASES[case]()
    for start in (None, 2):
        with pl.eager(start):
            got = CASES[case]()
        jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, compiled)


def test_both_kernels_of_a_custom_vjp_run_eagerly():
    seen = []

    def times(factor, x):
        def kernel(x_ref, out_ref):
            seen.append((factor, float(x_ref[0, 1])))
            out_ref[...] = factor * x_ref[...]

        return pl.pallas_call(kernel, X)(x)

    f = jax.custom_vjp(functools.partial(times, 2))
    f.defvjp(lambda x: (times(2, x), None), lambda _, seed: (times(5, seed),))
    with pl.eager():
        gradient = jax.jit(jax.grad(lambda x: 3 * f(x).sum()))(X)
    np.testing.assert_array_equal(gradient, np.full_like(X, 15))
    assert seen == [(2, 1), (5, 3)]


def test_a_derived_gradient_is_compiled_with_a_warning(capsys):
    def loss(x, factor):
        def kernel(x_ref, out_ref):
            print(x_ref[0], factor)
            out_ref[...] = x_ref[...] ** 2 * factor + offsets

        offsets = jnp.asarray(X[0])
        return jax.vmap(pl.pallas_call(kernel, X[0]))(x).sum()

    with pytest.warns(pl.TilaxWarning, match="The derivative of kernel is compiled"), pl.eager():
        slopes = jax.grad(loss, (0, 1))(X[:2], 3.0)
    np.testing.assert_array_equal(slopes[0], 6 * X[:2])
    assert slopes[1] == (X[:2] ** 2).sum()
    assert capsys.readouterr().out == "0.0 3.0\n4.0 3.0\n"


def on_cores(body, *scratch):
    mesh = pltpu.create_tensorcore_mesh("core", num_cores=2)
    return pl.kernel(body, X[:2], mesh=mesh, scratch_types=scratch)(X)


def test_cores_that_never_meet_run_in_turn():
    order = []

    def body(x_ref, out_ref):
        order.append(core := int(lax.axis_index("core")))
        pltpu.sync_copy(x_ref.at[5 - core], out_ref.at[core])

    with pl.eager():
        np.testing.assert_array_equal(on_cores(body), X[5:3:-1])
    assert order == [0, 1]


def signal_first(x_ref, out_ref, sem):
    pl.semaphore_signal(sem, core_index=1 - lax.axis_index("core"))
    pl.semaphore_wait(sem)


def wait_first(x_ref, out_ref, sem):
    pl.when(lax.axis_index("core") == 0)(lambda: pl.semaphore_wait(sem))
    pl.when(lax.axis_index("core") == 1)(lambda: pl.semaphore_signal(sem, core_index=0))


def spin_first(x_ref, out_ref, sem):
    lax.while_loop(lambda _: pl.semaphore_read(sem) == 0, lambda _: None, None)


def through_an_object(factor):
    holder = types.SimpleNamespace(factor=factor)
    return pl.pallas_call(lambda out_ref: out_ref.set(X * holder.factor), X)()


def branch_on_a_value(x_ref, out_ref):
    if x_ref[0, 0] == 0:
        x_ref[0, 0] = 1.0


def switched_on_too_late(x):
    with pl.eager():
        return tripled(x)


REGULAR = pltpu.SemaphoreType.REGULAR
MESH = jax.make_mesh((1,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
REFUSED = {
    "wait for each other.*reaches another core": lambda: on_cores(signal_first, REGULAR),
    "wait for each other.*needs a signal from another": lambda: on_cores(wait_first, REGULAR),
    "wait for each other.*reads a semaphore": lambda: on_cores(spin_first, REGULAR),
    "a Mosaic GPU kernel": lambda: plgpu.kernel(lambda out_ref: None, X)(),
    "inside shard_map": lambda: jax.shard_map(tripled, mesh=MESH, in_specs=jax.P(), out_specs=jax.P())(X),
    "in a program that JAX compiles": lambda: jax.jit(tripled).lower(X),
    "through an object": lambda: jax.vmap(through_an_object)(jnp.ones(2)),
    "in the checker": pl.checked()(lambda: tripled(X)),
    "get_global": lambda: pl.pallas_call(lambda _: pl.get_global(REGULAR), X)(),
    "aliased input x_ref": lambda: pl.pallas_call(branch_on_a_value, X, input_output_aliases={0: 0})(X),
    "the derivative of": lambda: jax.jvp(pl.pallas_call(branch_on_a_value, X), (X,), (X,)),
}


@pytest.mark.parametrize("reason", REFUSED)
@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
def test_refusals_give_the_reason_and_a_fix(reason):
    with pytest.raises(pl.UnsupportedError, match=f"(?s)^Eager mode cannot run .*{reason}.*\nFix: "), pl.eager():
        REFUSED[reason]()


def test_a_fused_function_runs_unfused(capsys):
    def kernel(x_ref, out_ref):
        print(x_ref[0, 0])
        out_ref[...] = x_ref[...] + 1

    with pl.eager():
        result = pl.fuser.fuse(lambda x: pl.pallas_call(kernel, x)(x * 2))(X)
    np.testing.assert_array_equal(result, X * 2 + 1)
    assert float(capsys.readouterr().out) == 2 * X[0, 0]


def test_a_breakpoint_in_a_compiled_kernel_points_to_eager_mode():
    def kernel(x_ref, out_ref):
        jax.debug.breakpoint()
        out_ref[...] = x_ref[...]

    with pytest.raises(pl.UnsupportedError, match=r"Fix: .*tilax\.eager\(\)"):
        pl.pallas_call(kernel, X)(X)


def test_a_switch_inside_jit_is_refused():
    with pytest.raises(pl.UnsupportedError, match="around the outermost call"):
        jax.jit(switched_on_too_late)(X)


def unawaited(x_ref, out_ref, sem):
    pltpu.async_copy(x_ref, out_ref, sem)


@pytest.mark.parametrize(
    ("kernel", "options", "report"),
    [
        (lambda x, o, sem: None, {"grid": 4, "in_specs": [ROWS]}, "index_map of x selects is out of bounds"),
        (lambda x, o, sem: o.set(x[0], pl.program_id(0) + 9), {"grid": 2}, "An access to o is out of bounds"),
        (lambda x, o, sem: pltpu.make_async_copy(x, o, sem).wait(), {}, "A wait on sem would never end"),
        (unawaited, {}, "The count of sem is not 0"),
        (
            lambda x, o, _: pl.run_scoped(functools.partial(unawaited, x, o), pltpu.SemaphoreType.DMA),
            {},
            "sem is not 0",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Nothing is stored in the output")
def test_faults_are_those_of_compiled_code(kernel, options, report):
    with pytest.raises(pl.KernelError, match=report), pl.eager():
        pl.pallas_call(kernel, X, scratch_shapes=[pltpu.SemaphoreType.DMA], **options)(X)


def test_debug_nans_stops_at_the_kernel():
    call = pl.pallas_call(lambda x_ref, out_ref: out_ref.set(x_ref[...] / 0), X)
    with pytest.raises(FloatingPointError, match="Output 0 holds one"), jax.debug_nans(True), pl.eager():
        call(X)


def test_autotune_takes_its_first_candidate_and_times_nothing(tmp_path):
    sizes = []

    @pl.autotune({"size": [4, 8]}, file=tmp_path / "tuned.json")
    def tuned(x, size):
        sizes.append(size)
        return tripled(x)

    with pl.eager():
        np.testing.assert_array_equal(tuned(X), 3 * X)
    assert sizes == [4] and not list(tmp_path.iterdir())
