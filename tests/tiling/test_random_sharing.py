"""Random kernels keep their results when the passes that make tasks act wherever they can."""

import random
from dataclasses import replace

import pytest
from support.tiled_kernels import I32, assert_same_results, sharing
from tiling.test_random_cuts import RandomKernel

from tilax.ir import Affine, Buffer, Order, ops, traverse
from tilax.tiling.outline_programs import outline_programs
from tilax.tiling.privatise_atomics import privatise_atomics
from tilax.tiling.share_reductions import share_reductions

SEEDS = [range(50), pytest.param(range(50, 1200), marks=pytest.mark.slow)]


class Accumulating(RandomKernel):
    """Also draws loops of running totals, and atomics on a table that all programs share."""

    def __init__(self, seed):
        super().__init__(seed)
        self.table, self.kind = Buffer("table", tuple(self.sides), I32), self.rng.choice(["add", "max", "xor"])

    def kernel(self):
        kernel = super().kernel()
        return replace(kernel, inputs=(*kernel.inputs, self.table), outputs=(*kernel.outputs, self.table))

    def statements(self, depth):
        super().statements(depth)
        if self.rng.random() < 0.5:
            value = self.tile(self.table.shape, 1) if self.rng.random() < 0.8 else self.b.constant(0, I32)
            self.b.emit(ops.Atomic(None, self.kind, self.table, self.window(self.table), value))

    def aligned(self, shape, depth):
        if not depth or self.rng.random() < 0.7:
            return super().aligned(shape, depth)
        b, rng = self.b, self.rng
        function = rng.choice(["add", "sub", "max", "min", "mul"])

        def step(counter, total):
            self.counters.append(Affine.of(counter))
            self.values += [total] * self.couples()
            for _ in range(rng.randint(1, 2)):
                operands = [total, self.tile(shape, depth)][:: -1 if self.couples() else 1]
                total = b.apply("add" if self.couples() else function, *operands)
            self.counters.pop()
            return [total]

        start = self.tile(shape, 0)
        return b.loop(rng.randrange(2), rng.randint(2, 6), lambda *x: self.nested(lambda: step(*x)), [start])[0]


def in_order(kernel):
    (loop,) = kernel.body.ops
    return replace(kernel, body=replace(kernel.body, ops=(replace(loop, order=Order.SEQUENTIAL),)))


def assert_keeps_results(seeds, rewrite, prepare=lambda kernel: kernel):
    changed = 0
    for seed in seeds:
        print("seed", seed)
        kernel = prepare(Accumulating(seed).kernel())
        if (rewritten := rewrite(kernel, random.Random(seed))) is not kernel:
            changed += 1
            assert_same_results(kernel, rewritten)
    assert changed > len(seeds) / 3


@pytest.mark.parametrize("seeds", SEEDS)
def test_private_tables_keep_the_results(seeds):
    assert_keeps_results(seeds, lambda kernel, rng: privatise_atomics(kernel, 1, least_updates=rng.choice([0, 99])))


@pytest.mark.parametrize("seeds", SEEDS)
def test_shared_reductions_keep_the_results(seeds):
    assert_keeps_results(
        seeds, lambda kernel, rng: share_reductions(kernel, sharing(rng.choice([8, 64]), as_tile=rng.random() < 0.5))
    )


@pytest.mark.parametrize("seeds", SEEDS)
def test_outlined_stretches_keep_the_results(seeds):
    def outline(kernel, rng):
        outlined = outline_programs(kernel, sharing(8, least_part=rng.choice([1, 20, 100])))
        parallel = [op for op in traverse.walk(outlined.body) if getattr(op, "order", None) is Order.PARALLEL]
        assert not any(value.shape for loop in parallel for value in traverse.free_values(loop))
        return outlined

    assert_keeps_results(seeds, outline, in_order)
