"""The warnings of an output that nothing stores to, or that the grid does not cover."""

import ast
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.mistakes import X, kernel_of, parts, result_of

import tilax as pl
from tilax import mosaic_gpu as plgpu
from tilax import tpu as pltpu
from tilax import triton as pltriton

pytestmark = pytest.mark.filterwarnings("error::tilax.TilaxWarning")


def warning_of(call, *args):
    with pytest.warns(pl.TilaxWarning) as caught:
        jax.eval_shape(call, *args)
    (warning,) = caught
    return parts(warning.message)


def is_quiet(call, *args):
    """A warning is an error here."""
    jax.eval_shape(call, *args)
    return True


@pytest.mark.parametrize(
    "body, line, cause",
    [
        ("o_ref = 2 * x", "o_ref = 2 * x", "another meaning"),
        ("@pl.when(i == 0)\ndef _():\n    o_ref = x", "o_ref = x", "another meaning"),
        ("pl.debug_print('{}', i)\no_ref = x", "o_ref = x", "another meaning"),
        ("pass", "def kernel(x_ref, o_ref):", "No line"),
        ("o_ref[...].at[0].set(1)", "def kernel(x_ref, o_ref):", "No line"),
        ("x_ref[...] = o_ref[...]", "def kernel(x_ref, o_ref):", "the inputs, and then the outputs"),
    ],
)
def test_output_with_no_store(body, line, cause):
    report = warning_of(pl.pallas_call(kernel_of(body), X, grid=2), X)
    assert "Nothing is stored in the output o_ref" in report.summary
    assert (report.line, cause in report.cause, "o_ref[...] = value" in report.fix) == (line, True, True)


def test_only_the_forgotten_output_is_named():
    def kernel(x_ref, sum_ref, max_ref, *, scale):
        sum_ref[...] = scale * x_ref[...]

    assert "max_ref" in warning_of(pl.pallas_call(functools.partial(kernel, scale=2), (X, X)), X).summary


@pytest.mark.parametrize(
    "make",
    [
        lambda kernel: pl.kernel(kernel, X, mesh=pltpu.create_tensorcore_mesh("core", num_cores=2)),
        lambda kernel: plgpu.kernel(kernel, out_type=X),
        lambda kernel: pl.pallas_call(kernel, X, compiler_params=pltriton.CompilerParams()),
        lambda kernel: pl.pallas_call(kernel, X, compiler_params=plgpu.CompilerParams()),
        lambda kernel: lambda x: jax.vmap(pl.pallas_call(kernel, X))(x[None]),
        lambda kernel: jax.grad(lambda x: pl.pallas_call(kernel, X)(x).sum()),
    ],
)
def test_every_kind_of_call_warns_once(make):
    def kernel(x_ref, o_ref):
        o_ref = x_ref[...]  # noqa: F841

    assert warning_of(make(kernel), X).line.startswith("o_ref = x_ref[...]")


def test_eager_mode_warns_too():
    with pytest.warns(pl.TilaxWarning, match="Nothing is stored in the output o_ref"), pl.eager():
        pl.pallas_call(kernel_of("o_ref = x"), X, grid=1)(X)


def test_decorator_may_write_the_output_for_the_kernel():
    def body(x_ref, o_ref):
        return -x_ref[...]

    @functools.wraps(body)
    def kernel(x_ref, o_ref):
        o_ref[...] = body(x_ref, None)

    assert is_quiet(pl.pallas_call(kernel, X), X)


def test_warning_comes_with_code_from_the_disk_cache():
    kernel = kernel_of("o_ref = x")
    for _ in range(2):
        with pytest.warns(pl.TilaxWarning, match="Nothing is stored"):
            jax.jit(pl.pallas_call(kernel, X, grid=1)).lower(X)


@pytest.mark.parametrize(
    "body, options",
    [
        ("pass", {"input_output_aliases": {0: 0}}),
        ("pass", {"grid": 0}),
        ("pass", {"out_shape": X[:0]}),
        ("pass", {"compiler_params": pltpu.CompilerParams(has_side_effects=True)}),
        ("del o_ref", {}),
        ("pl.debug_print('{}', i)", {}),
        ("with pl.enable_debug_checks(True):\n    pl.debug_check(i < 2, 'too far')", {}),
        ("pltpu.sync_copy(x_ref, o_ref)", {}),
        ("pltriton.atomic_add(o_ref, i, 1.0)", {}),
        ("o_ref.addupdate(x)", {}),
        ("pl.store(o_ref, ..., x, mask=x > 0)", {}),
        ("jax.jit(lambda ref: ref.set(x))(o_ref)", {}),
        ("pl.loop(0, i)(lambda j: pl.when(j > 0)(lambda: o_ref.set(x)))", {}),
        ("o_ref = o_ref.at[:]\no_ref[...] = x", {}),
        # These write only a part, and would on any grid.
        ("o_ref[0] = x[0]", {}),
        ("o_ref[:4] = x[:4] + i", {}),
        # These may write all.
        ("o_ref[i] = x[0]\no_ref[2:] = x[2:]", {}),
        ("o_ref[i] = x[0]\no_ref[-1 - i] = x[0]", {}),
        ("o_ref[i] = x[0]\no_ref[x[i].astype(int)] = x[0]", {}),
        ("o_ref[i] = x[0]\npltpu.sync_copy(x_ref.at[2:], o_ref.at[2:])", {}),
        ("pl.loop(0, 4)(lambda j: o_ref.set(x[0], 4 * i + j))", {}),
        ("o_ref.reshape(2, 4)[i] = x[:4]", {}),
        ("o_ref.at[pl.ds(4 * i, 4)][...] = x[:4]", {}),
    ],
)
def test_no_false_alarm_from_the_body(body, options):
    assert is_quiet(pl.pallas_call(kernel_of(body), **{"out_shape": X, "grid": 2, **options}), X)


def test_underscore_marks_an_output_as_unused():
    assert is_quiet(pl.pallas_call(lambda x_ref, _o_ref: None, X), X)
    assert is_quiet(pl.pallas_call(lambda x_ref, _: _.set(x_ref[:4]), X, out_specs=pl.BlockSpec((4,))), X)


def test_kernel_that_updates_a_captured_ref_needs_no_output():
    def update(x):
        ref = jax.new_ref(x)
        pl.pallas_call(lambda o_ref: ref.set(-ref[...]), X)()

    assert is_quiet(update, X)


def fill(shape, block, index_map, grid, **options):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.ones_like(o_ref)

    out = jax.ShapeDtypeStruct(shape, np.float32)
    return pl.pallas_call(kernel, out, grid=grid, out_specs=pl.BlockSpec(block, index_map), **options)


def proposed_grid(report):
    return ast.literal_eval(re.search(r"grid=(\(.*?\))", report.fix)[1])


@pytest.mark.parametrize(
    "shape, block, index_map, grid, part, better",
    [
        ((8,), (4,), lambda i: i, 1, "[4:8]", (2,)),
        ((10,), (4,), lambda i: i, 10 // 4, "[8:10]", (3,)),
        ((8, 6), (4, 2), lambda i, j: (i, j), (2, 2), "[:, 4:6]", (2, 3)),
        ((8, 6), (2, 2), lambda j, i: (i, j), (1, 1), "[2:8, :]", (3, 4)),
        ((8, 6), (None, 6), lambda i, k: (i, 0), (5, 3), "[5:8, :]", (8, 3)),
        ((8, 6), (2, 2), lambda n: (n // 3, n % 3), 6, "[4:8, :]", (12,)),
        ((8, 6), (2, 2), lambda n: (n // 3, n % 3), 11, "[6:8, 4:6]", (12,)),
        ((8,), (pl.Element(4),), lambda i: 2 * i, 2, "[6:8]", (3,)),
        ((8,), (2,), lambda *_: pl.program_id(0), 2, "[4:8]", (4,)),
    ],
)
def test_short_grid_is_told_the_grid_that_covers(shape, block, index_map, grid, part, better):
    report = warning_of(fill(shape, block, index_map, grid), X)
    assert f"does not cover the output o_ref: part {part}" in report.summary
    assert "out_specs=pl.BlockSpec" in report.line
    assert proposed_grid(report) == better
    np.testing.assert_array_equal(result_of(fill(shape, block, index_map, better)), np.ones(shape))


@pytest.mark.parametrize(
    "shape, block, index_map, grid, part",
    [
        ((8,), (4,), None, 2, "[4:8]"),
        ((8,), (4,), lambda: 0, (), "[4:8]"),
        ((8,), (2,), lambda i: 2 * i, 2, "[2:4]"),
        ((8,), (2,), lambda i: i + 1, 3, "[0:2]"),
        ((8, 8), (4, 4), lambda i, j: (i, 0), (2, 2), "[:, 4:8]"),
        ((8, 8), (4, 4), lambda i, j: (i, i), (2, 2), "[0:4, 4:8]"),
    ],
)
def test_index_map_that_misses_blocks_is_told_one_that_covers(shape, block, index_map, grid, part):
    report = warning_of(fill(shape, block, index_map, grid), X)
    assert f"part {part}" in report.summary and "index_map that returns its arguments" in report.fix
    mended = fill(shape, block, lambda *point: point, proposed_grid(report))
    np.testing.assert_array_equal(result_of(mended), np.ones(shape))


@pytest.mark.parametrize(
    "body, part, better",
    [
        ("o_ref[i] = x[i]", "[2:8]", (8,)),
        ("o_ref[pl.ds(2 * i, 2)] = x_ref[pl.ds(2 * i, 2)]", "[4:8]", (4,)),
        ("k = 3 * i + jnp.arange(3)\npl.store(o_ref, k, k.astype(x.dtype), mask=k < 8)", "[6:8]", (3,)),
        ("pl.when(i >= 0)(lambda: o_ref.set(x[i], i))", "[2:8]", (8,)),
    ],
)
def test_stores_that_follow_a_short_grid(body, part, better):
    report = warning_of(pl.pallas_call(kernel_of(body), X, grid=2), X)
    assert f"part {part}" in report.summary and proposed_grid(report) == better
    np.testing.assert_array_equal(result_of(pl.pallas_call(kernel_of(body), X, grid=better)), X)


@pytest.mark.parametrize(
    "shape, block, index_map, grid, options",
    [
        ((8,), (4,), lambda i: i, 1, {"input_output_aliases": {0: 0}}),
        ((8,), (4,), lambda i: i, 0, {}),
        ((8,), (4,), lambda i: i, jnp.int32(1), {}),
        ((8,), (16,), None, (), {}),
        ((10,), (4,), lambda i: 2 - i, 3, {}),
        ((8,), (2,), lambda i: (3 * i) % 4, 4, {}),
        ((8,), (2,), lambda i: jnp.clip(i - 1, 0, 3), 6, {}),
        ((8,), (2,), lambda i: i ^ 1, 4, {}),
        ((8,), (2,), lambda i: (i - 4) // 2 + 2, 8, {}),
        ((8,), (2,), lambda i: i << 1, 2, {}),  # This is not worked out.
        ((8,), (2,), lambda i: jnp.asarray(np.arange(4))[i], 2, {}),
        ((8,), (pl.Element(5, (1, 1)),), lambda i: 5 * i, 2, {}),
        ((8, 6), (2, 2), lambda n: (n % 4, n // 4), 12, {}),
        ((2**30,), (1,), lambda i: i, 2**30, {}),
        ((2**15, 2**15), (1, 1), lambda i, j: ((i + j) % 2**15, j), (2**15, 2**15), {}),
    ],
)
def test_no_false_alarm_from_the_blocks(shape, block, index_map, grid, options):
    assert is_quiet(fill(shape, block, index_map, grid, **options), X)


def test_index_map_that_reads_data_is_not_judged():
    out_specs = pl.BlockSpec((2,), lambda i, ids_ref: ids_ref[i])
    spec = pltpu.PrefetchScalarGridSpec(1, grid=2, out_specs=out_specs)
    assert is_quiet(pl.pallas_call(lambda ids_ref, o_ref: o_ref.set(jnp.ones(2)), X, grid_spec=spec), np.arange(2))
    assert is_quiet(lambda start: fill((8,), (2,), lambda i: start + i, 2)(X), 0)
