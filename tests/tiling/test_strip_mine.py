"""What must not move, or be computed again, when an op becomes a loop."""

import numpy as np
import pytest
from support.tiled_kernels import F32, I32, build

from tilax.backends.interpreter import interpret
from tilax.errors import KernelError
from tilax.ir import Affine, Window, lane, ops, traverse
from tilax.tiling.fit_tiles import Limits, fit_tiles

SMALL, CELL = Limits(64, 2**20), Window((), ())


def test_a_tile_that_was_read_under_a_lock_is_not_read_again_after_it():
    def body(b, i, lock, shared, out):
        one, zero = b.constant(1, I32), b.constant(0, I32)
        b.loop_while(b.apply("eq", one, 1), lambda: [b.apply("ne", b.atomic("cas", lock, CELL, one, zero), 0)])
        b.store(shared, None, b.index(lane(0) + i, (256,), I32))
        seen = b.load(shared)
        b.emit(ops.Atomic(None, "xchg", lock, CELL, zero))
        b.store(out, Window((256,), (i, lane(0))), b.apply("mul", seen, 2))

    kernel = build(body, [], [((), I32), ((256,), I32), ((2, 256), I32)], (2,))
    everything = list(traverse.walk(fit_tiles(kernel, SMALL).body))
    (release,) = [n for n, op in enumerate(everything) if getattr(op, "kind", "") == "xchg"]
    reads = [n for n, op in enumerate(everything) if isinstance(op, ops.Load) and op.buffer is kernel.outputs[1]]
    assert reads and max(reads) < release


def test_a_check_that_is_cut_still_comes_before_the_access_that_relies_on_it():
    def body(b, at, table, out):
        positions = b.load(at)
        b.emit(ops.Assert(b.apply("lt", positions, 8), None, "past the table"))
        first = b.load(at, Window((4,), (lane(0),)))
        b.store(out, None, b.load(table, Window((4,), (Affine.of(first),))))

    fitted = fit_tiles(build(body, [((256,), I32), ((8,), I32)], [((4,), I32)]), SMALL)
    with pytest.raises(KernelError, match="past the table"):
        interpret(fitted, [np.full(256, 10**9, I32), np.zeros(8, I32)])


def test_a_factor_waits_for_the_whole_product():
    def body(b, x, out):
        b.store(out, None, b.apply("mul", b.reduce("mul", b.load(x), [0]), 2.0**100))

    x = np.ones(256, F32)
    x[0], x[-1] = 2.0**60, 2.0**-60
    assert interpret(fit_tiles(build(body, [((256,), F32)], [((1,), F32)]), SMALL), [x])[0] == 2.0**100
