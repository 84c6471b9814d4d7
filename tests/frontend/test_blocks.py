"""What a grid point sees of its operands: edges, aliases and writes to inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tilax as pl
from tilax import tpu, triton
from tilax.frontend.converter import Converter
from tilax.ir import ops, traverse
from tilax.launch.options import use_backend
from tilax.launch.primitive import trace_kernels


def floats(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype=np.float32).reshape(shape)


def allocations(call, *args):
    """For each scratch buffer, how many loops enclose it."""
    (kernel,) = trace_kernels(call, *args)
    loops = [op for op in traverse.walk(kernel.body) if isinstance(op, ops.For)]
    found = [op for op in traverse.walk(kernel.body) if isinstance(op, ops.Allocate)]
    return {op.buffer.name: sum(op in traverse.walk(loop) for loop in loops) for op in found}


def test_edges_read_as_zero_and_squeezed_axes_are_dropped(backend):
    def kernel(x_ref, o_ref):
        o_ref[...] = jnp.full(4, jnp.sum(x_ref[...] + 100))

    x, spec = floats(2, 6), pl.BlockSpec((None, 4), lambda i, j: (i, j))
    call = pl.pallas_call(kernel, x, grid=(2, 2), in_specs=[spec], out_specs=spec)
    np.testing.assert_array_equal(call(x), [[410] * 4 + [411] * 2, [434] * 4 + [423] * 2])
    assert not allocations(call, x)


def test_element_windows_overlap_and_reach_into_padding(backend):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[:2] + x_ref[2:]

    x, window = floats(6), pl.BlockSpec((pl.Element(4, (1, 1)),), lambda i: 2 * i)
    got = pl.pallas_call(kernel, x, grid=3, in_specs=[window], out_specs=pl.BlockSpec((2,), lambda i: i))(x)
    np.testing.assert_array_equal(got, [2, 4, 6, 8, 10, 5])


@pytest.mark.parametrize(
    "grid, index_map, want, depth",
    [((2, 3), lambda i, k: i, 2, 1), ((6,), lambda n: n // 3, 2, 0), ((2, 3), lambda i, k: 1 + 0 * i, 5, 0)],
)
def test_overhang_lasts_while_the_index_is_unchanged(backend, grid, index_map, want, depth):
    def kernel(_o_ref):  # The last case visits only the block that overhangs.
        _o_ref[0] = _o_ref[3]
        _o_ref[3] += 1

    call = pl.pallas_call(kernel, floats(6), grid=grid, out_specs=pl.BlockSpec((4,), index_map))
    assert call()[4] == want
    assert allocations(call)["_o_ref"] == depth


def count_in_overhang(_, o_ref):
    o_ref[0] = o_ref[3]
    o_ref[3] += 1


def count_in_input(x_ref, _o_ref):  # Its grid visits only a part of the output.
    x_ref[...] += 1
    _o_ref[...] = x_ref[...]


def add_to_snapshot(x_ref, o_ref):
    o_ref[...] = x_ref[...] + 1


@pytest.mark.filterwarnings("error::tilax.errors.TilaxWarning")
@pytest.mark.parametrize("kernel, moves", [(count_in_overhang, True), (count_in_input, False), (add_to_snapshot, True)])
def test_parallel_axes_of_traced_size_stage_blocks_as_static_ones_do(backend, monkeypatch, kernel, moves):
    """A block lasts from one step of the first axis to the next only if both parallel axes have one step."""
    monkeypatch.setattr("tilax.backends.cuda.lower._RESIDENT_PROGRAMS", 6)  # Idle programs are slow to interpret.
    x, spec = floats(2, 2, 2, 3), pl.BlockSpec((None, None, None, 4), lambda t, i, j: (t // 2 if moves else 0, i, j, 0))
    params = tpu.CompilerParams(dimension_semantics=("arbitrary", "parallel", "parallel"))
    aliases = {} if kernel is count_in_input else {0: 0}

    def call(*grid):
        return pl.pallas_call(
            kernel, x, grid=grid, in_specs=[spec], out_specs=spec, input_output_aliases=aliases, compiler_params=params
        )(x)

    traced = jax.jit(call)
    for rows, columns in (1, 1), (1, 2), (2, 1), (2, 2):
        visited = np.s_[: 1 + moves, :rows, :columns]
        with use_backend("interpreter"):
            want = call(4, rows, columns)
        np.testing.assert_array_equal(traced(4, rows, columns)[visited], want[visited])


@pytest.mark.parametrize(
    "semantics, index_map",
    [
        (("arbitrary", "arbitrary"), lambda t, i: (i, 0)),
        (("parallel", "parallel"), lambda t, i: (t, i)),
        (("arbitrary", "parallel"), lambda t, i: ((t + i) % 2, 0)),
    ],
)
def test_grid_has_one_version_where_no_size_decides_the_staging(semantics, index_map):
    def call(steps):
        spec, params = pl.BlockSpec((None, 4), index_map), tpu.CompilerParams(dimension_semantics=semantics)
        x = floats(2, 7)
        return pl.pallas_call(count_in_overhang, x, grid=(2, steps), out_specs=spec, compiler_params=params)(x)

    (kernel,) = trace_kernels(call, jnp.int32(2))
    assert sum(isinstance(op, ops.For) for op in traverse.walk(kernel.body)) == 2


def test_atomic_updates_by_parallel_programs_are_not_staged(backend):
    def kernel(_, o_ref):
        jax.ref.addupdate(o_ref, jnp.arange(8) % 4, jnp.ones(8))

    x, spec, params = floats(3), pl.BlockSpec((4,)), triton.CompilerParams()
    call = pl.pallas_call(kernel, x, grid=5, out_specs=spec, input_output_aliases={0: 0}, compiler_params=params)
    np.testing.assert_array_equal(call(x), x + 10)
    assert not allocations(call, x)


@pytest.mark.parametrize("length, space, conversions", [(8, pl.ANY, 1), (8, None, 2), (7, pl.ANY, 2)])
def test_body_is_converted_again_only_if_a_block_might_be_staged(monkeypatch, length, space, conversions):
    """An aliased input might be, unless it stays in place. So might an output that overhangs."""
    bodies, inline = [], Converter.inline

    def counting_inline(cx, jaxpr, operands):
        bodies.extend([jaxpr] * (len(operands) == 3))
        return inline(cx, jaxpr, operands)

    def kernel(x_ref, _, o_ref):
        o_ref[...] = x_ref[...]

    monkeypatch.setattr(Converter, "inline", counting_inline)
    x, spec = floats(length), pl.BlockSpec((4,), lambda i: i)
    specs = {"in_specs": [spec, pl.BlockSpec(memory_space=space)], "out_specs": spec}
    trace_kernels(pl.pallas_call(kernel, x, grid=2, input_output_aliases={1: 0}, **specs), x, x)
    assert len(bodies) == conversions


def test_write_to_an_input_lasts_while_its_index_is_unchanged(backend):
    def kernel(x_ref, o_ref):
        x_ref[...] *= 2
        o_ref[...] = x_ref[...]

    x = jnp.array([1.0, 10.0])
    specs = {"in_specs": [pl.BlockSpec((1,), lambda i: i // 2 % 2)], "out_specs": pl.BlockSpec((1,), lambda i: i)}
    np.testing.assert_array_equal(pl.pallas_call(kernel, floats(6), grid=6, **specs)(x), [2, 4, 20, 40, 2, 4])
    np.testing.assert_array_equal(x, [1, 10])


@pytest.mark.parametrize("space, want", [(None, [2, 3]), (pl.ANY, [4, 5])])
def test_aliased_input_is_a_snapshot_unless_it_stays_in_place(backend, space, want):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...] + 1

    x, specs = floats(2), [pl.BlockSpec(memory_space=space)]
    np.testing.assert_array_equal(
        pl.pallas_call(kernel, x, grid=3, in_specs=specs, input_output_aliases={0: 0})(x), want
    )


def test_aliased_input_is_staged_only_if_read_after_a_write(backend):
    def once(x_ref, o_ref):
        o_ref[...] = 2 * x_ref[...]

    def twice(x_ref, o_ref):
        o_ref[...] = 2 * x_ref[...]
        o_ref[...] += x_ref[...]

    x, spec = floats(7), pl.BlockSpec((2,), lambda i: i)
    for kernel, factor, staged in (once, 2, set()), (twice, 3, {"x_ref", "o_ref"}):
        call = pl.pallas_call(kernel, x, grid=4, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})
        np.testing.assert_array_equal(call(x), factor * x)
        assert set(allocations(call, x)) == staged


def test_aliased_input_that_is_written_is_its_output(backend):
    def kernel(x_ref, o_ref):
        x_ref[...] += 1
        o_ref[...] += jnp.sum(o_ref[...])

    x, spec = floats(3), pl.BlockSpec((2,), lambda i: i)
    got = pl.pallas_call(kernel, x, grid=2, in_specs=[spec], out_specs=spec, input_output_aliases={0: 0})(x)
    np.testing.assert_array_equal(got, [7, 8, 9])


@pytest.mark.parametrize("first, want", [("arbitrary", [[1, 2], [3, 4]]), ("parallel", [[1, 2], [1, 2]])])
def test_index_maps_see_writes_to_prefetched_refs(backend, first, want):
    def kernel(cursor_ref, x_ref, o_ref):
        o_ref[...] = x_ref[...]
        cursor_ref[0] += 1

    spec = tpu.PrefetchScalarGridSpec(
        1,
        (2, 2),
        [pl.BlockSpec((None,), lambda i, j, cursor: cursor[0])],
        pl.BlockSpec((None, None), lambda i, j, cursor: (i, j)),
    )
    params = tpu.CompilerParams(dimension_semantics=(first, "arbitrary"))
    got = pl.pallas_call(kernel, floats(2, 2), grid_spec=spec, compiler_params=params)(np.zeros(1, np.int32), floats(4))
    np.testing.assert_array_equal(got, want)


def test_four_bit_operands_are_packed_unless_written(backend):
    def kernel(x_ref, o_ref):
        o_ref[...] = (x_ref[...].astype(np.int32) + 1).astype(jnp.int4)

    x = np.arange(-7, 8).astype(jnp.int4).reshape(3, 5)
    call = pl.pallas_call(kernel, x)
    np.testing.assert_array_equal(np.asarray(call(x)).astype(int).ravel(), [*range(-6, 8), -8])
    assert [buffer.dtype.name for buffer in trace_kernels(call, x)[0].operands] == ["int4", "int8"]


@pytest.mark.parametrize("backend", ["cpu", "interpreter"], indirect=True)
def test_block_outside_its_array_names_the_index_map(backend):
    def kernel(x_ref, o_ref):
        o_ref[...] = x_ref[...]

    spec = pl.BlockSpec((4,), lambda i: 4 * i)
    with pytest.raises(Exception, match=r"(?s)index_map of x_ref.*out of bounds.*lambda i: 4 \* i.*counts blocks"):
        jax.block_until_ready(pl.pallas_call(kernel, floats(4), grid=2, in_specs=[spec])(floats(8)))
