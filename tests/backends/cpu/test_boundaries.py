"""For each rewrite of the CPU backend, kernels just on the wrong side of its conditions. The interpreter judges."""

import numpy as np
import pytest
from backends.cpu.standalone import Machine, build

from tilax.backends import cpu
from tilax.backends.cpu import c_program, fuse, lower_dot
from tilax.ir import Affine, Window, dtypes, lane, lanes

F32, I32, I64 = dtypes.FLOAT32, dtypes.INT32, dtypes.INT64
N = 24
SQUARE = (N, N)


def numbers(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def agrees(body, *inputs):
    Machine(cpu.native()).agrees(build(body, inputs), inputs)


def copy_of(b, x):
    scratch = b.allocate("scratch", x.shape, x.dtype)
    b.store(scratch, None, b.load(x))
    return scratch


def square(b, x):
    """A tile that is stored, in a buffer that lowering may reuse."""
    return b.dot(b.load(x), b.load(x), F32)


def flipped(b, tile):
    return b.reindex(tile, Window(tile.shape, (N - 1 - lane(0), lane(1))))


def late_reads(b, x):
    """An expression is evaluated where it is read, which must not be after its memory has changed."""
    results, diagonal = {}, Window((N,), (lane(0), lane(0)))
    one = b.constant(1, F32)
    writes = {
        "branch": lambda s: b.branch(b.apply("lt", 0, one), lambda: b.store(s, None, one)),
        "while": lambda s: b.loop_while(
            b.constant(True, dtypes.BOOL), lambda: b.store(s, None, one) or [b.constant(False, dtypes.BOOL)]
        ),
        "atomic": lambda s: b.atomic("add", s, diagonal, one) and None,
        "element": lambda s: b.store(s, Window((), (Affine.of(1), Affine.of(2))), b.constant(9, F32)),
    }
    for name, write in writes.items():
        scratch = copy_of(b, x)
        views = b.apply("neg", b.load(scratch)), b.reshape(b.load(scratch), (N // 2, 2, N))
        write(scratch)
        results |= {(name, n): view for n, view in enumerate((*views, b.load(scratch)))}
    scratch = copy_of(b, x)  # A store's own mask and value read a row that it overwrites.
    first = b.load(scratch, Window(SQUARE, (Affine(), lane(1))))
    b.store(scratch, Window(SQUARE, lanes(SQUARE), mask=b.apply("lt", first, 1)), b.apply("add", first, 5.0))
    return results | {"own mask": b.load(scratch)}


def updates_in_place(b, x):
    """A buffer is reused only once no tile needs what is in it."""
    start, yes = square(b, x), b.apply("lt", 0, b.constant(1, I32))
    flat = b.reshape(start, (N * N,))
    (doubled,) = b.loop(0, 2, lambda _, p: [b.apply("add", p, flipped(b, p))], [start])
    (never,) = b.loop(0, 0, lambda _, p: [b.apply("neg", p)], [square(b, x)])
    (own_operand,) = b.loop(0, 1, lambda _, p: [b.dot(p, b.load(x), F32, p)], [square(b, x)])
    captured = square(b, x)
    (from_start,) = b.loop(0, 3, lambda _, p: [b.apply("add", p, captured)], [captured])
    p, q = square(b, x), b.apply("neg", square(b, x))
    swapped = b.branch(yes, lambda: [q, flipped(b, p)], lambda: [p, q])
    return dict(enumerate([flat, doubled, never, own_operand, from_start, *swapped]))


def strips_of_rows(b, x):
    """Statements run a strip at a time only if a row needs no other row."""
    scratch, tile = copy_of(b, x), square(b, x)
    rest, above = (Window((N - 1, N), (lane(0) + n, lane(1))) for n in (1, 0))
    b.store(scratch, above, b.reindex(tile, rest))
    b.store(scratch, rest, b.apply("neg", b.reindex(tile, above)))
    running = b.cumulative("add", square(b, x), 0)
    backwards = b.cumulative("max", square(b, x), 0, reverse=True)
    as_left, as_right = b.dot(b.transpose(square(b, x), (1, 0)), b.load(x), F32), b.dot(b.load(x), square(b, x), F32)
    columns = b.apply("sub", tile, b.transpose(b.reduce("max", tile, [1]), (1, 0)))
    return dict(enumerate([b.load(scratch), running, backwards, as_left, as_right, columns]))


def hoisted_packing(b, x):
    """An operand is packed before a loop only if no trip changes it."""
    turned = Window(SQUARE, (lane(1), lane(0)))

    def by_counter(counter, total):
        rhs = b.load(x, Window(SQUARE, turned.index, (lane(0) - 5 * Affine.of(counter),)))
        return [b.dot(b.load(x), rhs, F32, total)]

    def by_carry(_, total, rhs):
        return b.dot(b.load(x), b.transpose(rhs, (1, 0)), F32, total), b.apply("neg", flipped(b, rhs))

    def never(_, total):
        return [b.dot(b.load(x), b.load(x, Window(SQUARE, (lane(1) + far, lane(0)))), F32, total)]

    far, zero = b.constant(2**40, I64), b.full(SQUARE, 0, F32)
    loops = [b.loop(0, 3, by_counter, [zero]), b.loop(0, 3, by_carry, [zero, b.load(x)]), b.loop(0, 0, never, [zero])]
    return {n: results[0] for n, results in enumerate(loops)}


def dead_lanes(b, x):
    """A dot skips a lane only if no use needs it, on any trip."""
    zero = b.constant(0, F32)

    def kept(tile, guard):
        return b.select(b.holds(guard, tile.shape), tile, zero)

    def shrinking(counter, p, total):
        return b.dot(b.load(x), b.load(x), F32, p), b.apply("add", total, kept(p, 8 * Affine.of(counter) - lane(0)))

    twice = square(b, x)
    return {
        "two uses": b.apply("add", kept(twice, 3 - lane(0)), kept(twice, 3 - lane(1))),
        "other side": b.select(b.holds(3 - lane(0), SQUARE), zero, square(b, x)),
        "flipped": kept(flipped(b, square(b, x)), 3 - lane(0)),
        "stretched": kept(b.apply("add", b.load(x), b.reduce("add", square(b, x), [0])), 3 - lane(0)),
        "contracted": kept(b.dot(square(b, x), square(b, x), F32), 3 - lane(1)),
        "falling edge": kept(square(b, x), N - 1 - lane(0) - lane(1)),
        "scanned": kept(b.cumulative("add", square(b, x), 0, reverse=True), 3 - lane(0)),
        "next trip": b.loop(0, 3, shrinking, [b.load(x), b.load(x)])[1],
    }


def padded_operands(b, x):
    """The end of a sum is dropped only where both operands are zero."""
    lhs, rhs = (Window(SQUARE, lanes(SQUARE), (n - lane(axis),)) for n, axis in ((7, 1), (18, 0)))
    two = b.constant(2, F32)
    return {
        "unequal": b.dot(b.load(x, lhs), b.load(x, rhs), F32),
        "filled": b.dot(b.load(x, lhs, two), b.load(x, rhs, two), F32),
        "infinite": b.dot(b.load(x, lhs), b.apply("div", 1.0, b.load(x, rhs)), F32),
    }


@pytest.mark.parametrize("long", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["short", "long"])
@pytest.mark.parametrize(
    "body", [late_reads, updates_in_place, strips_of_rows, hoisted_packing, dead_lanes, padded_operands]
)
def test_a_rewrite_holds_back(body, long, monkeypatch):
    monkeypatch.setattr(fuse, "_STRIP_BYTES", 1)
    monkeypatch.setattr(lower_dot, "_DEEPEST_WORDS", 16)
    monkeypatch.setattr(c_program, "_LONG_KERNEL", 0 if long else 10**6)
    agrees(body, numbers(*SQUARE))


@pytest.mark.parametrize("step", [16, 15], ids=["apart", "overlapping"])
def test_a_window_is_updated_in_place_and_fused_only_if_its_rows_do_not_overlap(step):
    def body(b, x):
        scratch, rows = copy_of(b, x), Window((3, 16), (lane(0) * step + lane(1),))
        b.store(scratch, rows, b.apply("add", b.load(scratch, rows), b.index(lane(0), (3, 1), x.dtype)))
        return {"rows": b.load(scratch, rows)}

    agrees(body, numbers(48, dtype=np.int32))


def test_a_transpose_whose_guard_holds_only_in_the_first_matrix():
    def body(b, x):
        return {"turned": b.transpose(b.load(x, Window(x.shape, lanes(x.shape), (1 - lane(0),))), (0, 2, 1))}

    agrees(body, numbers(3, 9, 10))


def test_an_operand_whose_only_load_is_of_an_index():
    def body(b, x, zeros):
        picks = b.load(zeros)
        seven = b.reindex(b.full((1, 1), 7, I32), Window(SQUARE, (Affine.of(picks), Affine())))
        return {"left": b.dot(seven, b.load(x), I32), "turned": b.transpose(seven, (1, 0))}

    agrees(body, numbers(*SQUARE, dtype=np.int32), np.zeros(SQUARE, np.int32))


def test_comparisons_of_indices_whose_difference_passes_64_bits():
    def body(b, ends):
        low, high = (b.load(ends, Window((), (Affine.of(n),))) for n in range(2))
        tiles = b.index(lane(1) + low, (1, N)), b.index(lane(0) + high - N, (N, 1)), b.constant(5, I64)
        pairs = [(0, 1), (1, 0), (0, 2), (2, 0)]
        return {(name, i, j): b.apply(name, tiles[i], tiles[j]) for name in ("lt", "le") for i, j in pairs}

    agrees(body, np.int64(dtypes.limits(I64)))


def test_constants_keep_every_bit_whatever_numpy_is_set_to_print():
    def body(b):
        return {str(dtype): b.full((2,), np.pi, dtype) for dtype in (F32, dtypes.FLOAT64)}

    with np.printoptions(legacy="1.13"):
        agrees(body)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_compare_and_swap_compares_the_bits_of_floats(dtype):
    def body(b, x, expected):
        scratch = copy_of(b, x)
        b.atomic("cas", scratch, Window.whole(x.shape), b.constant(5, x.dtype), b.load(expected))
        return {"swapped": b.load(scratch)}

    agrees(body, np.array([0.0, np.nan, -0.0, 1], dtype), np.array([-0.0, np.nan, 0.0, 1], dtype))
