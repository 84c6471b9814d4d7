"""The interpreter, on IR that is built by hand."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilax.backends.interpreter import interpret
from tilax.errors import BoundsError, InternalError, KernelError, Location
from tilax.ir import Affine, Buffer, Builder, Kernel, Lane, Order, Window, lane, ops, verify
from tilax.ir.dtypes import BOOL, FLOAT32, INT32, INT64


def evaluate(body, *arrays, **options):
    """The values that `body(builder, *buffers)` returns, then the final contents of each buffer."""
    b = Builder()
    buffers = tuple(Buffer(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays))
    values = body(b, *buffers) or ()
    outputs = tuple(Buffer("out", value.shape, value.dtype) for value in values)
    for output, value in zip(outputs, values, strict=True):
        b.store(output, None, value)
    kernel = Kernel("test", buffers, outputs + buffers, ops.Block(ops=tuple(b.ops)))
    verify(kernel)
    return interpret(kernel, arrays, **options)


def expressions(rank, steps, constants):
    terms = st.tuples(*[st.sampled_from(steps)] * rank)
    return st.builds(lambda ns, c: Affine.sum(zip(map(Lane, range(rank)), ns, strict=True), c), terms, constants)


@st.composite
def windows(draw):
    shape = draw(st.lists(st.integers(1, 3), max_size=3).map(tuple))
    index = draw(st.tuples(*[expressions(len(shape), [0, 0, 1, -1, 2], st.integers(0, 6))] * 2))
    guards = draw(st.lists(expressions(len(shape), [0, 0, 1, -1, 2, -2], st.integers(-2, 3)), max_size=2))
    return Window(shape, index, tuple(guards))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(window=windows())
def test_windows_match_a_loop_over_their_lanes(window):
    memory = np.arange(56, dtype=np.int32).reshape(7, 8)
    written = -np.arange(np.prod(window.shape), dtype=np.int32).reshape(window.shape)

    def body(b, memory, written):
        loaded = b.load(memory, window, b.constant(99, INT32))
        b.store(memory, window, b.load(written))
        return [loaded]

    def at(expression, position):
        return expression.constant + sum(n * position[axis] for axis, n in expression.lanes.items())

    active = [p for p in np.ndindex(window.shape) if all(at(guard, p) >= 0 for guard in window.guards)]
    elements = {p: tuple(at(expression, p) for expression in window.index) for p in active}
    if any(not (0 <= i < 7 and 0 <= j < 8) for i, j in elements.values()):
        with pytest.raises(InternalError, match="out of range"):
            evaluate(body, memory, written)
        return
    loaded, stored = np.full(window.shape, 99), memory.copy()
    for position, element in elements.items():
        loaded[position], stored[element] = memory[element], written[position]
    results = evaluate(body, memory, written)
    np.testing.assert_array_equal(results[0], loaded)
    np.testing.assert_array_equal(results[1], stored)
    np.testing.assert_array_equal(memory.ravel(), np.arange(56))


def gather(b, x, index, mask):
    return [b.load(x, Window((3,), (Affine.of(b.load(index)),), mask=b.load(mask)))]


@pytest.mark.parametrize("bad", [np.int32(-1), np.int32(4), np.uint64(2**64 - 1)])
def test_only_active_lanes_of_a_gather_must_be_in_range(bad):
    x, index = np.float32([1, 2, 3, 4]), np.array([3, bad, 0], bad.dtype)
    assert evaluate(gather, x, index, np.array([True, False, True]))[0].tolist() == [4, 0, 1]
    with pytest.raises(InternalError, match=f"index {bad} on axis 0"):
        evaluate(gather, x, index, np.ones(3, bool))


def test_expressions_are_exact_and_an_index_wraps():
    def body(b, x):
        huge = Affine.of(b.load(x)) * 4
        guarded = b.reindex(b.constant(True, BOOL), Window((2,), (), guards=(huge - 1,)))
        return guarded, b.index(huge + lane(0) - 2, (2,), INT32)

    guarded, wrapped, _ = evaluate(body, np.int64([2**62, -(2**62) - 1]))
    assert guarded.tolist() == [True, False]
    assert wrapped.tolist() == [-2, -5]


def test_moves():
    x = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)

    def body(b, x):
        tile = b.load(x)
        flipped = b.transpose(tile, (1, 0))
        return (
            b.reshape(flipped, (6,)),
            b.concatenate([tile, tile], 1),
            b.slice(b.index(lane(1), (2, 3)), (1, 1), (1, 2)),
        )

    reshaped, joined, sliced, _ = evaluate(body, x)
    np.testing.assert_array_equal(reshaped, x.T.ravel(), strict=True)
    np.testing.assert_array_equal(joined, np.hstack([x, x]), strict=True)
    assert sliced.tolist() == [[1, 2]]


def test_reductions_and_scans():
    def body(b, integers, floats):
        x = b.load(integers)
        return b.reduce("add", x, [1]), b.cumulative("max", x, 1, reverse=True), b.reduce("min", b.load(floats), [0])

    total, scan, least, *_ = evaluate(body, np.int32([[1, 2**31 - 1, 2]]), np.float32([1, np.nan, 0]))
    assert total.tolist() == [[-(2**31) + 2]]
    assert scan.tolist() == [[2**31 - 1, 2**31 - 1, 2]]
    assert np.isnan(least).all()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
def test_integer_dots_wrap(dtype):
    limits = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(limits.min, limits.max, (2, 3, 5, 5), dtype)
    actual = evaluate(lambda b, x, y: [b.dot(b.load(x), b.load(y), INT32, b.constant(2**31 - 1, INT32))], x, y)[0]
    np.testing.assert_array_equal(actual, (x.astype(np.int64) @ y + (2**31 - 1)).astype(np.int32), strict=True)


@pytest.mark.parametrize(
    ("kind", "found", "final"),
    [
        ("add", [5, 7, 6, 0, 15], [19, 9]),
        ("max", [5, 7, 5, 0, 9], [9, 7]),
        ("xchg", [5, 7, 1, 0, 9], [4, 2]),
        ("cas", [5, 7, 1, 0, 1], [1, 7]),
    ],
)
def test_atomics_take_turns(kind, found, final):
    def body(b, memory, index, value):
        position = Affine.of(b.load(index))
        expected = b.constant(5, INT32) if kind == "cas" else None
        return [b.atomic(kind, memory, Window((5,), (position,), (position,)), b.load(value), expected)]

    results = evaluate(body, np.int32([5, 7]), np.int32([0, 1, 0, -1, 0]), np.int32([1, 2, 9, 3, 4]))
    assert [x.tolist() for x in results[:2]] == [found, final]


def test_control_flow():
    def body(b):
        def step(n, count):
            odd = b.apply("eq", b.apply("rem", n, 2), 1)
            (n,) = b.branch(odd, lambda: [b.index(Affine.of(n) * 3 + 1)], lambda: [b.apply("div", n, 2)])
            return b.apply("ne", n, 1), n, b.apply("add", count, 1)

        zero, one = b.constant(0, INT64), b.constant(1, INT64)
        collatz = b.loop_while(b.constant(True, BOOL), step, [b.constant(27, INT64), zero])[1]
        fibonacci = b.loop(2, 12, lambda _, x, y: [y, b.apply("add", x, y)], [zero, one])[0]
        never = b.loop(5, 3, lambda i, _: [i], [one])[0]
        return collatz, fibonacci, never

    assert evaluate(body) == [111, 55, 1]


def test_reversing_exposes_a_loop_that_is_not_parallel():
    def body(b, last):
        b.loop(0, 4, lambda i: b.store(last, None, i), order=Order.PARALLEL)

    assert evaluate(body, np.array(9)) == [3]
    assert evaluate(body, np.array(9), reverse_parallel=True) == [0]


def test_unspecified_memory_is_poisoned():
    def body(b):
        return [
            b.load(b.allocate("s", (), dtype, zeroed=zeroed)) for zeroed in (True, False) for dtype in (FLOAT32, INT32)
        ]

    zero_float, zero_integer, stale_float, stale_integer = evaluate(body)
    assert zero_float == zero_integer == 0
    assert np.isnan(stale_float) and stale_integer > 2**30
    assert np.isnan(interpret(Kernel("idle", (), (Buffer("o", (2,), FLOAT32),), ops.Block()), [])).all()


@pytest.mark.parametrize(("kind", "error"), [("bounds", BoundsError), ("check", KernelError)])
def test_an_assert_reports_its_first_failing_lane(kind, error):
    def body(b, x, where):
        x, loc = b.load(x), Location("user.py", 12)
        b.emit(ops.Assert(b.apply("lt", x, 4), b.load(where), "too big", ("it is ", x), "shrink it", kind, loc=loc))

    x = np.int32([1, 9, 7, 8])
    evaluate(body, x, x < 4)
    with pytest.raises(error, match=r"too big\n  user.py:12\nCause: it is 7\nFix: shrink it") as raised:
        evaluate(body, x, x != 9)
    assert raised.type is error


def test_print(capsys):
    evaluate(lambda b: b.loop(0, 2, lambda i: b.emit(ops.Print(("{%s} ", i, " ", b.constant(0.1, FLOAT32))))))
    assert capsys.readouterr().out == "{%s} 0 0.1\n{%s} 1 0.1\n"
