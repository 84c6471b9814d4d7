"""Where several threads hold copies of one value, the copies are equal. Otherwise they could branch apart."""

import numpy as np
import pytest
from rig import launcher

from tilax.backends.cuda.assemble import assemble
from tilax.backends.cuda.lower import lower
from tilax.backends.interpreter import interpret
from tilax.ir import Affine, Buffer, Order, Window, lane
from tilax.ir.dtypes import INT32

FIRST = Window((), (Affine(),))


def run(kernel, inputs, *, together=False):
    module = lower(kernel, 90, together=together)
    binaries = [assemble(function, 90, 4, 2) for function in module.functions]
    return launcher.run(kernel, module, binaries, inputs)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((4, 32), np.float32),
        ((64, 2), np.float64),
        ((4, 4, 7), np.float32),
        ((2, 64), np.float32),
        ((128,), np.float32),
    ],
)
def test_every_thread_has_the_same_sum_of_products(kernel_of, shape, dtype):
    def body(b, x, y):
        return [b.broadcast(b.reduce("add", b.apply("mul", b.load(x), b.load(y)), [len(shape) - 1]), shape)]

    x, y = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    (got,) = run(kernel_of(body, [x, y]), [x, y])
    np.testing.assert_array_equal(got, np.broadcast_to(got[..., :1], shape))
    np.testing.assert_allclose(got[..., 0], (x * y).sum(-1), atol=1e-5)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("volatile", [True, False])
def test_every_thread_sees_the_same_count_while_others_advance_it(kernel_of, volatile, lanes):
    """The emulator keeps warps in step, so this shows only that the one thread that reads tells all the others."""
    steps, programs = 8, 3

    def body(b, counts):
        seen = Buffer("seen", (programs, steps, 128), INT32)
        window = Window((lanes,), (lane(0),)) if lanes > 1 else FIRST

        def program(n):
            def step(i):
                total = b.reshape(b.reduce("max", b.load(counts, window, volatile=volatile), [0][: lanes - 1]), ())
                b.store(seen, Window((128,), (Affine.of(n), Affine.of(i), lane(0))), total)
                b.atomic("add", counts, window, b.constant(1, INT32))

            b.loop(0, steps, step)

        b.loop(0, programs, program, order=Order.PARALLEL)
        return [seen, counts]

    inputs = [np.zeros(4, np.int32)]
    seen, counts = run(kernel_of(body, inputs), inputs, together=True)
    np.testing.assert_array_equal(seen, np.broadcast_to(seen[..., :1], seen.shape))
    assert (np.diff(seen[..., 0]) > 0).all() and counts[0] == steps * programs


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "uint32", "float32", "int64"])
def test_an_agreed_read_gives_each_element_and_changes_none(kernel_of, dtype):
    def body(b, x):
        b.store(x, Window((), (Affine(), Affine.of(1))), b.constant(1, x.dtype))
        masked = Window((2, 3), (lane(0) + 1, lane(1) * 2), (3 - lane(1) * 2,))
        last = Window((), (Affine.of(3), Affine.of(4)))
        return [x, b.load(x, masked, b.constant(1, x.dtype), volatile=True), b.load(x, last, volatile=True)]

    inputs = [(np.arange(20).reshape(4, 5) % 7 - 2).astype(dtype)]
    kernel = kernel_of(body, inputs)
    for got, want in zip(run(kernel, inputs), interpret(kernel, inputs), strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("size", "volatile", "change", "is_agreed"),
    [
        (512, True, "store", True),
        (512, False, "atomic", True),
        (513, True, "store", False),  # No two threads share a lane.
        (1, True, None, False),
        (1, False, "store", False),  # Another program's store would be a race.
    ],
)
def test_only_small_loads_of_changing_memory_become_atomics(kernel_of, size, volatile, change, is_agreed):
    def body(b, x):
        if change == "store":
            b.store(x, FIRST, b.constant(1, INT32))
        if change == "atomic":
            b.atomic("max", x, FIRST, b.constant(1, INT32))
        return [x, b.load(x, volatile=volatile)]

    (function,) = lower(kernel_of(body, [np.zeros(size, np.int32)]), 90).functions
    assert ("tl.atomic_or" in function.source, "tl.load" in function.source) == (is_agreed, not is_agreed)
