"""How tiles become loops: what is stored, what is updated in place, and what runs strip by strip."""

import itertools

import numpy as np
import pytest
from backends.cpu.standalone import Machine, build

from tilax.backends import cpu
from tilax.backends.cpu import arena, statements
from tilax.backends.cpu.isa import ISAS
from tilax.backends.interpreter import interpret
from tilax.errors import LimitError
from tilax.ir import Affine, Block, Buffer, Builder, Kernel, Order, Window, dtypes, lane, ops, traverse
from tilax.tiling.join_dot_steps import join_dot_steps

F32 = dtypes.FLOAT32


@pytest.fixture(scope="module")
def machine():
    return Machine(cpu.native())


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def lowered(kernel):
    return cpu.to_statements(kernel, cpu.native()).body


def scratch_bytes(kernel):
    return arena.lay_out(lowered(kernel), lambda _: False).size


def test_a_tile_keeps_its_elements_when_its_buffer_is_overwritten(machine):
    def body(b, x):
        scratch = b.allocate("scratch", x.shape, F32)
        b.store(scratch, None, b.load(x))
        before = b.apply("add", b.load(scratch), 1.0)
        b.store(scratch, None, b.transpose(b.load(scratch), (1, 0)))
        shifted = Window((39, 40), (lane(0) + 1, lane(1)))
        b.store(scratch, shifted, b.load(scratch, Window((39, 40), (lane(0), lane(1)))))
        seen = b.load(scratch)
        b.loop(0, 3, lambda _: b.store(scratch, None, b.apply("add", b.load(scratch), seen)))
        return {"before": before, "after": b.load(scratch)}

    inputs = [numbers(40, 40)]
    machine.agrees(build(body, inputs), inputs)


def test_carried_tiles_may_swap_transpose_and_outlive_their_loop(machine):
    def body(b, x):
        first = b.apply("mul", b.dot(b.load(x), b.load(x), F32), 2.0)

        def step(counter, p, q, r):
            odd = b.apply("eq", b.apply("and", counter, 1), 1)
            (s,) = b.branch(odd, lambda: [b.transpose(r, (1, 0))], lambda: [r])
            return q, b.apply("sub", p, r), b.dot(b.load(x), b.load(x), F32, s)

        return dict(enumerate([first, *b.loop(0, 5, step, [first, first, b.load(x)])]))

    inputs = [numbers(20, 20)]
    machine.agrees(build(body, inputs), inputs)


def accumulating(b, x, y, trips, step=16):
    def multiply(k, total):
        lhs = b.load(x, Window((100, 16), (lane(0), lane(1) + Affine.of(k) * step)))
        return [b.dot(lhs, b.load(y, Window((16, 64), (lane(0) + Affine.of(k) * step, lane(1)))), F32, total)]

    return {"total": b.loop(0, trips, multiply, [b.full((100, 64), 0, F32)])[0]}


@pytest.mark.parametrize("isa", ISAS)
def test_a_carried_accumulator_is_updated_in_place(isa):
    kernel = build(lambda b, x, y: accumulating(b, x, y, 4), [numbers(100, 64), numbers(64, 64)])
    body = cpu.to_statements(kernel, ISAS[isa]).body
    # Narrow registers also pack the right operand.
    tiles = [op.buffer for op in statements.walk(body) if isinstance(op, ops.Allocate) and op.buffer.name != "packed"]
    assert [tile.shape for tile in tiles] == [(100, 64)]


@pytest.mark.parametrize(("step", "joined"), [(16, True), (8, False), (0, False)])
def test_steps_of_a_dot_are_joined_only_if_they_tile_one_axis(step, joined):
    inputs = [numbers(100, 64), numbers(64, 64, seed=1)]
    kernel = build(lambda b, x, y: accumulating(b, x, y, 4, step), inputs)
    result = join_dot_steps(kernel)
    assert any(isinstance(op, ops.For) for op in traverse.walk(result.body)) != joined
    np.testing.assert_array_equal(interpret(result, inputs)[0], interpret(kernel, inputs)[0])


def test_rows_pass_through_two_dots_and_a_reduction_a_strip_at_a_time(machine):
    def body(b, q, k):
        scores = b.dot(b.load(q), b.transpose(b.load(k), (1, 0)), F32)
        return {"out": b.dot(b.apply("sub", scores, b.reduce("max", scores, [1])), b.load(k), F32)}

    inputs = [numbers(1000, 32), numbers(500, 32, seed=1)]
    kernel = build(body, inputs)
    machine.agrees(kernel, inputs)
    assert scratch_bytes(kernel) < 1000 * 500 * 4 // 8


def test_rows_that_depend_on_other_rows_are_not_stripped(machine):
    def body(b, x):
        product = b.dot(b.load(x), b.slice(b.load(x), (0, 0), (300, 300)), F32)
        backwards = b.reindex(product, Window(product.shape, (399 - lane(0), lane(1))))
        return {"flipped": backwards, "centred": b.apply("sub", product, b.reduce("max", product, [0]))}

    inputs = [numbers(400, 300)]
    machine.agrees(build(body, inputs), inputs)


@pytest.mark.parametrize("rest_is_used", [False, True])
def test_a_dot_skips_the_lanes_of_an_edge_block_that_nothing_needs(machine, rest_is_used):
    x, y, out = Buffer("x", (71, 24), F32), Buffer("y", (24, 100), F32), Buffer("out", (71, 100), F32)
    b = Builder()

    def program(i):
        rows, columns = lane(0) + 64 * Affine.of(i), lane(1)
        lhs = b.load(x, Window((64, 24), (rows, lane(1)), (70 - rows,)), b.constant(5 * rest_is_used, F32))
        product = b.dot(lhs, b.load(y, Window((24, 256), (lane(0), columns), (99 - columns,))), F32)
        result = b.apply("add", product, b.reduce("add", product, [0])) if rest_is_used else product
        b.store(out, Window((64, 256), (rows, columns), (70 - rows, 99 - columns)), result)

    b.loop(0, 2, program, order=Order.PARALLEL)
    kernel = Kernel("edge", (x, y), (out,), Block(ops=tuple(b.ops)))
    machine.agrees(kernel, [numbers(71, 24), numbers(24, 100, seed=1)])
    (multiply,) = (op for op in statements.walk(lowered(kernel)) if isinstance(op, statements.Multiply))
    assert multiply.columns.limit is not None
    assert (multiply.rows.limit is None) == rest_is_used


def test_an_unrolled_loop_prints_its_body_once(machine):
    def body(b, x):
        scratch = b.allocate("scratch", x.shape, F32)
        for n in range(1, 200):
            row, above = (Window((50,), (Affine.of(m), lane(0))) for m in (n, n - 1))
            b.store(scratch, row, b.apply("max", b.apply("mul", b.load(x, row), n), b.load(scratch, above)))
        return {"running": b.load(scratch)}

    inputs = [numbers(200, 50)]
    kernel = build(body, inputs)
    machine.agrees(kernel, inputs)
    assert cpu.generate(kernel, machine.isa).count("max_vf32") < 10


def test_scratch_past_the_limit_is_refused():
    kernel = build(lambda b: {"x": b.load(b.allocate("huge", (2**16, 2**15), F32), Window((4,), (lane(0),) * 2))}, [])
    with pytest.raises(LimitError, match="too much scratch"):
        cpu.generate(kernel, cpu.native())


def test_a_gather_in_a_loop_sees_what_the_last_trip_stored(machine):
    def body(b, x):
        scratch, column = b.allocate("scratch", x.shape, F32), Window((8,), (lane(0), Affine.of(3)))
        b.store(scratch, None, b.load(x))
        b.loop(0, 4, lambda _: b.store(scratch, column, b.apply("add", b.load(scratch, column), 1.0)))
        return {"scratch": b.load(scratch)}

    inputs = [numbers(8, 17)]
    machine.agrees(build(body, inputs), inputs)


@pytest.mark.parametrize("dtype", [F32, dtypes.BFLOAT16], ids=str)
@pytest.mark.parametrize("poison", [0, np.inf])
def test_dots_around_a_triangular_mask_skip_only_what_changes_nothing(machine, dtype, poison):
    def body(b, q, v):
        scores = b.dot(b.load(q), b.transpose(b.load(q), (1, 0)), F32)
        weights = b.select(b.holds(lane(0) - lane(1) - 3, scores.shape), scores, b.constant(0, F32))
        return {"out": b.dot(b.convert(weights, dtype), b.load(v), F32)}

    inputs = [numbers(200, 9).astype(dtype), numbers(200, 40, seed=1).astype(dtype)]
    inputs[1][199, 7] = poison  # Zero times infinity is NaN, so then every row must see it.
    kernel = build(body, inputs)
    machine.agrees(kernel, inputs)
    first, second = (op for op in statements.walk(lowered(kernel)) if isinstance(op, statements.Multiply))
    assert first.diagonal is not None
    assert second.finite is not None


@pytest.mark.parametrize("dtype", [F32, dtypes.BFLOAT16, dtypes.INT8, dtypes.BOOL], ids=str)
def test_a_transpose_moves_squares_and_gathers_nothing(machine, dtype):
    inputs = [numbers(35, 3, 50).astype(dtype)]
    kernel = build(lambda b, x: {"moved": b.transpose(b.load(x), (1, 2, 0))}, inputs)
    machine.agrees(kernel, inputs)
    assert "gather" not in cpu.generate(kernel, machine.isa)


@pytest.mark.parametrize(
    ("shape", "stored"), [((2, 3, 4, 5, 4), False), ((24, 20), False), ((4, 6, 2, 10), False), ((6, 80), True)], ids=str
)
def test_a_reshape_is_a_view_unless_it_merges_the_last_axis(machine, shape, stored):
    inputs = [numbers(6, 4, 20)]
    kernel = build(lambda b, x: {"out": b.reshape(b.apply("mul", b.load(x), 2.0), shape)}, inputs)
    machine.agrees(kernel, inputs)
    assert (scratch_bytes(kernel) >= inputs[0].nbytes) == stored


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_short_last_axis_is_not_the_one_that_vectors_span(machine, channels):
    def body(b, x):
        pixels = b.load(x)
        return {"centred": b.apply("sub", pixels, b.reduce("max", pixels, [2]))}

    inputs = [numbers(3, 37, channels)]
    kernel = build(body, inputs)
    machine.agrees(kernel, inputs)
    assert {op.shape[-1] for op in statements.walk(lowered(kernel)) if isinstance(op, statements.LoopNest)} == {37}


@pytest.mark.parametrize("changes", [False, True])
def test_an_operand_is_packed_before_a_loop_that_leaves_it_alone(machine, changes):
    def body(b, x, w):
        weights = b.allocate("weights", w.shape, F32)
        b.store(weights, None, b.load(w))

        def step(_, state):
            product = b.dot(state, b.transpose(b.load(weights), (1, 0)), F32)
            if changes:
                b.store(weights, None, b.apply("neg", b.load(weights)))
            return [b.apply("rem", product, 5.0)]

        return {"state": b.loop(0, 3, step, [b.load(x)])[0]}

    inputs = [numbers(20, 40), numbers(40, 40, seed=1)]
    kernel = build(body, inputs)
    machine.agrees(kernel, inputs)
    (loop,) = (op for op in lowered(kernel).ops if isinstance(op, ops.For))
    assert any(isinstance(op, statements.Transpose) for op in statements.walk(loop)) == changes


def test_reductions_over_every_set_of_axes_beside_a_short_last_one(machine):
    def body(b, x):
        every = (axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count))
        return {axes: b.reduce("add", b.load(x), axes) for axes in every}

    inputs = [numbers(3, 40, 2)]
    machine.agrees(build(body, inputs), inputs)
