"""Random prefetching schedules, most of them slightly off, keep their meaning."""

import random

import numpy as np
import pytest
from support.passes import CPU, GPU, checked, find, when

from tilax.ir import Affine, Buffer, Builder, Kernel, Window, lane, ops
from tilax.ir.dtypes import INT32

PAGES, ROWS, WIDTH = 16, 2, 8


def schedule(rng):
    table, x = Buffer("table", (PAGES,), INT32), Buffer("x", (PAGES, ROWS, WIDTH), INT32)
    slots, pieces, b = rng.randint(1, 4), rng.randint(1, 3), Builder()
    ahead, rows = rng.randrange(slots), pieces * ROWS
    out = Buffer("out", (PAGES, rows, WIDTH), INT32)
    buffer = b.allocate("buffer", (slots, rows, WIDTH), INT32)
    steps = Affine.of(rng.choice([rng.randint(1, 8), b.apply("and", b.load(table, Window((), (Affine(),))), 7)]))

    def slip():
        return rng.choice([-1, 1]) if rng.random() < 0.06 else 0

    def slot(step):
        return Affine.of(b.apply("rem", b.index(step + slots + slip(), (), INT32), slots))

    def copy(step):
        to, start = slot(step), step + slip()
        for n in range(pieces + min(slip(), 0)):
            page = Affine.of(b.load(table, Window((), (start + n,), (start + n,))))
            source = Window((ROWS, WIDTH), (page, lane(0), lane(1)), (page, PAGES - 1 - page))
            b.store(buffer, Window((ROWS, WIDTH), (to, lane(0) + n * ROWS, lane(1))), b.load(x, source))

    def prologue():
        for step in range(ahead + slip()):
            when(b, "lt", step + slip(), steps, lambda step=step: copy(Affine.of(step)))

    def body(i):
        def read():
            tile = b.load(buffer, Window((rows, WIDTH), (slot(Affine.of(i)), lane(0), lane(1))))
            b.store(out, Window((rows, WIDTH), (Affine.of(i), lane(0), lane(1))), tile)

        def prefetch():
            when(b, "lt", Affine.of(i) + ahead + slip(), steps, lambda: copy(Affine.of(i) + ahead))

        if inside:
            when(b, "eq", i, slip(), prologue)
        for part in rng.choice([(prefetch, read), (prefetch, read), (read, prefetch)]):
            part()

    inside = rng.random() < 0.3
    if not inside:
        prologue()
    b.loop(0, steps, body)
    return Kernel("schedule", (table, x, out), (out,), ops.Block(ops=tuple(b.ops)))


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_schedules(seeds):
    without_scratch = 0
    for seed in seeds:
        kernel, rng = schedule(random.Random(seed)), np.random.default_rng(seed)
        inputs = [rng.integers(-1, PAGES + 1, buffer.shape, np.int32) for buffer in kernel.inputs]
        without_scratch += not find(checked(kernel, (CPU, GPU)[seed % 2], inputs), ops.Allocate)
    assert len(seeds) / 4 < without_scratch < len(seeds)
