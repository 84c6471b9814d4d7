"""The ways to turn the checker on, and the fields of `InterpretParams`."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from backends.checker import bugs
from backends.checker.bugs import ROW, X, call

import tilax as pl
from tilax import tpu as pltpu

SCRIPT = """
import jax, jax.numpy as jnp
from jax.experimental import pallas as pl

def kernel(x_ref, o_ref):
    o_ref[...] += x_ref[...]

x = jnp.ones(4)
result = jax.jit(pl.pallas_call(kernel, x, input_output_aliases=ALIASES))(x)
ENDING
"""


def interpreted(**fields):
    return pltpu.force_tpu_interpret_mode(pltpu.InterpretParams(**fields))


def test_races_are_found_on_request():
    with interpreted():
        np.testing.assert_array_equal(bugs.programs_that_share_an_output_block(True), X[3:])
    with interpreted(detect_races=True), pytest.raises(pl.RaceError):
        bugs.programs_that_share_an_output_block(True)
    with interpreted(detect_races=True, on_race="warn"), pytest.warns(pl.TilaxWarning, match="both write") as caught:
        bugs.programs_that_share_an_output_block(True)
    assert len(caught) == 1


def test_an_eager_copy_may_be_read_at_once():
    with interpreted(), pytest.raises(pl.RaceError, match="in flight"):
        bugs.destination_read_too_soon(True)
    with interpreted(dma_execution_mode="eager"):
        np.testing.assert_array_equal(bugs.destination_read_too_soon(True), X)


@pytest.mark.parametrize(("dtype", "garbage"), [(jnp.bfloat16, np.nan), (jnp.int16, 32767)])
def test_what_unwritten_memory_holds(dtype, garbage):
    def kernel(o_ref, tmp):
        o_ref[...] = tmp[...]

    run = pl.pallas_call(kernel, jax.ShapeDtypeStruct((2,), dtype), scratch_shapes=[pltpu.VMEM((2,), dtype)])
    with interpreted(), pytest.warns(pl.TilaxWarning, match="Unwritten memory"):
        np.testing.assert_array_equal(np.float32(run()), [garbage] * 2)
    with interpreted(uninitialized_memory="zero"):
        np.testing.assert_array_equal(np.float32(run()), [0, 0])


def test_reads_out_of_bounds_may_give_garbage_but_writes_raise():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(pl.program_id(0) + 3, 2), 0]

    with interpreted(out_of_bounds_reads="uninitialized"):
        with pytest.warns(pl.TilaxWarning, match="Memory out of bounds"):
            np.testing.assert_array_equal(call(kernel, (2,), grid=1), [24, np.nan])
        with pytest.raises(pl.BoundsError):
            bugs.write_of_a_slice_past_the_end(True)
        _, pull = jax.vjp(lambda x: call(lambda x_ref, o_ref: o_ref.set(x_ref[pl.ds(3, 2), 0][:1]), (1,), x=x), X)
        np.testing.assert_array_equal(np.argwhere(*pull(np.ones(1, np.float32))), [[3, 0]])


def test_a_seed_shuffles_parallel_axes_and_the_recorder_sees_it():
    def visits(**fields):
        seen = []
        with interpreted(grid_point_recorder=lambda point, core: seen.append((*point.tolist(), core)), **fields):
            rows = pl.BlockSpec((1, 8), lambda i, k: (i, 0))
            result = call(bugs._copy, axes=["parallel", "arbitrary"], grid=(4, 2), in_specs=[rows], out_specs=rows)
        np.testing.assert_array_equal(result, X)
        return seen

    assert visits(num_cores_or_threads=2) == [(i, k, i // 2) for i in range(4) for k in range(2)]
    shuffled = visits(random_seed=1)
    assert shuffled == visits(random_seed=1) != visits() == sorted(shuffled)
    assert [k for _, k, _ in shuffled] == [0, 1] * 4


def test_a_jitted_function_is_checked_only_in_the_block():
    f = jax.jit(lambda: bugs.accumulator_never_cleared(True))
    np.testing.assert_array_equal(f(), X)
    with pytest.raises(pl.KernelError), pl.checked():
        f()
    np.testing.assert_array_equal(f(), X)
    with pl.checked():  # The failure leaves nothing behind.
        bugs.accumulator_never_cleared(False)


def test_nans_pass_unless_asked_for():
    with pl.checked():
        assert np.isnan(bugs.zero_over_zero(True)[0, 0])
    with pytest.raises(pl.KernelError, match="first NaN in x_ref"), pl.checked(nans=True):
        call(bugs._copy, x=X * np.nan)


def test_a_result_that_nothing_reads_may_stay_unwritten():
    run = pl.pallas_call(lambda x_ref, o_ref, _spare: bugs._copy(x_ref, o_ref), (X, X))
    with pl.checked():
        np.testing.assert_array_equal(jax.jit(lambda x: run(x)[0])(X), X)
    with pytest.raises(pl.KernelError, match="never writes _spare"), pl.checked():
        jax.jit(run)(X)


def test_gradients_run_under_the_checker():
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[pl.ds(pl.multiple_of(pl.program_id(0), 1), 1)] ** 2

    with pl.checked():
        np.testing.assert_array_equal(jax.grad(lambda x: call(kernel, x=x, grid=4, out_specs=ROW).sum())(X), 2 * X)


@pytest.mark.parametrize(
    ("command", "aliases", "ending", "fails"),
    [
        ("check", "{}", "print(result)", True),
        pytest.param("check", "{}", "", True, marks=pytest.mark.slow),
        ("check", "{0: 0}", "", False),
        pytest.param("run", "{}", "print(result)", True, marks=pytest.mark.slow),
    ],
)
def test_the_command_and_the_variable(tmp_path, command, aliases, ending, fails):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.replace("ALIASES", aliases).replace("ENDING", ending))
    environment = os.environ | {"TILAX_CHECK": "1" if command == "run" else "0"}
    done = subprocess.run(
        [sys.executable, "-m", "tilax", command, script], capture_output=True, text=True, env=environment
    )
    assert done.returncode == fails, done.stderr
    assert ("tilax: Unwritten memory reaches o_ref[0:4]" in done.stderr) == fails
    assert "Traceback" not in done.stderr


def test_a_result_that_nothing_reads_may_serve_as_each_programs_scratch():
    def kernel(x_ref, o_ref, tmp):
        tmp[...] = 2 * x_ref[...]
        o_ref[...] = tmp[...]

    params = pltpu.CompilerParams(dimension_semantics=["parallel"])
    run = pl.pallas_call(
        kernel, (X, X[:1]), grid=4, in_specs=[ROW], out_specs=(ROW, bugs.FIRST_ROW), compiler_params=params
    )
    with pl.checked():
        np.testing.assert_array_equal(jax.jit(lambda x: run(x)[0])(X), 2 * X)
    with pytest.raises(pl.RaceError), pl.checked():
        run(X)
