"""Kernels in the form that the optimiser leaves them, and the judge of their rewrites."""

import numpy as np

from tilax.analysis.axes import space
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Buffer, Builder, Kernel, Order, Window, dtypes, lane, lanes, ops, traverse, verify
from tilax.passes.simplify import simplify
from tilax.passes.target import Target
from tilax.tiling.chunks import padded_size
from tilax.tiling.fit_tiles import Limits, fit_tiles
from tilax.tiling.merge_loops import merge_loops
from tilax.tiling.share_reductions import Sharing

F32, I32, BF16 = dtypes.FLOAT32, dtypes.INT32, dtypes.BFLOAT16


def build(body, inputs, outputs, grid=()):
    """`body(builder, *counters, *inputs, *outputs)` inside parallel loops. Operands are given as (shape, dtype)."""
    buffers = [Buffer(f"x{n}", *spec) for n, spec in enumerate([*inputs, *outputs])]
    b = Builder()

    def nest(*counters):
        if len(counters) == len(grid):
            body(b, *counters, *buffers)
        else:
            b.loop(0, grid[len(counters)], lambda i: nest(*counters, Affine.of(i)), order=Order.PARALLEL)

    kernel = Kernel("test", tuple(buffers[: len(inputs)]), tuple(buffers[len(inputs) :]), b.block((), nest))
    verify(kernel)
    return kernel


def unary(body, shape, result=None, dtype=I32):
    return build(body, [(shape, dtype)], [(result or shape, dtype)])


def block(buffer, shape, *position):
    """A block of a buffer, guarded on the axes that it does not divide."""
    index = tuple(x + Affine.of(i) * n for x, i, n in zip(lanes(shape), position, shape, strict=True))
    guards = tuple(size - 1 - x for x, size, n in zip(index, buffer.shape, shape, strict=True) if size % n)
    return Window(shape, index, guards)


def matmul(m, k, n, blocks=(512, 512, 256), dtype=BF16, transposed=False, epilogue=False):
    bm, bn, bk = blocks
    wide = dtypes.widened(dtype)

    def body(b, i, j, x, y, bias, out):
        def step(t, acc):
            if transposed:
                rhs = b.transpose(b.load(y, block(y, (bn, bk), j, t)), (1, 0))
            else:
                rhs = b.load(y, block(y, (bk, bn), t, j))
            return [b.dot(b.load(x, block(x, (bm, bk), i, t)), rhs, wide, acc)]

        (acc,) = b.loop(0, -(-k // bk), step, [b.full((bm, bn), 0, wide)])
        if epilogue:
            acc = b.apply("max", b.apply("add", acc, b.load(bias, block(bias, (1, bn), 0, j))), 0)
        b.store(out, block(out, (bm, bn), i, j), b.convert(acc, dtype))

    inputs = [((m, k), dtype), ((n, k) if transposed else (k, n), dtype), ((1, n), wide)]
    return build(body, inputs, [((m, n), dtype)], (-(-m // bm), -(-n // bn)))


def attention(length, side, head, dtype=F32, first_key=0):
    """Online softmax over blocks of `side` keys, of which those before `first_key` are masked out."""

    def body(b, i, q_ref, k_ref, v_ref, out):
        q = b.load(q_ref, block(q_ref, (side, head), i, 0))

        def step(j, top, total, acc):
            keys, values = (b.load(ref, block(ref, (side, head), j, 0)) for ref in (k_ref, v_ref))
            scores = b.apply("mul", b.dot(q, b.transpose(keys, (1, 0)), F32), 1 / head)
            if first_key:
                visible = b.holds(lane(1) + Affine.of(j) * side - first_key, scores.shape)
                scores = b.select(visible, scores, b.constant(-np.inf, F32))
            new_top = b.apply("max", top, b.reduce("max", scores, [1]))
            shrink, weights = (b.apply("exp", b.apply("sub", x, new_top)) for x in (top, scores))
            total = b.apply("add", b.apply("mul", shrink, total), b.reduce("add", weights, [1]))
            return [new_top, total, b.dot(b.convert(weights, dtype), values, F32, b.apply("mul", shrink, acc))]

        start = [b.full((side, 1), -np.inf, F32), b.full((side, 1), 0, F32), b.full((side, head), 0, F32)]
        _, total, acc = b.loop(0, length // side, step, start)
        b.store(out, block(out, (side, head), i, 0), b.convert(b.apply("div", acc, total), dtype))

    return build(body, [((length, head), dtype)] * 3, [((length, head), dtype)], (length // side,))


def sharing(parts, least_part=0, as_tile=False):
    """A policy for which no number of programs is enough. By default, it shares whatever the cost."""
    return Sharing(lambda program: 1 + len(program.dimensions), 2**30, 2 * parts, least_part, as_tile)


def find(kernel, kind):
    return [op for op in traverse.walk(kernel.body) if isinstance(op, kind)]


def trips(kernel, order):
    return [(op.upper - op.lower).constant for op in find(kernel, ops.For) if op.order is order]


def largest_tile(kernel):
    everything = list(traverse.walk(kernel.body))
    shapes = [value.shape for op in everything for value in traverse.results(op)]
    return max(map(padded_size, shapes + [space(op) for op in everything if not isinstance(op, ops.Dot)]), default=1)


def assert_same_results(before, after, tolerance=0):
    """Inputs are small whole numbers, so sums are exact in any order."""
    verify(after)
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-4, 5, buffer.shape).astype(buffer.dtype) for buffer in before.inputs]
    expected = interpret(before, inputs)
    for reverse in (False, True):
        for got, want in zip(interpret(after, inputs, reverse_parallel=reverse), expected, strict=True):
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol=0, atol=tolerance)


def fit(kernel, tile, operand_bytes=2**20, tolerance=0):
    """The kernel with no tile over `tile` lanes, once it is seen to give the same results."""
    target = Target(can_stop=True)
    fitted = simplify(merge_loops(simplify(fit_tiles(kernel, Limits(tile, operand_bytes)), target)), target)
    assert_same_results(kernel, fitted, tolerance)
    assert largest_tile(fitted) <= tile
    return fitted
