"""A tile that repeats a load is loaded straight from its operand."""

from dataclasses import replace

import pytest
from support.tiled_kernels import I32, assert_same_results, block, build, find

from tilax.backends.cuda.repeats import load_repeats
from tilax.ir import Window, ops, verify


def repeated(axes, wide, shape, load=lambda b, x, window: b.load(x, window)):
    """Blocks of a ragged array, broadcast to `wide` and reshaped."""

    def body(b, i, x, out):
        tile = b.reshape(b.broadcast(load(b, x, block(x, (48, 24), i, 0)), wide, axes), shape)
        b.store(out, block(out, shape, i, *[0] * (len(shape) - 1)), tile)

    return build(body, [((90, 24), I32)], [((2 * shape[0], *shape[1:]), I32)], (2,))


@pytest.mark.parametrize(
    ("axes", "wide", "shape"),
    [
        ((0, 2), (48, 5, 24), (48, 120)),
        ((0, 1), (48, 24, 5), (48, 120)),
        ((1, 2), (4, 48, 24), (192, 24)),
        ((3, 1), (2, 24, 3, 48, 1), (48, 1, 144)),
        ((0, 2), (48, 4, 24), (4608,)),
    ],
)
def test_a_repeated_load_becomes_one_load(axes, wide, shape):
    kernel = repeated(axes, wide, shape)
    changed = load_repeats(kernel)
    assert not find(changed, ops.Reshape)
    assert_same_results(kernel, changed)


def masked_load(b, x, window):
    return b.load(x, replace(window, mask=b.apply("lt", b.load(x, window), 2)))


def copied_load(b, x, window):
    scratch = b.allocate("copy", window.shape, I32)
    b.store(scratch, None, b.load(x, window))
    tile = b.load(scratch)
    b.store(scratch, Window.whole(window.shape), b.constant(0, I32))
    return tile


@pytest.mark.parametrize(
    "kernel",
    [
        repeated((0, 2), (48, 5, 24), (72, 80)),
        repeated((0, 2), (48, 3, 24), (48, 72)),
        repeated((0, 2), (48, 5, 24), (48, 120), masked_load),
        repeated((0, 2), (48, 5, 24), (48, 120), copied_load),
        repeated((0, 2), (48, 5, 24), (48, 120), lambda b, x, window: b.load(x, window, volatile=True)),
    ],
    ids=["axes are split", "small", "masked", "overwritten", "volatile"],
)
def test_other_reshapes_stay(kernel):
    verify(kernel)
    assert load_repeats(kernel) is kernel
